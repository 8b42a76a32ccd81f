"""Linear attention's normaliser. The denominator is the same recurrence with a single value, 1, and `z` is its state.

16-bit inputs take the kernels of `quotient/`. Anything else is two scans in float32, and a division.
"""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.checks import Checked
from fla_edu.ops.common.decoding import is_short
from fla_edu.ops.common.sizes import sequences, state_dtype
from fla_edu.ops.common.state_options import PLAIN, Asked, separate, transposed
from fla_edu.ops.decay import dispatch, schedules
from fla_edu.ops.decay.records import EPSILON, Inputs, Options, Quotient
from fla_edu.ops.variants import LINEAR
from fla_edu.runtime.backend import uses_kernels
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream, needs_gradient


def _forward(x: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.decay.quotient.forward import forward

    return forward(x, options, mode)


def _backward(x: Inputs, options: Options, saved: Quotient, upstream: Upstream, mode: Mode) -> Inputs:
    from fla_edu.ops.decay.quotient.backward import backward

    return backward(x, options, saved, upstream, mode)


def _shapes(x: Inputs, options: Options, mode: Mode) -> Results:
    """The gates are float32."""
    final = x.g.new_empty((sequences(x.q, x.cu_seqlens), *x.q.shape[2:], x.v.shape[3] + 1))
    saved = Quotient(o=x.g.new_empty(x.v.shape), inverse=x.g.new_empty(x.v.shape[:3])) if mode.training else None
    return Results(o=x.v.new_empty(x.v.shape), final=final if options.want_final else None, saved=saved)


_quotient = Operator("normalised", forward=_forward, backward=_backward, shapes=_shapes)


def _in_16_bits(x: Inputs, z: Tensor | None, options: Options, backend: str) -> tuple[Any, ...]:
    initial = None if x.initial is None or z is None else torch.cat([x.initial, z], -1)
    o, final = _quotient(x._replace(initial=initial), options, backend)
    return (o, None, None) if final is None else (o, final[..., :-1].contiguous(), final[..., -1:].contiguous())


def _first_tokens(x: Inputs) -> Tensor:
    """`[T, 1, 1]`: whether a row starts a sequence."""
    t, offsets = torch.arange(x.q.shape[1], device=x.q.device), x.cu_seqlens
    if offsets is None:
        return (t == 0)[:, None, None]
    starts = t.new_zeros(len(t) + 1).index_fill(0, offsets[:-1].long().clamp(0, len(t)), 1)
    return ((starts[:-1] == 1) & (t < offsets[-1]))[:, None, None]


def _in_float32(x: Inputs, z: Tensor | None, options: Options, backend: str, asked: Asked) -> tuple[Any, ...]:
    q, k, v = (tensor.to(state_dtype(x.q)) for tensor in (x.q, x.k, x.v))

    def scan(values: Tensor, initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
        inputs = Inputs(q=q, k=k, v=values, g=x.g, initial=initial, cu_seqlens=x.cu_seqlens)
        return dispatch.stateful(inputs, options, backend, asked, values.dtype)

    numerator, S = scan(v, x.initial)
    denominator, z = scan(torch.ones((*v.shape[:3], 1), dtype=v.dtype, device=v.device), z)
    o = numerator / (denominator + EPSILON)
    if x.initial is None and needs_gradient(q, k):
        # A first output is its value, so the quotient rule would leave only rounding in dq and dk. This equals it.
        o = torch.where(_first_tokens(x), v - v * (EPSILON / (denominator + EPSILON)), o)
    return o.to(x.v.dtype), S, z


def checked_pair(
    state: Any, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, asked: Asked = PLAIN
) -> tuple[Tensor, Tensor]:
    """`S` and `z` of an `initial_state`, as `checks.state` returns one. `z` becomes a column, `[N, H, K, 1]`."""
    if not isinstance(state, (tuple, list)):
        raise TypeError(
            f"initial_state is a {type(state).__name__}; expected the pair (S, z) that a call with normalize=True "
            "returns. Without z, the sum of the keys so far, the outputs would be divided by too little"
        )
    if len(state) != 2:
        raise ValueError(f"initial_state has {len(state)} parts; expected the pair (S, z)")
    S = checks.state(state[0], LINEAR, q, v, cu_seqlens, asked)
    N, H, K, _ = S.shape
    checks.tensor("initial_state's z", state[1], "[N, 1, H, K]", (N, 1, H, K), q.device)
    z = state[1][:, 0, :, :, None]
    if asked.slots is None:
        return S, z.to(S.dtype)
    separate("initial_state's z", z)
    return S, z


def normalised(given: Checked, state: Any, options: Options, backend: str) -> tuple[Tensor, Any]:
    """The output, and the pair of states if wanted."""
    q, k, v, cu_seqlens, asked = given.q, given.k, given.v, given.cu_seqlens, given.asked
    if asked.every:
        raise ValueError("return_intermediate_states came with normalize=True; expected normalize=False")
    S, z = (None, None) if state is None else checked_pair(state, q, v, cu_seqlens, asked)
    x = Inputs(q=q, k=k, v=v, g=schedules.gates("none", v), initial=S, cu_seqlens=cu_seqlens)
    decodes = options.algorithm == "decode" and not needs_gradient(q, k, v, S, z) and is_short(q, cu_seqlens)
    plain = not decodes and asked.slots is None and not asked.invariant
    if plain and q.dtype.itemsize == 2 and uses_kernels(backend, q.device, q.dtype):
        o, S, z = _in_16_bits(x, z, options, backend)
    else:
        o, S, z = _in_float32(x, z, options, backend, asked._replace(v_first=False) if asked.v_first else asked)
    return o.to(given.dtype), None if z is None else (transposed(S) if asked.v_first else S, z[:, None, :, :, 0])
