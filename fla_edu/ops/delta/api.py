"""The public operators of the delta family, and below them the way from their arguments to a back end.

`chunk_gated_delta_rule` documents the arguments that they share.
"""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common import checks, raw_options
from fla_edu.ops.common.activation_naive import activated, activated_backward, of_beta, of_g
from fla_edu.ops.common.decoding import decode_operator, is_short
from fla_edu.ops.common.l2norm_naive import with_norms
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.raw_options import RawOptions
from fla_edu.ops.common.sizes import empty_states, state_dtype
from fla_edu.ops.common.stateful import Stateful
from fla_edu.ops.common.torch_loop import Loop, OneChunk
from fla_edu.ops.delta import naive
from fla_edu.ops.delta.records import Inputs, Options, Saved
from fla_edu.ops.engine.hopper.choice import why_portable
from fla_edu.ops.variants import DELTA, GATED_DELTA, Variant
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule (Yang, Kautz and Hatamizadeh, 2024): decay the state, then correct what it holds for a key.

    At each token, `S *= exp(g)`, then `S += beta * k (v - S^T k)^T`, and the output is `scale * S^T q`. The state stays
    bounded while `0 <= beta * k . k <= 2`, which is why models normalise their keys.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 256.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256. They may have a multiple of the heads of `q` and `k`; `g`,
            `beta`, the states and the output then have that many too.
        g: Log decays, at most 0, `[B, T, H]`.
        beta: Step sizes, `[B, T, H]`.
        scale: Multiplies the output. `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.
        use_qk_l2norm_in_kernel: Whether to replace each row `x` of `q` and `k` by `x / sqrt(x . x + 1e-6)`.
        use_gate_in_kernel: Whether `g` is raw, as a projection gives it. The log decays are then
            `-exp(A_log) * softplus(g + dt_bias)`.
        A_log: `[H]`, which a raw `g` needs.
        dt_bias: `[H]`, for a raw `g`. Zeros by default.
        lower_bound: A number below 0. A raw `g` then stands for `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
        use_beta_sigmoid_in_kernel: Whether `beta` is raw. The step sizes are then `sigmoid(beta)`.
        allow_neg_eigval: Whether to double that sigmoid, so that a step can reflect the state.
        cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`), on the device of `q`.
        cu_seqlens_cpu: A copy of `cu_seqlens` on the host. It is only checked.
        backend: `"auto"`, `"torch"`, `"triton"`, or `"portable"` for the kernels that every card has.
        **shared: The options of every operator with a state: `state_v_first`, `return_intermediate_states`,
            `inplace_final_state`, `ssm_state_indices`, `num_accepted_tokens` and `batch_invariant`. fla-core's hints
            are accepted too.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    raw = RawOptions(
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
    )
    return _run(
        GATED_DELTA, "chunk_gated_delta_rule", q, k, v, {"g": g, "beta": beta}, raw, scale,
        initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` for decoding: the same arguments, results and state."""
    raw = RawOptions(
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
    )
    return _run(
        GATED_DELTA, "fused_recurrent_gated_delta_rule", q, k, v, {"g": g, "beta": beta}, raw, scale,
        initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """The delta rule (Schlag et al., 2021; chunked by Yang et al., 2024): `chunk_gated_delta_rule` with no decay.

    The arguments that are not listed here are as in that function.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 256.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256. They may have a multiple of the heads of `q` and `k`.
        beta: Step sizes, `[B, T, H]`.
        scale: Multiplies the output. `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    raw = RawOptions(use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval)
    return _run(
        DELTA, "chunk_delta_rule", q, k, v, {"beta": beta}, raw, scale,
        initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_delta_rule` for decoding: the same arguments, results and state."""
    raw = RawOptions(use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval)
    return _run(
        DELTA, "fused_recurrent_delta_rule", q, k, v, {"beta": beta}, raw, scale,
        initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


# fla-core's other names.
chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
fused_chunk_delta_rule = chunk_delta_rule


def _run(
    variant: Variant, function: str, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor], raw: RawOptions,
    scale: float | None, initial_state: Tensor | None, want_final: bool, normalise: bool, cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None, backend: str, shared: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    given = checks.call(
        variant, function, q, k, v, extras=extras, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, shared=shared,
        flags={"output_final_state": want_final, "use_qk_l2norm_in_kernel": normalise},
    )
    for_g, for_beta = raw_options.for_g(raw, extras.get("g")), raw_options.for_beta(raw)
    x = Inputs(
        q=given.q, k=given.k, v=given.v, g=extras.get("g"), beta=extras["beta"], A_log=for_g.A_log,
        dt_bias=for_g.dt_bias, initial=given.initial, cu_seqlens=given.cu_seqlens,
    )
    options = Options(
        scale=given.scale, normalise=normalise, g_form=for_g.form, g_bound=for_g.bound, beta_form=for_beta.form,
        beta_bound=for_beta.bound, want_final=want_final, decoding=function == variant.decode,
    )
    return _stateful(x, options, backend, given.asked, given.dtype)


def _in_pytorch(x: Inputs, options: Options) -> tuple[Loop, OneChunk]:
    """The PyTorch back end, and the backward of one of its chunks."""
    one_chunk, one_chunk_backward = with_norms(
        naive.one_chunk, naive.one_chunk_backward, options.scale, of_q=options.normalise, of_k=options.normalise
    )
    beta = activated(of_beta(options), x.beta, state_dtype(x.q))
    g = torch.zeros_like(beta) if x.g is None else activated(of_g(x, options), x.g, state_dtype(x.q))
    return Loop(one_chunk, (x.q, x.k, x.v, g, beta), x.initial, x.cu_seqlens), one_chunk_backward


def _check_gates(x: Inputs, options: Options) -> None:
    if options.g_form == "given":
        checks.gates("g", x.g, x.cu_seqlens)


def _takes_portable(x: Inputs, mode: Mode) -> bool:
    """`_forward` and `_shapes` must agree on this, since the two paths save different tensors."""
    return mode.portable or bool(why_portable(x.k, x.v))


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    """The kernels are imported when they are needed, so that the package works without Triton."""
    _check_gates(x, options)
    if not mode.kernels:
        loop, _ = _in_pytorch(x, options)
        o, final = loop.forward(like=x.v)
        return Results(o=o, final=final if options.want_final else None)
    if options.decoding and not mode.training and is_short(x.q, x.cu_seqlens):
        from fla_edu.ops.delta.decode import decode

        return decode(x, options)
    if _takes_portable(x, mode):
        from fla_edu.ops.delta.forward import forward
    else:
        from fla_edu.ops.delta.hopper.forward import forward

    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        loop, one_chunk_backward = _in_pytorch(x, options)
        (dq, dk, dv, dg, dbeta), dinitial = loop.backward(one_chunk_backward, upstream.do, upstream.dfinal)
        dg, (dA_log, ddt_bias) = activated_backward(of_g(x, options), x.g, dg)
        dbeta, _ = activated_backward(of_beta(options), x.beta, dbeta)
        return Inputs(
            q=dq, k=dk, v=dv, g=dg, beta=dbeta, A_log=dA_log, dt_bias=ddt_bias, initial=dinitial, cu_seqlens=None
        )
    if saved.states is None:
        from fla_edu.ops.delta.backward import backward
    else:
        from fla_edu.ops.delta.hopper.backward import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    o, final = x.v.new_empty(x.v.shape), empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    if not (mode.kernels and mode.training):
        return Results(o=o, final=final)
    if _takes_portable(x, mode):
        from fla_edu.ops.delta.forward import empty_saved
    else:
        from fla_edu.ops.delta.hopper.forward import empty_saved

    return Results(o=o, final=final, saved=empty_saved(x, options, mode))


def _on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    from fla_edu.ops.delta.decode import on_a_pool

    _check_gates(x, options)
    return on_a_pool(x, options, slots)


_operator = Operator("delta", forward=_forward, backward=_backward, shapes=_shapes)
_stateful = Stateful(_operator, on_a_pool=_on_a_pool)
