"""The public operators with one gate for each channel. `chunk_kda` documents the arguments that they share."""

from typing import Any

from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.backend import Algorithm, Backend
from fla_edu.ops.common.shortcut import shortcut
from fla_edu.ops.rules import function

LIMITS = 256, 256  # on K and V


def _run(
    name: str, rule: function.Rule, q: Tensor, k: Tensor, v: Tensor, gate: tuple[str, Any], beta: Tensor | None,
    scale: Any, initial: Tensor | None, want_final: bool, norms: tuple[bool, bool], cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None, backend: str, options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    q, k, v, scale, cu_seqlens = checks.call(name, q, k, v, scale, cu_seqlens, cu_seqlens_cpu, backend, options, LIMITS)
    B, T, H, V = v.shape
    axes, width = ("[B, T, H, V]", V) if rule == "oja" else ("[B, T, H, K]", q.shape[3])
    checks.tensor(*gate, axes, (B, T, H, width), v.device)
    if rule != "gla":
        checks.tensor("beta", beta, "[B, T, H]", (B, T, H), v.device)
    checks.state("initial_state", initial, q, v, cu_seqlens)
    algorithm: Algorithm = "chunk" if name.startswith("chunk") else "decode"
    return function.apply(
        q, k, v, gate[1], beta, initial, cu_seqlens, (rule, scale, bool(norms[0]), bool(norms[1])), bool(want_final),
        algorithm, backend,
    )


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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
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
        cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`), on the device of `q`.
        cu_seqlens_cpu: A copy of `cu_seqlens` on the host. It is only checked.
        backend: `"auto"`, `"torch"` or `"triton"`.
        **unsupported: Options of fla-core that are not implemented here are refused by name.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    return _run(
        "chunk_kda", "kda", q, k, v, ("g", g), beta, scale, initial_state, output_final_state,
        (use_qk_l2norm_in_kernel, use_qk_l2norm_in_kernel), cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )


@shortcut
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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` for decoding: the same arguments, results and state."""
    return _run(
        "fused_recurrent_kda", "kda", q, k, v, ("g", g), beta, scale, initial_state, output_final_state,
        (use_qk_l2norm_in_kernel, use_qk_l2norm_in_kernel), cu_seqlens, cu_seqlens_cpu, backend, unsupported,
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
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated linear attention (Yang et al., 2023): `S = diag(exp(g)) S + k v^T`, with `g` of shape `[B, T, H, K]`."""
    return _run(
        "chunk_gla", "gla", q, k, v, ("g", g), None, scale, initial_state, output_final_state,
        (False, False), cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )


@shortcut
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
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla` for decoding: the same arguments, results and state. `gk` is fla-core's name for `g`."""
    if g is not None and gk is not None:
        raise TypeError("fused_recurrent_gla() got both g and gk; expected one, as they are two names for the gates")
    gate = ("g", g) if gk is None else ("gk", gk)
    return _run(
        "fused_recurrent_gla", "gla", q, k, v, gate, None, scale, initial_state, output_final_state,
        (False, False), cu_seqlens, cu_seqlens_cpu, backend, unsupported,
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
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """The gated Oja rule (after Oja, 1982): `chunk_kda` with keys and values exchanged, read from the other side.

    At each token, `S = S diag(exp(gv))`, then `S += beta * (k - S v) v^T`, and the output is `scale * S^T q`. `gv` is
    `[B, T, H, V]`. The state stays bounded only while `0 <= beta * v . v <= 2`, and no flag touches `v`: **normalise it
    before the call**.

    `use_q_l2norm` and `use_k_l2norm` normalise one of `q` and `k` each. `use_qk_l2norm_in_kernel=True` turns both on,
    and `False` changes nothing.
    """
    norms = use_q_l2norm or use_qk_l2norm_in_kernel, use_k_l2norm or use_qk_l2norm_in_kernel
    return _run(
        "chunk_gated_oja_rule", "oja", q, k, v, ("gv", gv), beta, scale, initial_state, output_final_state,
        norms, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )


@shortcut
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
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_oja_rule` for decoding: the same arguments, results and state."""
    norms = use_q_l2norm or use_qk_l2norm_in_kernel, use_k_l2norm or use_qk_l2norm_in_kernel
    return _run(
        "fused_recurrent_gated_oja_rule", "oja", q, k, v, ("gv", gv), beta, scale, initial_state, output_final_state,
        norms, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )
