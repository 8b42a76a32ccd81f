"""An RMS norm and a gate, as one pass over memory. With `s` the gate's activation, and `unit` a group's RMS norm:

    y = (unit(x) * weight + bias) * s(g)          the norm before the gate, as in Gated DeltaNet, KDA and GLA
    y = unit(x * s(g)) * weight + bias            the gate before the norm, as in Mamba-2

    unit(u) = u * r,    r = 1 / sqrt(mean(u * u) + eps)

For `n = unit(u)`, the gradient loses its part along `n`, as a longer `u` gives the same `n`:

    du = r * (dn - n * mean(dn * n))

The backward finds `r` again from the inputs, which it has to read anyway, so nothing else is saved.

First comes the public function, then the reference in plain PyTorch, and then the operator. `norm_gate_kernels.py`
has the kernels and their launches.
"""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.common.sizes import state_dtype
from fla_edu.ops.fused import arguments
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import Mode, Operator, Results, Upstream

WIDEST_GROUP = 16384  # a program holds a whole one


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    backend: Backend = "auto",
) -> Tensor:
    """An RMS norm over the last axis, times a gate: `(x / sqrt(mean(x * x) + eps) * weight + bias) * activation(g)`.

    It computes in float32, whatever the dtypes of the tensors, and saves only its inputs for the backward.

    Args:
        x: `[..., D]`. For a norm of each head with one weight for them all, pass `[B, T, H, V]`.
        g: The gate before its activation, shaped like `x`. Either may be a slice of a wider tensor, and is not copied.
        weight: `[D]`. Ones by default.
        bias: `[D]`. Zeros by default.
        activation: `"silu"`, its other name `"swish"`, or `"sigmoid"`.
        residual: An option of fla-core that is refused, like the next two. Add it to `x` before the call.
        prenorm: Refused, unless it is `False`.
        residual_in_fp32: Refused, unless it is `False`.
        eps: Added to the mean square.
        group_size: The channels that have one norm, at most 16,384. It divides `D`, and is `D` by default.
        norm_before_gate: If `False`, it is `x * activation(g)` that is normalised, as in Mamba-2.
        backend: `"auto"`, `"torch"` or `"triton"`.

    Returns:
        A tensor with the shape and dtype of `x`.
    """
    arguments.refuse("rms_norm_gated", {"residual": residual, "prenorm": prenorm, "residual_in_fp32": residual_in_fp32})
    arguments.first(x, backend)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x has shape {list(x.shape)}; expected [..., D] with at least one channel")
    checks.tensor("g", g, "that of x", tuple(x.shape), x.device, "x")
    for name, parameter in ("weight", weight), ("bias", bias):
        if parameter is not None:
            checks.tensor(name, parameter, "the last axis of x, [D]", (x.shape[-1],), x.device, "x")
    arguments.activation(activation, "silu", "swish", "sigmoid")
    options = Options(
        silu=activation != "sigmoid", gate_first=not checks.flag("norm_before_gate", norm_before_gate),
        size=_checked_size(group_size, x.shape[-1]), eps=_checked_eps(eps),
    )
    return norm_and_gate(NormInputs(x=x, g=g, weight=weight, bias=bias), options, backend)


def _checked_size(group_size: Any, D: int) -> int:
    if group_size is None:
        if D > WIDEST_GROUP:
            raise ValueError(f"x has D = {D} channels; expected at most {WIDEST_GROUP}, or a group_size")
        return D
    if isinstance(group_size, bool) or not isinstance(group_size, (int, torch.SymInt)):
        raise TypeError(f"group_size is a {type(group_size).__name__}; expected an int or None")
    size = int(group_size)
    if not 1 <= size <= WIDEST_GROUP or D % size:
        raise ValueError(f"group_size is {size}; expected a divisor of D = {D}, at most {WIDEST_GROUP}")
    return size


def _checked_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, (float, int, numbers.Real)):
        raise TypeError(f"eps is a {type(eps).__name__}; expected a number")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps is {eps}; expected a finite number, at least 0")
    return float(eps)


class NormInputs(NamedTuple):
    x: Tensor
    g: Tensor | None  # DeltaNet's layer has no gate
    weight: Tensor | None
    bias: Tensor | None


