"""The backward's `u`, `dv` and states in float16, as in `../units.py`. Here each token's `u` or `dv` has its own unit.

So a tiny `beta` costs `dv` no digits, and an interval may have several chunks. A scan stores its `units` as
`[B, T, H, 2]`: each token's, and that of the state with which it entered the token's chunk. Without them all are 1.
"""

import torch
import triton
import triton.language as tl

from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.products import dot, rounded, unit_for
from fla_edu.ops.common.tiles import Rows, View, head_of
from fla_edu.ops.engine.call import Call

OF_THE_TOKEN, OF_THE_STATE = tl.constexpr(0), tl.constexpr(1)


def empty_units(call: Call) -> View | None:
    return call.view(call.per_token(torch.float32, call.H, 2)) if call.working_dtype == torch.float16 else None


@triton.jit
def in_units(xT: tl.tensor, units: View, piece: Piece, head: tl.tensor, rows: Rows, WHICH: tl.constexpr) -> tl.tensor:
    """A tile of tokens or a state, as a scan stores it."""
    if units is not None:
        largest = tl.max(tl.abs(xT), 0) if WHICH == OF_THE_TOKEN else tl.max(tl.max(tl.abs(xT), 1))
        own, unit = head_of(units, piece.batch, head), unit_for(largest)
        tl.store(own.first + (rows.start + rows.t) * own.stride + WHICH, unit, rows.t < rows.size)
        xT *= 1 / unit
    return xT


@triton.jit
def units_of_tokens(units: View, batch: tl.tensor, head: tl.tensor, rows: Rows) -> tl.tensor:
    if units is None:
        return tl.full(rows.t.shape, 1.0, tl.float32)
    else:
        own = head_of(units, batch, head)
        return tl.load(own.first + (rows.start + rows.t) * own.stride + OF_THE_TOKEN, rows.t < rows.size, other=0.0)


@triton.jit
def unit_of_state(units: View, batch: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    if units is None:
        return 1.0
    else:
        own = head_of(units, batch, head)
        return tl.load(own.first + token * own.stride + OF_THE_STATE)


@triton.jit
def with_a_unit(x: tl.tensor, like: tl.tensor, PRECISION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`products.rounded`, and one unit for the whole tile."""
    if like.dtype == tl.float16:
        unit = unit_for(tl.max(tl.max(tl.abs(x), 1)))
        return (x * (1 / unit)).to(tl.float16), unit
    else:
        return rounded(x, like, PRECISION), 1.0


@triton.jit
def plus_product(x: tl.tensor, y: tl.tensor, total: tl.tensor, unit: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + x @ y`, for an `x` from `with_a_unit`."""
    return total + unit * tl.dot(x, y) if x.dtype == tl.float16 else dot(x, y, total, PRECISION)
