"""The documentation's examples run, and the README's figures are the stored ones."""

import re
from pathlib import Path

import pytest
from support import torchrun

from fla_edu.bench import cases, results

ROOT = Path(__file__).parents[1]
EXAMPLES = [
    pytest.param(block, id=path.name)
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if path.name != "debugging.md"  # its blocks make one script, which test_teach_compiler.py runs
    for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
]


@pytest.mark.parametrize("example", EXAMPLES)
def test_example(example, tmp_path, monkeypatch):
    example += "\nassert (o if 'o' in globals() else losses).isfinite().all()"
    if example.startswith("# torchrun"):
        (tmp_path / "example.py").write_text(f"{example}\nimport os\nos._exit(0)")  # see `leave_the_ranks`
        torchrun(2, tmp_path / "example.py")
    else:
        monkeypatch.chdir(tmp_path)  # it may write files
        exec(example, {})


TITLES = {"retention": "retention", "simple_gla": "simple GLA", "based": "Based"}
TITLES |= {"delta": "delta rule", "gated_delta": "gated delta rule"}
TITLES |= {"gla": "GLA", "kda": "KDA", "oja": "gated Oja rule", "path": "PaTH"}
TITLES |= {"dplr": "DPLR (RWKV-7)", "gdn2": "Gated DeltaNet-2", "comba": "Comba"}
LAYERS = {"Gated DeltaNet": "gated_delta", "KDA": "kda", "DeltaNet": "delta", "GLA": "gla", "RetNet": "retention"}
LAYERS |= {"linear attention": "linear", "Based": "based", "PaTH": "path"}


def times_and_memory(variant, shape):
    best = results.load().best
    return [best(variant, shape, who, key) for key in ("train_ms", "peak_mib") for who in ("fla_edu", "fla-core")]


def test_headline_layers():
    pattern = r"^\| ([\w ]+) \| (batch|packed) \| (.*) \|$"
    rows = re.findall(pattern, (ROOT / "README.md").read_text(), re.MULTILINE)
    assert {title for title, *_ in rows} == {*LAYERS}
    for title, kind, cells in rows:
        place = f"{LAYERS[title]}_layer", kind.replace("packed", "documents")
        ours, peer, our_memory, its_memory = times_and_memory(*place)
        assert cells == f"{ours:.2f} | {peer:.2f} | {peer / ours:.2f}x | {our_memory / its_memory:.0%}"


@pytest.mark.parametrize("variant", TITLES)
def test_headline_figures(variant):
    ours, peer, our_memory, its_memory = times_and_memory(variant, "train")
    long, its_long, *_ = times_and_memory(variant, "long")
    portable = results.load().best(variant, "train", "portable", "train_ms")
    cells = [TITLES[variant], f"{ours:.2f}", f"{peer:.2f}", f"{peer / ours:.1f}x", f"{our_memory / its_memory:.0%}"]
    cells += [f"{its_long / long:.1f}x" if long else "", f"{peer / portable:.1f}x" if portable else ""]
    assert f"| {' | '.join(cells)} |" in (ROOT / "README.md").read_text()


RIVALS = {"flash-qla": "FlashQLA", "flashinfer-python": "FlashInfer", "nvidia-cudnn-frontend": "cuDNN"}


@pytest.mark.parametrize(
    ("title", "variant", "shape"),
    [
        ("gated delta rule", "gated_delta", "train"),
        ("gated delta rule", "gated_delta", "long"),
        ("the same, Qwen's call", "gated_delta_l2", "qwen"),
        ("KDA", "kda", "train"),
        ("KDA, GLM's gate", "kda", "bounded"),
        ("KDA, GLM's gate", "kda", "bounded_long"),
    ],
)
def test_headline_figures_of_hoppers_kernels(title, variant, shape):
    best, (B, T, *_) = results.load().best, cases.shape_of(variant, shape)

    def times(who):
        return " / ".join(f"{ms:.2f}" for key in ("forward_ms", "train_ms") if (ms := best(variant, shape, who, key)))

    rivals = "; ".join(f"{name} {times(who)}" for who, name in RIVALS.items() if times(who))
    row = f"| {title} | {B} x {T:,} | {times('fla_edu')} | {times('fla-core')} | {rivals} |"
    assert row in (ROOT / "README.md").read_text()


def test_headline_decoding_and_training():
    stored, text = results.load(), " ".join((ROOT / "README.md").read_text().split())
    steps = [row for row in stored.rows if row["contender"] == "fla_edu" and row["shape"] in cases.DECODE]
    speed_up = min(filter(None, (stored.speed_up(row, "forward_ms") for row in steps if row["shape"] == "decode1")))
    share = min(
        stored.best(row["variant"], "decode256", "floor", "forward_ms") / row["forward_ms"]
        for row in steps
        if row["shape"] == "decode256"
    )
    rate, size = (stored.best("gated_delta_model", "step", "compiled", key) for key in ("tokens_per_s", "parameters"))
    assert f"at least {int(10 * speed_up) / 10}x as fast" in text and f"at least {int(100 * share)}% of" in text
    assert f"{size / 1e6:.0f} million parameters trains on {round(rate, -3):,.0f} tokens" in text


def test_headline_figure_for_large_scores():
    ours, peer, *_ = times_and_memory("path", "sharp")
    assert f"takes {ours:.2f} ms, and is {peer / ours:.1f}x as fast" in (ROOT / "README.md").read_text()
