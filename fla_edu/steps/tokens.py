"""A call's arguments as a step sees them: one token of one sequence at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common import checks


class Tokens(NamedTuple):
    varying: dict[str, Tensor]  # [B, T, H, D], all with the same heads
    fixed: dict[str, Any]  # the same for every token
    like: Tensor  # the first of the `varying` that came as vectors. It gives the call its dtype
    given: dict[str, Any]  # all of them, as they came


def tokens_of(given: dict[str, Any]) -> Tokens:
    """A tensor with three axes or four has tokens, and one with a single axis has a scalar for each head."""
    varying, fixed, first, H = {}, {}, None, 0
    for name, x in given.items():
        axes = x.ndim if isinstance(x, Tensor) else 0
        if axes < 3:
            fixed[name] = x[:, None] if axes == 1 else x
            continue
        varying[name], H = x, max(H, x.shape[2])
        if first is None and axes == 4 and x.is_floating_point():
            first = name
    if first is None:
        raise ValueError(f"none of {', '.join(given)} is a floating-point [B, T, H, D] tensor; expected at least one")
    checks.floating(first, varying[first])
    (B, T, *_), device = varying[first].shape, varying[first].device
    for name, x in varying.items():
        batch, length, heads, *channels = x.shape
        if len(channels) > 1 or batch != B or length != T or 0 in (heads, *channels) or H % heads:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; expected [B, T, H] or [B, T, H, D], with {first}'s "
                f"B = {B} and T = {T}, and a divisor of {H} heads"
            )
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}; expected {device}, where {first} is")
        x = x if channels else x.unsqueeze(3)
        varying[name] = x if heads == H else x.repeat_interleave(H // heads, 2)
    return Tokens(varying=varying, fixed=fixed, like=varying[first], given=given)


def for_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function` on all entries of the first axis at once. It cannot see that axis, and so cannot mix them."""
    return torch.vmap(function, randomness="different")
