"""Which tokens a program owns. Lesson 12.

The time axis is cut at every sequence boundary, and at every multiple of `length` (into *segments*). A *piece* is
what one sequence and one segment have in common. Going along a packed row, each piece starts either a new sequence or
a new segment, so piece number `slot` has `sequence + segment == slot`:

    sequence   0 0 0 0 0 0 1 1 1 1 1 1 1 1 2 2
    segment    0 0 0 0 1 1 1 1 2 2 2 2 3 3 3 3
    slot       0 0 0 0 1 1 2 2 3 3 3 3 4 4 5 5

The host therefore knows how many pieces there are without reading `cu_seqlens`, and each program finds its own.
A kernel that wants a chunk or an interval for each program asks for segments of that length.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common import offsets
from fla_edu.ops.common.sizes import cdiv, larger, sequences
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty, recorded

BAD_OFFSETS = tl.constexpr(offsets.BAD_OFFSETS)
ASSERTING = {"debug": True, "sanitize_overflow": False}  # Triton leaves out assertions unless it is debugging


class Layout(NamedTuple):
    """The arguments of `locate`. A kernel takes them one by one, as Triton would specialise on a tuple's integers."""

    cu_seqlens: Tensor | None
    T: int
    N: int  # sequences
    segments: int  # per batch row
    length: int  # of a segment

    @property
    def slots(self) -> int:
        return self.N * self.segments if self.cu_seqlens is None else self.N + self.segments - 1

    @property
    def row(self) -> tuple[Tensor | None, int, int, int]:
        """All but the `length`, which many kernels have compiled in."""
        return self.cu_seqlens, self.T, self.N, self.segments


VARYING = ("T", "N", "segments", "length", "H")  # for `do_not_specialize`: a new size must not compile a new kernel


def divide(x: Tensor, cu_seqlens: Tensor | None, length: int) -> Layout:
    """The pieces of `x`, which is `[B, T, ...]`, for segments of `length` tokens."""
    T = x.shape[1]
    return Layout(
        cu_seqlens=cu_seqlens, T=T, N=sequences(x, cu_seqlens), segments=larger(1, cdiv(T, length)), length=length
    )


class Piece(NamedTuple):
    exists: tl.tensor  # some slots hold only padding
    batch: tl.tensor
    sequence: tl.tensor
    start: tl.tensor  # the piece's tokens are start <= t < end
    end: tl.tensor
    sequence_start: tl.tensor
    sequence_end: tl.tensor
    opens: tl.tensor  # the first piece of its sequence
    closes: tl.tensor  # the last
    cut: tl.tensor  # the cuts between segments are numbered over all batch rows. This one follows the piece


@triton.jit
def offset(cu_seqlens: tl.tensor, n: tl.tensor, T: tl.tensor) -> tl.tensor:
    """`cu_seqlens[n]`, clamped: the host has not seen it, and a wrong one must not lead out of bounds."""
    return tl.minimum(tl.maximum(tl.load(cu_seqlens + n), 0), T).to(T.dtype)


@triton.jit
def whole_sequence(sequence: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its batch row, its first token, and the one after its last."""
    if cu_seqlens is None:
        return sequence, T * 0, T
    else:
        return sequence * 0, offset(cu_seqlens, sequence, T), offset(cu_seqlens, sequence + 1, T)


@triton.jit
def locate(
    slot: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor
) -> Piece:
    """The `Piece` in a slot."""
    if cu_seqlens is None:
        batch, sequence, segment = slot // segments, slot // segments, slot % segments
        start, end = T * 0, T
    else:
        # Bisect for the last sequence whose first slot is at most `slot`.
        sequence, above = tl.maximum(slot - segments + 1, 0), tl.minimum(slot + 1, N)
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = middle + tl.minimum(offset(cu_seqlens, middle, T) // length, segments - 1) <= slot
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
        batch, segment = slot * 0, slot - sequence
        start = offset(cu_seqlens, sequence, T)
        end = tl.maximum(offset(cu_seqlens, sequence + 1, T), start)
    first, last = tl.minimum(start // length, segments - 1), tl.minimum(end // length, segments - 1)
    return Piece(
        exists=(first <= segment) & (segment <= last),
        batch=batch,
        sequence=sequence.to(tl.int64),
        start=tl.maximum(start, segment * length),
        end=tl.minimum(end, segment * length + length),
        sequence_start=start,
        sequence_end=end,
        opens=segment == first,
        closes=segment == last,
        cut=batch.to(tl.int64) * (segments - 1) + segment,
    )


@triton.jit(do_not_specialize=["T", "N", "width"])
def zero_padding_kernel(
    x: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, width: tl.tensor, ROWS: tl.constexpr
) -> None:
    """Zero the rows of a `[T, width]` result that no sequence owns. One program looks at `ROWS` rows.

    Every packed call launches this first, so it also checks the offsets, of which each program takes a share.
    """
    first = tl.program_id(0) * ROWS
    for share in range(first, N, tl.num_programs(0) * ROWS):
        n = tl.minimum(share + tl.arange(0, ROWS), N - 1)
        before, after = tl.load(cu_seqlens + n), tl.load(cu_seqlens + n + 1)
        tl.device_assert(((n > 0) | (before == 0)) & (before <= after) & (after <= T), BAD_OFFSETS)
    end = offset(cu_seqlens, N, T)
    if first + ROWS > end:
        rows = first.to(tl.int64) + tl.arange(0, ROWS)[:, None]
        padding = (end <= rows) & (rows < T)
        for column in range(0, width, 128):
            columns = column + tl.arange(0, 128)[None, :]
            tl.store(x + rows * width + columns, 0.0, padding & (columns < width))


def zero_padding(x: Tensor, cu_seqlens: Tensor) -> None:
    """In place, for a contiguous `[1, T, ...]`."""
    T, N, width = x.shape[1], cu_seqlens.shape[0] - 1, math.prod(x.shape[2:])
    launch(zero_padding_kernel, cdiv(T, 64), x.device, x, cu_seqlens, T, N, width, 64, **ASSERTING)


def new_output(like: Tensor, shape: tuple[int, ...], dtype: Any, cu_seqlens: Tensor | None) -> Tensor:
    """An empty `[B, T, ...]` result, except that the rows which no program will write are zero."""
    x = empty(like, shape, dtype)
    if cu_seqlens is not None:
        zero_padding(x, cu_seqlens)
    return x


@recorded
def add_partials(x: Tensor, heads: int, dtype: Any) -> Tensor:
    """Programs that share a result each write a head of their own. Add those up, in a fixed order: no atomics."""
    return x if x.shape[2] == heads else x.unflatten(2, (heads, -1)).sum(3).to(dtype)
