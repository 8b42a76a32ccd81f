"""The public functions of the DPLR rule, and the way from their arguments to a back end."""

import functools
from typing import Any

from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.decoding import decode_operator, is_short
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import empty_states
from fla_edu.ops.common.stateful import Stateful
from fla_edu.ops.common.torch_loop import Loop
from fla_edu.ops.dplr import naive
from fla_edu.ops.dplr.records import Inputs, Options, Saved
from fla_edu.ops.variants import DPLR
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def chunk_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """The rule whose transition is diagonal plus rank one, as in RWKV-7 (Peng et al., 2025).

    Each token does `S = diag(exp(gk)) S + b (a^T S) + k v^T`, where `a` reads the state before the decay, and then
    outputs `scale * S^T q`. The state stays bounded while no `diag(exp(gk)) + b a^T` stretches a vector.

    Args:
        q: `[B, T, H, K]`, with `K` at most 256.
        k: `[B, T, H, K]`.
        v: `[B, T, H, V]`, with `V` at most 256. It may have a multiple of the heads of `q` and `k`.
        a: `[B, T, H, K]`, with the heads of `v`: the key that reads.
        b: Likewise: the key that writes what `a` has read.
        gk: Likewise: the logarithms of the decays, at most 0.
        scale: `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one for each sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.
        cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`), on the device of `q`.
        cu_seqlens_cpu: A copy of `cu_seqlens` on the host. It is only checked.
        backend: `"auto"`, `"torch"` or `"triton"`.
        **shared: The options of every operator with a state: `state_v_first`, `return_intermediate_states`,
            `inplace_final_state`, `ssm_state_indices`, `num_accepted_tokens` and `batch_invariant`. fla-core's hints
            are accepted too.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    return _run(
        "chunk_dplr_delta_rule", q, k, v, {"a": a, "b": b, "gk": gk}, scale, initial_state,
        output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_dplr_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    gk: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_dplr_delta_rule` for decoding: the same arguments, results and state."""
    return _run(
        "fused_recurrent_dplr_delta_rule", q, k, v, {"a": a, "b": b, "gk": gk}, scale, initial_state,
        output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


def _run(
    function: str, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor], scale: float | None,
    initial_state: Tensor | None, want_final: bool, cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None,
    backend: str, shared: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    shared.pop("lower_bound", None)  # to fla-core's DPLR it is a hint: a promise about the gates as they are given
    gates_name = shared.pop("_gates_name", "gk")  # from `relatives.py`
    given = checks.call(
        DPLR, function, q, k, v, extras=extras, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, shared=shared, flags={"output_final_state": want_final},
    )
    x = Inputs(
        q=given.q, k=given.k, v=given.v, a=extras["a"], b=extras["b"], g=extras["gk"], initial=given.initial,
        cu_seqlens=given.cu_seqlens,
    )
    options = Options(scale=given.scale, want_final=want_final, decoding=function == DPLR.decode, gates_name=gates_name)
    return _stateful(x, options, backend, given.asked, given.dtype)


def _in_pytorch(x: Inputs, options: Options) -> Loop:
    one_chunk = functools.partial(naive.one_chunk, scale=options.scale)
    return Loop(one_chunk, (x.q, x.k, x.v, x.a, x.b, x.g), x.initial, x.cu_seqlens)


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    """The kernels are imported when they are needed, so that the package works without Triton."""
    checks.gates(options.gates_name, x.g, x.cu_seqlens)
    if not mode.kernels:
        o, final = _in_pytorch(x, options).forward(like=x.v)
        return Results(o=o, final=final if options.want_final else None)
    if options.decoding and not mode.training and is_short(x.q, x.cu_seqlens):
        from fla_edu.ops.dplr.decode import decode

        return decode(x, options)
    from fla_edu.ops.dplr.forward import forward

    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        one_chunk_backward = functools.partial(naive.one_chunk_backward, scale=options.scale)
        found, dinitial = _in_pytorch(x, options).backward(one_chunk_backward, upstream.do, upstream.dfinal)
        dq, dk, dv, da, db, dg = found
        return Inputs(q=dq, k=dk, v=dv, a=da, b=db, g=dg, initial=dinitial, cu_seqlens=None)
    from fla_edu.ops.dplr.backward import backward

    return backward(x, options, saved, upstream, mode, False)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    o, final = x.v.new_empty(x.v.shape), empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    if not (mode.kernels and mode.training):
        return Results(o=o, final=final)
    from fla_edu.ops.dplr.forward import empty_saved
    from fla_edu.ops.dplr.settings import call_for

    return Results(o=o, final=final, saved=empty_saved(call_for(x, mode.precision)))


def _on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    from fla_edu.ops.dplr.decode import on_a_pool

    checks.gates(options.gates_name, x.g, x.cu_seqlens)
    return on_a_pool(x, options, slots)


_operator = Operator("dplr", forward=_forward, backward=_backward, shapes=_shapes)
_stateful = Stateful(_operator, on_a_pool=_on_a_pool)
