"""Two tiles of a chunk as one of twice the rows: the readers `[q; a]`, the writers `[k; b]`, or what goes with them.

One product of two stacked tiles does the work of four. It also has the 64 rows that Hopper's fastest products need.

The readers' lower half is `naive.ahead`: its row i is token `i + 1`. The last row, which that leaves free, is token 0.
"""

import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import Chunk, tile_at
from fla_edu.ops.channel.tables import SIZE, Tables
from fla_edu.ops.common.tiles import Rows, View
from fla_edu.ops.dplr.units import narrowed
from fla_edu.ops.engine.call import Plan


@triton.jit
def stacked(at: Chunk, plan: Plan, AHEAD: tl.constexpr) -> Chunk:
    """The chunk's tokens twice over: for the readers if `AHEAD`, and otherwise for the writers."""
    row = tl.arange(0, 2 * plan.CHUNK)
    rows = Rows(start=at.rows.start, t=(row + row // plan.CHUNK if AHEAD else row) % plan.CHUNK, size=at.rows.size)
    return Chunk(batch=at.batch, head=at.head, number=at.number, rows=rows)


@triton.jit
def is_upper(plan: Plan) -> tl.tensor:
    return tl.arange(0, 2 * plan.CHUNK) < plan.CHUNK


@triton.jit
def is_first_a(plan: Plan) -> tl.tensor:
    """That reader has no pairs and no decay, as it reads the entering state as it is."""
    return tl.arange(0, 2 * plan.CHUNK) == 2 * plan.CHUNK - 1


@triton.jit
def load_stacked(upper: View, lower: View, at: Chunk, columns: tl.tensor, WIDTH: tl.constexpr, plan: Plan) -> tl.tensor:
    """In their dtype if they have the same, and otherwise in float32."""
    above, inside = tile_at(upper, at, columns, WIDTH)
    below, up = tile_at(lower, at, columns, WIDTH)[0], is_upper(plan)[:, None]
    if above.dtype == below.dtype:
        return tl.load(tl.where(up, above, below), inside, other=0.0)
    else:
        half = tl.load(above, inside & up, other=0.0).to(tl.float32)
        return half + tl.load(below, inside & ~up, other=0.0).to(tl.float32)


@triton.jit
def store_stacked(upper: View, lower: View, at: Chunk, keys: tl.tensor, x: tl.tensor, plan: Plan) -> None:
    above, inside = tile_at(upper, at, keys, plan.K)
    below, up = tile_at(lower, at, keys, plan.K)[0], is_upper(plan)[:, None]
    if above.dtype == below.dtype:
        tl.store(tl.where(up, above, below), x.to(above.dtype.element_ty), inside)
    else:
        tl.store(above, x.to(above.dtype.element_ty), inside & up)
        tl.store(below, x.to(below.dtype.element_ty), inside & ~up)


@triton.jit
def store_decayed(
    upper: tl.tensor, lower: tl.tensor, at: Chunk, keys: tl.tensor, WIDTH: tl.constexpr, x: tl.tensor, plan: Plan
) -> None:
    """To two of the tiles that `chunks.decayed` points at."""
    tiles = tl.where(is_upper(plan)[:, None], upper, lower) + at.number * (plan.CHUNK * WIDTH)
    x = narrowed(x, tl.zeros((1,), upper.dtype.element_ty), plan.PRECISION)
    tl.store(tiles + (at.rows.t[:, None] * WIDTH + keys[None, :]), x)


@triton.jit
def spans(which: tl.tensor, tables: Tables, plan: Plan) -> tl.tensor:
    """`tables.span_of`, for both halves."""
    i, j = tl.arange(0, 2 * plan.CHUNK) % plan.CHUNK, tl.arange(0, plan.CHUNK)
    return tl.load(tables.spans + which * (SIZE * SIZE) + (i[:, None] * SIZE + j[None, :]))


@triton.jit
def pairs(level: tl.tensor, is_finest: tl.tensor, plan: Plan) -> tl.tensor:
    """`tables.taken`, for all four quarters."""
    t = tl.arange(0, 2 * plan.CHUNK) % plan.CHUNK
    i, j = t[:, None], t[None, :]
    return (i >> (level + 1) << (level + 1) <= j) & (j < tl.where(is_finest, i, i >> level << level))


@triton.jit
def twice(xT: tl.tensor) -> tl.tensor:
    """A tile with a column for each token, for both halves."""
    return tl.reshape(tl.permute(tl.join(xT, xT), 0, 2, 1), xT.shape[0], 2 * xT.shape[1])


@triton.jit
def folded(xT: tl.tensor) -> tl.tensor:
    """The sum of the two halves' columns."""
    return tl.sum(tl.reshape(xT, xT.shape[0], 2, xT.shape[1] // 2), 1)
