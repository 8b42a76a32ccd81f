"""The passes that find the units of each sequence and head: of `q` and `k` before the forward, and of `ds`.

The programs meet in an atomic maximum, which is the same in any order. It takes integers, and those are ordered as the
positive floats with the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.products import finite, unit_for
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import View
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import chunk_row, chunk_tile, load_chunk, own_chunk
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.settings import STREAMING
from fla_edu.ops.path.units import SMALLEST_UNIT
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty, recorded

INFINITY = tl.constexpr(0x7F800000)  # its bits
WIDEST_SPREAD, HARMLESS_SCORE = tl.constexpr(2.0**22), tl.constexpr(2.0**12)
MOST_SLACK = tl.constexpr(2.0**14)  # of the bound on `ds`
STREAMS_AT_A_TIME = tl.constexpr(128)


@recorded
def _integer_zeros(like: Tensor, size: int) -> Tensor:
    return like.new_zeros(size, dtype=torch.int32)


@triton.jit(do_not_specialize=VARYING)
def path_measure_kernel(
    q: View, k: View, sizes: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """A row's *size* is `max |x|`. This finds the largest of `q` and of `k`, and the smallest that are not 0.

    The grid is (head, chunk), and a program owns one. `k` is left to the first head of each group. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    for n in tl.static_range(2):
        if chunk.exists & (n * chunk.head % plan.GROUP == 0):
            x = load_chunk(k if n else q, chunk, plan.K, plan.BK, plan).to(tl.float32)
            bits, own = tl.max(finite(x), 1).to(tl.int32, bitcast=True), sizes + 4 * chunk.stream + n
            tl.atomic_max(own, tl.max(bits, 0), sem="relaxed")
            tl.atomic_max(own + 2, tl.max(tl.where(bits > 0, -bits + INFINITY, 0), 0), sem="relaxed")


@triton.jit
def largest_and_uneven(sizes: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    largest = tl.load(sizes, exists, 0).to(tl.float32, bitcast=True)
    smallest = (-tl.load(sizes + 2, exists, 0) + INFINITY).to(tl.float32, bitcast=True)
    return largest, largest > smallest * WIDEST_SPREAD


@triton.jit(do_not_specialize=["streams"])
def path_refuse_kernel(sizes: tl.tensor, scale: tl.tensor, streams: tl.tensor, GROUP: tl.constexpr) -> None:
    """Makes the unit of `q` infinite, and so every result NaN, where float16 would lose a row that matters.

    A row that far below the largest does not matter if the largest make a `HARMLESS_SCORE`: its own are below 0.001.
    The grid is (sequence, head), and a program owns `STREAMS_AT_A_TIME`. Lesson 10.
    """
    stream = tl.program_id(0).to(tl.int64) * STREAMS_AT_A_TIME + tl.arange(0, STREAMS_AT_A_TIME)
    q, uneven_q = largest_and_uneven(sizes + 4 * stream, stream < streams)
    k, uneven_k = largest_and_uneven(sizes + 4 * (stream - stream % GROUP) + 1, stream < streams)
    tl.store(sizes + 4 * stream, INFINITY, (uneven_q | uneven_k) & (q * k * tl.abs(scale) > HARMLESS_SCORE))


def new_sizes(call: PathCall) -> Tensor:
    return _integer_zeros(call.like, call.chunks.N * call.H * 4)


def measure(call: PathCall, q: View, k: View, scale: float) -> Tensor:
    sizes, streams = new_sizes(call), call.chunks.N * call.H
    call.launch(path_measure_kernel, STREAMING, q, k, sizes)
    if call.working_dtype == torch.float16:
        programs = cdiv(streams, STREAMS_AT_A_TIME.value)
        launch(path_refuse_kernel, programs, sizes.device, sizes, scale, streams, call.group)
    return sizes


@triton.jit(do_not_specialize=VARYING)
def path_means_kernel(
    v_in: View, do_in: View, saved: Saved, largest: tl.tensor, whole: WholeRows, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`mean = do . o`, the mean of `do . v` under a row's weights; and each channel's `largest` `do`, `v` and `do * o`.

    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        v = load_chunk(v_in, chunk, plan.V, plan.BV, plan).to(tl.float32)
        do = load_chunk(do_in, chunk, plan.V, plan.BV, plan).to(tl.float32)
        terms = do * tl.load(chunk_tile(saved.o, chunk, plan.BV, plan))
        tl.store(chunk_row(whole.means, chunk, plan), tl.sum(terms, 1))
        for n in tl.static_range(3):
            bits = tl.max(finite((do, v, terms)[n]), 0).to(tl.int32, bitcast=True)
            tl.atomic_max(largest + (3 * chunk.stream + n) * plan.BV + tl.arange(0, plan.BV), bits, sem="relaxed")


@triton.jit(do_not_specialize=VARYING)
def path_ds_unit_kernel(
    largest: tl.tensor, whole: WholeRows, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """A unit from a bound on `|do . (v - o)| / 2`, and the means in that unit.

    The bound goes by channel, as one that is large in `v` is often small in `do`. A huge value that no query with a
    gradient attends to, as in padding, would still raise it. That one is not in `do * o`, which therefore limits it.
    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        channels = largest + 3 * chunk.stream * plan.BV + tl.arange(0, plan.BV)
        do = tl.load(channels).to(tl.float32, bitcast=True)
        v = tl.load(channels + plan.BV).to(tl.float32, bitcast=True)
        bound, attended = tl.sum(do * v), tl.sum(tl.load(channels + 2 * plan.BV).to(tl.float32, bitcast=True))
        bound = tl.where(attended > 0, tl.minimum(bound, attended * MOST_SLACK), bound)
        unit, means = 32768 * unit_for(bound, SMALLEST_UNIT * SMALLEST_UNIT), chunk_row(whole.means, chunk, plan)
        in_unit = tl.load(means) / unit
        tl.debug_barrier()  # other warps may hold copies of the rows that are overwritten next
        tl.store(means, in_unit)
        tl.store(whole.units + chunk.stream, unit, chunk.number == 0)


def whole_rows(call: PathCall, v: View, do: View, saved: Saved) -> WholeRows:
    largest = _integer_zeros(call.like, call.chunks.N * call.H * 3 * call.BV)
    whole = WholeRows(units=empty(call.like, (call.chunks.N, call.H), torch.float32), means=call.per_row(1))
    call.launch(path_means_kernel, STREAMING, v, do, saved, largest, whole)
    call.launch(path_ds_unit_kernel, STREAMING, largest, whole)
    return whole
