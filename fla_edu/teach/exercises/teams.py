"""The exercises of lesson 20. Its small kernel adds up `k^T v` over the chunks of two `[T, 64]` tensors."""

from collections.abc import Iterator

import torch

from fla_edu.teach.exercises.case import Case, exercise
from fla_edu.teach.schematics.timelines import relay


def written(label: str, T: int, left_out: tuple[int, ...] | None = None) -> Case:
    """With `left_out`, the answer also gets a flag for each chunk, which is 0 for those."""
    k, v = torch.randn(2, T, 64).bfloat16()
    flags = torch.tensor([n not in (left_out or ()) for n in range(-(-T // 64))], dtype=torch.int32)
    counted = k.double() * flags.repeat_interleave(64)[:T, None]
    return Case(label, (k, v) if left_out is None else (k, v, flags), {"S": counted.T @ v.double()})


@exercise("20.1")
def a_ring() -> Iterator[Case]:
    yield written("one chunk", 64)
    yield written("two chunks, the second ragged", 100)
    yield written("seven chunks", 7 * 64)


@exercise("20.2")
def the_deadlock() -> Iterator[Case]:
    yield written("five chunks that all count", 5 * 64, ())
    yield written("five chunks, of which the second is left out", 5 * 64, (1,))
    yield written("six chunks, of which only the last counts", 6 * 64, (0, 1, 2, 3, 4))


@exercise("20.3")
def the_race() -> Iterator[Case]:
    yield written("two chunks", 2 * 64)
    yield written("five chunks", 5 * 64)


@exercise("20.4")
def the_period() -> Iterator[Case]:
    for times, stages in ((2, 5, 4), 3), ((2, 5, 4), 1), ((3, 5, 4), 2), ((1, 9, 2), 2), ((4, 4, 4, 4), 3):
        starts = relay(times, stages, 121)
        want = torch.tensor((starts[120][-1] - starts[60][-1]) / 60, dtype=torch.float64)
        yield Case(f"jobs of {times} and a ring of {stages}", (times, stages), {"the period": want}, kernel=False)
