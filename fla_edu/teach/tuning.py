"""The stored profiles of a kernel's versions, as tables and as a chart."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from fla_edu.bench import profiles
from fla_edu.bench.profiles import Version
from fla_edu.bench.results import Row
from fla_edu.teach.basics import has_gpu
from fla_edu.teach.figures import COLOURS, Picture, finish
from fla_edu.teach.timings import bars

NO_FIT = "does not fit"

# What a profile says of a version's longest kernel.
LINES: dict[str, Callable[[Row], str]] = {
    "time, us": lambda k: f"{k['ns'] / 1e3:.0f}",
    "GPU memory busy, %": lambda k: f"{k['memory_busy']:.0f}",
    "shared memory and L1 busy, %": lambda k: f"{k['shared_busy']:.0f}",
    "tensor cores busy, %": lambda k: f"{k['tensor_busy']:.0f}",
    "instructions, millions": lambda k: f"{k['instructions'] / 1e6:.0f}",
    "  of them spills": lambda k: f"{(k['spill_loads'] + k['spill_stores']) / 1e6:.1f}",
    "registers of a thread": lambda k: f"{k['registers']:.0f}",
    "shared memory, KiB": lambda k: f"{k['shared'] / 1024:.0f}",
    "programs on a multiprocessor": lambda k: f"{min(k['fit_by_registers'], k['fit_by_shared']):.0f}",
}


def _stored(versions: Mapping[str, Version], path: Path | str, backward: bool) -> tuple[str, list[Row]]:
    """The card, and a row for each version."""
    content = profiles.load(Path(path))
    rows = content["rows"]
    if missing := [version.name for version in versions.values() if version.name not in rows]:
        raise ValueError(f"{Path(path).name} has no profile of {missing[0]}; make one with {profiles.__name__}")
    chosen = [rows[version.name] for version in versions.values()]
    if backward and (untimed := [row["name"] for row in chosen if not row.keys() & {"train_ms", "failed"}]):
        raise ValueError(f"{Path(path).name} has only the forward of {untimed[0]}; give its Version backward=True")
    return content["card"], chosen


def _column(row: Row, backward: bool) -> list[str]:
    if "failed" in row:
        return ["no fit", "", "", "", *[""] * len(LINES)]
    time, kernels = (row["train_ms"], row["train_kernels"]) if backward else (row["forward_ms"], row["kernels"])
    if not kernels:  # it was only timed
        return [f"{1e3 * time:.0f}", "", "", "", *[""] * len(LINES)]
    longest, moved = max(kernels, key=lambda k: k["ns"]), sum(k["read"] + k["written"] for k in kernels)
    return [f"{1e3 * time:.0f}", str(len(kernels)), f"{moved / 1e6:.0f}", "", *(f(longest) for f in LINES.values())]


def profile(versions: Mapping[str, Version], path: Path | str = profiles.STORED, *, backward: bool = False) -> None:
    """Print a column for each version's forward, or both its passes: all the kernels together, and then the longest."""
    _, rows = _stored(versions, path, backward)
    titles = ["", "both passes, us" if backward else "forward, us", "kernels", "bytes moved, MB", "the longest kernel:"]
    columns = [[label, *_column(row, backward)] for label, row in zip(versions, rows, strict=True)]
    width = max(6, *map(len, versions)) + 2
    for title, *cells in zip([*titles, *(f"  {title}" for title in LINES)], *columns, strict=True):
        print(f"{title:31}{''.join(cell.rjust(width) for cell in cells)}".rstrip())


def _yours(version: Version, backward: bool) -> float | None:
    from triton.errors import TritonError

    try:
        return 1e3 * profiles.milliseconds(version.train() if backward else version.forward())
    except (TritonError, torch.OutOfMemoryError):
        return None


def tuning(
    versions: Mapping[str, Version], floor: float, path: Path | str = profiles.STORED, *, backward: bool = False,
    package: Version | None = None,
) -> Picture:
    """A bar for each version, for the `package`'s operator, and for a `floor` in milliseconds.

    The times are those of the forward, or with `backward` of both passes. On a GPU, the reader's are drawn too.
    """
    shown = {**versions, "the package": package} if package else versions
    card, rows = _stored(shown, path, backward)
    key, unit = ("train_ms", "forward and backward") if backward else ("forward_ms", "forward")
    names, known = [*shown, "roofline floor"], [*(1e3 * row[key] if key in row else None for row in rows), 1e3 * floor]
    series: dict[str, Sequence[float | None]] = {card: known}
    if has_gpu():
        series[f"yours: {torch.cuda.get_device_name()}"] = [*(_yours(v, backward) for v in shown.values()), None]
    sizes = "B = {}, T = {}, H = {}, K = {}, V = {}".format(*next(iter(shown.values())).shape)
    figure = bars(names, series, f"{unit}, microseconds", f"{sizes}, bfloat16")
    axes = figure.axes[0]
    for text in axes.texts:
        words = text.get_text()
        text.set_text(NO_FIT if words == "not measured" else f"{float(words):,g}")
    for bar in axes.patches[: sum(value is not None for value in known)][-2 if package else -1 :]:  # those to aim for
        bar.set_facecolor(COLOURS[-1])
    listed = ", ".join(f"{name} {_figure(value)}" for name, value in zip(names, known, strict=True))
    what = f"{unit}, " * backward
    return finish(figure, f"Bar chart of a kernel's versions ({sizes}) on an {card}; {what}microseconds: {listed}.")


def _figure(value: float | None) -> str:
    return NO_FIT if value is None else f"{value:.3g}"
