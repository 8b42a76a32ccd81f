"""Packed softmax attention on PyTorch's variable-length flash kernels, with no word from the host.

Those kernels start programs for the longest sequence in every sequence, and the host knows only a bound on its length.
They also trust the offsets, and leave the rows after the last one unwritten.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from fla_edu.layers import padding
from fla_edu.ops.common.offsets import safe_offsets
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import uses_kernels

HAS_WINDOWS = "window_size" in inspect.signature(varlen_attn).parameters  # from torch 2.11
MOST_IDLE = 256  # programs for each one that has work. Somewhat beyond that, PaTH's kernels should be the faster


def suits(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, longest: int, backend: str) -> bool:
    K, N = q.shape[3], cu_seqlens.shape[0] - 1
    if not (HAS_WINDOWS and q.is_cuda and q.numel() and q.dtype == k.dtype == v.dtype and q.dtype.itemsize == 2):
        return False
    fits = K == v.shape[3] and K % 8 == 0 and N <= 65535 and N * longest <= MOST_IDLE * q.shape[1]
    return fits and uses_kernels(backend, q.device, q.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, window: int | None, longest: int) -> Tensor:
    transforms.refuse_the_rest((q, k, v))
    T, group = q.shape[1], q.shape[2] // k.shape[2]
    safe = safe_offsets(cu_seqlens, T).to(torch.int32)
    if group > 1:
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = (padding.ClearGradient.apply(x, safe).squeeze(0) for x in (q, k, v))
    seen = (-1 if window is None or window >= longest else window - 1), 0
    o: Any = varlen_attn(q, k, v, safe, safe, longest, longest, window_size=seen)
    return padding.clear(o.unsqueeze(0), safe)
