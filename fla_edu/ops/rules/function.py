"""Checked arguments in, results out: the choice of algorithm and back end, and the link to autograd."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fla_edu.ops.channel import naive as channel
from fla_edu.ops.common.backend import (
    Algorithm,
    decodes,
    gradient_shapes,
    kernels,
    needs_gradient,
    opaque,
    precision,
    state_dtype,
    state_shape,
    uses_triton,
)
from fla_edu.ops.common.torch_loop import Loop, Step
from fla_edu.ops.delta import naive as delta

Rule = Literal["delta", "gla", "kda", "oja"]

INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? initial, Tensor? cu_seqlens"
OPTIONS = "str rule, float scale, bool normalise_q, bool normalise_k"
KEPT = 7  # places for what the chunk kernels leave for their backward. Those that a call does not need hold None
NOTHING = (None,) * KEPT
STEPS: dict[Rule, tuple[Step, Step]] = {
    "delta": (delta.step, delta.step_backward),
    "gla": (channel.gla_step, channel.gla_step_backward),
    "kda": (channel.kda_step, channel.kda_step_backward),
    "oja": (channel.oja_step, channel.oja_step_backward),
}


def _chunk_kernels(rule: Rule) -> Any:
    return kernels("delta.chunk" if rule == "delta" else "channel.chunk")


def _filled(kept: Any) -> tuple[Tensor | None, ...]:
    return *kept, *NOTHING[len(kept) :]


def _loop(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Any, initial: Tensor | None, cu_seqlens: Tensor | None,
    rule: Rule, scale: float, normalise_q: bool, normalise_k: bool,
) -> tuple[Loop, Step]:
    """The PyTorch back end, and the step of its backward."""
    step, step_backward = delta.with_norms(*STEPS[rule], scale, normalise_q, normalise_k)
    inputs = q, k, v, torch.zeros_like(beta) if g is None else g, beta
    return Loop(step, [x for x in inputs if x is not None], initial, cu_seqlens), step_backward


def _forward_shapes(
    q: Tensor, k: Tensor, v: Tensor, g: Any, beta: Any, initial: Any, cu_seqlens: Any, rule: Rule, scale: float,
    normalise_q: bool, normalise_k: bool, want_final: bool, algorithm: Algorithm, backend: str,
) -> tuple[Any, ...]:
    kept = ()
    if algorithm == "chunk" and uses_triton(backend, q):
        kept = _chunk_kernels(rule).Launches(rule, q, v, cu_seqlens, precision(q.dtype)).allocate(normalise_k)
    final = q.new_empty(state_shape(q, v, cu_seqlens), dtype=state_dtype(q)) if want_final else None
    return v.new_empty(v.shape), final, *_filled(kept)


@opaque(
    "rule_forward",
    f"({INPUTS}, {OPTIONS}, bool want_final, str algorithm, str backend) -> (Tensor, Tensor?{', Tensor?' * KEPT})",
    _forward_shapes,
)
def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, rule: Rule, scale: float, normalise_q: bool, normalise_k: bool, want_final: bool,
    algorithm: Algorithm, backend: str,
) -> tuple[Any, ...]:
    """The output, the final states, and then what is kept for the backward."""
    options = rule, scale, normalise_q, normalise_k
    if not uses_triton(backend, q):
        o, final = _loop(q, k, v, g, beta, initial, cu_seqlens, *options)[0].forward(like=v)
        return o, final if want_final else None, *NOTHING
    arguments = q, k, v, g, beta, None if initial is None else initial.contiguous(), cu_seqlens, *options, want_final
    if decodes(algorithm, q, cu_seqlens):
        return *kernels("rules.recurrent").forward(*arguments), *NOTHING
    o, final, *kept = _chunk_kernels(rule).forward(*arguments, precision(q.dtype))
    return o, final, *_filled(kept if algorithm == "chunk" else ())


@opaque(
    "rule_backward",
    f"({INPUTS}, Tensor?[] kept, Tensor do, Tensor? dfinal, {OPTIONS}, str backend)"
    " -> (Tensor, Tensor, Tensor, Tensor?, Tensor?, Tensor?)",
    gradient_shapes,
)
def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, kept: list[Tensor | None], do: Tensor, dfinal: Tensor | None, rule: Rule, scale: float,
    normalise_q: bool, normalise_k: bool, backend: str,
) -> tuple[Tensor | None, ...]:
    if uses_triton(backend, q):
        initial, dfinal = (None if x is None else x.contiguous() for x in (initial, dfinal))
        arguments = q, k, v, g, beta, initial, cu_seqlens, do, dfinal, rule, scale, normalise_q, normalise_k
        return _chunk_kernels(rule).backward(*arguments, precision(q.dtype), *kept)
    loop, step = _loop(q, k, v, g, beta, initial, cu_seqlens, rule, scale, normalise_q, normalise_k)
    (dq, dk, dv, dg, *dbeta), dinitial = loop.backward(step, do, dfinal)
    return dq, dk, dv, None if g is None else dg, dbeta[0] if dbeta else None, None if initial is None else dinitial


class Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, initial: Tensor | None,
        cu_seqlens: Tensor | None, options: tuple[Rule, float, bool, bool], want_final: bool, backend: str,
    ) -> Any:
        inputs = q, k, v, g, beta, initial, cu_seqlens
        o, final, *kept = forward(*inputs, *options, want_final, "chunk", backend)
        ctx.save_for_backward(*inputs, *kept)
        ctx.options = *options, backend
        return o, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: Tensor, dfinal: Tensor | None) -> Any:
        q, k, v, g, beta, initial, cu_seqlens, *kept = ctx.saved_tensors
        return *backward(q, k, v, g, beta, initial, cu_seqlens, kept, do, dfinal, *ctx.options), *[None] * 4


def apply(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, options: tuple[Rule, float, bool, bool], want_final: bool, algorithm: Algorithm,
    backend: str,
) -> tuple[Tensor, Tensor | None]:
    """A recurrence of either family's `naive.py`, differentiable. `options` are those of `OPTIONS`."""
    if initial is not None and initial.dtype != state_dtype(q):
        initial = initial.to(state_dtype(q))
    if not needs_gradient(q, k, v, g, beta, initial):
        return forward(q, k, v, g, beta, initial, cu_seqlens, *options, want_final, algorithm, backend)[:2]
    if torch.compiler.is_compiling():  # which refuses one tensor in two places
        k, v, g = k.view_as(k), v.view_as(v), None if g is None else g.view_as(g)
    return Recurrence.apply(q, k, v, g, beta, initial, cu_seqlens, options, want_final, backend)
