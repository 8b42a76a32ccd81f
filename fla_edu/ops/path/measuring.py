"""The passes that find the units of each sequence and head: of `q` and `k` before the forward, and of `ds`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.products import finite, unit_for
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import View
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import chunk_row, chunk_tile, load_chunk, own_chunk
from fla_edu.ops.path.fine.choice import gauge, mark
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.refusing import refuse_lost_scores
from fla_edu.ops.path.settings import STREAMING
from fla_edu.ops.path.spans import OF_DO, OF_K, OF_Q, integer_zeros, load_span, new_spans, place, widen
from fla_edu.ops.path.units import SMALLEST_UNIT
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty

STREAMS_AT_A_TIME = tl.constexpr(128)
MOST_SLACK = tl.constexpr(2.0**14)  # of the bound on `ds`
LEAST_WEIGHT = tl.constexpr(2.0**-48)  # that a row counts with, so that its `ds` in its own chunk stays within float32


@triton.jit(do_not_specialize=VARYING)
def path_measure_kernel(
    q_in: View, k_in: View, spans: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """The spans of `q` and of `k`, from `max |x|` over each row, and the largest `q . q`, `k . k` and `|q . k|`.

    The grid is (head, chunk), and a program owns one. The span of `k` is left to the first head of a group. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        q, k = load_chunk(q_in, chunk, plan.K, plan.BK, plan), load_chunk(k_in, chunk, plan.K, plan.BK, plan)
        widen(place(spans, chunk.stream, OF_Q), q)
        if chunk.head % plan.GROUP == 0:
            widen(place(spans, chunk.stream, OF_K), k)
        gauge(spans, chunk.stream - chunk.head % plan.GROUP, q, k)


@triton.jit(do_not_specialize=["count"])
def path_judge_kernel(
    spans: tl.tensor, scale: tl.tensor, count: tl.tensor, K: tl.constexpr, GROUP: tl.constexpr, FLOAT16: tl.constexpr
) -> None:
    """From `scale |q| |k|`, marks the heads that take fine scores, and refuses those that `FLOAT16` cannot hold.

    The grid is (sequence, head), and a program owns `STREAMS_AT_A_TIME`. Lesson 10.
    """
    streams = tl.program_id(0).to(tl.int64) * STREAMS_AT_A_TIME + tl.arange(0, STREAMS_AT_A_TIME)
    streams = tl.minimum(streams, count - 1)
    leaders = streams - streams % GROUP
    mark(spans, streams, leaders, scale, K)
    if FLOAT16:
        refuse_lost_scores(spans, streams, load_span(spans, streams, OF_Q), load_span(spans, leaders, OF_K), scale)


def measure(call: PathCall, q: View, k: View, scale: float) -> Tensor:
    spans = new_spans(call)
    call.launch(path_measure_kernel, STREAMING, q, k, spans)
    count, float16 = call.chunks.N * call.H, call.working_dtype == torch.float16
    programs = cdiv(count, STREAMS_AT_A_TIME.value)
    launch(path_judge_kernel, programs, spans.device, spans, scale, count, call.K, call.group, float16)
    return spans


@triton.jit
def raise_to(channels: tl.tensor, x: tl.tensor) -> None:
    tl.atomic_max(channels, tl.max(finite(x), 0).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=VARYING)
def path_means_kernel(
    v_in: View, do_in: View, saved: Saved, largest: tl.tensor, whole: WholeRows, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`mean = do . o`, the mean of `do . v` under a row's weights; and each channel's `largest` `do`, `v` and `do * o`.

    Only the `ds` between chunks must fit float16 in one unit. So a row of `do` counts with its largest weight beyond
    its own chunk: a first token has none, and often the largest `do`.
    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        channels = largest + 3 * chunk.stream * plan.BV + tl.arange(0, plan.BV)
        weight = tl.exp2(tl.load(chunk_row(saved.beyond, chunk, plan)) - tl.load(chunk_row(saved.lse, chunk, plan)))
        do = load_chunk(do_in, chunk, plan.V, plan.BV, plan)
        terms = do * tl.load(chunk_tile(saved.o, chunk, plan.BV, plan))
        v = load_chunk(v_in, chunk, plan.V, plan.BV, plan)
        tl.store(chunk_row(whole.means, chunk, plan), tl.sum(terms, 1))
        raise_to(channels + 2 * plan.BV, terms * tl.where(weight > 0, 1.0, LEAST_WEIGHT)[:, None])  # `o` has the rest
        raise_to(channels + plan.BV, v.to(tl.float32))
        raise_to(channels, do * tl.maximum(weight, LEAST_WEIGHT)[:, None])
        widen(place(whole.spans, chunk.stream, OF_DO), do)


@triton.jit(do_not_specialize=VARYING)
def path_ds_unit_kernel(
    largest: tl.tensor, whole: WholeRows, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """A unit from a bound on `weight * |do . (v - o)| / 2`, and the means in that unit.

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
    largest = integer_zeros(call.like, call.chunks.N * call.H * 3 * call.BV)
    units = empty(call.like, (call.chunks.N, call.H), torch.float32)
    whole = WholeRows(units=units, means=call.per_row(1), spans=new_spans(call))
    call.launch(path_means_kernel, STREAMING, v, do, saved, largest, whole)
    call.launch(path_ds_unit_kernel, STREAMING, largest, whole)
    return whole
