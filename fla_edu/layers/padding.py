"""Zeros for the rows of a packed `[1, T, ...]` tensor that come after the last offset.

`torch.where` would pass over every row, at a third of the copy rate. The kernel touches the padding alone.
"""

from typing import Any

import torch
from torch import Tensor

from fla_edu.runtime import transforms
from fla_edu.runtime.backend import uses_kernels


def _where(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    t = torch.arange(x.shape[1], device=x.device)
    return torch.where(t.view(-1, *[1] * (x.ndim - 2)) < cu_seqlens[-1], x, 0)


def clear(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    """In place where it can be, unseen by autograd. So it is for a new result, whose padding nobody wants."""
    if transforms.intercepted((x, cu_seqlens)) or not x.is_contiguous():
        return _where(x, cu_seqlens)
    from fla_edu.ops.common.pieces import zero_padding

    zero_padding(x, cu_seqlens.contiguous())
    return x


class ClearGradient(torch.autograd.Function):
    """`x` itself, for a kernel that leaves the padding of its gradient unwritten."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cu_seqlens: Tensor) -> Tensor:
        ctx.save_for_backward(cu_seqlens)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None]:
        transforms.refuse_batched(dx)
        return (_where if torch.is_grad_enabled() else clear)(dx, *ctx.saved_tensors), None


def without_padding(x: Tensor, cu_seqlens: Tensor, backend: str) -> Tensor:
    """A layer's input, as a cleared copy. A product would let a NaN in the padding reach the weights' gradients.

    No output depends on those rows, so their gradient comes back as zeros by itself.
    """
    plain = x.dtype != torch.float64 and not transforms.intercepted((x, cu_seqlens))
    if not (plain and uses_kernels(backend, x.device, x.dtype)):
        return _where(x, cu_seqlens)
    return clear(x.clone(memory_format=torch.contiguous_format), cu_seqlens)
