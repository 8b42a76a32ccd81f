"""The public operators with one gate for each channel, and below them the way from their arguments to a back end.

`chunk_kda` documents the arguments that they share.
"""

from typing import Any

from torch import Tensor

from fla_edu.ops.channel import naive
from fla_edu.ops.channel.records import Inputs, Options, Saved
from fla_edu.ops.common import checks, raw_options
from fla_edu.ops.common.activation_naive import activated, activated_backward, of_beta, of_g
from fla_edu.ops.common.decoding import decode_operator, is_short
from fla_edu.ops.common.l2norm_naive import with_norms
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.raw_options import RawOptions
from fla_edu.ops.common.sizes import empty_states, state_dtype
from fla_edu.ops.common.stateful import Stateful
from fla_edu.ops.common.torch_loop import Loop, OneChunk
from fla_edu.ops.engine.hopper.choice import why_portable
from fla_edu.ops.variants import GLA, KDA, KEY_GATE, OJA, Variant
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def chunk_kda(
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
    """Kimi Delta Attention (Kimi Team, 2025): the gated delta rule with a decay for each channel of the keys.

    At each token, `S = diag(exp(g)) S`, then `S += beta * k (v - S^T k)^T`, and the output is `scale * S^T q`. The
    state stays bounded while `0 <= beta * k . k <= 2`.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 256.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256. They may have a multiple of the heads of `q` and `k`; `g`,
            `beta`, the states and the output then have that many too.
        g: Log decays, `[B, T, H, K]`: anything from 0 down to `-inf`.
        beta: Step sizes, `[B, T, H]`.
        scale: Multiplies the output. `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.
        use_qk_l2norm_in_kernel: Whether to replace each row `x` of `q` and `k` by `x / sqrt(x . x + 1e-6)`.
        use_gate_in_kernel: Whether `g` is raw, as a projection gives it. The log decays are then
            `-exp(A_log) * softplus(g + dt_bias)`.
        A_log: `[H]` or `[1, 1, H, 1]`, for a raw `g`. Zeros by default.
        dt_bias: `[H * K]` or `[H, K]`, for a raw `g`. Zeros by default.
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
        KDA, "chunk_kda", q, k, v, {"g": g, "beta": beta}, raw, scale, initial_state,
        output_final_state, {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}, cu_seqlens, cu_seqlens_cpu, backend,
        shared,
    )


@decode_operator
def fused_recurrent_kda(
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
    """`chunk_kda` for decoding: the same arguments, results and state."""
    raw = RawOptions(
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
    )
    return _run(
        KDA, "fused_recurrent_kda", q, k, v, {"g": g, "beta": beta}, raw, scale, initial_state,
        output_final_state, {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}, cu_seqlens, cu_seqlens_cpu, backend,
        shared,
    )


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention (Yang et al., 2023): `S = diag(exp(g)) S + k v^T`.

    The arguments that are not listed here are as in `chunk_kda`.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 256.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256. They may have a multiple of the heads of `q` and `k`.
        g: Log decays, `[B, T, H, K]`: anything from 0 down to `-inf`.
        scale: Multiplies the output. `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    return _run(
        GLA, "chunk_gla", q, k, v, {"g": g}, RawOptions(), scale, initial_state,
        output_final_state, {}, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    gk: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla` for decoding: the same arguments, results and state. `gk` is fla-core's name for `g`."""
    if g is not None and gk is not None:
        raise TypeError("fused_recurrent_gla() got both g and gk; expected one, as they are two names for the gates")
    if gk is not None:
        checks.qkv(q, k, v, GLA.limits)
        checks.extras_fit({"gk": gk}, GLA._replace(inputs={"gk": KEY_GATE}), q, k, v)  # for an error to name it
    return _run(
        GLA, "fused_recurrent_gla", q, k, v, {"g": g if gk is None else gk}, RawOptions(), scale, initial_state,
        output_final_state, {}, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


def chunk_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated Oja rule (after Oja, 1982): `chunk_kda` with keys and values exchanged, read from the other side.

    At each token, `S = S diag(exp(gv))`, then `S += beta * (k - S v) v^T`, and the output is `scale * S^T q`. The
    state stays bounded only while `0 <= beta * v . v <= 2`, and no flag touches `v`: **normalise it before the call**.
    The arguments that are not listed here are as in `chunk_kda`.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 256.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256. They may have a multiple of the heads of `q` and `k`.
        gv: Log decays, `[B, T, H, V]`: anything from 0 down to `-inf`.
        beta: Step sizes, `[B, T, H]`.
        scale: Multiplies the output. `K ** -0.5` by default.
        initial_state: `[N, H, K, V]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.
        use_q_l2norm: Whether to normalise the rows of `q`.
        use_k_l2norm: Whether to normalise the rows of `k`.
        use_qk_l2norm_in_kernel: `True` turns both of those on, and `False` changes nothing.
        use_gate_in_kernel: Whether `gv` is raw. `dt_bias` is then `[H * V]` or `[H, V]`.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    norms = {
        "use_q_l2norm": use_q_l2norm, "use_k_l2norm": use_k_l2norm, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel
    }
    raw = RawOptions(
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
    )
    return _run(
        OJA, "chunk_gated_oja_rule", q, k, v, {"gv": gv, "beta": beta}, raw, scale, initial_state,
        output_final_state, norms, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_oja_rule` for decoding: the same arguments, results and state."""
    norms = {
        "use_q_l2norm": use_q_l2norm, "use_k_l2norm": use_k_l2norm, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel
    }
    raw = RawOptions(
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
    )
    return _run(
        OJA, "fused_recurrent_gated_oja_rule", q, k, v, {"gv": gv, "beta": beta}, raw, scale, initial_state,
        output_final_state, norms, cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


fused_chunk_gla = chunk_gla  # fla-core's name for keeping the state in registers, which the scan always does


def _run(
    variant: Variant, function: str, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any], raw: RawOptions,
    scale: float | None, initial_state: Tensor | None, want_final: bool, norms: dict[str, bool],
    cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, backend: str, shared: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    given = checks.call(
        variant, function, q, k, v, extras=extras, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, shared=shared,
        flags={"output_final_state": want_final, **norms},
    )
    mirrored, both_norms = variant.transition == "mirrored", norms.get("use_qk_l2norm_in_kernel", False)
    g = extras["gv" if mirrored else "g"]
    for_g, for_beta = raw_options.for_g(raw, g, "V" if mirrored else "K"), raw_options.for_beta(raw)
    x = Inputs(
        q=given.q, k=given.k, v=given.v, g=g, beta=extras.get("beta"), A_log=for_g.A_log, dt_bias=for_g.dt_bias,
        initial=given.initial, cu_seqlens=given.cu_seqlens,
    )
    options = Options(
        scale=given.scale, mirrored=mirrored, normalise_q=both_norms or norms.get("use_q_l2norm", False),
        normalise_k=both_norms or norms.get("use_k_l2norm", False), g_form=for_g.form, g_bound=for_g.bound,
        beta_form=for_beta.form, beta_bound=for_beta.bound, want_final=want_final, decoding=function == variant.decode,
    )
    return _stateful(x, options, backend, given.asked, given.dtype)


def _in_pytorch(x: Inputs, options: Options) -> tuple[Loop, OneChunk]:
    """The PyTorch back end, and the backward of one of its chunks."""
    rule: tuple[OneChunk, OneChunk] = naive.kda_chunk, naive.kda_chunk_backward
    if options.mirrored:
        rule = naive.oja_chunk, naive.oja_chunk_backward
    elif x.beta is None:
        rule = naive.gla_chunk, naive.gla_chunk_backward
    tensors = [x.q, x.k, x.v, activated(of_g(x, options), x.g, state_dtype(x.q))]
    if x.beta is not None:
        tensors.append(activated(of_beta(options), x.beta, state_dtype(x.q)))
    one_chunk, one_chunk_backward = with_norms(*rule, options.scale, of_q=options.normalise_q, of_k=options.normalise_k)
    return Loop(one_chunk, tensors, x.initial, x.cu_seqlens), one_chunk_backward


def _check_gates(x: Inputs, options: Options) -> None:
    if options.g_form == "given":
        checks.gates("gv" if options.mirrored else "g", x.g, x.cu_seqlens)


def _takes_portable(x: Inputs, mode: Mode) -> bool:
    """Both passes and `_shapes` must agree on this, since the two paths save different tensors."""
    return mode.portable or bool(why_portable(x.k, x.v, x.g))


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    _check_gates(x, options)
    if not mode.kernels:
        loop, _ = _in_pytorch(x, options)
        o, final = loop.forward(like=x.v)
        return Results(o=o, final=final if options.want_final else None)
    if options.decoding and not mode.training and is_short(x.q, x.cu_seqlens):
        from fla_edu.ops.channel.decode import decode

        return decode(x, options)
    if _takes_portable(x, mode):
        from fla_edu.ops.channel.forward import forward
    else:
        from fla_edu.ops.channel.hopper.forward import forward

    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        loop, one_chunk_backward = _in_pytorch(x, options)
        (dq, dk, dv, dg, *rest), dinitial = loop.backward(one_chunk_backward, upstream.do, upstream.dfinal)
        dg, (dA_log, ddt_bias) = activated_backward(of_g(x, options), x.g, dg)
        dbeta = activated_backward(of_beta(options), x.beta, rest[0])[0] if rest else None
        return Inputs(
            q=dq, k=dk, v=dv, g=dg, beta=dbeta, A_log=dA_log, dt_bias=ddt_bias, initial=dinitial, cu_seqlens=None
        )
    if _takes_portable(x, mode):
        from fla_edu.ops.channel.backward import backward
    else:
        from fla_edu.ops.channel.hopper.backward import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    o, final = x.v.new_empty(x.v.shape), empty_states(x.q, x.v, x.cu_seqlens) if options.want_final else None
    if not (mode.kernels and mode.training):
        return Results(o=o, final=final)
    if _takes_portable(x, mode):
        from fla_edu.ops.channel.forward import empty_saved
    else:
        from fla_edu.ops.channel.hopper.forward import empty_saved

    return Results(o=o, final=final, saved=empty_saved(x, options, mode))


def _on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    from fla_edu.ops.channel.decode import on_a_pool

    _check_gates(x, options)
    return on_a_pool(x, options, slots)


_operator = Operator("channel", forward=_forward, backward=_backward, shapes=_shapes)
_stateful = Stateful(_operator, on_a_pool=_on_a_pool)
