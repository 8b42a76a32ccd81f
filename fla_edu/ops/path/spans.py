"""The largest and the smallest row of a tensor, in each sequence and head. A row's *size* is `max |x|`.

The programs meet in an atomic maximum, which is the same in any order. It takes integers, and those are ordered as the
positive floats with the same bits. The smallest row is kept as its distance below infinity, so both start from 0.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.products import finite
from fla_edu.ops.path.call import PathCall
from fla_edu.runtime.replay import recorded

INFINITY = tl.constexpr(0x7F800000)  # its bits
PLACES = tl.constexpr(6)  # in a buffer, for each sequence and head
OF_Q, OF_K, OF_Q_SQUARES, OF_K_SQUARES, OF_OWN_SCORES, OF_FINE = map(tl.constexpr, range(6))  # the forward's
OF_DO, OF_DS, OF_W, OF_DQ, OF_DK, OF_DBETA = map(tl.constexpr, range(6))  # the backward's


class Span(NamedTuple):
    largest: tl.tensor
    smallest: tl.tensor  # of those that are not 0


@recorded
def integer_zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.int32)


def new_spans(call: PathCall) -> Tensor:
    return integer_zeros(call.like, call.chunks.N * call.H * PLACES.value * 2)


@triton.jit
def place(spans: tl.tensor, stream: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """The pointer to a span's largest row. Its smallest comes next."""
    return spans + 2 * (PLACES * stream + OF)


@triton.jit
def widen(span: tl.tensor, x: tl.tensor) -> None:
    """Takes the rows of a tile into a span."""
    bits = tl.max(finite(x.to(tl.float32)), 1).to(tl.int32, bitcast=True)
    tl.atomic_max(span, tl.max(bits, 0), sem="relaxed")
    tl.atomic_max(span + 1, tl.max(tl.where(bits > 0, INFINITY - bits, 0), 0), sem="relaxed")


@triton.jit
def load_span(spans: tl.tensor, stream: tl.tensor, OF: tl.constexpr) -> Span:
    span = place(spans, stream, OF)
    return Span(
        largest=tl.load(span).to(tl.float32, bitcast=True),
        smallest=(INFINITY - tl.load(span + 1)).to(tl.float32, bitcast=True),
    )
