"""The public operators of the delta family. `chunk_gated_delta_rule` documents the arguments that they share."""

from typing import Any

from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.backend import Algorithm, Backend
from fla_edu.ops.common.shortcut import shortcut
from fla_edu.ops.rules import function

LIMITS = 256, 256  # on K and V


def _run(
    name: str, algorithm: Algorithm, q: Tensor, k: Tensor, v: Tensor, per_token: dict[str, Tensor], scale: Any,
    initial: Tensor | None, want_final: bool, normalise: bool, cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None, backend: str, options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    q, k, v, scale, cu_seqlens = checks.call(name, q, k, v, scale, cu_seqlens, cu_seqlens_cpu, backend, options, LIMITS)
    for argument, x in per_token.items():
        checks.tensor(argument, x, "[B, T, H]", v.shape[:3], v.device)
    checks.state("initial_state", initial, q, v, cu_seqlens)
    g, beta = per_token.get("g"), per_token["beta"]
    norms = bool(normalise), bool(normalise)
    return function.apply(
        q, k, v, g, beta, initial, cu_seqlens, ("delta", scale, *norms), bool(want_final), algorithm, backend
    )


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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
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
        cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`), on the device of `q`.
        cu_seqlens_cpu: A copy of `cu_seqlens` on the host. It is only checked.
        backend: `"auto"`, `"torch"` or `"triton"`.
        **unsupported: Options of fla-core that are not implemented here are refused by name.

    Returns:
        The output, shaped and typed like `v`, and the float32 final states or `None`.
    """
    return _run(
        "chunk_gated_delta_rule", "chunk", q, k, v, {"g": g, "beta": beta}, scale, initial_state,
        output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )


@shortcut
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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_rule` for decoding: the same arguments, results and state."""
    return _run(
        "fused_recurrent_gated_delta_rule", "decode", q, k, v, {"g": g, "beta": beta}, scale, initial_state,
        output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """The delta rule (Schlag et al., 2021; chunked by Yang et al., 2024): `chunk_gated_delta_rule` with no decay."""
    return _run(
        "chunk_delta_rule", "chunk", q, k, v, {"beta": beta}, scale, initial_state,
        output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )


@shortcut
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
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **unsupported: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_delta_rule` for decoding: the same arguments, results and state."""
    return _run(
        "fused_recurrent_delta_rule", "decode", q, k, v, {"beta": beta}, scale, initial_state,
        output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu, backend, unsupported,
    )
