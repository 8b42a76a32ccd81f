"""The shape of the package: which way its imports run, and what its kernels' annotations say."""

import ast
import collections
import re
from pathlib import Path

import fla_edu
from fla_edu import ops
from fla_edu.classroom.editions import originals
from fla_edu.ops import variants
from fla_edu.runtime import operator

PACKAGE = Path(fla_edu.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}

# A part may import itself, and those before it.
BELOW_THE_FAMILIES = ["runtime", "ops.variants", "ops.common", "ops.engine"]
# A family may also import those that its derivation starts from.
FAMILIES = {
    "decay": [], "delta": ["decay.naive"], "channel": ["decay.naive", "delta.naive"], "based": ["decay.naive"],
    "path": ["decay.naive", "delta.naive"], "dplr": ["decay.naive", "delta", "channel"], "fused": [],
}


def imports(path):
    for node in ast.walk(ast.parse(SOURCES[path])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def allowed(module):
    """What `module` may import from the package, or None for anything."""
    for n, part in enumerate(BELOW_THE_FAMILIES):
        if module.startswith(part):
            return BELOW_THE_FAMILIES[: n + 1]
    if module == "ops.__init__":
        return ["ops"]
    if module.startswith("ops."):
        family = module.split(".")[1]
        return [*BELOW_THE_FAMILIES, f"ops.{family}", *(f"ops.{name}" for name in FAMILIES[family])]
    return None


def test_imports_run_one_way():
    wrong = [
        (str(path), name)
        for path in SOURCES
        if (parts := allowed(".".join(path.with_suffix("").parts)))
        for name in imports(path)
        if name.startswith("fla_edu") and not f"{name}.".startswith(tuple(f"fla_edu.{part}." for part in parts))
    ]
    assert wrong == []


def holding(pattern, but=()):
    return [str(path) for path, text in SOURCES.items() if re.search(pattern, text) and path.parts[0] not in but]


def test_no_module_of_ours_is_named_by_a_string():
    assert holding(r"import_module|__import__|resolve_name", but=["integrations", "bench", "experiments"]) == []
    assert holding(r"""(import_module|__import__|resolve_name)\(f?["']fla_edu""") == []


def test_private_api_stays_in_the_runtime():
    assert holding(r"\b(torch|triton|tl)(\.\w+)*\._[A-Za-z]|\._version\b|triton\.runtime", but=["runtime"]) == []


def test_no_test_tools_and_no_anonymous_records():
    assert holding(r"unittest|\btl\.tuple\b") == []


def test_a_records_name_means_one_thing():
    """But for those that every family has."""
    texts = [text for path, text in SOURCES.items() if path.parts[0] == "ops"]
    names = collections.Counter(re.findall(r"(?m)^class (\w+)", "\n".join(texts)))
    usual = {"Inputs", "Options", "Saved", "Settings", "Prepared", "Known", "LoopInputs", "TokenInputs"}
    assert {name for name, count in names.items() if count > 1} <= usual


def test_each_variant_names_its_lesson_and_its_functions():
    lessons = {path.stem: path.read_text() for path in originals()}
    for variant in variants.ALL:
        assert variant.paper in lessons[variant.lesson]
        assert {variant.chunk, variant.decode} <= {*ops.__all__} or variant.transition is None
    declared = {variant.chunk for variant in variants.ALL} | {variant.decode for variant in variants.ALL}
    assert {getattr(ops, x).__name__ for x in ops.__all__ if x.startswith(("chunk_", "fused_recurrent_"))} <= declared


def test_lessons_list_whole_functions_or_steps():
    calls = [call for path in originals() for call in re.findall(r"teach\.source\((.*)\)", path.read_text())]
    assert len(calls) > 40 and [call for call in calls if not re.fullmatch(r"[\w.]+(, steps=\[[\d, ]+\])?", call)] == []


def test_the_edition_follows_the_code_and_not_its_comments(tmp_path, monkeypatch):
    def edition(source):
        (tmp_path / "ops").mkdir(exist_ok=True)
        (tmp_path / "ops" / "settings.py").write_text(source)
        return operator._digest_of_the_code.__wrapped__()

    monkeypatch.setattr(operator, "__file__", str(tmp_path / "runtime" / "operator.py"))
    assert edition('"""Old."""\nchunk = 64') == edition('"""New."""\n\nchunk = 64  # why') != edition("chunk = 32")
    assert str(ops.delta.api._operator.forward_operation._qualname) == "fla_edu::delta"
