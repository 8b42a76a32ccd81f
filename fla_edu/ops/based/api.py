"""The public operators of Based (Arora et al., 2024): causal attention with weights `1 + s + s^2 / 2`.

`chunk_based` documents the arguments that they share.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.based import naive, settings
from fla_edu.ops.based.records import Algorithm, Inputs, Options, Saved
from fla_edu.ops.common import checks
from fla_edu.ops.common.decoding import decode_operator, is_short
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import sequences, state_dtype
from fla_edu.ops.common.stateful import Stateful
from fla_edu.ops.common.torch_loop import Loop
from fla_edu.ops.variants import BASED
from fla_edu.runtime.backend import Backend, uses_kernels
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream, needs_gradient


def chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_norm: bool = True,
    head_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """Based in linear time: token `i` weighs token `j <= i` by `1 + s + s ** 2 / 2`, for `s = scale * q_i . k_j`.

    A state is the sum of `features(k) (v, 1)^T` over the tokens so far. Its `F = (K + 1)(K + 2) / 2` rows are 1, then
    each `k[a]`, then each `k[a] * k[b]` with `b <= a`, by `a` and then by `b`. It does not depend on `scale` or
    `use_norm`.

    Args:
        q: Queries, `[B, T, H, K]`, with `K` at most 32. The operator applies the feature map itself.
        k: Keys, `[B, T, H, K]`.
        v: Values, `[B, T, H, V]`, with `V` at most 256.
        scale: Multiplies `q . k`. `K ** -0.5` by default.
        initial_state: `[N, H, F, V + 1]`, one state per sequence. Zeros by default.
        output_final_state: Whether to return the states after the last token.
        use_norm: Whether to divide by the sum of the weights, plus 1e-6.
        head_first: If true, `q`, `k`, `v` and the output are `[B, H, T, D]`.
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
        "chunk_based", "chunk", q, k, v, scale, initial_state, output_final_state, use_norm, head_first, cu_seqlens,
        cu_seqlens_cpu, backend, shared,
    )


