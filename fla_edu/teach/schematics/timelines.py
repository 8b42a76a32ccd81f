"""What happens when: inside one program's loop, and over a whole grid. These are models, and not measurements."""

from collections.abc import Mapping, Sequence

from fla_edu.runtime.hardware import H100
from fla_edu.teach.figures import COLOURS, EMPTY, Picture, canvas, finish
from fla_edu.teach.schematics.sheet import ARITHMETIC, MEMORY, WIDTH, Sheet, pale, positive


def schedule(stages: int, chunks: int, load: int, compute: int) -> list[tuple[int, int]]:
    """When each chunk's load starts, and its arithmetic. A buffer is free once its last chunk has been used."""
    starts: list[tuple[int, int]] = []
    for n in range(chunks):
        asked = starts[n - stages][1] + compute if n >= stages else 0
        starts.append((asked, max(asked + load, starts[-1][1] + compute if n else 0)))
    return starts


def stages(counts: Sequence[int] = (1, 2, 3), chunks: int = 6, load: int = 2, compute: int = 1) -> Picture:
    """A loop with each of some numbers of stages. A load takes `load` ticks to arrive, and a turn `compute` ticks."""
    positive(stages=min(counts, default=0), chunks=chunks, load=load, compute=compute)
    plans = [schedule(count, chunks, load, compute) for count in counts]
    ends = [plan[-1][1] + compute for plan in plans]
    sheet, tick, y = Sheet(0.3 * sum(counts) + 0.85 * len(counts) + 0.2), (WIDTH - 1.05) / max(ends), 0.0
    for count, plan, end in zip(counts, plans, ends, strict=True):
        sheet.text(0, y + 0.15, f"{count} stage{'s' * (count > 1)}: {end} ticks", "left", weight="bold")
        for row, name in enumerate([*(f"buffer {n}" for n in range(count)), "arithmetic"]):
            sheet.text(0.95, y + 0.48 + 0.3 * row, name, "right")
            sheet.box(1.05, y + 0.35 + 0.3 * row, end * tick, 0.26, EMPTY, edge="none")
        for n, (asked, used) in enumerate(plan):
            words = f"load {n}" if load * tick > 0.55 else str(n)
            sheet.box(1.05 + asked * tick, y + 0.35 + 0.3 * (n % count), load * tick, 0.26, MEMORY, words, 10.5)
            sheet.box(1.05 + used * tick, y + 0.35 + 0.3 * count, compute * tick, 0.26, ARITHMETIC, str(n), 10.5)
        y += 0.3 * count + 0.85
    sheet.text(0.95, y + 0.05, "time", "right")
    sheet.arrow((1.05, y + 0.05), (WIDTH, y + 0.05))
    said = ", ".join(f"{end} ticks with {count}" for count, end in zip(counts, ends, strict=True))
    return finish(sheet.figure, f"Timelines of the loads and arithmetic of {chunks} chunks, by stages: {said}.")


def waves(launches: Mapping[str, tuple[int, int]], multiprocessors: int = H100.multiprocessors) -> Picture:
    """For each launch, given as its programs and how many fit on a multiprocessor: the places that each wave fills."""
    positive(launches=len(launches), multiprocessors=multiprocessors)
    counts = []
    for programs, fit in launches.values():
        positive(programs=programs, fit=fit)
        counts.append(-(-programs // (fit * multiprocessors)))
    height = 0.55 * sum(counts) + 0.45 * len(counts) + 0.5
    figure, panels = canvas(WIDTH, height, len(counts), stacked=True, sharex=True, height_ratios=counts)
    said = []
    for axes, count, (name, (programs, fit)) in zip(panels, counts, launches.items(), strict=True):
        for wave in range(count):
            left = programs - wave * fit * multiprocessors
            axes.barh(wave, multiprocessors, 0.8, color=EMPTY)
            for place in range(fit):
                filled = max(0, min(left - place * multiprocessors, multiprocessors))
                axes.barh(wave - 0.4 + 0.8 * place / fit, filled, 0.8 / fit, align="edge", color=COLOURS[0], ec="white")
        said.append(f"{name}: {programs / (count * fit * multiprocessors):.0%} of the places are used")
        axes.set_title(said[-1], fontsize=12, loc="left")
        axes.set_yticks(range(count), [f"wave {n + 1}" for n in range(count)], fontsize=11)
        axes.set(ylim=(count - 0.5, -0.5), xlim=(0, multiprocessors))
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("multiprocessor (blue: it has a program; grey: an empty place)", fontsize=11)
    return finish(figure, f"Waves of programs on {multiprocessors} multiprocessors. {'; '.join(said)}.")


def relay(times: Sequence[int], stages: int, chunks: int) -> list[list[int]]:
    """When each team starts on each chunk. The first needs a place in the ring, which the last one frees."""
    starts: list[list[int]] = []
    for n in range(chunks):
        ready, own = starts[n - stages][-1] + times[-1] if n >= stages else 0, []
        for job, time in enumerate(times):
            own.append(max(ready, starts[-1][job] + time if n else 0))
            ready = own[-1] + time
        starts.append(own)
    return starts


def teams(jobs: Mapping[str, int], counts: Sequence[int] = (1, 3), chunks: int = 5) -> Picture:
    """A row for each job, which takes so many ticks, with rings of each of some numbers of stages."""
    positive(jobs=len(jobs), ticks=min(jobs.values(), default=0), stages=min(counts, default=0), chunks=chunks)
    times = list(jobs.values())
    plans = [relay(times, count, chunks) for count in counts]
    ends = [plan[-1][-1] + times[-1] for plan in plans]
    sheet, tick, y = Sheet((0.3 * len(jobs) + 0.55) * len(counts) + 0.2), (WIDTH - 1.05) / max(ends), 0.0
    for count, plan, end in zip(counts, plans, ends, strict=True):
        sheet.text(0, y + 0.15, f"{count} stage{'s' * (count > 1)}: {end} ticks", "left", weight="bold")
        for row, (name, time) in enumerate(jobs.items()):
            sheet.text(0.95, y + 0.48 + 0.3 * row, name, "right")
            sheet.box(1.05, y + 0.35 + 0.3 * row, end * tick, 0.26, EMPTY, edge="none")
            for n, starts in enumerate(plan):
                colour = pale(COLOURS[n % count % len(COLOURS)])
                sheet.box(1.05 + starts[row] * tick, y + 0.35 + 0.3 * row, time * tick, 0.26, colour, str(n), 10.5)
        y += 0.3 * len(jobs) + 0.55
    sheet.text(0.95, y + 0.05, "time", "right")
    sheet.arrow((1.05, y + 0.05), (WIDTH, y + 0.05))
    said = ", ".join(f"{end} ticks with {count}" for count, end in zip(counts, ends, strict=True))
    return finish(sheet.figure, f"Timelines of {chunks} chunks through the jobs {', '.join(jobs)}, by stages: {said}.")
