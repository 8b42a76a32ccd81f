"""Steps 6 to 8 of `naive.py`: at each level of a sweep, the right blocks attend to the left blocks.

`tree.py` has brought the keys to where they meet the queries, so the inner loop is that of plain flash attention, with
no causal mask and no Householder matrix. A program keeps its queries and their softmax from level to level.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import chunk_row, chunk_tile, matrix, own_chunk, store_chunk, tile
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.units import LIFT, LOWER, matmul, units_of


@triton.jit
def add_tile(o: tl.tensor, shrink: tl.tensor, weights: tl.tensor, v: tl.tensor) -> tl.tensor:
    """`shrink * o + weights @ v`, with the sum outside the tensor cores, which round it towards 0.

    That would shorten `o` a little for each tile. If the values have a mean, the backward would find the loss in `dg`.
    """
    return tl.fma(shrink[:, None], o, matmul(weights, v))


@triton.jit(do_not_specialize=VARYING)
def path_attention_kernel(
    v_in: View, out: View, saved: Saved, carried: Carried, left_over: tl.tensor, scale: tl.tensor, bottom: tl.tensor,
    top: tl.tensor, keep: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """`o = merge(o, softmax(right.q left.k^T + gates) left.v)` at each level of a sweep, and the same for `lse`.

    The grid is (head, chunk), and a program owns the queries of one. After `hopper/attention.py`, only the chunks that
    it has `left_over` are taken. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan, LAST_FIRST=True)
    works = chunk.exists & ((bottom == 0) | (chunk.number >> bottom > 0)) & ~is_marked(saved, chunk)
    if left_over is not None:
        works &= tl.load(left_over + chunk.index, works, 0) != 0
    if works:
        units = units_of(saved, chunk, scale, plan)
        values = head_of(v_in, chunk.batch, chunk.head)
        j, columns = tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        q = tl.load(chunk_tile(saved.queries, chunk, plan.BK, plan))
        from_start = tl.load(chunk_row(saved.from_start, chunk, plan))
        highest = tl.load(chunk_row(saved.lse, chunk, plan))
        beyond = tl.full((plan.CHUNK,), -float("inf"), tl.float32)
        weight = tl.full((plan.CHUNK,), 1 / LOWER, tl.float32)
        o = tl.load(chunk_tile(saved.o, chunk, plan.BV, plan)) * (1 / LOWER)
        for level in range(top):
            m = meeting(chunk, level, True, plan)
            if m.works:
                keys = carried_row(chunk, level - bottom, True, plan) + m.distance
                to_end = carried.gates + carried_row(chunk, level - bottom, False, plan) + m.distance
                tokens = tl.where(level < bottom, 0, m.tokens)  # an earlier sweep has had those

                # 6. This level's scores, a tile at a time, under an online softmax.
                for first in tl.range(0, tokens, plan.COLUMNS, num_stages=plan.STAGES):
                    k = tl.load(tile(carried.keys, keys + first, plan.COLUMNS, plan.BK))
                    rows = Rows(start=chunk.start + m.distance + first, t=j, size=plan.COLUMNS)
                    v = load_rows(values, rows, columns, plan.V)
                    scores = units.score * matmul(q, tl.trans(k)) + tl.load(to_end + first + j)[None, :]
                    beyond = tl.maximum(beyond, tl.max(scores, 1) + from_start)
                    higher = tl.maximum(highest, beyond)
                    weights = tl.exp2(scores + (from_start - higher + LIFT)[:, None]).to(v.dtype)
                    shrink = tl.exp2(highest - higher)
                    weight = shrink * weight + tl.sum(weights.to(tl.float32), 1)  # as rounded: `o` is a true mean
                    o = add_tile(o, shrink, weights, v)
                    highest = higher

                # 7. The queries cross the block, if more keys lie beyond it.
                if chunk.number >> level > 1:
                    q = matmul(q, tl.load(matrix(saved.products, m.node.product, plan))).to(q.dtype)
                    from_start += tl.load(saved.totals + m.node.total)

        o *= (1 / weight)[:, None]
        final = chunk.number >> top == 0
        if final:
            store_chunk(out, chunk, plan.V, o, plan)
        if (keep != 0) | ~final:
            earlier = tl.load(chunk_row(saved.beyond, chunk, plan), (keep != 0) & (bottom > 0), -float("inf"))
            tl.debug_barrier()  # other warps may hold copies of the rows that are overwritten next
            tl.store(chunk_tile(saved.o, chunk, plan.BV, plan), o)
            tl.store(chunk_row(saved.lse, chunk, plan), highest + tl.log2(weight * LOWER))
            tl.store(chunk_row(saved.beyond, chunk, plan), tl.maximum(earlier, beyond))


def attend(
    call: PathCall, v: View, saved: Saved, carried: Carried, scale: float, sweep: range, *, keep: bool, into: Tensor
) -> None:
    """Merges a sweep into `saved.o` and `saved.lse`. The rows that it completes go `into` the output.

    Only a backward needs those in `saved` as well, and asks to `keep` them. It also needs the online softmax, in
    which a row's largest weight is exact. Rounded, the weight of an attention sink puts a few percent into `dg`.
    """
    tensors, left_over = (v, call.view(into), saved, carried), None
    if call.hopper and v.data.dtype == torch.bfloat16 and not keep:
        from fla_edu.ops.path.hopper.attention import attend_without_maximum

        left_over = attend_without_maximum(call, call.hopper, *tensors, scale, sweep)
    call.launch(
        path_attention_kernel, call.settings.attention, *tensors, left_over, scale, sweep.start, sweep.stop, int(keep)
    )
