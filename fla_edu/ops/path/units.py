"""Working in float16: units for its range, and sums of two tiles where its digits are too few.

A *unit* is a power of two that a tile has been divided by. `q` and `k` have one for each sequence and head, which
leaves their largest entry between 64 and 128. Householder matrices lengthen no vector, so nothing that is carried
through them can overflow. A row keeps enough digits down to `2^-23` of that entry. `measuring.py` finds it.

A unit that several kernels work out comes from a largest entry, and never from a sum. They must find the very same
one, and the last bit of a sum depends on its order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.gates import LOG2_E
from fla_edu.ops.common.products import unit_for
from fla_edu.ops.common.tiles import Buffer, View, load_tokens
from fla_edu.ops.path.call import PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, load_chunk, rows_of
from fla_edu.ops.path.records import Saved

SMALLEST_UNIT = tl.constexpr(2.0**-50)  # so that a product of two is not 0
TOP = tl.constexpr(64.0)  # a factor can take 90 times a key's largest entry from it, and that must fit too
LIFT = tl.constexpr(14)  # the softmax's weights are times 2^LIFT, or the small ones would be lost in float16
LOWER = tl.constexpr(2.0**-LIFT.value)  # undoes that


class Units(NamedTuple):
    q: tl.tensor
    k: tl.tensor
    score: tl.tensor  # from a product of a query and a key, in their units, to a score in base 2


class Scaled(NamedTuple):
    """A tile for each chunk and head, each with a unit of its own: it stands for `units * digits`.

    This is for the running `dq`, `dk` and `dP`, which have no bound to take a unit from. In float32 they would need a
    fifth to a third more memory, and more products.
    """

    digits: Buffer
    units: Buffer


def empty_scaled(call: PathCall, rows: int, depth: int = 1) -> Scaled:
    """Room for tiles of `[rows, BK]`, at `depth` levels."""
    return Scaled(digits=call.per_chunk(depth * rows * call.BK, call.working_dtype), units=call.per_chunk(depth))


@triton.jit
def power_below(x: tl.tensor) -> tl.tensor:
    """The power of two at or below `x`: its exponent's bits alone."""
    return tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), SMALLEST_UNIT)


@triton.jit
def units_of(saved: Saved, chunk: PathChunk, scale: tl.tensor, plan: PathPlan) -> Units:
    leader = chunk.stream - chunk.head % plan.GROUP
    q = power_below(tl.load(saved.sizes + 4 * chunk.stream)) * (1 / TOP)
    k = power_below(tl.load(saved.sizes + 4 * leader + 1)) * (1 / TOP)
    return Units(q=q, k=k, score=q * k * scale * LOG2_E)


@triton.jit
def in_unit(x: tl.tensor, unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (x.to(tl.float32) * (1 / unit)).to(DTYPE)


@triton.jit
def scaled_to_fit(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A float32 tile as the digits and the unit of a `Scaled`."""
    unit = unit_for(tl.max(tl.abs(x)), 1e-20)
    return in_unit(x, unit, DTYPE), unit


@triton.jit
def unit_of_direction(largest: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """From the largest entry of a `w`. Its length is a sum, and is usually 1, which lies right on a power of two."""
    unit = tl.where(largest > 0, 4 * power_below(largest), 1.0)
    return tl.where(tl.abs(beta) * unit * unit < 2.0**-10, 64 * unit, unit)  # or `beta * w` would underflow in float16


@triton.jit
def load_factors(w: View, beta: View, chunk: PathChunk, plan: PathPlan) -> tuple[tl.tensor, ...]:
    """`w / unit`, `beta * unit^2` and `unit`, in float32: the same factors, with a `w` that is at most about 1 long."""
    x = load_chunk(w, chunk, plan.K, plan.BK, plan).to(tl.float32)
    strength = load_tokens(beta, chunk.batch, chunk.head, rows_of(chunk, plan))
    unit = unit_of_direction(tl.max(tl.abs(x), 1), strength)
    return x * (1 / unit)[:, None], strength * unit * unit, unit


@triton.jit
def matmul(x: tl.tensor, y: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + x @ y`, with `x` rounded to the dtype of `y`, where `products.dot` would widen both instead."""
    return tl.dot(x.to(y.dtype), y, total, input_precision="tf32x3")


@triton.jit
def rounded_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A float32 tile with only the digits of `DTYPE`. This is faster than converting there and back."""
    if DTYPE == tl.float32:
        return x
    else:
        large = x * (1 << 23 - DTYPE.fp_mantissa_width)  # a sum with it has no room for the last digits of `x`
        return (x + large) - large


@triton.jit
def split(x: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile in `DTYPE`, and what that has lost."""
    high = x if x.dtype == DTYPE else rounded_to(x, DTYPE)
    return high.to(DTYPE), (x - high).to(DTYPE)


@triton.jit
def fine_matmul(x: tl.tensor, y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x @ y` with the digits of float32. A float32 tile goes through float16 tensor cores as two summands."""
    total = tl.zeros((x.shape[0], y.shape[1]), tl.float32)
    x_high, x_rest = split(x, DTYPE)
    y_high, y_rest = split(y, DTYPE)
    if x.dtype != DTYPE:
        total = matmul(x_rest, y_high, total)
    if y.dtype != DTYPE:
        total = matmul(x_high, y_rest, total)
    return matmul(x_high, y_high, total)
