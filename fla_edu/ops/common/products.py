"""One way to round and multiply, for kernels whose `plan` has a `PRECISION`."""

import triton
import triton.language as tl


@triton.jit
def rounded(x: tl.tensor, like: tl.tensor, plan: tl.tuple) -> tl.tensor:
    """Float32 `x` as the tensor cores will see it, in a call whose inputs have the dtype of `like`.

    States and scores can overflow float16. Beside float16 inputs they are TF32 instead: the same digits, with the range
    of float32.
    """
    if like.dtype == tl.bfloat16:
        return x.to(tl.bfloat16)
    elif plan.PRECISION == "tf32":  # the tensor cores would cut the digits off, which biases a long sum
        nearest = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        return tl.where(x == x, nearest, x)  # a NaN's carry would run into the sign
    else:
        return x


@triton.jit
def product(x: tl.tensor, y: tl.tensor, total: tl.tensor, plan: tl.tuple) -> tl.tensor:
    """`total + x @ y` for a computed, float32 `x`, and a `y` that came from memory."""
    return dot(rounded(x, y, plan), y, total, plan)


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, total: tl.tensor, plan: tl.tuple) -> tl.tensor:
    """`total + x @ y` for tiles that need no more rounding. A float16 input may meet a float32 result."""
    if x.dtype != y.dtype:
        x, y = x.to(tl.float32), y.to(tl.float32)
    return tl.dot(x, y, total, input_precision=plan.PRECISION)


@triton.jit
def precisely(x: tl.tensor, y: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x @ y`, with twice the usual digits of the float32 `x`."""
    if y.dtype == tl.bfloat16:
        high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
        return tl.dot((x - high).to(y.dtype), y, tl.dot(high.to(y.dtype), y, total))
    else:
        return tl.dot(x, y, total, input_precision="tf32x3")
