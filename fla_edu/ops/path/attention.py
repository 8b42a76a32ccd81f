"""Steps 6 and 8 of `naive.py`: at each level of a sweep, the right blocks attend to the left blocks.

`tree.py` has brought the keys to where they meet the queries, so the inner loop is that of plain flash attention, with
no causal mask and no Householder matrix. A program keeps its queries and their softmax in registers from level to level.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Head, Rows, View, head_of, load_rows, store_rows
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, matrix, own_chunk, tile
from fla_edu.ops.path.meeting import Meeting, either, load_own, load_own_numbers, meeting, own_rows, store_own
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.units import LIFT, LOWER, matmul, units_of


class Running(NamedTuple):
    """An online softmax. Its weights are `2 ** (score - highest + LIFT)`."""

    highest: tl.tensor
    weight: tl.tensor  # their sum
    o: tl.tensor  # and that of the weighted values


@triton.jit
def attend_to_block(
    so_far: Running, q: tl.tensor, from_start: tl.tensor, unit: tl.tensor, values: Head, carried: Carried,
    chunk: PathChunk, m: Meeting, depth: tl.tensor, COLUMNS: tl.constexpr, plan: PathPlan,
) -> Running:
    """Goes on with a softmax, over the keys of the left block."""
    highest, weight, o = so_far.highest, so_far.weight, so_far.o
    keys = carried_row(chunk, depth, True, plan) + m.distance
    to_end = carried.gates + carried_row(chunk, depth, False, plan) + m.distance
    j, columns = tl.arange(0, COLUMNS), tl.arange(0, plan.BV)
    tl.assume(m.tokens > 0)
    for first in tl.range(0, m.tokens, COLUMNS, num_stages=None if plan.TRICK & 2 else plan.STAGES):
        gates = tl.load(to_end + first + j)[None, :]
        k = tl.load(tile(carried.keys, keys + first, COLUMNS, plan.BK))
        v = load_rows(values, Rows(start=chunk.start + m.distance + first, t=j, size=COLUMNS), columns, plan.V)

        # 6. The scores, less `from_start`, which is the same all along a row.
        scores = unit * matmul(q, tl.trans(k)) + gates

        # 8. The online softmax.
        higher = tl.maximum(highest, tl.max(scores, 1) + from_start)
        weights = tl.exp2(scores + (from_start - higher + LIFT)[:, None]).to(v.dtype)
        shrink = tl.exp2(highest - higher)
        if plan.TRICK & 1:
            weight = matmul(weights, tl.full((COLUMNS, 16), 1.0, tl.float32).to(v.dtype), shrink[:, None] * weight)
        else:
            weight = shrink * weight + tl.sum(weights.to(tl.float32), 1)  # as rounded, so that `o` is a true mean
        o = matmul(weights, v, shrink[:, None] * o)
        highest = higher
    return Running(highest=highest, weight=weight, o=o)


@triton.jit(do_not_specialize=VARYING)
def path_attention_kernel(
    v_in: View, out: View, saved: Saved, carried: Carried, scale: tl.tensor, bottom: tl.tensor, top: tl.tensor,
    keep: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: PathPlan,
) -> None:
    """`o = merge(o, softmax(right.q left.k^T + gates) left.v)` at each level of a sweep, and the same for `lse`.

    The grid is (head, `ROWS` tokens), and a program owns their queries. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan, LAST_FIRST=True)
    if chunk.exists & ((bottom == 0) | (chunk.number >> bottom > 0)):
        unit = units_of(saved, chunk, scale, plan).score
        values = head_of(v_in, chunk.batch, chunk.head)
        rows, real = own_rows(chunk, plan)
        own = chunk.index * plan.CHUNK
        q, from_start = load_own(saved.queries, own, real, plan.BK), load_own_numbers(saved.from_start, own, real)
        so_far = Running(
            highest=load_own_numbers(saved.lse, own, real),
            weight=tl.full((plan.ROWS, 16), 1 / LOWER, tl.float32) if plan.TRICK & 1 else tl.full((plan.ROWS,), 1 / LOWER, tl.float32),
            o=load_own(saved.o, own, real, plan.BV) * (1 / LOWER),
        )
        for level in tl.range(top, disable_licm=plan.TRICK & 4 != 0):
            m = meeting(chunk, level, True, plan)
            if m.works:
                # 6, 8. This level's keys, unless an earlier sweep has had them.
                if level >= bottom:
                    gates = either(m, from_start, -float("inf"), plan)
                    if plan.COLUMNS > plan.CHUNK and level == 0:
                        so_far = attend_to_block(
                            so_far, q, gates, unit, values, carried, chunk, m, level - bottom, plan.CHUNK, plan
                        )
                    else:
                        so_far = attend_to_block(
                            so_far, q, gates, unit, values, carried, chunk, m, level - bottom, plan.COLUMNS, plan
                        )

                # 7. The queries cross the block, if more keys lie beyond it.
                if chunk.number >> level > 1:
                    crossed = matmul(q, tl.load(matrix(saved.products, m.node.product, plan))).to(q.dtype)
                    q = either(m, crossed, q, plan)
                    from_start += either(m, tl.load(saved.totals + m.node.total), 0.0, plan)

        weight = tl.max(so_far.weight, 1) if plan.TRICK & 1 else so_far.weight
        o = so_far.o * (1 / weight)[:, None]
        final = chunk.number >> top == 0
        if final:
            store_rows(head_of(out, chunk.batch, chunk.head), rows, tl.arange(0, plan.BV), plan.V, o)
        if (keep != 0) | ~final:
            tl.debug_barrier()  # other warps may hold copies of the rows that are overwritten next
            store_own(saved.o, own, real, o)
            store_own(saved.lse, own, real, so_far.highest + tl.log2(weight * LOWER))


def attend(
    call: PathCall, v: View, saved: Saved, carried: Carried, scale: float, sweep: range, *, keep: bool, into: Tensor
) -> None:
    """Merges a sweep into `saved.o` and `saved.lse`. The rows that it completes go `into` the output.

    Only a backward needs those in `saved` as well, and asks to `keep` them.
    """
    call.launch(
        path_attention_kernel, call.settings.attention, v, call.view(into), saved, carried, scale, sweep.start,
        sweep.stop, int(keep),
    )
