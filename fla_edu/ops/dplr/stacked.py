"""Two tiles of a chunk as one of twice the rows: the readers `[q; a]`, the writers `[k; b]`, or what goes with them.

One product of two stacked tiles does the work of four. It also has the 64 rows that Hopper's fastest products need.
"""

import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import Chunk, tile_at
from fla_edu.ops.common.tiles import Rows, View
from fla_edu.ops.engine.call import Plan


@triton.jit
def with_rows(at: Chunk, t: tl.tensor, size: tl.tensor) -> Chunk:
    return Chunk(batch=at.batch, head=at.head, number=at.number, rows=Rows(start=at.rows.start, t=t, size=size))


@triton.jit
def stacked(at: Chunk, plan: Plan, AHEAD: tl.constexpr) -> Chunk:
    """The chunk's tokens twice over. If `AHEAD`, the lower half has those of `tokens.one_ahead`."""
    row = tl.arange(0, 2 * plan.CHUNK)
    return with_rows(at, (row + row // plan.CHUNK if AHEAD else row) % plan.CHUNK, at.rows.size)


@triton.jit
def is_upper(at: Chunk) -> tl.tensor:
    return tl.arange(0, at.rows.t.shape[0]) < at.rows.t.shape[0] // 2


@triton.jit
def load_stacked(upper: View, lower: View, at: Chunk, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """In their dtype if they have the same, and otherwise in float32."""
    above, inside = tile_at(upper, at, columns, WIDTH)
    below, up = tile_at(lower, at, columns, WIDTH)[0], is_upper(at)[:, None]
    if above.dtype == below.dtype:
        return tl.load(tl.where(up, above, below), inside, other=0.0)
    else:
        half = tl.load(above, inside & up, other=0.0).to(tl.float32)
        return half + tl.load(below, inside & ~up, other=0.0).to(tl.float32)


@triton.jit
def store_stacked(upper: View, lower: View, at: Chunk, columns: tl.tensor, WIDTH: tl.constexpr, x: tl.tensor) -> None:
    above, inside = tile_at(upper, at, columns, WIDTH)
    below, up = tile_at(lower, at, columns, WIDTH)[0], is_upper(at)[:, None]
    if above.dtype == below.dtype:
        tl.store(tl.where(up, above, below), x.to(above.dtype.element_ty), inside)
    else:
        tl.store(above, x.to(above.dtype.element_ty), inside & up)
        tl.store(below, x.to(below.dtype.element_ty), inside & ~up)


@triton.jit
def twice(xT: tl.tensor) -> tl.tensor:
    """A tile with a column for each token, for both halves."""
    return tl.reshape(tl.permute(tl.join(xT, xT), 0, 2, 1), xT.shape[0], 2 * xT.shape[1])


@triton.jit
def folded(xT: tl.tensor) -> tl.tensor:
    """The sum of the two halves' columns."""
    return tl.sum(tl.reshape(xT, xT.shape[0], 2, xT.shape[1] // 2), 1)
