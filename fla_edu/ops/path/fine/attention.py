"""Steps 4 and 6 to 8 of `naive.py` with fine scores. These are for the heads that `path/attention.py` leaves out."""

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows
from fla_edu.ops.path.attention import add_tile
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import chunk_at, chunk_row, chunk_tile, load_chunk, store_chunk
from fla_edu.ops.path.fine.choice import is_marked, to_visit
from fla_edu.ops.path.fine.leaves import fine_scores_inside
from fla_edu.ops.path.fine.parts import RAISE, Parts, product, transposed
from fla_edu.ops.path.fine.tree import carry_with_rests, find_rests, load_carried
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, empty_carried
from fla_edu.ops.path.units import LIFT, LOWER, matmul, units_of


@triton.jit
def scores_across(q: Parts, k: Parts, from_start: tl.tensor, to_end: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Step 6. Every kernel must get the same bits: in a score of 10^7, the last one doubles a weight."""
    return tl.fma(product(q, transposed(k)), unit, from_start[:, None] + to_end[None, :])


@triton.jit
def scores_across_transposed(
    q: Parts, k: Parts, from_start: tl.tensor, to_end: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """The same bits, with a row for each key. `tl.dot` adds the three products of float32 tiles in its own order."""
    if q.high.dtype == tl.float32:
        return tl.trans(scores_across(q, k, from_start, to_end, unit))
    else:
        qT = transposed(q)
        small = matmul(k.high, qT.rest, matmul(k.rest, qT.high)) * (1 / RAISE)
        return tl.fma(matmul(k.high, qT.high, small), unit, from_start[None, :] + to_end[:, None])


@triton.jit
def weights_below(scores: tl.tensor, highest: tl.tensor, lift: tl.tensor) -> tl.tensor:
    """Times `2^lift`, which is added last: a large `highest` has no digits for it."""
    return tl.exp2((scores - highest) + lift)


@triton.jit(do_not_specialize=VARYING)
def path_fine_attention_kernel(
    v_in: View, out: View, saved: Saved, carried: Carried, inside: tl.tensor, scale: tl.tensor,
    bottom: tl.tensor, top: tl.tensor, room: tl.tensor, turns: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`o = merge(o, softmax(right.q left.k^T + gates) left.v)` for half a sweep. The first starts from `inside`.

    The programs take turns in the grid (head, chunk). Lesson 10.
    """
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turns - 1 - turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk) & ((bottom == 0) | (chunk.number >> bottom > 0)):
            unit, values = units_of(saved, chunk, scale, plan).score, head_of(v_in, chunk.batch, chunk.head)
            j, columns = tl.arange(0, plan.CHUNK), tl.arange(0, plan.BV)
            beyond = tl.load(chunk_row(saved.beyond, chunk, plan), bottom > 0, -float("inf"))
            if bottom == 0:
                own_scores = tl.load(chunk_tile(inside, chunk, plan.CHUNK, plan))
                highest = tl.max(own_scores, 1)
                own_weights = weights_below(own_scores, highest[:, None], LIFT).to(v_in.data.dtype.element_ty)
                weight = tl.sum(own_weights.to(tl.float32), 1)
                o = matmul(own_weights, load_chunk(v_in, chunk, plan.V, plan.BV, plan))
            else:
                highest = tl.load(chunk_row(saved.lse, chunk, plan))
                weight = tl.exp2(tl.load(chunk_row(saved.lse_rest, chunk, plan))) * (1 / LOWER)
                o = tl.load(chunk_tile(saved.o, chunk, plan.BV, plan)) * weight[:, None]

            for level in tl.range(bottom, top, disable_licm=True):
                m = meeting(chunk, level, True, plan)
                if m.works:
                    q, from_start = load_carried(carried, chunk, level, room, 0, False, plan)

                    # 6, 8. This level's scores, a chunk at a time, under an online softmax.
                    for first in tl.range(m.distance, m.distance + m.tokens, plan.CHUNK, num_stages=plan.STAGES):
                        k, to_end = load_carried(carried, chunk, level, room, first, True, plan)
                        v = load_rows(values, Rows(start=chunk.start + first, t=j, size=plan.CHUNK), columns, plan.V)
                        scores = scores_across(q, k, from_start, to_end, unit)
                        beyond = tl.maximum(beyond, tl.max(scores, 1))
                        higher = tl.maximum(highest, beyond)
                        weights = weights_below(scores, higher[:, None], LIFT).to(v.dtype)
                        shrink = tl.exp2(highest - higher)
                        weight = shrink * weight + tl.sum(weights.to(tl.float32), 1)
                        o = add_tile(o, shrink, weights, v)
                        highest = higher

            o *= (1 / weight)[:, None]
            store_chunk(out, chunk, plan.V, o, plan)
            tl.debug_barrier()  # other warps may hold copies of the rows that are overwritten next
            tl.store(chunk_tile(saved.o, chunk, plan.BV, plan), o)
            tl.store(chunk_row(saved.lse, chunk, plan), highest)
            tl.store(chunk_row(saved.lse_rest, chunk, plan), tl.log2(weight * LOWER))
            tl.store(chunk_row(saved.beyond, chunk, plan), beyond)


def attend_finely(call: PathCall, x: InputViews, saved: Saved, scale: float, *, into: Tensor) -> None:
    """For the marked heads, makes the softmax in `saved` anew, and writes the output."""
    rests, inside = find_rests(call, x, saved, scale), fine_scores_inside(call, x, saved, scale)
    carried = empty_carried(call, with_queries=True)
    for half in call.halves(range(call.levels)) or [range(0)]:
        if half:
            carry_with_rests(call, saved, rests, half, into=carried)
        call.launch_few(
            path_fine_attention_kernel, call.settings.fine.attention, x.v, call.view(into), saved, carried, inside,
            scale, half.start, half.stop, call.room,
        )
