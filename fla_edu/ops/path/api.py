"""The public PaTH operators, and below them the way from their arguments to a back end."""

from typing import Any

from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.engine.hopper import choice
from fla_edu.ops.path import butterfly
from fla_edu.ops.path.cache import PathCache
from fla_edu.ops.path.records import Inputs, Options, Saved
from fla_edu.ops.variants import PATH
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream, needs_gradient

# For 16 bits. In a smaller head, a chunk's directions overlap so much that its reflections cancel float16's digits.
FEWEST_CHANNELS = 16


def parallel_path_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    use_cache: bool = False,
    *,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """PaTH attention (Yang et al., 2025): softmax attention whose position encoding the tokens choose.

    With `H_t = I - beta_t w_t w_t^T`, the score of query `i` for key `j <= i` is
    `scale * (q_i^T H_i ... H_(j+1) k_j + g_(j+1) + ... + g_i)`. Keep `0 <= beta * w . w <= 2`, so that no factor
    lengthens a key. Time is quadratic in `T`, and memory linear. `parallel_path_attention` is another name for it.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 128. They may have a multiple of the heads of `k`; `g` and the
            output then have that many too.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 128.
        w: The factors' directions, shaped like `k`, in any floating-point dtype.
        beta: Their strengths, `[B, T, H]`, in any floating-point dtype.
        g: Optional log forget gates, `[B, T, H]`: anything from 0 down to `-inf`.
        scale: Multiplies the scores, gates included. `K ** -0.5` by default.
        cu_seqlens: `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`), on the device of `q`.
        use_cache: Whether to return the keys that `PathCache.from_prefill` needs.
        cu_seqlens_cpu: A copy of `cu_seqlens` on the host. It is only checked.
        backend: `"auto"`, `"torch"`, `"triton"`, or `"portable"` for the kernels that every card has.
        **shared: fla-core's hints, which are not needed. Its other options are refused by name.

    Returns:
        The output, `[B, T, H, V]` in the dtype of `v`, and `k_cache` or `None`. `k_cache` is shaped and typed like
            `k`, or float32 for mixed dtypes, and each of its keys has been through every later factor of its sequence.
            It carries no gradient: its `requires_grad` is `False`.
    """
    given = checks.call(
        PATH, "parallel_path_attn", q, k, v, extras=_extras(w, beta, g), scale=scale, initial_state=None,
        cu_seqlens=cu_seqlens, cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, shared=shared,
        flags={"use_cache": use_cache},
    )
    q, k, v = given.q, given.k, given.v
    if q.shape[3] < FEWEST_CHANNELS and q.element_size() == 2:
        q, k, v = q.float(), k.float(), v.float()
    x = Inputs(q=q, k=k, v=v, w=w, beta=beta, g=g, cu_seqlens=given.cu_seqlens)
    o, k_cache = _operator(x, Options(scale=given.scale, want_cache=use_cache), backend)
    return o.to(given.dtype), None if k_cache is None else k_cache.to(given.k.dtype)


parallel_path_attention = parallel_path_attn


def path_attn_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    cache: PathCache,
    scale: float | None = None,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """PaTH for decoding: put the cached keys through the new token's factor, append the token, and attend.

    The tensors are those of `parallel_path_attn`, with a batch row for each sequence of `cache`, which is updated in
    place. `T` is usually 1; more tokens are taken one after another. There is no backward.

    A call that would pass the cache's capacity raises `ValueError`, and changes nothing. The replay of a CUDA graph
    cannot raise: there, and in later calls, a full sequence stays as it is and its output is NaN. So it is, too, in a
    compiled call after the caller has copied a full sequence into the cache.

    A call also raises `ValueError`, and changes nothing, if one of the cache's `lengths` is neither 0 nor where that
    sequence's tokens end. In a graph's replay or a compiled call, it gives NaN and counts as full from then on.

    Returns:
        The output, `[N, T, H, V]`.
    """
    given = checks.call(
        PATH, "path_attn_step", q, k, v, extras=_extras(w, beta, g), scale=scale, initial_state=None, cu_seqlens=None,
        cu_seqlens_cpu=None, backend=backend, shared={}, flags={},
    )
    q, k, v, scale = given.q, given.k, given.v, given.scale
    if not isinstance(cache, PathCache):
        raise TypeError(f"cache is a {type(cache).__name__}; expected a PathCache")
    cache._check_step(k, v, g)
    if needs_gradient(q, k, v, w, beta, g):
        raise ValueError("an input requires a gradient, and path_attn_step has none; expected torch.no_grad()")
    return cache._steps(q, k, v, w, beta, g, scale, backend).to(given.dtype)


def _extras(w: Tensor, beta: Tensor, g: Tensor | None) -> dict[str, Tensor]:
    return {"w": w, "beta": beta} if g is None else {"w": w, "beta": beta, "g": g}


def _gated(x: Inputs) -> tuple[Tensor, ...]:
    return x.q, x.k, x.v, x.w, x.beta, x.q.new_zeros(x.q.shape[:3]) if x.g is None else x.g


def _on_this_card(x: Inputs, mode: Mode) -> Mode:
    return mode._replace(portable=True) if choice.untested(x.q.device) else mode


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    """The key cache takes the place of a final state. The kernels are imported late, as they need Triton."""
    checks.gates("g", x.g, x.cu_seqlens)
    if not mode.kernels:
        o, cache = butterfly.forward(_gated(x), options.scale, x.cu_seqlens, options.want_cache)
        return Results(o=o, final=cache)
    from fla_edu.ops.path.forward import forward

    return forward(x, options, _on_this_card(x, mode))


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        dq, dk, dv, dw, dbeta, dg = butterfly.backward(_gated(x), options.scale, x.cu_seqlens, upstream.do)
        return Inputs(q=dq, k=dk, v=dv, w=dw, beta=dbeta, g=dg, cu_seqlens=None)
    from fla_edu.ops.path.backward import backward

    return backward(x, options, saved, upstream, _on_this_card(x, mode))


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    o = x.v.new_empty((*x.q.shape[:3], x.v.shape[3]))
    cache = x.k.new_empty(x.k.shape) if options.want_cache else None
    if not (mode.kernels and mode.training):
        return Results(o=o, final=cache)
    from fla_edu.ops.path.forward import empty_saved

    return Results(o=o, final=cache, saved=empty_saved(x, mode))


_operator = Operator("path", forward=_forward, backward=_backward, shapes=_shapes, final_has_gradient=False)
