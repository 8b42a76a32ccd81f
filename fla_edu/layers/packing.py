"""Padding, packing and positions. Every shape here is known to the host, so nothing waits for the GPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fla_edu.distributed import SequenceShard
from fla_edu.layers.parts import Past, carried
from fla_edu.ops.common import checks
from fla_edu.ops.common.offsets import owners
from fla_edu.runtime.operator import opaque
from fla_edu.runtime.transforms import assert_on_device, intercepted

NOT_A_MASK = (
    "attention_mask has values other than 0 and 1; expected 1 for a token and 0 for padding. "
    "Packed documents are told apart by cu_seqlens, not by numbers in the mask"
)


def checked(x: Tensor, attention_mask: Tensor | None, cu_seqlens: Tensor | None, name: str) -> Tensor | None:
    """Check how `x`, which is `[B, T, ...]`, is said to be padded or packed. Returns the offsets to use."""
    if attention_mask is None:
        return checks.offsets(cu_seqlens, None, x, name)
    if cu_seqlens is not None:
        raise ValueError("both attention_mask and cu_seqlens came; expected at most one")
    if not isinstance(attention_mask, Tensor) or attention_mask.is_floating_point():
        came = attention_mask.dtype if isinstance(attention_mask, Tensor) else type(attention_mask).__name__
        raise TypeError(f"attention_mask is {came}; expected a bool or integer tensor, with 0 for padding")
    if attention_mask.shape != x.shape[:2]:
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}; expected [B, T] = {list(x.shape[:2])}. "
            "It covers this call's tokens alone, not those in a cache"
        )
    if attention_mask.device != x.device:
        raise ValueError(f"attention_mask is on {attention_mask.device}; expected {x.device}, where {name} is")
    return None


def of_a_shard(shard: Any, x: Tensor, name: str, *others: Any) -> Tensor | None:
    """Check that `x` holds a shard's tokens, and that no mask, offsets or cache came. Returns the offsets to use."""
    if not isinstance(shard, SequenceShard):
        raise TypeError(f"shard is a {type(shard).__name__}; expected a fla_edu.distributed.SequenceShard")
    if any(other is not None for other in others):
        raise ValueError(
            "attention_mask, cu_seqlens or cache came beside a shard; expected none. To keep sequences and padding "
            "apart, pack them into one row, and give its cu_seqlens to SequenceShard"
        )
    if x.shape[1] != shard.end - shard.start:
        raise ValueError(f"{name} has T = {x.shape[1]}; expected this rank's {shard.end - shard.start}, from take()")
    return checks.offsets(shard.cu_seqlens, None, x, name)


@opaque("real_tokens", lambda mask: mask.new_empty(mask.shape, dtype=torch.bool))
def real_tokens_on_the_host(mask: Tensor) -> Tensor:
    real = (mask != 0).contiguous()
    if not (mask == real).all():
        raise ValueError(NOT_A_MASK)
    return real


def real_tokens(attention_mask: Tensor | None) -> Tensor | None:
    """The mask as bools. A GPU checks its values for itself, and stops as it does at a bad index."""
    if attention_mask is None or attention_mask.dtype == torch.bool:
        return attention_mask
    if attention_mask.is_cpu:
        return real_tokens_on_the_host(attention_mask)
    real = attention_mask != 0
    assert_on_device((attention_mask == real).all(), NOT_A_MASK)
    return real


class Order(NamedTuple):
    """A permutation of rows, and its inverse."""

    origins: Tensor  # of each row of the result
    places: Tensor  # where each row goes


class Reordered(torch.autograd.Function):
    """The backward of indexing sorts the indices, and adds. That of a permutation is only its inverse."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, origins: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(origins, places)
        return x.index_select(0, origins)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        origins, places = ctx.saved_tensors
        return _reordered(dy, places, origins), None, None


def _reordered(x: Tensor, origins: Tensor, places: Tensor) -> Tensor:
    return x.index_select(0, origins) if intercepted((x, origins)) else Reordered.apply(x, origins, places)


def pack(x: Tensor, real: Tensor) -> tuple[Tensor, Tensor, Order]:
    """A padded batch as one row, with all its padding at the end. Also returns the offsets, and how the rows moved."""
    origins = (~real).flatten().to(torch.uint8).argsort(stable=True)
    order = Order(origins=origins, places=origins.scatter(0, origins, torch.arange(origins.shape[0], device=x.device)))
    return _reordered(x.flatten(0, 1), order.origins, order.places)[None], pad(real.sum(1).cumsum(0), (1, 0)), order


def unpack(y: Tensor, order: Order, shape: torch.Size) -> Tensor:
    return _reordered(y.squeeze(0), order.places, order.origins).view(shape)


def counts(x: Tensor, cu_seqlens: Tensor | None) -> Tensor | int:
    """The tokens that each sequence has in `x`."""
    return x.shape[1] if cu_seqlens is None else cu_seqlens.diff()


def positions(x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
    """`[B or 1, T]`: each token's place in its sequence."""
    if isinstance(past, SequenceShard):
        return past.positions(x.device)
    lengths = carried(past, "lengths")
    if cu_seqlens is None and lengths is not None and x.shape[1] == 1:
        return lengths.unsqueeze(1)
    t = torch.arange(x.shape[1], device=x.device)[None]
    if cu_seqlens is None:
        return t if lengths is None else t + lengths[:, None]
    offsets, sequence = owners(cu_seqlens, x.shape[1])
    return t - (offsets if lengths is None else offsets - pad(lengths, (0, 1)))[sequence]
