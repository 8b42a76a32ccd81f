"""The backward pass in Triton: `naive.tree_backward`, from the root down, with launches for each sweep of levels.

    9, 10.    ds = weights * (do v^T - mean), and dq, dk and dv from it and from above        attention_backward.py
    10.       dP and dtotal, from a pair's and from the neighbour that crossed the block      tree_backward.py
    11 to 14. from a leaf's gradients to those of its inputs                                  leaves_backward.py

Each sweep's queries and keys are carried from the leaves again, by the forward's kernel. Every head of `q` has its own
sums, which are added up at the end where heads share their keys.
"""

from fla_edu.ops.common.pieces import add_partials
from fla_edu.ops.common.tiles import View
from fla_edu.ops.path.attention_backward import attend_backward, whole_rows
from fla_edu.ops.path.call import PathCall
from fla_edu.ops.path.leaves_backward import gradients, inside
from fla_edu.ops.path.records import Inputs, Options, Saved, WholeRows
from fla_edu.ops.path.tree import carry, empty_carried
from fla_edu.ops.path.tree_backward import BlockSums, empty_crossed, empty_sums, join_backward
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import replayed


def descend(call: PathCall, v: View, do: View, saved: Saved, whole: WholeRows, scale: float) -> BlockSums:
    """From the root to the leaves, whose gradients it returns."""
    carried, crossed, sums = empty_carried(call, with_queries=True), empty_crossed(call), empty_sums(call)
    for sweep in reversed(call.sweeps):
        carry(call, saved, sweep, into=carried)  # step 7 again
        attend_backward(call, v, do, saved, carried, whole, scale, sweep, into=sums, crossed=crossed)  # steps 9 and 10
        for level in reversed(sweep):
            if level + 1 < call.levels:  # no pair of tokens lies on both sides of a half of the root
                sums = join_backward(call, saved, carried, crossed, sums, sweep, level)  # step 10, for P and total
    return sums


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call = PathCall(x)
    views, do = call.views(x), call.view(upstream.do)
    whole = whole_rows(call, views.v, do, saved)
    sums = descend(call, views.v, do, saved, whole, options.scale)
    dq = call.shares(x.q)  # it holds the leaves' `ds` first, which saves a twentieth of the peak memory
    within = inside(call, x, views, do, saved, sums, whole, options.scale, spare=dq)  # steps 9 and 14
    sums = sums._replace(dv=None)  # frees it, before the last gradients get their room
    leaves = gradients(call, x, views, within.ds, saved, sums, whole, options.scale, dq=dq)  # steps 11 to 13
    heads = x.k.shape[2]
    return Inputs(
        q=leaves.dq,
        k=add_partials(leaves.dk, heads, x.k.dtype),
        v=add_partials(within.dv, heads, x.v.dtype),
        w=add_partials(leaves.dw, heads, x.w.dtype),
        beta=add_partials(leaves.dbeta, heads, x.beta.dtype),
        g=within.dg,
        cu_seqlens=None,
    )
