"""Comba's kernels as an operator. They are imported when they are needed, so that the package works without Triton."""

from fla_edu.ops.common import checks
from fla_edu.ops.common.sizes import empty_states
from fla_edu.ops.delta.records import Saved
from fla_edu.ops.dplr.comba.records import Inputs, Options
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.dplr.comba.forward import forward

    checks.gates("g", x.g, x.cu_seqlens)
    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    from fla_edu.ops.dplr.comba.backward import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.dplr.comba.forward import empty_saved

    final = empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    return Results(o=x.v.new_empty(x.v.shape), final=final, saved=empty_saved(x, mode) if mode.training else None)


operator = Operator("comba", forward=_forward, backward=_backward, shapes=_shapes)
