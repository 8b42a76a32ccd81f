"""Where a training step's time goes: the bytes and FLOPs of each operation, counted without running it."""

import collections
import datetime
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity

from fla_edu import files
from fla_edu.bench import results
from fla_edu.runtime.observer import ELSEWHERE, Operation, observing
from fla_edu.teach.basics import has_gpu
from fla_edu.teach.figures import COLOURS, Picture, canvas, finish
from fla_edu.teach.tables import table

Step = Callable[[], object]
Setup = Callable[[str], Step]  # makes the tensors on a device, and returns the step
PRODUCTS = "mm", "addmm", "bmm", "baddbmm"


class Entry(NamedTuple):
    part: str
    backward: bool
    name: str
    bytes: int
    flops: int
    milliseconds: float  # the floor on an H100


def _size(x: Tensor) -> int:
    """An entry that a broadcast repeats is read once."""
    return x.element_size() * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride or not n)


def _entry(operation: Operation, ceilings: dict[str, float]) -> Entry:
    name, inputs = operation.name, {id(x): x for x in operation.inputs}.values()
    moved = sum(map(_size, [*inputs, *operation.results]))
    flops = 2 * operation.results[0].numel() * operation.inputs[-1].shape[-2] if name in PRODUCTS else 0
    seconds = max(moved / ceilings["bytes_per_s"], flops / ceilings["flops_per_s"])
    return Entry(operation.part, operation.backward, name, moved, flops, 1e3 * seconds)


def _totals(entries: Iterable[Entry]) -> list[str]:
    chosen = list(entries)
    moved, flops = sum(x.bytes for x in chosen), sum(x.flops for x in chosen)
    floor = sum(x.milliseconds for x in chosen)
    return [str(len(chosen)), f"{moved / 1e6:,.0f}", f"{flops / 1e9:,.0f}" if flops else "", f"{floor:.2f}"]


@dataclass(repr=False)
class Ledger:
    """A step's operations, in order. It shows a row for each part."""

    entries: list[Entry]
    kept: dict[str, int]  # bytes that wait for the backward, under the first part that saves them
    setup: Setup

    @property
    def milliseconds(self) -> dict[str, float]:
        """Each part's floor."""
        parts = dict.fromkeys(x.part for x in self.entries)
        return {part: sum(x.milliseconds for x in self.entries if x.part == part) for part in parts}

    def show(self, part: str, backward: bool = False) -> None:
        """Print the operations of one part, in one direction."""
        if part not in self.milliseconds:
            raise ValueError(f"there is no part {part!r}; expected one of {', '.join(self.milliseconds)}")
        chosen = [(x.name, x.bytes) for x in self.entries if (x.part, x.backward) == (part, backward)]
        rows = [*chosen, ("all", sum(moved for _, moved in chosen))]
        print(table([["operation", "MB"], *([name, f"{moved / 1e6:,.0f}"] for name, moved in rows)]))

    def __repr__(self) -> str:
        rows = [
            [part, *_totals(x for x in self.entries if x.part == part), f"{self.kept.get(part, 0) / 1e6:,.0f}"]
            for part in self.milliseconds
        ]
        total = ["all", *_totals(self.entries), f"{sum(self.kept.values()) / 1e6:,.0f}"]
        return table([["", "operations", "MB", "GFLOP", "floor, ms", "kept, MB"], *rows, total])


def ledger(setup: Setup) -> Ledger:
    """Count the step that `setup("meta")` returns, in parts: its blocks of `torch.profiler.record_function`.

    An operation reads each input and writes each result once. So does a Triton kernel with the tensors that it is
    given, and an operator of the package, whose inner buffers are not seen. Only PyTorch's matrix products have FLOPs.
    """
    step, ceilings = setup("meta"), results.load().ceilings
    with observing() as seen:
        step()
    if any(x.ndim and not x.is_meta for operation in seen.operations for x in operation.inputs):
        raise ValueError('setup("meta") made a tensor on another device; expected all on the one that it is given')
    buffers: dict[Any, str] = {}
    for part, x in seen.saved:
        buffers.setdefault(x.untyped_storage(), part)
    kept: collections.Counter[str] = collections.Counter()
    for buffer, part in buffers.items():
        kept[part] += buffer.nbytes()
    return Ledger([_entry(x, ceilings) for x in seen.operations if x.inputs or x.results], dict(kept), setup)


