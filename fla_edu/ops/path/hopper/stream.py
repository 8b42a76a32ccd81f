"""The chunks that a program meets, one after another, on their way through a ring of two in shared memory.

One is read while the next arrives. More room was no faster, as two or three programs share a multiprocessor.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.common.tiles import Buffer, Head, View, head_of
from fla_edu.ops.engine.hopper.copies import are_aligned, land, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, stage_of, tiles, vectors
from fla_edu.ops.path.call import PathPlan
from fla_edu.ops.path.chunks import PathChunk
from fla_edu.ops.path.tree import carried_row
from fla_edu.runtime.gluon import Shared, async_load, barrier, gl, jit


class Stream(NamedTuple):
    """Its `n`th chunk has the number `first + step * n`."""

    first: tl.tensor
    step: tl.tensor
    count: tl.tensor
    own: tl.tensor  # the number of the program's chunk that meets them all
    bottom: tl.tensor
    vectors: Buffer  # the carried keys or queries
    given: Head  # `v` or `do`
    gates: Buffer
    means: Buffer  # those of queries, and None with keys


class Ring(NamedTuple):
    vectors: Shared
    given: Shared
    gates: Shared
    means: Shared


def can_be_copied(*views: View) -> bool:
    """Whether the compiler sees that rows are aligned. Of a stride that is not compiled in, it sees a factor of 16."""
    return are_aligned(*views) and not any(isinstance(x.time, int) and x.time % 16 for x in views)


@jit
def new_ring(DTYPE: gl.constexpr, plan: PathPlan) -> Ring:
    return Ring(
        vectors=tiles(2, CHUNK, plan.BK, gl.float16), given=tiles(2, CHUNK, plan.BV, DTYPE),
        gates=vectors(2, CHUNK), means=vectors(2, CHUNK),
    )


@jit
def fetch(
    tile: Shared, first: tl.tensor, stride: tl.tensor, rows: tl.tensor, WIDTH: gl.constexpr,
    ALIGNED: gl.constexpr = True, skipped: tl.tensor = None,
) -> None:
    """Begin to copy so many `rows` into a tile, but for some `skipped` at the start. The rest of it becomes zeros.

    A thread's rows are a fixed distance apart. Added last, that distance becomes part of the instruction.
    """
    LAYOUT: gl.constexpr = whole_rows(tile.shape[1], gl.num_warps())
    APART: gl.constexpr = 256 * gl.num_warps() // tile.shape[1]
    t = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    own, later = t & (APART - 1), t & -APART
    pointers, inside = first + (own * stride + columns) + later * stride, (later < rows - own) & (columns < WIDTH)
    if skipped is not None:
        inside &= t >= skipped
    if ALIGNED:
        async_load(tile, pointers, inside)
    else:
        tile.store(gl.load(pointers, inside, other=0.0))


@jit
def own_values(x: View, chunk: PathChunk, ALIGNED: gl.constexpr, plan: PathPlan) -> Shared:
    """Begin to copy the program's rows of `v` or `do`."""
    head, tile = head_of(x, chunk.batch, chunk.head), tiles(1, plan.ROWS, plan.BV, x.data.dtype.element_ty).index(0)
    fetch(tile, head.first + chunk.start * head.stride, head.stride, chunk.tokens, plan.V, ALIGNED)
    return tile


@jit
def request(ring: Ring, stream: Stream, n: tl.tensor, chunk: PathChunk, ALIGNED: gl.constexpr, plan: PathPlan) -> None:
    """Begin to copy the stream's `n`th chunk, if it has that many."""
    if n < stream.count:
        number = stream.first + stream.step * n
        # Two chunks meet at the level of the highest bit in which their numbers differ: a float's exponent.
        depth = ((number ^ stream.own).to(gl.float32).to(gl.int32, bitcast=True) >> 23) - 127 - stream.bottom
        distance = (number - chunk.number) * CHUNK
        row = carried_row(chunk, depth, stream.means is None, plan) + distance
        fetch(stage_of(ring.vectors, n), stream.vectors + row * plan.BK, plan.BK, CHUNK, plan.BK)
        given = stream.given
        tokens = CHUNK if stream.means is None else chunk.tokens - distance  # a left block's chunks are whole
        first = given.first + (chunk.start + distance) * given.stride
        fetch(stage_of(ring.given, n), first, given.stride, tokens, plan.V, ALIGNED)
        t = gl.arange(0, CHUNK, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        async_load(stage_of(ring.gates, n), stream.gates + carried_row(chunk, depth, False, plan) + distance + t, None)
        if stream.means is not None:
            async_load(stage_of(ring.means, n), stream.means + chunk.index * CHUNK + distance + t, None)


@jit
def arrive() -> None:
    """Wait for the copies, and for the other warps. The tensor cores may then read the tiles."""
    land()
    barrier()


@jit
def along_rows(numbers: Shared, n: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """A number for each token of the `n`th chunk, as `[1, CHUNK]`."""
    return stage_of(numbers, n).load(gl.SliceLayout(0, LAYOUT))[None, :]
