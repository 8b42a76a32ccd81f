"""Rotary positions (RoPE): turn channels `c` and `c + K / 2` by an angle that grows with the position.

    angle = position * base^(-2c / K)        (a, b) -> (a cos - b sin, b cos + a sin)

The inverse of a rotation is its transpose, so the backward is the same turn, the other way. `rotary_kernel.py` has the
kernel. Whatever intercepts a call gets the PyTorch lines, which `torch.compile` fuses by itself.
"""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common.sizes import state_dtype
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import uses_kernels
from fla_edu.runtime.constants import kept
from fla_edu.runtime.operator import needs_gradient

BASE = 10_000


def _speeds(half: int, base: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Each channel's angle for one step. The first half's are negated, which gives the sines their signs."""
    speeds = base ** (torch.arange(0, -half, -1, device=device, dtype=dtype) / half)
    return torch.cat([-speeds, speeds])


def _in_torch(tensors: list[Tensor], positions: Tensor, speeds: Tensor) -> list[Tensor]:
    angles, dtype = positions.view(*positions.shape, 1, 1) * speeds, tensors[0].dtype
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return [torch.addcmul(x * cos, x.roll(x.shape[3] // 2, 3), sin) for x in tensors]


def _on_the_kernel(x: Tensor, positions: Tensor, speeds: Tensor, back: bool) -> Tensor:
    from fla_edu.ops.fused.rotary_kernel import turn

    return Turn.apply(x, positions, speeds, back) if needs_gradient(x) else turn(x, positions, speeds, back)


class Turn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, speeds: Tensor, back: bool) -> Tensor:
        ctx.save_for_backward(positions, speeds)
        ctx.back = back
        return _on_the_kernel(x, positions, speeds, back)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        transforms.refuse_batched(dy)
        positions, speeds = ctx.saved_tensors
        if transforms.intercepted([dy]):
            return _in_torch([dy], positions, speeds if ctx.back else -speeds)[0], None, None, None
        return _on_the_kernel(dy, positions, speeds, not ctx.back), None, None, None


def rotate(q: Tensor, k: Tensor, positions: Tensor, base: float = BASE, backend: str = "auto") -> list[Tensor]:
    """`q` and `k` are `[B, T, H, K]`, and `positions` is `[B or 1, T]`."""
    speeds = kept(_speeds, q, q.shape[3] // 2, base, state_dtype(q))
    if transforms.intercepted((q, k, positions)) or not uses_kernels(backend, q.device, q.dtype):
        return _in_torch([q, k], positions, speeds)
    if needs_gradient(q, k):
        positions = positions.clone()  # they may be a cache's lengths, which change before the backward
    return [_on_the_kernel(x, positions, speeds, False) for x in (q, k)]
