"""Working in float16: units for its range, and sums of two tiles where its digits are too few.

A *unit* is a power of two that a tile has been divided by. `q` and `k` have one for each sequence and head, which
leaves their largest entry between 1 and 2. Householder matrices lengthen no vector, so nothing that is carried through
them can overflow.

A unit that several kernels work out comes from a largest entry, and never from a sum. They must find the very same
one, and the last bit of a sum depends on its order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.gates import LOG2_E
from fla_edu.ops.common.products import unit_for
from fla_edu.ops.common.tiles import Buffer, View, load_tokens
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, load_chunk, own_chunk, rows_of
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.settings import STREAMING
from fla_edu.runtime.replay import recorded

SMALLEST_UNIT = tl.constexpr(2.0**-50)  # so that a product of two is not 0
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


@triton.jit(do_not_specialize=VARYING)
def path_measure_kernel(
    first: View, second: View, largest: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, BY_CHANNEL: tl.constexpr,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`largest = max |x|`, over the finite entries of a sequence and head, for `x = first` and for `x = second`.

    The grid is (head, chunk), and a program owns one. A maximum is the same in any order of atomics. `second` has the
    heads of `k`, and is left to the first head of each group. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    for n in tl.static_range(2):
        if chunk.exists & (n * chunk.head % plan.GROUP == 0):
            x = tl.abs(load_chunk(second if n else first, chunk, WIDTH, TILE, plan).to(tl.float32))
            bits = tl.where(x < float("inf"), x, 0.0).to(tl.int32, bitcast=True)  # ordered as the floats are
            own = 2 * chunk.stream + n
            if BY_CHANNEL:
                tl.atomic_max(largest + own * TILE + tl.arange(0, TILE), tl.max(bits, 0), sem="relaxed")
            else:
                tl.atomic_max(largest + own, tl.max(bits), sem="relaxed")


@recorded
def _integer_zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.int32)


def new_largest(call: PathCall, channels: int = 1) -> Tensor:
    return _integer_zeros(call.like, call.chunks.N * call.H * 2 * channels)


def measure(call: PathCall, first: View, second: View, *, width: int, padded: int, by_channel: bool = False) -> Tensor:
    """The bits of the largest entries: `[N, H, 2]` for `q` and `k`, or `[N, H, 2, padded]` for `do` and `v`."""
    largest = new_largest(call, padded if by_channel else 1)
    call.launch(path_measure_kernel, STREAMING, first, second, largest, width, padded, by_channel)
    return largest


@triton.jit
def power_below(x: tl.tensor) -> tl.tensor:
    """The power of two at or below `x`: its exponent's bits alone."""
    return tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), SMALLEST_UNIT)


@triton.jit
def measured(chunk: PathChunk, plan: PathPlan) -> tuple[tl.tensor, tl.tensor]:
    """Which of its results `measure` has for a chunk's two tensors."""
    leader = chunk.stream - chunk.head % plan.GROUP
    return 2 * chunk.stream, 2 * leader + 1


@triton.jit
def units_of(saved: Saved, chunk: PathChunk, scale: tl.tensor, plan: PathPlan) -> Units:
    of_q, of_k = measured(chunk, plan)
    q, k = power_below(tl.load(saved.largest + of_q)), power_below(tl.load(saved.largest + of_k))
    return Units(q=q, k=k, score=q * k * scale * LOG2_E)


@triton.jit
def find_ds_unit(largest: tl.tensor, chunk: PathChunk, plan: PathPlan) -> tl.tensor:
    """A bound on `|do . (v - o)| / 2`. It goes by channel, as one that is large in `v` is often small in `do`."""
    of_do, of_v = measured(chunk, plan)
    channels = largest + tl.arange(0, plan.BV)
    do = tl.load(channels + of_do * plan.BV).to(tl.float32, bitcast=True)
    v = tl.load(channels + of_v * plan.BV).to(tl.float32, bitcast=True)
    return 32768 * unit_for(tl.sum(do * v), SMALLEST_UNIT * SMALLEST_UNIT)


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
