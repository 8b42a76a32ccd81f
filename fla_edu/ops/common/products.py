"""Products on the tensor cores, and how their operands are rounded.

`PRECISION` is how `tl.dot` treats float32 tiles: "tf32" takes one product, and "tf32x3" three, for float32's digits.
"""

import triton
import triton.language as tl


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + x @ y` for tiles that need no more rounding. A float16 input may meet a float32 result."""
    if x.dtype != y.dtype:
        x, y = x.to(tl.float32), y.to(tl.float32)
    return tl.dot(x, y, total, input_precision=PRECISION)


@triton.jit
def rounded(x: tl.tensor, like: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Float32 `x` as the tensor cores will see it, in a call whose inputs have the dtype of `like`.

    States and scores can overflow float16. Beside float16 inputs they are TF32 instead: the same digits, with the range
    of float32.
    """
    if like.dtype == tl.bfloat16:
        return x.to(tl.bfloat16)
    elif PRECISION == "tf32":  # the tensor cores would cut the digits off, which biases a long sum
        nearest = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(x == x, nearest, x)  # a NaN's carry would run into the sign
    else:
        return x


@triton.jit
def product(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + x @ y` for a computed, float32 `x`, and a `y` that came from memory."""
    return dot(rounded(x, y, PRECISION), y, total, PRECISION)


@triton.jit
def precisely(x: tl.tensor, y: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x @ y`, with twice the usual digits of the float32 `x`."""
    if y.dtype == tl.bfloat16:
        high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        return tl.dot((x - high).to(y.dtype), y, tl.dot(high.to(y.dtype), y, total))
    else:
        return tl.dot(x, y, total, input_precision="tf32x3")


@triton.jit
def float16_unit(largest: tl.tensor) -> tl.tensor:
    """A power of two that, divided out, leaves `largest` between 16,384 and 32,768. float16 ends at 65,504."""
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 16384)


@triton.jit
def unit_for(largest: tl.tensor, LEAST: tl.constexpr = 1e-30) -> tl.tensor:
    """The same for entries that may all be 0."""
    return float16_unit(tl.maximum(largest, LEAST))


@triton.jit
def inverse(unit: tl.tensor) -> tl.tensor:
    """`1 / unit`, by negating its exponent: one instruction, where a division takes several."""
    return (0x7F000000 - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """`|x|`, or 0 if it is not finite: a token with an infinity must not spoil the unit of those before it."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def attend(
    scores: tl.tensor, v: tl.tensor, o: tl.tensor, PRECISION: tl.constexpr, TWICE: tl.constexpr = False
) -> tl.tensor:
    """`o + scores @ v`, for float32 scores, which as products of two inputs may be out of their range.

    `TWICE` is as in `read_state`.
    """
    if v.dtype == tl.float16:
        unit = unit_for(tl.max(tl.abs(scores), 1), 1e-3)[:, None]
        scores, o = scores * (1 / unit), o * (1 / unit)
    if TWICE:
        o = tl.dot((scores - scores.to(v.dtype).to(tl.float32)).to(v.dtype), v, o)
    o = tl.dot(scores.to(v.dtype), v, o, input_precision=PRECISION)
    return unit * o if v.dtype == tl.float16 else o


@triton.jit
def read_state(x: tl.tensor, state: tl.tensor, PRECISION: tl.constexpr, TWICE: tl.constexpr) -> tl.tensor:
    """`x @ state`, for an input tile `x` and a float32 state. The tensor cores want the state in the dtype of `x`.

    With `TWICE`, what that rounding lost goes through a second product, which doubles the digits.
    """
    if x.dtype == tl.float16:
        unit = unit_for(tl.max(tl.abs(state)))
        state *= 1 / unit
    rounded = state.to(x.dtype)
    product = tl.dot(x, rounded, input_precision=PRECISION)
    if TWICE and x.dtype != tl.float32:
        product = tl.dot(x, (state - rounded.to(tl.float32)).to(x.dtype), product)
    if x.dtype == tl.float16:
        product *= unit
    return product


@triton.jit
def weigh(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Each row of `x` times its weight, rounded back to the dtype of `x` for the tensor cores."""
    return (x.to(tl.float32) * weights[:, None]).to(x.dtype)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The digits of a float32 that bfloat16 has, and the rest."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high, x - high
