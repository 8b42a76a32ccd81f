"""Which block a program of attention meets at a level.

A program owns `ROWS` tokens: one chunk, or in `hopper/` a pair. The two of a pair meet each other at level 0, where
only one of them takes part. At all other levels they are in the same block.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.path.call import PathPlan
from fla_edu.ops.path.chunks import Node, PathChunk, node


class Meeting(NamedTuple):
    works: tl.tensor  # whether the program has tokens of the wanted side, and they have a neighbour
    distance: tl.tensor  # from the program's first token to the neighbour's
    tokens: tl.tensor  # how many the neighbour has
    node: Node  # the neighbour's place in the tree


@triton.jit
def meeting(chunk: PathChunk, level: tl.tensor, RIGHT: tl.constexpr, plan: PathPlan) -> Meeting:
    """For a kernel that works on the `RIGHT` blocks, or else on the left ones."""
    size = 1 << level
    number = chunk.number + size % (plan.ROWS // plan.CHUNK) if RIGHT else chunk.number
    first = (number ^ size) & -size  # the neighbour's first chunk: flip that bit, and clear those below it
    distance = (first - chunk.number) * plan.CHUNK
    return Meeting(
        works=((first < number) == RIGHT) & (tl.maximum(first, number) < chunk.chunks),
        distance=distance,
        tokens=tl.minimum(size * plan.CHUNK, chunk.tokens - distance),
        node=node(chunk, first, size),
    )
