"""GDN-2's kernels as an operator. They are imported when they are needed, so that the package works without Triton."""

from fla_edu.ops.common import checks
from fla_edu.ops.common.sizes import empty_states
from fla_edu.ops.dplr.gdn2.records import Inputs, Options
from fla_edu.ops.dplr.records import Saved
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.dplr.gdn2.rewriting import forward

    if options.g_form == "given":
        checks.gates("g", x.g, x.cu_seqlens)
    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    from fla_edu.ops.dplr.gdn2.rewriting import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.dplr.forward import empty_saved
    from fla_edu.ops.dplr.settings import call_for

    final = empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    saved = empty_saved(call_for(x, mode.precision)) if mode.training else None
    return Results(o=x.v.new_empty(x.v.shape), final=final, saved=saved)


operator = Operator("gdn2", forward=_forward, backward=_backward, shapes=_shapes)
