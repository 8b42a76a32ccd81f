"""From checked arguments to a back end, for the recurrence and for its non-causal form.

The kernels are imported when they are needed, so that the package works without Triton.
"""

import functools
from typing import Any

from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.checks import Checked
from fla_edu.ops.common.decoding import is_short
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import empty_states, state_dtype
from fla_edu.ops.common.stateful import Stateful
from fla_edu.ops.common.torch_loop import Loop
from fla_edu.ops.decay import naive
from fla_edu.ops.decay.records import Algorithm, Inputs, NoncausalInputs, NoncausalOptions, Options
from fla_edu.runtime.backend import no_autocast
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def run(
    given: Checked, g: Tensor, want_final: bool, algorithm: Algorithm, backend: str, gates_name: str = ""
) -> Any:
    """The output and the states of a checked call, with the gates `g`."""
    x = Inputs(q=given.q, k=given.k, v=given.v, g=g, initial=given.initial, cu_seqlens=given.cu_seqlens)
    options = Options(scale=given.scale, want_final=want_final, algorithm=algorithm, gates_name=gates_name)
    return stateful(x, options, backend, given.asked, given.dtype)


def _in_pytorch(x: Inputs, options: Options) -> Loop:
    """Per-head gates are spread out in the state's dtype, to be summed in it."""
    g = x.g.to(state_dtype(x.q)).expand(x.v.shape[:3])
    return Loop(functools.partial(naive.one_chunk, scale=options.scale), (x.q, x.k, x.v, g), x.initial, x.cu_seqlens)


def _check_gates(x: Inputs, options: Options) -> None:
    if options.gates_name:
        checks.gates(options.gates_name, x.g, x.cu_seqlens, negated=options.gates_name in ("slopes", "ed"))


def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    _check_gates(x, options)
    if not mode.kernels:
        o, final = _in_pytorch(x, options).forward(like=x.v)
        return Results(o=o, final=final if options.want_final else None)
    if options.algorithm == "quadratic":
        from fla_edu.ops.decay import quadratic

        return quadratic.forward(x, options, mode)
    if options.algorithm == "decode" and not mode.training and is_short(x.q, x.cu_seqlens):
        from fla_edu.ops.decay.decode import decode

        return decode(x, options)
    from fla_edu.ops.decay.forward import forward as by_the_scan

    return by_the_scan(x, options, mode)


def backward(x: Inputs, options: Options, saved: None, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        one_chunk_backward = functools.partial(naive.one_chunk_backward, scale=options.scale)
        (dq, dk, dv, dg), dinitial = _in_pytorch(x, options).backward(one_chunk_backward, upstream.do, upstream.dfinal)
        dg = (dg if x.g.ndim == 3 else dg.sum((0, 1))).to(x.g.dtype)
        return Inputs(q=dq, k=dk, v=dv, g=dg, initial=dinitial, cu_seqlens=None)
    if options.algorithm == "quadratic" and "g" not in upstream.wanted:  # only the scan has a gates' gradient
        from fla_edu.ops.decay import quadratic

        return quadratic.backward(x, options, saved, upstream, mode)
    from fla_edu.ops.decay.backward import backward as by_the_scan

    return by_the_scan(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    final = empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    return Results(o=x.v.new_empty(x.v.shape), final=final)


def _on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    from fla_edu.ops.decay.pool import on_a_pool

    _check_gates(x, options)
    return on_a_pool(x, options, slots)


stateful = Stateful(Operator("decay", forward=forward, backward=backward, shapes=_shapes), on_a_pool=_on_a_pool)


def _without_a_mask(q: Tensor, k: Tensor, v: Tensor, mode: Mode) -> Tensor:
    """`q (k^T v)`."""
    if not mode.kernels:
        with no_autocast(q):
            return v.new_empty(v.shape).copy_(naive.noncausal(*(x.to(state_dtype(q)) for x in (q, k, v))))
    from fla_edu.ops.decay.noncausal import noncausal as by_the_kernels

    return by_the_kernels(q, k, v, mode.precision)


def _noncausal_forward(x: NoncausalInputs, options: NoncausalOptions, mode: Mode) -> Results:
    return Results(o=_without_a_mask(x.q, x.k, x.v, mode))


def _noncausal_backward(
    x: NoncausalInputs, options: NoncausalOptions, saved: None, upstream: Upstream, mode: Mode
) -> NoncausalInputs:
    """It is the forward, with the roles exchanged."""
    return NoncausalInputs(
        q=_without_a_mask(upstream.do, x.v, x.k, mode),
        k=_without_a_mask(x.v, upstream.do, x.q, mode),
        v=_without_a_mask(x.k, x.q, upstream.do, mode),
    )


def _noncausal_shapes(x: NoncausalInputs, options: NoncausalOptions, mode: Mode) -> Results:
    return Results(o=x.v.new_empty(x.v.shape))


noncausal = Operator("noncausal", forward=_noncausal_forward, backward=_noncausal_backward, shapes=_noncausal_shapes)
