"""The backward pass in Triton: `naive.tree_backward`, from the root down, with launches for each sweep of levels.

    9, 10.    ds = weights * (do v^T - mean), and dq, dk and dv from it and from above        attention_backward.py
    10.       dP and dtotal, from a pair's and from the neighbour that crossed the block      tree_backward.py
    11 to 14. from a leaf's gradients to those of its inputs                                  leaves_backward.py

Each sweep's queries and keys are carried from the leaves again, by the forward's kernel. Every head of `q` has its own
sums, which are added up at the end where heads share their keys.
"""

import torch

from fla_edu.ops.common.pieces import add_partials
from fla_edu.ops.common.tiles import View
from fla_edu.ops.path.attention_backward import attend_backward
from fla_edu.ops.path.call import InputViews, PathCall
from fla_edu.ops.path.fine.attention_backward import attend_fine_backward
from fla_edu.ops.path.fine.leaves import fine_scores_inside
from fla_edu.ops.path.fine.tree import carry_with_rests, find_rests
from fla_edu.ops.path.leaves_backward import gradients, inside
from fla_edu.ops.path.measuring import whole_rows
from fla_edu.ops.path.records import Inputs, Options, Saved, WholeRows
from fla_edu.ops.path.refusing import refuse_lost_gradients
from fla_edu.ops.path.tree import carry, empty_carried
from fla_edu.ops.path.tree_backward import BlockSums, empty_crossed, empty_sums, join_backward
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import replayed


def descend(call: PathCall, x: InputViews, do: View, saved: Saved, whole: WholeRows, scale: float) -> BlockSums:
    """From the root to the leaves, whose gradients it returns."""
    carried, crossed, sums = empty_carried(call, with_queries=True), empty_crossed(call), empty_sums(call)
    rests = find_rests(call, x, saved, scale)
    for sweep in reversed(call.sweeps):
        carry(call, saved, sweep, into=carried)  # step 7 again
        attend_backward(call, x.v, do, saved, carried, whole, scale, sweep, into=sums, crossed=crossed)  # steps 9, 10
        for half in reversed(call.halves(sweep)):
            carry_with_rests(call, saved, rests, half, into=carried)  # the same steps, for the heads with large scores
            attend_fine_backward(call, x.v, do, saved, carried, whole, scale, half, into=sums, crossed=crossed)
            for level in reversed(half):
                if level + 1 < call.levels:  # no pair of tokens lies on both sides of a half of the root
                    sums = join_backward(call, saved, carried, crossed, sums, sweep, level)  # step 10, for P and total
    return sums


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call = PathCall(x, mode)
    views, do = call.views(x), call.view(upstream.do)
    whole = whole_rows(call, views.v, do, saved)
    sums = descend(call, views, do, saved, whole, options.scale)
    fine = fine_scores_inside(call, views, saved, options.scale)
    if call.hopper and call.hopper.gradients:
        from fla_edu.ops.path.hopper.leaves_backward import all_gradients

        d = Inputs(
            q=call.shares(x.q), k=call.shares(x.k), v=call.shares(x.v), w=call.shares(x.w), beta=call.shares(x.beta),
            g=None if x.g is None else call.shares(x.g), cu_seqlens=None,
        )
        tiles = call.hopper.gradients
        all_gradients(call, tiles, views, do, saved, fine, sums, whole, options.scale, into=call.views(d))
    else:
        dq = call.shares(x.q)  # it holds the leaves' `ds` first
        within = inside(call, x, views, do, saved, fine, sums, whole, options.scale, spare=dq)  # steps 9 and 14
        del fine
        sums = sums._replace(dv=None)  # frees it, before the last gradients get their room
        leaves = gradients(call, x, views, within.ds, saved, sums, whole, options.scale, dq=dq)  # steps 11 to 13
        d = Inputs(q=dq, k=leaves.dk, v=within.dv, w=leaves.dw, beta=leaves.dbeta, g=within.dg, cu_seqlens=None)
    if call.working_dtype == torch.float16:
        refuse_lost_gradients(call, views.w, call.views(d), saved, sums, whole, options.scale)
    heads = x.k.shape[2]
    return d._replace(
        k=add_partials(d.k, heads, x.k.dtype),
        v=add_partials(d.v, heads, x.v.dtype),
        w=add_partials(d.w, heads, x.w.dtype),
        beta=add_partials(d.beta, heads, x.beta.dtype),
    )
