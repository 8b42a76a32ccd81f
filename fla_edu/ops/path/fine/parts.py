"""A float32 tile as two float16 parts, and products of those. For float32 inputs the first part is all."""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.path.units import matmul

RAISE = tl.constexpr(1024.0)  # keeps the rests of small rows within the range of float16


class Parts(NamedTuple):
    high: tl.tensor
    rest: tl.tensor  # what `high` lacks, times `RAISE`


@triton.jit
def rest_of(x: tl.tensor, high: tl.tensor) -> tl.tensor:
    return ((x - high.to(tl.float32)) * RAISE).to(high.dtype)


@triton.jit
def apart(x: tl.tensor, DTYPE: tl.constexpr) -> Parts:
    high = x.to(DTYPE)
    return Parts(high=high, rest=rest_of(x, high))


@triton.jit
def load_parts(high: tl.tensor, rest: tl.tensor) -> Parts:
    return Parts(high=tl.load(high), rest=tl.load(rest))


@triton.jit
def transposed(x: Parts) -> Parts:
    return Parts(high=tl.trans(x.high), rest=tl.trans(x.rest))


@triton.jit
def product(x: Parts, y: Parts) -> tl.tensor:
    """`x @ y`. The product of the two rests is too small to count."""
    if x.high.dtype == tl.float32:
        return matmul(x.high, y.high)
    else:
        return matmul(x.high, y.high, matmul(x.rest, y.high, matmul(x.high, y.rest)) * (1 / RAISE))
