"""Which of the caller's tensors plays which part in the kernels.

| the kernels' | q  | k | v | do | state |
|--------------|----|---|---|----|-------|
| GLA and KDA  | q  | k | v | do | S     |
| Oja's rule   | do | v | k | q  | S^T   |
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.channel import tables
from fla_edu.ops.channel.records import Inputs, Options
from fla_edu.ops.common.activation import Gate, gate_of, parameter_gradients
from fla_edu.ops.common.activation_naive import of_beta, of_g
from fla_edu.ops.common.l2norm import normalised
from fla_edu.ops.common.tiles import Constant, View, optional_view
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.gather import gather
from fla_edu.runtime.launch import constant
from fla_edu.runtime.replay import contiguous, recorded


class Sides(NamedTuple):
    """A call's tensors by the kernels' names, as one kernel argument."""

    q: View | None  # Oja's forward has none
    k: View
    v: View
    g: Gate
    beta: Gate
    do: Any  # a `View`, which the forward of GLA and KDA lacks
    tables: Any  # `Tables`, which Hopper's own kernels do without
    ERASES: Constant  # there is a `beta`. A constant must come last: see `Job`


def sides(call: Call, x: Inputs, options: Options, do: Tensor | None, portable: bool = True) -> Sides:
    """A norm makes a copy. Weights for each token, as in the delta rules, spill more and take longer in all."""
    dtype = call.working_dtype if portable else x.v.dtype
    q = call.view(normalised(x.q, dtype) if options.normalise_q else x.q)
    k = call.view(normalised(x.k, dtype) if options.normalise_k else x.k)
    v, do_view = call.view(x.v), optional_view(do, call.H)
    if options.mirrored:
        q, k, v, do_view = do_view, v, k, q
    g, beta = gate_of(x.g, of_g(x, options), call.H), gate_of(x.beta, of_beta(options), call.H)
    gates_dtype = torch.float32 if call.precision == "tf32x3" else torch.float16
    made = tables.make(x.v, gates_dtype, call.working_dtype) if portable else None
    return Sides(q=q, k=k, v=v, g=g, beta=beta, do=do_view, tables=made, ERASES=constant(x.beta is not None))


@recorded
def _transposed(states: Tensor) -> Tensor:
    return states.mT.clone(memory_format=torch.contiguous_format)


def oriented(states: Tensor | None, options: Options) -> Tensor | None:
    """From the caller's states to the kernels', or back."""
    return _transposed(states) if options.mirrored and states is not None else contiguous(states)


def by_the_callers_names(
    call: Call, x: Inputs, options: Options, *, dq: Tensor, dk: Tensor, dv: Tensor, dg: Tensor, dbeta: Tensor | None,
    dparameters: Tensor | None, dinitial: Tensor | None,
) -> Inputs:
    """The gradients, from the kernels' `dk`, `dv` and `dinitial`. It adds up shared heads, and undoes the norms."""
    dA_log, ddt_bias = parameter_gradients(dparameters, x.A_log, x.dt_bias)  # only a raw gate has them
    return Inputs(
        q=gather(call, x.q, dq, normalised=options.normalise_q),
        k=gather(call, x.k, dv if options.mirrored else dk, normalised=options.normalise_k),
        v=gather(call, x.v, dk if options.mirrored else dv),
        g=dg,
        beta=dbeta,
        A_log=dA_log,
        dt_bias=ddt_bias,
        initial=oriented(dinitial, options),
        cu_seqlens=None,
    )