@decode_operator
def fused_recurrent_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    use_norm: bool = True,
    head_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_based` for decoding: the same arguments, results and state.

    Long inputs, and calls that need gradients, run on the chunk kernels.
    """
    return _run(
        "fused_recurrent_based", "decode", q, k, v, scale, initial_state, output_final_state, use_norm, head_first,
        cu_seqlens, cu_seqlens_cpu, backend, shared,
    )


def fused_chunk_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> Tensor:
    """`chunk_based` in fla-core's calling convention: no state, and the output alone."""
    return _run(
        "fused_chunk_based", "chunk", q, k, v, scale, None, False, use_norm, head_first, cu_seqlens, cu_seqlens_cpu,
        backend, shared,
    )[0]


def parallel_based(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    use_norm: bool = True,
    head_first: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    backend: Backend = "auto",
    **shared: Any,
) -> Tensor:
    """`fused_chunk_based` by the tiled quadratic algorithm, which forms neither features nor states."""
    return _run(
        "parallel_based", "quadratic", q, k, v, scale, None, False, use_norm, head_first, cu_seqlens, cu_seqlens_cpu,
        backend, shared,
    )[0]


def _run(
    name: str, algorithm: Algorithm, q: Tensor, k: Tensor, v: Tensor, scale: Any, initial: Tensor | None,
    want_final: bool, use_norm: bool, head_first: bool, cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None,
    backend: str, shared: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    if isinstance(scale, bool):
        raise TypeError(
            "scale is a bool; expected a number or None. Older code passed use_scale in this place: "
            "pass None for use_scale=True, and 1.0 for use_scale=False"
        )
    given = checks.call(
        BASED, name, q, k, v, extras={}, scale=scale, initial_state=initial, cu_seqlens=cu_seqlens,
        cu_seqlens_cpu=cu_seqlens_cpu, backend=backend, shared=shared,
        flags={"output_final_state": want_final, "use_norm": use_norm, "head_first": head_first},
    )
    x = Inputs(q=given.q, k=given.k, v=given.v, initial=given.initial, cu_seqlens=given.cu_seqlens)
    options = Options(scale=given.scale, use_norm=use_norm, want_final=want_final, algorithm=algorithm)
    o, *states = _stateful(x, options, backend, given.asked, given.dtype)
    return o.transpose(1, 2) if head_first else o, *states


def _at_any_width(x: Inputs, options: Options, backend: str) -> tuple[Tensor, Tensor | None]:
    widest = settings.widest_values(x.v.dtype)
    too_wide = x.v.shape[3] > widest and uses_kernels(backend, x.q.device, x.q.dtype)
    if too_wide and not _decodes(x, options, needs_gradient(*x)):
        return _in_slices(widest, x, options, backend)
    return _operator(x, options, backend)


def _decodes(x: Inputs, options: Options, training: bool) -> bool:
    return options.algorithm == "decode" and not training and is_short(x.q, x.cu_seqlens)


def _in_slices(width: int, x: Inputs, options: Options, backend: str) -> tuple[Tensor, Tensor | None]:
    """A program holds all of its values in registers, so wider ones go a slice at a time, each with the normaliser."""
    slices = x.v.split(width, -1)
    states: list[Tensor | None] = [None] * len(slices)
    if x.initial is not None:
        states = [torch.cat([S, x.initial[..., -1:]], -1) for S in x.initial[..., :-1].split(width, -1)]
    results = [
        _operator(Inputs(q=x.q, k=x.k, v=values, initial=state, cu_seqlens=x.cu_seqlens), options, backend)
        for values, state in zip(slices, states, strict=True)
    ]
    o = torch.cat([o for o, _ in results], -1)
    finals = [final for _, final in results if final is not None]
    if not finals:
        return o, None
    *earlier, last = finals  # all have the same normaliser's column, and the last one's is kept
    return o, torch.cat([*(final[..., :-1] for final in earlier), last], -1)


def _empty_states(x: Inputs) -> Tensor:
    shape = sequences(x.q, x.cu_seqlens), x.q.shape[2], *BASED.state(x.q.shape[3], x.v.shape[3])
    return x.q.new_empty(shape, dtype=state_dtype(x.q))


def _in_pytorch(x: Inputs, options: Options) -> Loop:
    """The ones are an input, so that a row of padding has a 0 there and counts for nothing."""
    one_chunk = functools.partial(naive.one_chunk, scale=options.scale, use_norm=options.use_norm)
    initial = _empty_states(x).zero_() if x.initial is None else x.initial
    return Loop(one_chunk, (x.q, x.k, naive.with_ones(x.v)), initial, x.cu_seqlens)


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    """The kernels are imported when they are needed, so that the package works without Triton."""
    if not mode.kernels:
        o, final = _in_pytorch(x, options).forward(like=x.v)
        return Results(o=o, final=final if options.want_final else None)
    if _decodes(x, options, mode.training):
        from fla_edu.ops.based.decode import decode

        return decode(x, options)
    from fla_edu.ops.based.forward import forward

    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    if not mode.kernels:
        one_chunk_backward = functools.partial(naive.one_chunk_backward, scale=options.scale, use_norm=options.use_norm)
        (dq, dk, dvalues), dinitial = _in_pytorch(x, options).backward(one_chunk_backward, upstream.do, upstream.dfinal)
        dv = x.v.new_empty(x.v.shape).copy_(dvalues[..., :-1])
        return Inputs(q=dq, k=dk, v=dv, initial=dinitial, cu_seqlens=None)
    from fla_edu.ops.based.backward import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    o, final = x.v.new_empty(x.v.shape), _empty_states(x) if options.want_final else None
    if not (mode.kernels and mode.training):
        return Results(o=o, final=final)
    from fla_edu.ops.based.forward import empty_saved

    return Results(o=o, final=final, saved=empty_saved(x.v, options.use_norm))


def _on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    from fla_edu.ops.based.pool import on_a_pool

    return on_a_pool(x, options, slots)


_operator = Operator("based", forward=_forward, backward=_backward, shapes=_shapes)
_stateful = Stateful(_operator, run=_at_any_width, on_a_pool=_on_a_pool, empty=_empty_states)
