"""Which block a program of attention meets at a level, and how it reads and writes its own rows.

A program owns `ROWS` tokens: one chunk, or a pair. The two of a pair meet each other at level 0, where only one of them
takes part. At all other levels they are in the same block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import Rows
from fla_edu.ops.path.call import PathPlan
from fla_edu.ops.path.chunks import Node, PathChunk, node, tile


class Meeting(NamedTuple):
    works: tl.tensor  # whether the program has tokens of the wanted side, and they have a neighbour
    part: tl.tensor  # [ROWS]: which of its rows those are
    distance: tl.tensor  # from the program's first token to the neighbour's
    tokens: tl.tensor  # how many the neighbour has
    node: Node  # the neighbour's place in the tree


@triton.jit
def own_rows(chunk: PathChunk, plan: PathPlan) -> tuple[Rows, tl.tensor]:
    """The program's rows in the inputs, and which of them the buffers have."""
    t = tl.arange(0, plan.ROWS)
    return Rows(start=chunk.start, t=t, size=chunk.tokens), t < (chunk.chunks - chunk.number) * plan.CHUNK


@triton.jit
def meeting(chunk: PathChunk, level: tl.tensor, RIGHT: tl.constexpr, plan: PathPlan) -> Meeting:
    """For a kernel that works on the `RIGHT` blocks, or else on the left ones."""
    size = 1 << level
    number = chunk.number + size % (plan.ROWS // plan.CHUNK) if RIGHT else chunk.number
    first = (number ^ size) & -size  # the neighbour's first chunk: flip that bit, and clear those below it
    numbers = chunk.number + tl.arange(0, plan.ROWS) // plan.CHUNK
    distance = (first - chunk.number) * plan.CHUNK
    return Meeting(
        works=((first < number) == RIGHT) & (tl.maximum(first, number) < chunk.chunks),
        part=((numbers & size != 0) == RIGHT) & (numbers < chunk.chunks),
        distance=distance,
        tokens=tl.minimum(size * plan.CHUNK, chunk.tokens - distance),
        node=node(chunk, first, size),
    )


@triton.jit
def either(m: Meeting, x: tl.tensor, otherwise: tl.tensor, plan: PathPlan) -> tl.tensor:
    """`x` in the rows that take part."""
    if plan.ROWS == plan.CHUNK:
        return x
    else:
        return tl.where(m.part[:, None] if len(x.shape) == 2 else m.part, x, otherwise)


@triton.jit
def load_own(buffer: tl.tensor, row: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The `wanted` ones of the program's rows, which start at `row` in a buffer of tiles."""
    return tl.load(tile(buffer, row, wanted.shape[0], WIDTH), wanted[:, None], other=0.0)


@triton.jit
def load_own_numbers(buffer: tl.tensor, row: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The same in a buffer that has a number for each token."""
    return tl.load(buffer + row + tl.arange(0, wanted.shape[0]), wanted, other=0.0)


@triton.jit
def store_own(buffer: tl.tensor, row: tl.tensor, wanted: tl.tensor, x: tl.tensor) -> None:
    """Into a buffer of either kind."""
    if len(x.shape) == 2:
        tl.store(tile(buffer, row, x.shape[0], x.shape[1]), x, wanted[:, None])
    else:
        tl.store(buffer + row + tl.arange(0, x.shape[0]), x, wanted)
