"""Links that nobody has to type: from the name of an operator, a kernel or a file, and between a variant's pages."""

import collections
import posixpath
import re

from fla_edu import ops
from fla_edu.ops import variants
from website import benchmarks, source

LEFT_ALONE = r"(?s:^```.*?^```)|^#.*|\[(?:[^\[\]]|\[[^\]]*\])*\]\([^)]*\)"  # code blocks, headings and links
NAME = re.compile(rf"(?m){LEFT_ALONE}|`([^`\n]+)`")


def _targets(within: str = "") -> dict[str, str]:
    """Each name that can mean only one thing in a folder, with its page from the top of the site."""
    found = collections.defaultdict(set)
    for file, module in source.modules().items():
        if not (folder := posixpath.dirname(file)).startswith(within):
            continue
        for n in range(file.count("/") + 1):
            found[file.split("/", n)[-1]].add(source.page_of(file))
        for n in range(folder.count("/") + 1):
            found[f"{folder.split('/', n)[-1]}/"].add(f"source/index.md#{source.folder_anchor(folder)}")
        for name in module.starts:
            if name.endswith(("_kernel", "_loop")):
                found[name].add(source.page_of(file, name))
    for name in ops.__all__:
        found[name] = found[f"ops.{name}"] = {f"api.md#fla_edu.ops.{getattr(ops, name).__name__}"}
    return {name: pages.pop() for name, pages in found.items() if len(pages) == 1}


def _functions(variant: variants.Variant) -> list[str]:
    return [variant.chunk, variant.decode] if variant.chunk else ["parallel_path_attn", "path_attn_step"]


def _file_of(name: str) -> str:
    return f"{getattr(ops, name).__module__.replace('.', '/')}.py"


def _under_an_operator(name: str) -> str:
    parts = [f"[Source]({source.page_of(_file_of(name), name)})"]
    for variant in (x for x in variants.ALL if name in _functions(x)):
        parts += [f"[Lesson {variant.lesson[:2]}](lessons/{variant.lesson}.md)", "[Beside the others](variants.md)"]
        parts += [f"[Benchmarks]({address})" for address in [benchmarks.figures_of(name)] if address]
    return f"::: fla_edu.ops.{name}\n\n{' · '.join(parts)}\n{{ .more data-search-exclude }}\n"


def table_of_variants() -> str:
    rows = ["| To train | To decode | Lesson | Stored figures |", "|---|---|---|---|"]
    for variant in variants.ALL:
        names = _functions(variant)
        pairs = zip(("training", "decoding"), (benchmarks.figures_of(name) for name in names), strict=True)
        figures = ", ".join(f"[{label}]({address})" for label, address in pairs if address)
        rows += [f"| `{names[0]}` | `{names[1]}` | [{variant.lesson[:2]}](lessons/{variant.lesson}.md) | {figures} |"]
    return "\n".join(rows)


def _under_a_lesson(lesson: str) -> str:
    parts = []
    for variant in (x for x in variants.ALL if x.lesson == lesson):
        address = benchmarks.figures_of(name := _functions(variant)[0])
        parts.append(f"`{name}`" + (address and f" ([benchmarks](../{address}))"))
    more = f"In the package: {', '.join(parts)}. [The variants side by side](../variants.md).\n{{ .more }}\n"
    return f"\n{more}" if parts else ""


def add(markdown: str, page: str) -> str:
    """`page` is the path from the top of the site."""
    if page.startswith("source/"):
        return markdown
    targets, top = _targets(), "../" * page.count("/")
    if page.startswith("lessons/"):
        lesson = posixpath.basename(page).removesuffix(".md")
        markdown += _under_a_lesson(lesson)
        for variant in (x for x in variants.ALL if x.lesson == lesson and x not in variants.REWRITTEN):
            targets |= _targets(posixpath.dirname(_file_of(_functions(variant)[0])))  # its own family's `forward.py`
    markdown = re.sub("<!-- site: variants -->", lambda _: table_of_variants(), markdown)
    own = set(re.findall(r"(?m)^def (\w+)", re.sub(r"(?ms)^```\{ \.python \.package \}.*?^```", "", markdown)))
    linked = targets.keys() - own

    def link(match: re.Match[str]) -> str:
        return f"[{match[0]}]({top}{targets[match[1]]})" if match[1] in linked else match[0]

    markdown = NAME.sub(link, markdown)
    return re.sub(r"(?m)^::: fla_edu\.ops\.(\w+)$", lambda match: _under_an_operator(match[1]), markdown)


def in_docstrings(api: str) -> str:
    """The API's HTML, in which one operator's text leads to another's."""

    def link(match: re.Match[str]) -> str:
        known = match[1] in ops.__all__
        return f'<a href="#fla_edu.ops.{getattr(ops, match[1]).__name__}">{match[0]}</a>' if known else match[0]

    return re.sub(r"(?s)<a .*?</a>|<h\d.*?</h\d>|<code>(\w+)</code>", link, api)
