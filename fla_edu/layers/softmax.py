"""Causal softmax attention without a cache: `attend` chooses the kernels.

`q` is `[B, T, H, K]`. `k` and `v` may have a divisor of its heads, and neighbouring queries then share them. With a
`window`, a token sees itself and the `window - 1` before it.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from fla_edu import ops
from fla_edu.layers import varlen
from fla_edu.ops import variants
from fla_edu.ops.common import checks
from fla_edu.ops.common.sizes import cdiv
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import Backend, autocast_dtype, no_autocast

SHORTEST_BLOCK = 64  # of queries, however narrow the window
# For documents of all lengths. This leaves out cuDNN, which plans anew for each.
ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, window: int | None = None,
    backend: Backend = "auto", longest: int | None = None,
) -> Tensor:
    """`[B, T, H, V]`, with zeros after the last offset. No sequence is longer than `longest`, by default `T`."""
    if cu_seqlens is None and window is None:
        return causal(q, k, v, None)
    longest = q.shape[1] if longest is None else longest
    if cu_seqlens is not None and varlen.suits(q, k, v, cu_seqlens, longest, backend):
        return varlen.attend(q, k, v, cu_seqlens, window, longest)
    if window is None and k.shape[3] <= variants.PATH.limits[0] and v.shape[3] <= variants.PATH.limits[1]:
        w, beta = torch.zeros_like(k), k.new_zeros(k.shape[:3])  # PaTH's kernels, with no factors
        return ops.parallel_path_attn(q, k, v, w, beta, cu_seqlens=cu_seqlens, backend=backend)[0]
    q, k, v = (x.to(autocast_dtype(x)) for x in (q, k, v))
    if q.is_meta or transforms.intercepted((q, k, v, cu_seqlens)):
        transforms.refuse_the_rest((q, k, v))
        return _operation(q, k, v, cu_seqlens, window)
    return _each_sequence(q, k, v, cu_seqlens, window)


def _in_one_call(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None) -> Tensor:
    """Causal, unless `seen` says which keys each query sees."""
    if (group := q.shape[2] // k.shape[2]) > 1:  # with `enable_gqa`, some calls would hold all their scores
        k, v = k.repeat_interleave(group, 2), v.repeat_interleave(group, 2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, seen, is_causal=seen is None).transpose(1, 2)


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, window: int) -> Tensor:
    """For queries whose windows are full: `k` and `v` start `window` tokens before `q`.

    Each block of queries becomes a batch row, with its own keys and the `window` before them. All have the same mask.
    """
    B, T = q.shape[:2]
    count = cdiv(T, max(window, SHORTEST_BLOCK))
    size = cdiv(T, count)

    def blocks(x: Tensor, length: int) -> Tensor:
        x = pad(x, (0, 0, 0, 0, 0, count * size - T))
        return x.unfold(1, length, size).movedim(-1, 2).flatten(0, 1)

    seen = q.new_ones(size, window + size, dtype=torch.bool).tril(window).triu(1)
    o = _in_one_call(blocks(q, size), blocks(k, window + size), blocks(v, window + size), seen)
    return o.unflatten(0, (B, count)).flatten(1, 2)[:, :T]


def causal(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """One sequence in each row. `k` and `v` may start with a past, of fewer tokens than a window."""
    T, past = q.shape[1], k.shape[1] - q.shape[1]
    if window is None or past + T <= window:
        return _in_one_call(q, k, v, q.new_ones(T, past + T, dtype=torch.bool).tril(past) if past else None)
    early, late = q.split([window - past, past + T - window], 1)
    return torch.cat([causal(early, k[:, :window], v[:, :window], None), _in_blocks(late, k, v, window)], 1)


def _each_sequence(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None) -> Tensor:
    """A call for each packed sequence, so the host reads the offsets. A mask would not keep a NaN in its sequence."""
    with no_autocast(q):
        if cu_seqlens is None:
            return causal(q, k, v, window).contiguous()
        if q.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "a CUDA graph cannot hold a packed or masked call of softmax attention with a window, or with heads "
                f"above {variants.PATH.limits[0]}, as the host reads the offsets; expected a plain batch"
            )
        offsets, T = cu_seqlens.tolist(), q.shape[1]
        checks.offset_values("cu_seqlens", offsets, T)
        lengths = [end - start for start, end in itertools.pairwise(offsets) if start < end] or [0]
        padding = T - offsets[-1]
        pieces = (x.split([*lengths, padding], 1)[:-1] for x in (q, k, v))
        with sdpa_kernel(ANY_LENGTH):
            outputs = [causal(own_q, own_k, own_v, window) for own_q, own_k, own_v in zip(*pieces, strict=True)]
        return torch.cat([*outputs, v.new_zeros(1, padding, q.shape[2], v.shape[3])], 1).contiguous()


# For `torch.compile`, to which the calls above would depend on the lengths: one operation, and one for its backward.


def _gradients(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """This runs the forward again."""
    with transforms.with_autograd():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        o = _each_sequence(q, k, v, cu_seqlens, window)
        with torch.autograd.set_multithreading_enabled(False):
            dq, dk, dv = torch.autograd.grad(o, (q, k, v), do)
    return q.new_empty(q.shape).copy_(dq), k.new_empty(k.shape).copy_(dk), v.new_empty(v.shape).copy_(dv)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.window = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward_operation(do, *ctx.saved_tensors, ctx.window), None, None


_WAITS = [torch.Tag.cudagraph_unsafe]
_operation = torch.library.custom_op("fla_edu::softmax", _each_sequence, mutates_args=(), tags=_WAITS)
_operation.register_fake(lambda q, k, v, *_: v.new_empty((*q.shape[:3], v.shape[3])))
_operation.register_autograd(_differentiate, setup_context=_remember)
_backward_operation = torch.library.custom_op("fla_edu::softmax_backward", _gradients, mutates_args=(), tags=_WAITS)
_backward_operation.register_fake(lambda do, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