class Options(NamedTuple):
    silu: bool  # or else a sigmoid
    gate_first: bool
    size: int  # of a group
    eps: float
    centre: bool = False  # take the group's mean away first, as RetNet's layer does


# The PyTorch back end, on `[rows, groups, size]`.


def _in_groups(t: Tensor, x: Tensor, options: Options) -> Tensor:
    return t.to(state_dtype(x)).reshape(-1, x.shape[-1] // options.size, options.size)


def _widened(inputs: NormInputs, options: Options) -> tuple[Tensor, Tensor | None, Tensor | float, Tensor | float]:
    x, g, weight, bias = inputs
    return (
        _in_groups(x, x, options), None if g is None else _in_groups(g, x, options),
        1.0 if weight is None else _in_groups(weight, x, options),
        0.0 if bias is None else _in_groups(bias, x, options),
    )


def activated(g: Tensor | None, silu: bool) -> tuple[Tensor | float, Tensor | float]:
    """`s(g)`, and its slope."""
    if g is None:
        return 1.0, 0.0
    sigmoid = g.sigmoid()
    return (g * sigmoid, sigmoid * (1 + g * (1 - sigmoid))) if silu else (sigmoid, sigmoid * (1 - sigmoid))


def centred(u: Tensor, options: Options) -> Tensor:
    """It is its own backward."""
    return u - u.mean(-1, keepdim=True) if options.centre else u


def unit(u: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """`n`, and `r`."""
    u = centred(u, options)
    r = (u.square().mean(-1, keepdim=True) + options.eps).rsqrt()
    return u * r, r


def _forward_in_torch(inputs: NormInputs, options: Options) -> Tensor:
    x, g, weight, bias = _widened(inputs, options)
    s = 1.0 if g is None else torch.nn.functional.silu(g) if options.silu else g.sigmoid()
    if options.gate_first:
        return arguments.like(unit(x * s, options)[0] * weight + bias, inputs.x)
    return arguments.like((unit(x, options)[0] * weight + bias) * s, inputs.x)


def _backward_in_torch(inputs: NormInputs, options: Options, do: Tensor) -> NormInputs:
    (x, g, weight, bias), dy = _widened(inputs, options), _in_groups(do, inputs.x, options)
    s, slope = activated(g, options.silu)
    n, r = unit(x * s if options.gate_first else x, options)
    dscaled = dy if options.gate_first else dy * s  # of `n * weight + bias`
    dn = dscaled * weight
    du = centred(r * (dn - n * (dn * n).mean(-1, keepdim=True)), options)
    dx, ds = (du * s, du * x) if options.gate_first else (du, dy * (n * weight + bias))
    return NormInputs(
        x=arguments.like(dx, inputs.x),
        g=None if inputs.g is None else arguments.like(ds * slope, inputs.g),
        weight=None if inputs.weight is None else arguments.like((dscaled * n).sum(0), inputs.weight),
        bias=None if inputs.bias is None else arguments.like(dscaled.sum(0), inputs.bias),
    )


def _forward(inputs: NormInputs, options: Options, mode: Mode) -> Results:
    if not mode.kernels:
        return Results(o=_forward_in_torch(inputs, options))
    from fla_edu.ops.fused.norm_gate_kernels import forward

    return Results(o=forward(inputs, options))


def _backward(inputs: NormInputs, options: Options, saved: None, upstream: Upstream, mode: Mode) -> NormInputs:
    if not mode.kernels:
        return _backward_in_torch(inputs, options, upstream.do)
    from fla_edu.ops.fused.norm_gate_kernels import backward

    return backward(inputs, options, upstream.do, upstream.wanted)


def _shapes(inputs: NormInputs, options: Options, mode: Mode) -> Results:
    return Results(o=inputs.x.new_empty(inputs.x.shape))


_operator = Operator("norm_gate", forward=_forward, backward=_backward, shapes=_shapes)


def norm_and_gate(inputs: NormInputs, options: Options, backend: str) -> Tensor:
    """For the layers, whose arguments need no checks."""
    return _operator(inputs, options, backend)[0]
