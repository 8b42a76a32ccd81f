"""Published rules that can be rewritten as a call of DPLR or of the gated delta rule. Lesson 21.

The public functions come first, and the rewritings last. Those are PyTorch's element-wise operations, and serve every
kind of call. For the kind that a model trains with, `gdn2/` and `comba/` have faster ways.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common import checks, interleaving, raw_options, state_options
from fla_edu.ops.common.activation_naive import activated
from fla_edu.ops.common.l2norm_naive import normalise
from fla_edu.ops.common.raw_options import RawOptions
from fla_edu.ops.common.sizes import state_dtype
from fla_edu.ops.delta.api import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla_edu.ops.dplr.api import chunk_dplr_delta_rule, fused_recurrent_dplr_delta_rule
from fla_edu.ops.dplr.comba import operator as comba
from fla_edu.ops.dplr.gdn2 import operator as gdn2
from fla_edu.ops.variants import COMBA, DELTA_PRODUCT, GDN2, RWKV7, Variant
from fla_edu.runtime.backend import Backend, uses_kernels
from fla_edu.runtime.operator import needs_gradient


def chunk_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None = 1.0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """RWKV-7 (Peng et al., 2025): `chunk_dplr_delta_rule` with `r` for `q`, `w` for `gk`, and a scale of 1."""
    call = _call(False, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _rwkv7(call, r, w, k, v, a, b)


def fused_recurrent_rwkv7(
    r: Tensor,
    w: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    scale: float | None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_rwkv7` for decoding. It needs a `scale`, since fla-core's two forms have different defaults."""
    call = _call(True, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _rwkv7(call, r, w, k, v, a, b)


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """DeltaProduct (Siems et al., 2025): each token decays the state once, and then takes several delta rule steps.

    `k`, `v` and `beta` have `num_householder` rows for each token, side by side along time. `q`, `g` and the output
    have one, and `cu_seqlens` counts those. `g` may be `None`. The rest is as in `chunk_gated_delta_rule`.
    """
    call = _call(False, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _product(call, q, k, v, g, beta, num_householder, use_qk_l2norm_in_kernel)


def fused_recurrent_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_product` for decoding: the same arguments, results and state."""
    call = _call(True, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _product(call, q, k, v, g, beta, num_householder, use_qk_l2norm_in_kernel)


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet-2 (Hatamizadeh, Choi and Kautz, 2026): KDA whose step size is `b` to erase, and `w` to write.

    Each token does `S = diag(exp(g)) S`, and then `S = S + k (w * v - S^T (b * k))^T`. `g` and `b` are `[B, T, H, K]`,
    and `w` is `[B, T, H, V]`. The rest is as in `chunk_kda`.
    """
    raw = RawOptions(use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    call = _call(False, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _gdn2(call, q, k, v, g, b, w, use_qk_l2norm_in_kernel, raw)


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gdn2` for decoding: the same arguments, results and state."""
    raw = RawOptions(use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    call = _call(True, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _gdn2(call, q, k, v, g, b, w, use_qk_l2norm_in_kernel, raw)


def chunk_comba(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor,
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
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """Comba (Hu et al., 2025): the gated delta rule with a key of its own for the guess, `p`, which is shaped like `k`.

    Each token does `S = exp(g) S + beta k (v - S^T p)^T`, where `p` reads before the decay. The L2 norm applies to `p`
    too. The rest is as in `chunk_gated_delta_rule`.
    """
    call = _call(False, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _comba(call, q, k, v, p, g, beta, use_qk_l2norm_in_kernel)


def fused_recurrent_comba(
    q: Tensor,
    k: Tensor,
    *,
    v: Tensor,
    p: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_comba` for decoding. From `v` on it takes keywords, since fla-core's two forms have different orders."""
    call = _call(True, scale, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu, backend, shared)
    return _comba(call, q, k, v, p, g, beta, use_qk_l2norm_in_kernel)


class Rewritten(NamedTuple):
    """What a call hands on as it is."""

    decoding: bool
    options: dict[str, Any]
    through: Callable[[Any], Any]  # is given the operator to call, for `context_parallel` to wrap

    def dplr(self, *inputs: Tensor, gates_name: str = "g") -> Any:
        operator = fused_recurrent_dplr_delta_rule if self.decoding else chunk_dplr_delta_rule
        return self.through(operator)(*inputs, _gates_name=gates_name, **self.options)


def _as_it_is(operator: Any) -> Any:
    return operator


def _call(
    decoding: bool, scale: Any, initial_state: Any, output_final_state: Any, cu_seqlens: Any, cu_seqlens_cpu: Any,
    backend: Any, shared: dict[str, Any],
) -> Rewritten:
    through = shared.pop("_through", _as_it_is)
    options = dict(
        scale=scale, initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, **shared,
    )
    return Rewritten(decoding=decoding, options=options, through=through)


def _for_own_kernels(
    call: Rewritten, variant: Variant, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor], normalised: Any
) -> checks.Checked | None:
    """The checked call; or None if it is for PyTorch, or needs what only DPLR's operator offers."""
    if call.decoding or call.through is not _as_it_is:
        return None
    shared = dict(call.options)
    named = {name: shared.pop(name) for name in ("scale", "initial_state", "cu_seqlens", "cu_seqlens_cpu", "backend")}
    flags = {"output_final_state": shared.pop("output_final_state"), "use_qk_l2norm_in_kernel": normalised}
    given = checks.call(variant, variant.chunk, q, k, v, extras=extras, flags=flags, shared=shared, **named)
    plain = not (given.asked.every or given.asked.invariant) and given.asked.slots is None
    return given if plain and uses_kernels(named["backend"], given.q.device, given.q.dtype) else None


def _as_asked(given: checks.Checked, o: Tensor, final: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return o.to(given.dtype), state_options.transposed(final) if given.asked.v_first else final


def _operands(
    call: Rewritten, variant: Variant, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor], normalised: Any
) -> list[Tensor]:
    """`q`, `k`, `v` and the `extras`, checked and fit for arithmetic. The keys get their norms."""
    q, k, v = checks.qkv(q, k, v, variant.limits)
    checks.extras_fit(extras, variant, q, k, v)
    offsets = checks.offsets(call.options["cu_seqlens"], call.options["cu_seqlens_cpu"], q)
    x = {"q": q, "k": k, "v": v, **extras}
    if offsets is not None and needs_gradient(*x.values()):  # padding may hold NaN, and its gradient must be 0
        real = torch.arange(q.shape[1], device=q.device) < offsets[-1]
        x = {name: torch.where(real.view(-1, *[1] * (t.ndim - 2)), t, 0) for name, t in x.items()}
    if checks.flag("use_qk_l2norm_in_kernel", normalised):
        x |= {name: normalise(_wide(x[name])).to(x[name].dtype) for name in ("q", "k", "p") if name in x}
    return list(x.values())


def _wide(x: Tensor) -> Tensor:
    return x.to(state_dtype(x))


def _spread(keys: Tensor, v: Tensor) -> Tensor:
    """With a copy of a shared head for each head of `v`."""
    return keys if keys.shape[2] == v.shape[2] else keys.repeat_interleave(v.shape[2] // keys.shape[2], 2)


def _rwkv7(call: Rewritten, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Any:
    checks.floating("r", r)
    checks.extras_fit({"w": w}, RWKV7, *checks.qkv(r, k, v, RWKV7.limits))
    return call.dplr(r, k, v, a, b, w, gates_name="w")


def _gdn2(
    call: Rewritten, q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, normalised: bool, raw: RawOptions
) -> Any:
    """A read after the decay is a read before it, with a decayed key."""
    extras = {"g": g, "b": b, "w": w}
    if (given := _for_own_kernels(call, GDN2, q, k, v, extras, normalised)) is not None:
        how = raw_options.for_g(raw, g)
        x = gdn2.Inputs(
            q=given.q, k=given.k, v=given.v, g=g, b=b, w=w, A_log=how.A_log, dt_bias=how.dt_bias,
            initial=given.initial, cu_seqlens=given.cu_seqlens,
        )
        options = gdn2.Options(
            scale=given.scale, normalise=normalised, g_form=how.form, g_bound=how.bound,
            want_final=call.options["output_final_state"],
        )
        return _as_asked(given, *gdn2.operator(x, options, call.options["backend"]))
    q, k, v, g, b, w = _operands(call, GDN2, q, k, v, extras, normalised)
    g, own = activated(raw_options.for_g(raw, g), g, state_dtype(q)), _spread(k, v)
    return call.dplr(q, k, (w * v).to(v.dtype), -_wide(g).exp() * b * own, own, g)


def _comba(
    call: Rewritten, q: Tensor, k: Tensor, v: Tensor, p: Tensor, g: Tensor, beta: Tensor, normalised: bool
) -> Any:
    extras = {"p": p, "g": g, "beta": beta}
    if (given := _for_own_kernels(call, COMBA, q, k, v, extras, normalised)) is not None:
        x = comba.Inputs(
            q=given.q, k=given.k, v=given.v, p=p.to(given.k.dtype), g=g, beta=beta, initial=given.initial,
            cu_seqlens=given.cu_seqlens,
        )
        options = comba.Options(scale=given.scale, normalise=normalised, want_final=call.options["output_final_state"])
        return _as_asked(given, *comba.operator(x, options, call.options["backend"]))
    q, k, v, p, g, beta = _operands(call, COMBA, q, k, v, extras, normalised)
    beta, own = _wide(beta)[..., None], _spread(k, v)
    return call.dplr(q, k, (beta * v).to(v.dtype), -beta * _spread(p, v), own, g[..., None].expand(own.shape))


def _product(
    call: Rewritten, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, n: int, normalised: bool
) -> Any:
    """The gate goes with a token's first step, and the query with its last."""
    if type(n) is not int or n < 1:
        raise ValueError(f"num_householder is {n!r}; expected a whole number of at least 1")
    checks.qkv(k, k, v, DELTA_PRODUCT.limits)
    B, rows, H, K = k.shape
    if rows % n:
        raise ValueError(f"k has {rows} rows along time; expected num_householder = {n} for each token")
    checks.tensor("q", q, "a row for each token, [B, T, H, K]", (B, rows // n, H, K), k.device, "k")
    g = q.new_zeros(*q.shape[:2], v.shape[2]) if g is None else g
    checks.tensor("g", g, "[B, T, H]", (*q.shape[:2], v.shape[2]), q.device)
    rest: list[Tensor | None] = [None] * (n - 1)
    o, *states = call.through(fused_recurrent_gated_delta_rule if call.decoding else chunk_gated_delta_rule)(
        interleaving.interleaved([*rest, q], q), k, v, interleaving.interleaved([g, *rest], g), beta,
        use_qk_l2norm_in_kernel=normalised, **interleaving.options_for(n, call.options, q),
    )
    return interleaving.apart(o, n)[-1].contiguous(), *states
