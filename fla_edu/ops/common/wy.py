"""The WY inverse, in Triton: `X = (I + A)^-1` for a strictly lower triangular tile `A`, and products with it.

Nothing here knows where `A` came from. An inverse is float16 or float32, never bfloat16: when keys are nearly parallel
its rounding errors add up, and three more bits make the output about eight times as accurate. The entries of `A` must
fit that dtype's range. Lesson 06.
"""

import triton
import triton.language as tl

from fla_edu.ops.common.products import unit_for

SMALLEST_BETA = tl.constexpr(2.0**-60)


@triton.jit
def invert(A: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`delta/naive.inverse`: block doubling, two products for each level. `A` is float32, and the result is `DTYPE`."""
    t = tl.arange(0, A.shape[0])
    apart = t[:, None] ^ t[None, :]  # its highest bit is the level at which i and j first share a block
    X = tl.where(apart == 0, 1.0, tl.where(apart == 1, -A, 0.0)).to(DTYPE)  # blocks of 2 need no product
    minus_A = (-A).to(DTYPE)
    for level in tl.static_range(1, 7):
        if 1 << level < A.shape[0]:
            between = tl.dot(tl.dot(X, minus_A, input_precision="tf32x3").to(DTYPE), X, input_precision="tf32x3")
            X = tl.where(apart >> level == 1, between.to(DTYPE), X)
    return X


@triton.jit
def solve(x: tl.tensor, X: tl.tensor) -> tl.tensor:
    """`x @ X` for a float32 `x` of any magnitude: each of its rows is scaled into the range of float16, and back."""
    if X.dtype == tl.float16:
        unit = unit_for(tl.max(tl.abs(x), 1))[:, None]
        return unit * tl.dot((x * (1 / unit)).to(tl.float16), X)
    else:
        return tl.dot(x, X, input_precision="tf32x3")


@triton.jit
def nonzero(beta: tl.tensor) -> tl.tensor:
    """The backward finds `dbeta` from `dv`, dividing by `beta`. So it raises the tiniest to `SMALLEST_BETA`."""
    return tl.where(tl.abs(beta) < SMALLEST_BETA, SMALLEST_BETA, beta)
