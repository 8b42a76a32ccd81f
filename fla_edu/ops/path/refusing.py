"""Where float16 would lose what matters in a sequence and head, these kernels give NaN instead.

Rows far below the largest are lost, and that is usually harmless: the large ones make nearly all of a result. It is not
if a lost row could change a score, or if the large ones turn out to add nothing to a gradient.
"""

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import View
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, load_chunk, own_chunk, store_chunk
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.settings import STREAMING
from fla_edu.ops.path.spans import (
    INFINITY,
    OF_DBETA,
    OF_DK,
    OF_DO,
    OF_DQ,
    OF_DS,
    OF_K,
    OF_Q,
    OF_W,
    Span,
    load_span,
    place,
    widen,
)
from fla_edu.ops.path.tree_backward import BlockSums
from fla_edu.ops.path.units import LEAST_GRADIENT, LOWER

WIDEST_SPAN, HARMLESS_SCORE = tl.constexpr(2.0**22), tl.constexpr(2.0**12)
MOST_SHORTFALL = tl.constexpr(2.0**16)  # of a gradient, from what its largest factors would make


@triton.jit
def wider_than(span: Span, LIMIT: tl.constexpr) -> tl.tensor:
    return span.largest * (1 / LIMIT) > span.smallest


@triton.jit
def refuse_lost_scores(spans: tl.tensor, streams: tl.tensor, q: Span, k: Span, scale: tl.tensor) -> None:
    """Makes the unit of `q` infinite, and so every result NaN, where a lost row could change a score.

    It cannot if the largest rows make a `HARMLESS_SCORE`: its own are then below 0.001.
    """
    lost = wider_than(q, WIDEST_SPAN) | wider_than(k, WIDEST_SPAN)
    matters = q.largest * k.largest * tl.abs(scale) > HARMLESS_SCORE
    tl.store(place(spans, streams, OF_Q), INFINITY, lost & matters)


@triton.jit
def spans_of_inputs(saved: Saved, chunk: PathChunk, plan: PathPlan) -> tuple[Span, Span]:
    leader = chunk.stream - chunk.head % plan.GROUP
    return load_span(saved.spans, chunk.stream, OF_Q), load_span(saved.spans, leader, OF_K)


@triton.jit(do_not_specialize=VARYING)
def path_review_kernel(
    w: View, dq: View, dk: View, dbeta: View, saved: Saved, sums: BlockSums, whole: WholeRows, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """The spans that the next kernel compares, from `max |x|`. They stay 0 unless rows may have been lost.

    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        q, k = spans_of_inputs(saved, chunk, plan)
        lost = wider_than(q, WIDEST_SPAN) | wider_than(k, WIDEST_SPAN)
        if lost:  # otherwise one large token can leave `dbeta` far short, and right
            widen(place(whole.spans, chunk.stream, OF_W), load_chunk(w, chunk, plan.K, plan.BK, plan))
            widen(place(whole.spans, chunk.stream, OF_DBETA), load_chunk(dbeta, chunk, 1, 1, plan))
        if lost | wider_than(load_span(whole.spans, chunk.stream, OF_DO), MOST_SHORTFALL):
            ds = tl.load(sums.largest_ds + chunk.index + tl.zeros((1, 1), tl.int32))
            ds = tl.where(ds > LEAST_GRADIENT, ds, 0.0) * LOWER * tl.load(whole.units + chunk.stream)
            widen(place(whole.spans, chunk.stream, OF_DS), ds)
            widen(place(whole.spans, chunk.stream, OF_DQ), load_chunk(dq, chunk, plan.K, plan.BK, plan))
            widen(place(whole.spans, chunk.stream, OF_DK), load_chunk(dk, chunk, plan.K, plan.BK, plan))


@triton.jit
def at_most(gradient: View, whole: WholeRows, chunk: PathChunk, OF: tl.constexpr) -> tl.tensor:
    """The largest row, allowing for what the gradient's own type rounds to 0."""
    UNSEEN: tl.constexpr = 2.0**-24 if gradient.data.dtype.element_ty == tl.float16 else 1e-30
    return load_span(whole.spans, chunk.stream, OF).largest + UNSEEN


@triton.jit(do_not_specialize=VARYING)
def path_refuse_gradients_kernel(
    dq: View, dk: View, dw: View, dbeta: View, saved: Saved, whole: WholeRows, scale: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dq` is about `ds k`, `dk` about `ds^T q`, and `dbeta` about `ds (q . w) (k . w)`. Far less means lost rows.

    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        q, k = spans_of_inputs(saved, chunk, plan)
        least = load_span(whole.spans, chunk.stream, OF_DS).largest * tl.abs(scale) * (1 / MOST_SHORTFALL)
        w = load_span(whole.spans, chunk.stream, OF_W)
        lost = at_most(dq, whole, chunk, OF_DQ) < least * k.largest
        lost |= at_most(dk, whole, chunk, OF_DK) < least * q.largest
        lost |= at_most(dbeta, whole, chunk, OF_DBETA) < least * (q.largest * w.largest) * (k.largest * w.largest)
        if lost:
            nan = tl.full((plan.CHUNK, plan.BK), float("nan"), tl.float32)
            for n in tl.static_range(3):
                store_chunk((dq, dk, dw)[n], chunk, plan.K, nan, plan)
            store_chunk(dbeta, chunk, 1, tl.full((plan.CHUNK, 1), float("nan"), tl.float32), plan)


def refuse_lost_gradients(
    call: PathCall, w: View, d: InputViews, saved: Saved, sums: BlockSums, whole: WholeRows, scale: float
) -> None:
    """`d` has each gradient under its input's name. Those of `v` and `g` are made without the units of `q` and `k`."""
    call.launch(path_review_kernel, STREAMING, w, d.q, d.k, d.beta, saved, sums, whole)
    call.launch(path_refuse_gradients_kernel, STREAMING, d.q, d.k, d.w, d.beta, saved, whole, scale)
