"""Per-channel decays inside a chunk, in Triton: `naive.levels`, with only as many as the gates need. Lesson 08.

The decay from token j to token i is `2 ** d[i] * 2 ** -d[j]`, where `d` counts the gates from any token that both agree
on. A level counts from the middle of each of its blocks. For a pair on the two sides of that middle, both factors are
at most 1. The other pairs of the block are left to finer levels, unless every `d` is within `REACH`: then nothing
overflows, and this level takes them all. A chunk of gentle gates needs only the top level.
"""


import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import Chunk, tile_at
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.channel.tables import UNIT
from fla_edu.ops.common.activation import activated, activated_backward
from fla_edu.ops.common.gates import FLOOR, LOG2_E
from fla_edu.ops.common.tiles import View, addresses, head_of, store_rows
from fla_edu.ops.engine.call import Plan

REACH = tl.constexpr(60.0)  # of the 127 powers of two on either side of 1; the rest are left for the inputs


@triton.jit
def top_level(plan: Plan) -> tl.constexpr:
    """The level whose one block is the chunk, of 64 or 32 tokens."""
    return 5 if plan.CHUNK == 64 else 4


@triton.jit
def stretched(g: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Gates in base 2 and times `UNIT`, for the tensor cores to add up."""
    g = g.to(tl.float32)
    return (tl.where(g < FLOOR, FLOOR, g) * (LOG2_E * UNIT)).to(DTYPE)


@triton.jit
def load_gates(x: Sides, at: Chunk, keys: tl.tensor, plan: Plan) -> tl.tensor:
    """A `[CHUNK, BK]` tile of `stretched` gates."""
    pointers, inside = tile_at(x.g.given, at, keys, plan.K)
    g = activated(x.g, tl.load(pointers, inside, other=0.0), inside, at.head, keys, plan.K)
    return stretched(g, x.tables.spans.dtype.element_ty)


@triton.jit
def store_raw_gradient(
    x: Sides, out: View, dparameters: tl.tensor, at: Chunk, keys: tl.tensor, dg: tl.tensor, plan: Plan
) -> None:
    """Store the gradient of raw gates, from that of the gates, and the chunk's share of `dparameters`.

    It ends a kernel. With `tile_at`, the compiler would keep the offsets of earlier tiles for it, and spill them.
    """
    pointers, inside = addresses(head_of(x.g.given, at.batch, at.head), at.rows, keys, plan.K)
    raw = tl.load(pointers, inside, other=0.0)
    draw = activated_backward(x.g, raw, dg, inside, at.head, keys, plan.K, dparameters, at.number)
    store_rows(head_of(out, at.batch, at.head), at.rows, keys, plan.K, draw)


@triton.jit
def is_reset(g: tl.tensor) -> tl.tensor:
    return g < (FLOOR + 1) * LOG2_E * UNIT


@triton.jit
def sums(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A span times some gates. Each sum is its own: a difference of two would lose small gates after a large one."""
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def factors(d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A token's factor as the later of a pair, and as the earlier. Both stay finite where the level masks them."""
    return tl.exp2(tl.minimum(d, REACH)), tl.exp2(tl.minimum(-d, REACH))
