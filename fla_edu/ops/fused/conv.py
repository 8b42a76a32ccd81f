"""The short convolution: each channel looks at its own last `W` values.

    y_t = silu(bias + weight[:, 0] * x_(t-W+1) + ... + weight[:, W-1] * x_t)

`x` is `[B, T, D]` and `weight` is `[D, W]`. What came before a sequence is its `history`, `[N, W - 1, D]`.

First comes the reference in plain PyTorch, and then the operator that the layers call. `conv_kernels.py` has the
kernels, and `causal_conv.py` the public functions. Lesson 12.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from fla_edu.ops.common.l2norm_naive import normalise
from fla_edu.ops.common.offsets import owners
from fla_edu.ops.common.sizes import sequences, state_dtype
from fla_edu.runtime.backend import uses_kernels
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream


def taps(extended: Tensor, weight: Tensor) -> Tensor:
    """The weighted sum of every `W` neighbouring rows."""
    W = weight.shape[1]
    T = extended.shape[1] - W + 1
    return sum((extended[:, tap : tap + T] * weight[:, tap] for tap in range(1, W)), extended[:, :T] * weight[:, 0])


def batch(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the new history."""
    extended = torch.cat([history, x], 1)
    return silu(taps(extended, weight) + bias), extended[:, x.shape[1] :]


class Places(NamedTuple):
    """Rows of a packed row whose sequences have moved apart, to leave a gap for the history before each."""

    length: int
    tokens: Tensor  # [T]
    real: Tensor  # [T, 1]: false for padding, which comes after a gap of its own
    gaps: Tensor  # [N, gap]
    ends: Tensor  # [N, gap]: the last rows of each sequence, which reach into the gap if it is short


def apart(cu_seqlens: Tensor, T: int, gap: int) -> Places:
    (offsets, sequence), N, device = owners(cu_seqlens, T), cu_seqlens.shape[0] - 1, cu_seqlens.device
    in_gap = gap * torch.arange(N, device=device)[:, None] + torch.arange(gap, device=device)
    return Places(
        length=T + gap * (N + 1), tokens=torch.arange(T, device=device) + gap * (sequence + 1),
        real=(sequence < N)[:, None], gaps=offsets[:-1, None] + in_gap, ends=offsets[1:, None] + in_gap,
    )


def spread(rows: Tensor, history: Tensor | None, places: Places) -> Tensor:
    """`[T, D]` rows in their places, with the histories in the gaps, and zeros elsewhere."""
    extended = rows.new_zeros(places.length, rows.shape[1])
    extended = extended.index_put((places.tokens,), torch.where(places.real, rows, 0))
    return extended if history is None else extended.index_put((places.gaps,), history)


def sums(extended: Tensor, weight: Tensor, bias: Tensor | None, places: Places) -> Tensor:
    """`[T, D]`: the weighted sum of the window that ends at each token. No window spans two sequences."""
    z = taps(extended[None], weight)[0, places.tokens - (weight.shape[1] - 1)]
    return z if bias is None else z + bias


def packed(x: Tensor, weight: Tensor, bias: Tensor, history: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """`batch`, for a packed row."""
    places = apart(cu_seqlens, x.shape[1], history.shape[1])
    extended = spread(x[0], history, places)
    return torch.where(places.real, silu(sums(extended, weight, bias, places)), 0)[None], extended[places.ends]


class Form(NamedTuple):
    """How the layers' convolution and the public one differ, for the kernels."""

    silu: bool
    kept: int  # the rows of a history: `W - 1`, or `W`, of which the first is never seen again
    unit: int = 0  # as in `convolve`


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    history: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    unit: int


def _forward(inputs: Inputs, options: Options, mode: Mode) -> Results:
    from fla_edu.ops.fused.conv_kernels import forward

    x, weight, bias, history, cu_seqlens = inputs
    form = Form(silu=True, kept=weight.shape[1] - 1, unit=options.unit)
    y, final = forward(x, weight, bias, history, cu_seqlens, form, None if history is None else history.dtype)
    return Results(o=y, final=final)


def _backward(inputs: Inputs, options: Options, saved: None, upstream: Upstream, mode: Mode) -> Inputs:
    from fla_edu.ops.fused.conv_kernels import backward

    x, weight, bias, history, cu_seqlens = inputs
    form = Form(silu=True, kept=weight.shape[1] - 1, unit=options.unit)
    dx, dweight, dbias, _ = backward(x, weight, bias, history, cu_seqlens, form, upstream.do, None, False)
    return Inputs(x=dx, weight=dweight, bias=dbias, history=None, cu_seqlens=None)


def _shapes(inputs: Inputs, options: Options, mode: Mode) -> Results:
    x, history = inputs.x, inputs.history
    return Results(o=x.new_empty(x.shape), final=None if history is None else history.new_empty(history.shape))


_on_the_kernels = Operator("conv", forward=_forward, backward=_backward, shapes=_shapes, final_has_gradient=False)


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, cu_seqlens: Tensor | None, backend: str,
    unit: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """The output, and a new history if one came. No gradient passes through either history.

    With a `unit`, the output is heads of so many channels, and each is scaled to length 1.
    """
    history = None if history is None else history.detach()
    if uses_kernels(backend, x.device, x.dtype):
        inputs = Inputs(x=x, weight=weight, bias=bias, history=history, cu_seqlens=cu_seqlens)
        return _on_the_kernels(inputs, Options(unit=unit), backend)
    (D, W), wide = weight.shape, state_dtype(x)
    before = x.new_zeros(sequences(x, cu_seqlens), W - 1, D) if history is None else history
    widened = x.to(wide), weight.to(wide), x.new_zeros(()) if bias is None else bias.to(wide), before.to(wide)
    y, final = batch(*widened) if cu_seqlens is None else packed(*widened, cu_seqlens)
    if unit:
        y = normalise(y.unflatten(2, (D // unit, unit))).flatten(2)
    return y.to(x.dtype), None if history is None else final.detach()
