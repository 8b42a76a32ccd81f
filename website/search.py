"""Make the search find a definition first, and keep TeX out of its previews.

An entry of the index has a `location`, a `title` and a `text`. A match in its `tags` outweighs any other.
"""

import html
import re
from collections.abc import Iterator
from typing import Any

import markdown
from markdown.extensions.toc import slugify

from fla_edu.ops import variants

Entry = dict[str, Any]

OTHER_NAMES = {  # of a lesson's subject
    "02_retention": ["RetNet", "Mamba-2", "SSD"],
    "04_lightning": ["MiniMax", "TransNormer"],
    "06_delta_rule": ["DeltaNet"],
    "07_gated_delta_rule": ["GDN", "Qwen"],
    "08_per_channel_gates": ["GLA"],
    "09_kda_and_oja": ["KDA", "Kimi"],
    "10_path": ["parallel_path_attn"],
    "20_warps_with_jobs": ["Gluon"],
    "21_any_rank_one_rule": ["RWKV-7", "Comba", "DeltaProduct"],
}
FORMULA = re.compile(r"\\\((.*?)\\\)|\\\[.*?\\\]|\$([^$]*)\$", re.DOTALL)


def _without_tex(text: str) -> str:
    """A formula that reads the same unrendered is kept."""

    def plain(match: re.Match[str]) -> str:
        inside = match[1] or match[2]
        return inside if inside and not re.search(r"[\\{^_]", inside) else "…"

    return FORMULA.sub(plain, text)


def anchor(term: str) -> str:
    return f"term-{slugify(term, '-')}"


def with_anchors(glossary: str) -> str:
    return re.sub(r"(?m)^\| \*\*(.*?)\*\*", lambda row: f"{row[0]}{{ #{anchor(row[1])} }}", glossary)


def _terms(glossary: str) -> Iterator[Entry]:
    for term, meaning, elsewhere in re.findall(r"(?m)^\| \*\*(.*?)\*\* \|(.*?)\|(.*?)\|", glossary):
        text = _without_tex(meaning + (f"Elsewhere: {elsewhere.strip()}." if elsewhere.strip() else ""))
        names = term.split(", ") + re.findall(r"\*([\w ]+)\*", meaning)
        names += [name.strip() for name in re.split("[;,]", elsewhere) if re.fullmatch(r"\s*[\w-]+( [\w-]+)?\s*", name)]
        location = f"glossary/#{anchor(term)}"
        yield {"location": location, "title": html.escape(term), "text": markdown.markdown(text), "tags": names}


def improved(entries: list[Entry], glossary: str) -> list[Entry]:
    tags = {f"lessons/{lesson}/": list(names) for lesson, names in OTHER_NAMES.items()}
    for variant in variants.ALL:
        tags.setdefault(f"lessons/{variant.lesson}/", []).extend(filter(None, [variant.chunk]))
    kept = [entry for entry in entries if not entry["location"].startswith("glossary/#")]  # whole tables
    for entry in kept:
        entry["title"], entry["text"] = _without_tex(entry["title"]), _without_tex(entry["text"])
        if entry["location"] in tags:
            entry["tags"] = tags[entry["location"]]
    after = 1 + next(n for n, entry in enumerate(kept) if entry["location"] == "glossary/")
    return [*kept[:after], *_terms(glossary), *kept[after:]]
