"""The forward pass in Triton: `naive.tree`, from the leaves up, with launches for each sweep of levels.

    1 to 5. each chunk's `Block`, and the attention among its own tokens                      leaves.py
    7.      P = right.P left.P; keys cross the blocks on their way to the queries              tree.py
    6 to 8. o = merge(o, softmax(right.q left.k^T + gates) left.v), and the queries cross     attention.py
    2 to 8. with more digits, for the heads whose scores are large                             fine/

Why a tree, and not a chain of chunks: no loop over keys holds a `P`, and a vector is rounded once for each level, not
for each chunk. The price is bytes: the keys are written out once for each level at which they take part.

The kernels work in place. A tree has one buffer for all its nodes, and each sweep adds to the softmax of those below.
"""

from torch import Tensor

from fla_edu.ops.path.attention import attend
from fla_edu.ops.path.call import PathCall
from fla_edu.ops.path.fine.attention import attend_finely
from fla_edu.ops.path.leaves import prepare
from fla_edu.ops.path.measuring import measure
from fla_edu.ops.path.records import Inputs, Options, Saved
from fla_edu.ops.path.spans import new_spans
from fla_edu.ops.path.tree import carry, empty_carried, join, key_cache
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import replayed


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call = PathCall(x, mode)
    views = call.views(x)
    saved = room_to_save(call, measure(call, views.q, views.k, options.scale))
    rests = prepare(call, views, saved, options.scale)  # steps 1 to 5
    for level in range(call.levels - 1):
        join(call, saved, rests, level)  # step 7, for P and total
    del rests
    o, carried = call.per_token(x.q.dtype, call.H, call.V), empty_carried(call, with_queries=False)
    for sweep in call.sweeps or [range(0)]:  # without levels, `attend` still writes the output
        if sweep:
            carry(call, saved, sweep, into=carried)  # step 7, for the keys
        attend(call, views.v, saved, carried, options.scale, sweep, keep=mode.training, into=o)  # steps 6 to 8
    del carried
    attend_finely(call, views, saved, options.scale, into=o)
    cache = key_cache(call, saved, like=x.k) if options.want_cache else None
    return Results(o=o, final=cache, saved=saved)


def room_to_save(call: PathCall, spans: Tensor) -> Saved:
    """A tree has fewer than two nodes for each chunk."""
    return Saved(
        spans=spans,
        inverses=call.per_row(call.settings.chunk, call.working_dtype, shared=True),
        queries=call.per_row(call.BK, call.working_dtype),
        keys=call.per_row(call.BK, call.working_dtype, shared=True),
        from_start=call.per_row(1),
        to_end=call.per_row(1),
        products=call.per_chunk(2 * call.BK * call.BK, call.working_dtype, shared=True),
        totals=call.per_chunk(2),
        o=call.per_row(call.BV),
        lse=call.per_row(1),
        lse_rest=call.per_row(1),
        beyond=call.per_row(1),
    )


def empty_saved(x: Inputs, mode: Mode) -> Saved:
    call = PathCall(x, mode)
    return room_to_save(call, new_spans(call))
