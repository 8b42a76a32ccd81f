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
from fla_edu.ops.common.products import inverse, unit_for
from fla_edu.ops.common.tiles import Buffer, View, load_tokens
from fla_edu.ops.path.call import PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, load_chunk, rows_of
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.spans import OF_K, OF_Q, load_span

SMALLEST_UNIT = tl.constexpr(2.0**-50)  # so that a product of two is not 0
TOP = tl.constexpr(64.0)  # a factor can take 90 times a key's largest entry from it, and that must fit too
LIFT = tl.constexpr(14)  # the softmax's weights are times 2^LIFT, or the small ones would be lost in float16
LOWER = tl.constexpr(2.0**-LIFT.value)  # undoes that
LEAST_GRADIENT = tl.constexpr(1e-20)  # a tile of gradients below it gets no smaller unit
WEAK, WEAKEST = tl.constexpr(2.0**-10), tl.constexpr(2.0**-21)  # see `balanced`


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


class Factors(NamedTuple):
    """A number for each of a chunk's Householder factors, in float32."""

    unit: tl.tensor  # of `w`, which it leaves at most about 1 long
    balance: tl.tensor  # the part of `unit` that is there because the factor is weak: nearly always 1
    beta: tl.tensor  # times `unit^2`, and raised if it was too weak
    share: tl.tensor  # the part of `beta` that is real: nearly always 1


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
    q = power_below(load_span(saved.spans, chunk.stream, OF_Q).largest) * (1 / TOP)
    k = power_below(load_span(saved.spans, leader, OF_K).largest) * (1 / TOP)
    return Units(q=q, k=k, score=q * k * scale * LOG2_E)


@triton.jit
def in_unit(x: tl.tensor, unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return (x.to(tl.float32) * (1 / unit)).to(DTYPE)


@triton.jit
def scaled_to_fit(
    x: tl.tensor, DTYPE: tl.constexpr, LEAST: tl.constexpr = LEAST_GRADIENT
) -> tuple[tl.tensor, tl.tensor]:
    """A float32 tile as digits in `DTYPE`, and their unit."""
    unit = 1.0 if DTYPE == tl.float32 else unit_for(tl.max(tl.abs(x)), LEAST)
    return in_unit(x, unit, DTYPE), unit


@triton.jit
def balanced(largest: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr) -> Factors:
    """The unit is from the `largest` entry of a `w`. Its length is a sum, and usually 1, right on a power of two.

    `beta * w` would underflow for a `WEAK` factor, so `w` gives it some of its size. Below `WEAKEST` that is not
    enough, and `beta` is raised to there: a chunk of such factors moves a vector about as far as rounding it does.
    Thousands would add up, so `P` takes only the real `share`. So does `dw`, which is in proportion to `beta`.
    """
    unit = tl.where(largest > 0, 4 * power_below(largest), 1.0)
    beta *= unit * unit
    raised = (tl.abs(beta) < WEAKEST) & (beta != 0) & (DTYPE == tl.float16)
    balance = tl.where(tl.abs(beta) < WEAK, 1024.0, 1.0)
    return Factors(
        unit=unit * balance,
        balance=balance,
        beta=tl.where(raised, WEAKEST, beta) * balance * balance,
        share=tl.where(raised, beta * (1 / WEAKEST), 1.0),
    )


@triton.jit
def load_factors(
    w_in: View, betas: View, chunk: PathChunk, DTYPE: tl.constexpr, plan: PathPlan
) -> tuple[tl.tensor, Factors]:
    """A chunk of `w` in its units, in float32, and what goes with it."""
    w = load_chunk(w_in, chunk, plan.K, plan.BK, plan).to(tl.float32)
    factors = balanced(tl.max(tl.abs(w), 1), load_tokens(betas, chunk.batch, chunk.head, rows_of(chunk, plan)), DTYPE)
    return w * inverse(factors.unit)[:, None], factors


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
