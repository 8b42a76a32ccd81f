"""Steps 9 and 10 of `naive.py` with fine scores, for the heads that `path/attention_backward.py` leaves out."""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows
from fla_edu.ops.path.attention_backward import cross_back, load_scaled, store_scaled
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, chunk_at, chunk_row, chunk_tile, load_chunk, outside
from fla_edu.ops.path.fine.attention import scores_across, scores_across_transposed, weights_below
from fla_edu.ops.path.fine.choice import is_marked, to_visit
from fla_edu.ops.path.fine.tree import load_carried
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.tree_backward import BlockSums, Crossed
from fla_edu.ops.path.units import LIFT, matmul, units_of


class OfRows(NamedTuple):
    """A number for each query."""

    highest: tl.tensor
    rest: tl.tensor  # of `lse`
    mean: tl.tensor


@triton.jit
def of_rows(saved: Saved, whole: WholeRows, rows: tl.tensor, AXIS: tl.constexpr) -> OfRows:
    """With an `AXIS` of length 1 for the keys."""
    return OfRows(
        highest=tl.expand_dims(tl.load(saved.lse + rows), AXIS),
        rest=tl.expand_dims(tl.load(saved.lse_rest + rows), AXIS),
        mean=tl.expand_dims(tl.load(whole.means + rows), AXIS),
    )


@triton.jit
def through_the_softmax(scores: tl.tensor, dweights: tl.tensor, of: OfRows) -> tuple[tl.tensor, tl.tensor]:
    """The weights and `ds`.

    If one key has a query's whole weight, its `ds` is rounding error alone, which large keys magnify.
    """
    weights = weights_below(scores, of.highest, LIFT - of.rest)
    return weights, tl.where((scores == of.highest) & (of.rest == 0), 0.0, weights * (dweights - of.mean))


@triton.jit
def one_side(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, chunk: PathChunk, bottom: tl.tensor, top: tl.tensor, room: tl.tensor, KEYS: tl.constexpr,
    plan: PathPlan,
) -> None:
    """Takes a chunk's keys and values, or its queries, down. Those have the rows of a tile of scores."""
    unit, per_unit = units_of(saved, chunk, scale, plan).score, 1 / tl.load(whole.units + chunk.stream)
    t, columns = tl.arange(0, plan.CHUNK), tl.arange(0, plan.BV)
    own, begun = chunk.index * plan.CHUNK, outside(chunk, 1 << top)[KEYS]  # by higher levels
    given = load_chunk(v_in if KEYS else do_in, chunk, plan.V, plan.BV, plan)
    others = head_of(do_in if KEYS else v_in, chunk.batch, chunk.head)
    for_dx = sums.dk if KEYS else sums.dq
    for_dgates = chunk_row(sums.dto_end if KEYS else sums.dfrom_start, chunk, plan)
    dx, dgates = load_scaled(for_dx, own, begun, plan), tl.load(for_dgates, begun, 0.0)
    if KEYS:
        dv = tl.load(chunk_tile(sums.dv, chunk, plan.BV, plan), begun, 0.0)
    else:
        of_queries = of_rows(saved, whole, own + t, 1)
    for down in tl.range(top - bottom, disable_licm=True):
        level = top - 1 - down
        m = meeting(chunk, level, not KEYS, plan)
        if m.works:
            # 10. What the higher levels found is for vectors that had crossed the neighbour.
            if outside(chunk, 2 << level)[KEYS]:
                row = carried_row(chunk, level % room, False, plan)
                dx = cross_back(dx, dgates, saved, crossed, row, m, KEYS, plan)

            # 9. This level's scores, a chunk at a time.
            x, gates = load_carried(carried, chunk, level, room, 0, KEYS, plan)
            for first in tl.range(m.distance, m.distance + m.tokens, plan.CHUNK, num_stages=plan.STAGES):
                y, their_gates = load_carried(carried, chunk, level, room, first, not KEYS, plan)
                tokens = Rows(start=chunk.start + first, t=t, size=chunk.tokens - first)
                met = load_rows(others, tokens, columns, plan.V)
                if KEYS:
                    scores = scores_across_transposed(y, x, their_gates, gates, unit)
                    of_queries = of_rows(saved, whole, own + first + t, 0)
                else:
                    scores = scores_across(x, y, gates, their_gates, unit)
                weights, ds = through_the_softmax(scores, per_unit * matmul(given, tl.trans(met)), of_queries)
                if KEYS:
                    dv = matmul(weights, met, dv)
                dx = matmul(ds, y.high, dx)
                dgates += tl.sum(ds, 1)
    tl.debug_barrier()  # every warp has read what is overwritten next
    store_scaled(for_dx, own, dx, plan)
    tl.store(for_dgates, dgates)
    if KEYS:
        tl.store(chunk_tile(sums.dv, chunk, plan.BV, plan), dv)


@triton.jit(do_not_specialize=VARYING)
def path_fine_gradients_kernel(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, bottom: tl.tensor, top: tl.tensor, room: tl.tensor, turns: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dq = ds left.k + dq left.P^T`, `dk = ds^T right.q + dk right.P` and `dv += weights^T do`, for half a sweep.

    The programs take turns in the grid (head, chunk). Lesson 11.
    """
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk):
            for KEYS in tl.static_range(2):
                if outside(chunk, 1 << bottom)[KEYS]:
                    one_side(
                        v_in, do_in, saved, carried, crossed, sums, whole, scale, chunk, bottom, top, room, KEYS, plan
                    )


def attend_fine_backward(
    call: PathCall, v: View, do: View, saved: Saved, carried: Carried, whole: WholeRows, scale: float, half: range, *,
    into: BlockSums, crossed: Crossed,
) -> None:
    call.launch_few(
        path_fine_gradients_kernel, call.settings.fine.gradients, v, do, saved, carried, crossed, into, whole, scale,
        half.start, half.stop, call.room,
    )