def profiled(step: Step, parts: Iterable[str], device: str) -> dict[str, float]:
    """Each part's milliseconds in PyTorch's profiler, which gives a backward the number of its forward."""
    on_gpu = device == "cuda"
    for _ in range(3):
        step()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        step()
        if on_gpu:
            torch.cuda.synchronize()
    times = dict.fromkeys([*parts, ELSEWHERE], 0.0)
    owners: dict[int, str] = {}
    hosts = [event for event in profile.events() if event.device_type.name == "CPU"]
    for event in sorted(hosts, key=lambda event: event.time_range.start):
        chain = [event]
        while chain[-1].cpu_parent is not None:
            chain.append(chain[-1].cpu_parent)
        if chain[-1].name.startswith("autograd::engine"):
            part = owners.get(chain[-1].sequence_nr, ELSEWHERE)
        else:
            part = owners[event.sequence_nr] = next((x.name for x in chain if x.name in times), ELSEWHERE)
        times[part] += (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3
    return times


def _yours(counted: Ledger) -> dict[str, float]:
    try:
        return profiled(counted.setup("cuda"), counted.milliseconds, "cuda")
    except torch.OutOfMemoryError:
        return {}


def time_ledgers(steps: Mapping[str, Ledger], path: Path | str) -> None:
    """Profile each step on the GPU, and write a new file that `ledgers` can draw on any machine."""
    files.check_new(Path(path))
    if not has_gpu():
        raise ValueError("there is no GPU that runs the kernels; expected one to profile on")
    rows = [{"name": name, "parts": profiled(x.setup("cuda"), x.milliseconds, "cuda")} for name, x in steps.items()]
    run = {"format": 1, "card": torch.cuda.get_device_name(), "date": datetime.date.today().isoformat()}
    content = run | {"versions": results.versions("torch", "triton"), "rows": rows}
    files.write_new(Path(path), results.dumps(content).encode())


def _timed(steps: Iterable[str], path: Path) -> tuple[str, dict[str, dict[str, float]]]:
    """The card, and the milliseconds of each step's parts."""
    from fla_edu.bench import formats

    try:
        content = formats.read(path, formats.TimedParts, 1)
        rows = {row["name"]: row["parts"] for row in content["rows"]}
        if missing := [name for name in steps if name not in rows]:
            raise ValueError(f"it has no step named {missing[0]!r}")
    except ValueError as error:
        raise ValueError(f"{path} is not a profile of these steps: {error}") from error
    return content["card"], {name: rows[name] for name in steps}


def ledgers(
    steps: Mapping[str, Ledger], measured: Mapping[str, float] | None = None, profile: Path | str | None = None
) -> Picture:
    """A bar for each step, of its parts' floors, or of their `measured` milliseconds where those are known.

    Under each come its stored `profile`, from `time_ledgers`, and on a GPU the reader's own.
    """
    card, profiles = _timed(steps, Path(profile)) if profile else ("", {})
    stored: dict[str, dict[str, float]] = {}
    bars: dict[str, dict[str, float]] = {}
    for name, counted in steps.items():
        stored[f"{name}, counted"] = counted.milliseconds | dict(measured or {})
        if profiles:
            stored[f"{name}, timed"] = profiles[name]
        bars |= stored
        if has_gpu():
            bars[f"{name}, yours"] = _yours(counted)
    parts = list(dict.fromkeys(part for times in bars.values() for part, time in times.items() if time))
    figure, (axes,) = canvas(6.4, 1.9 + 0.55 * len(bars))
    ends = torch.zeros(len(bars))
    for n, part in enumerate(parts):
        widths = torch.tensor([times.get(part, 0.0) for times in bars.values()])
        colour = COLOURS[n % len(COLOURS)]
        drawn = axes.barh(list(bars), widths, 0.65, ends.clone(), color=colour, edgecolor="white", label=part)
        ends += widths
    axes.bar_label(drawn, [f"{end:.1f}" if end else "out of memory" for end in ends.tolist()], padding=3)
    axes.set(xlabel="forward and backward, ms", xlim=(0, 1.1 * ends.max().item()), ylim=(len(bars) - 0.5, -0.5))
    title = "Counted: floors on an H100" + (f", with the {' and '.join(measured)} as measured" if measured else "")
    title += f".\nTimed: {card}" if card else ""
    axes.set_title(title, fontsize=11, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    said = (f"{name}: {', '.join(f'{part} {ms:.2f}' for part, ms in times.items())}." for name, times in stored.items())
    return finish(figure, f"Stacked bars of each part's milliseconds. {' '.join(title.split())}. {' '.join(said)}")
