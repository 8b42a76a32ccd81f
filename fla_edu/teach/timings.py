"""Plots of the stored benchmark results. On a GPU, the reader's own are measured and drawn beside them."""

from collections.abc import Mapping, Sequence

import torch
from matplotlib.figure import Figure

from fla_edu.bench import cases, results
from fla_edu.teach.basics import has_gpu
from fla_edu.teach.figures import COLOURS, Picture, canvas, finish

NAMES = {
    "fla_edu": "fla_edu",
    "fla-core": "fla-core",
    "floor": "roofline floor",
    "softmax": "softmax attention",
    "portable": "fla_edu, portable",
    "torch": "chunked PyTorch",
    "unsplit": "fla_edu, not split",
    "sharded": "as a middle rank",
}
RACERS = {
    "retention": {
        "scan": ("retention", "fla_edu"),
        "tiled quadratic": ("retention_parallel", "fla_edu"),
        "softmax attention": ("retention", "softmax"),
    },
    "based": {"with states": ("based", "fla_edu"), "tiled quadratic": ("based_parallel", "fla_edu")},
}
KEYS = {"forward_ms": "forward, ms", "train_ms": "forward and backward, ms", "peak_mib": "peak memory, MiB"}


def _words(value: float | None) -> str:
    return "not measured" if value is None else f"{value:.3g}"


def _heads(variant: str, shape: str) -> str:
    H, K, V = cases.shape_of(variant, shape)[2:5]
    return f"H = {H}, " + (f"K = V = {K}" if K == V else f"K = {K}, V = {V}") + ", bfloat16"


def _own(variant: str, shape: str, contender: str, key: str, peer: bool) -> float | None:
    """The reader's figure, or None if there is none to take."""
    from fla_edu.bench import floor, measure

    if contender == "floor":
        return floor.milliseconds(variant, shape, key == "train_ms", measure.ceilings())
    if peer and not cases.has_peer():
        raise ValueError("peer=True needs fla-core: install the `bench` extra")
    chosen = [case for case in cases.select([variant], [shape], peer) if case.contender == contender]
    try:
        return min((measure.figure(case, key) for case in chosen), default=None)
    except torch.OutOfMemoryError:
        return None


def bars(names: Sequence[str], series: Mapping[str, Sequence[float | None]], unit: str, title: str) -> Figure:
    """A group of bars for each name, with one bar from each series."""
    figure, (axes,) = canvas(7.5, 1.3 + 0.3 * len(names) * len(series))
    height = 0.8 / len(series)
    measured = [value for values in series.values() for value in values if value is not None]
    if max(measured, default=0) > 30 * min(measured, default=0):
        axes.set_xscale("log")
    for n, (label, values) in enumerate(series.items()):
        found = {place + (n + 0.5) * height - 0.4: value for place, value in enumerate(values) if value is not None}
        drawn = axes.barh(list(found), list(found.values()), height, color=COLOURS[n], label=label)
        axes.bar_label(drawn, fmt="%.3g", padding=3)
    for place in range(len(names)):
        if all(values[place] is None for values in series.values()):
            axes.text(0.01, place, "not measured", va="center", color="#555555", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(names)), names)
    axes.margins(x=0.1)
    axes.set(xlabel=unit, ylim=(len(names) - 0.4, -0.6))
    axes.set_title(title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure


def timings(
    variant: str, shape: str, contenders: Sequence[str] = ("fla_edu", "fla-core", "floor"), backward: bool = False,
    peer: bool = False,
) -> Picture:
    """A bar for each contender. `peer` also times fla-core on the reader's GPU, which compiles for minutes."""
    stored, key = results.load(), "train_ms" if backward else "forward_ms"
    known = [stored.best(variant, shape, contender, key) for contender in contenders]
    series: dict[str, Sequence[float | None]] = {stored.card: known}
    if has_gpu():
        yours = f"yours: {torch.cuda.get_device_name()}"
        series[yours] = [_own(variant, shape, contender, key, peer) for contender in contenders]

    B, T = cases.shape_of(variant, shape)[:2]
    sizes = f"B = {B}, T = {T}, {_heads(variant, shape)}"
    figure = bars([NAMES[contender] for contender in contenders], series, KEYS[key], f"{variant}: {sizes}")
    listed = ", ".join(f"{NAMES[c]} {_words(value)}" for c, value in zip(contenders, known, strict=True))
    return finish(figure, f"Bar chart for {variant} ({sizes}) on an {stored.card}; {KEYS[key]}: {listed}.")


def race(backward: bool = False, own: bool = True, family: str = "retention") -> Picture:
    """The linear and the quadratic kernels of a family on 32,768 tokens, in sequences of each length."""
    stored, key = results.load(), "train_ms" if backward else "forward_ms"
    shapes = sorted([*cases.RACE, "train", "long"], key=lambda shape: cases.SHAPES[shape].T)
    lengths = [cases.SHAPES[shape].T for shape in shapes]
    figure, (axes,) = canvas(7.5, 4.2)
    ends = []
    for colour, (name, (variant, contender)) in zip(COLOURS, RACERS[family].items(), strict=False):
        times = [stored.best(variant, shape, contender, key) for shape in shapes]
        points = {T: time for T, time in zip(lengths, times, strict=True) if time is not None}
        axes.plot(list(points), list(points.values()), "o-", color=colour, label=name, linewidth=2, markersize=5)
        ends.append(f"{name} {_words(times[lengths.index(4096)])} at T = 4096 and {_words(times[-1])} at the longest")
        if own and has_gpu():
            yours = [_own(variant, shape, contender, key, False) for shape in shapes]
            axes.plot(lengths, yours, "x:", color=colour, label=f"{name}, yours")
    axes.set(xscale="log", yscale="log", xlabel="sequence length T, with B x T = 32,768", ylabel=KEYS[key])
    axes.set_xticks(lengths, map(str, lengths))
    axes.set_title(f"{family} on an {stored.card}: {_heads(family, 'train')}", fontsize=11)
    axes.grid(color="#e4e4e4")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    alt = f"Time for 32,768 tokens as sequences grow from {lengths[0]} to {lengths[-1]} tokens, on an {stored.card}"
    return finish(figure, f"{alt}; {KEYS[key]}: {', '.join(ends)}.")


def overview(variants: Sequence[str], key: str) -> Picture:
    """The stored results on every main shape: ours, and the peer's and the floor where there are any."""
    stored = results.load()
    contenders = [c for c in ("fla-core", "fla_edu", "floor") if stored.best(variants[0], "train", c, key)]
    figure, panels = canvas(8, 2.3 * len(variants) + 0.4, len(variants), stacked=True)
    for axes, variant in zip(panels, variants, strict=True):
        for n, contender in enumerate(contenders):
            values = [stored.best(variant, shape, contender, key) for shape in cases.MAIN]
            width = 0.8 / len(contenders)
            found = {place + (n + 0.5) * width - 0.4: value for place, value in enumerate(values) if value is not None}
            drawn = axes.bar(list(found), list(found.values()), width, color=COLOURS[n], label=NAMES[contender])
            axes.bar_label(drawn, fmt="%.0f" if key == "peak_mib" else "%.2f", fontsize=8)
        axes.set_xticks(range(len(cases.MAIN)), cases.MAIN)
        axes.set_title(variant, fontsize=11)
        axes.set_ylabel(KEYS[key].replace(" and ", " and\n"))
        axes.margins(y=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return finish(figure, f"Bar chart of {', '.join(variants)} on five shapes: {KEYS[key]}.")
