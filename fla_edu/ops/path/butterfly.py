"""The PyTorch back end: `naive.tree` a level at a time, on all the chunks of all the sequences at once.

The host may not look at `cu_seqlens`, so the tree cannot be a recursion. Instead chunk `c` of a sequence meets chunk
`c ^ m` for `m = 1, 2, ...`: each pair comes up once, at the level of the highest bit of `m`. Every chunk carries its
own copy of its block's `P` and `total`, so nothing is scattered, and the sums have a fixed order.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common.sizes import state_dtype
from fla_edu.ops.common.torch_loop import CHUNK, Packed
from fla_edu.ops.path import naive
from fla_edu.ops.path.naive import Block
from fla_edu.runtime.backend import no_autocast


def _either(condition: Tensor, a: Tensor, b: Tensor | float) -> Tensor:
    """For each chunk. Not a product, as a NaN must not pass from one sequence to another."""
    return torch.where(condition.view(-1, *[1] * (a.ndim - 1)), a, b)


class SoFar(NamedTuple):
    """`naive.Softmax` with its `lse` in two parts: a large `highest` has no digits for the logarithm of `weight`."""

    total: Tensor  # `weight * o`
    highest: Tensor
    weight: Tensor

    @property
    def o(self) -> Tensor:
        return self.total / self.weight

    def and_then(self, scores: Tensor, v: Tensor) -> "SoFar":
        higher = torch.maximum(self.highest, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - higher).exp(), (self.highest - higher).exp()
        weight = shrink * self.weight + weights.sum(-1, keepdim=True)
        return SoFar(total=shrink * self.total + weights @ v, highest=higher, weight=weight)


def _attend_backward(scores: Tensor, v: Tensor, do: Tensor, row: SoFar, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Where one key has a whole row's weight, its `ds` is rounding error alone, which large keys magnify."""
    ds, dv = naive.attend_backward(scores - row.highest, v, do, row.weight.log(), mean)
    return ds.masked_fill_((scores == row.highest) & (row.weight == 1), 0), dv


class Chunks:
    """The inputs as `[chunks, H, CHUNK, ...]`, with shared heads spread out."""

    def __init__(self, inputs: tuple[Tensor, ...], scale: float, cu_seqlens: Tensor | None) -> None:
        q = inputs[0]
        self.B, self.T, self.H = q.shape[:3]
        self.dtype, longest = state_dtype(q), self.T
        if cu_seqlens is None:
            cu_seqlens = torch.arange(self.B + 1, device=q.device) * self.T
        elif cu_seqlens.is_cpu:
            longest = int(cu_seqlens.diff().max())
        self.packed = Packed(self.B * self.T, cu_seqlens)
        self.levels = range((max(longest - 1, 0) // CHUNK).bit_length())
        q, k, v, w, beta, g = map(self.take, inputs)
        *self.inputs, self.v = naive.as_matrices(q, k, v, w, beta, g, scale)
        self.scores, self.leaves = naive.prepare(*self.inputs)

    def take(self, x: Tensor) -> Tensor:
        """From `[B, T, heads, ...]` to `[chunks, CHUNK, H, ...]`."""
        chunks = x.flatten(0, 1)[self.packed.rows].to(self.dtype).repeat_interleave(self.H // x.shape[2], 2)
        return torch.where(self._real(chunks), chunks, 0)

    def put(self, chunks: Tensor, like: Tensor) -> Tensor:
        """From `[chunks, H, CHUNK, ...]` to the shape and dtype of `like`. The heads that it lacks are added up."""
        chunks = chunks.transpose(1, 2).unflatten(2, (like.shape[2], -1)).sum(3)
        rows = torch.where(self._real(chunks), chunks, 0).flatten(0, 1)
        total = rows.new_zeros(like.shape)
        total.flatten(0, 1).index_add_(0, self.packed.rows.flatten(), rows)
        return total.to(like.dtype)

    def _real(self, chunks: Tensor) -> Tensor:
        return self.packed.real.view(*chunks.shape[:2], *[1] * (chunks.ndim - 2))

    def _slots(self, numbers: Tensor) -> Tensor:
        """Where the chunks with these numbers lie, each in the sequence of the chunk that asks."""
        slots = torch.arange(len(numbers), device=numbers.device) - self.packed.number + numbers
        return slots.clamp(0, len(numbers) - 1)

    def partner(self, m: int) -> tuple[Tensor, Tensor, Tensor]:
        """The slot of chunk `c ^ m`; whether `c` is the later of a pair that exists; and whether it is the earlier."""
        own, other = self.packed.number, self.packed.number ^ m
        both = (torch.maximum(own, other) < self.packed.count) & (own >= 0)
        return self._slots(other), both & (own > other), both & (own < other)

    def blocks(self, level: int) -> Block:
        """`naive.join` up to blocks of `2 ** level` chunks. Each chunk has its own rows of its block."""
        own = self.leaves
        for below in range(level):
            first = ((self.packed.number >> below) ^ 1) << below  # of the neighbouring block
            right = first < self.packed.number
            left, slots = ~right & (first < self.packed.count), self._slots(first)
            P, total = own.P[slots], own.total[slots]
            own = Block(
                q=_either(right, own.q @ P, own.q),
                k=_either(left, own.k @ P.mT, own.k),
                P=_either(right, own.P @ P, _either(left, P @ own.P, own.P)),
                from_start=own.from_start + _either(right, total, 0),
                to_end=own.to_end + _either(left, total, 0),
                total=own.total + _either(left | right, total, 0),
            )
        return own

    def softmax(self) -> SoFar:
        zero = self.v.new_zeros(())
        so_far = SoFar(total=zero, highest=zero - torch.inf, weight=zero).and_then(self.scores, self.v)
        for level in self.levels:
            own = self.blocks(level)
            for m in range(1 << level, 2 << level):
                slots, later, _ = self.partner(m)
                scores = naive.scores_across(own._replace(k=own.k[slots], to_end=own.to_end[slots]), own)
                merged = so_far.and_then(scores, self.v[slots])
                so_far = SoFar(*(_either(later, new, old) for new, old in zip(merged, so_far, strict=True)))
        return so_far

    def join_backward(self, own: Block, d: Block, level: int) -> Block:
        """`naive.join_backward`. A block's `dP` and `dtotal` are the sums of the shares that its chunks hold."""
        slots, right, left = self.partner(1 << level)
        P = own.P[slots]
        for_left, for_right = own.q.mT @ d.q + own.P.mT @ d.P, d.k.mT @ own.k + d.P @ own.P.mT
        dP = _either(right, d.P @ P.mT + for_right[slots], _either(left, P.mT @ d.P + for_left[slots], 0))
        crossing = d.total + _either(right, d.from_start, d.to_end).sum(-1, keepdim=True)
        dtotal = _either(left | right, d.total + crossing[slots], 0)
        dq, dk = _either(right, d.q @ P.mT, d.q), _either(left, d.k @ P, d.k)
        return Block(q=dq, k=dk, P=dP, from_start=d.from_start, to_end=d.to_end, total=dtotal)

    def gradients(self, do: Tensor) -> tuple[Tensor, ...]:
        """Of `self.inputs` and `self.v`."""
        softmax = self.softmax()
        rows = do, softmax, (do * softmax.o).sum(-1, keepdim=True)
        ds_inside, dv = _attend_backward(self.scores, self.v, *rows)
        d = Block(*map(torch.zeros_like, self.leaves))
        for level in reversed(self.levels):
            own = self.blocks(level)
            d = self.join_backward(own, d, level)
            for m in range(1 << level, 2 << level):
                slots, later, earlier = self.partner(m)
                left = own._replace(k=own.k[slots], to_end=own.to_end[slots])
                ds, dv_left = _attend_backward(naive.scores_across(left, own), self.v[slots], *rows)
                d.q.add_(_either(later, ds @ left.k, 0))
                d.from_start.add_(_either(later, ds.sum(-1), 0))
                for total, part in (d.k, ds.mT @ own.q), (d.to_end, ds.sum(-2)), (dv, dv_left):
                    total.add_(_either(earlier, part[slots], 0))
        q, k, w, beta, _ = self.inputs
        return *naive.prepare_backward(q, k, w, beta, ds_inside, d), dv


def forward(
    inputs: tuple[Tensor, ...], scale: float, cu_seqlens: Tensor | None, want_cache: bool
) -> tuple[Tensor, Tensor | None]:
    """The output for `q, k, v, w, beta, g`, and the key cache if wanted."""
    q, k, v = inputs[:3]
    o = v.new_zeros(*q.shape[:3], v.shape[3])
    if not o.numel():
        return o, k.new_zeros(k.shape) if want_cache else None
    with no_autocast(q):
        chunks = Chunks(inputs, scale, cu_seqlens)
        keys = chunks.blocks(len(chunks.levels)).k[:, :: q.shape[2] // k.shape[2]] if want_cache else None
        return chunks.put(chunks.softmax().o, o), None if keys is None else chunks.put(keys, k)


def backward(inputs: tuple[Tensor, ...], scale: float, cu_seqlens: Tensor | None, do: Tensor) -> tuple[Tensor, ...]:
    """The gradients of `q, k, v, w, beta, g`."""
    if not do.numel():
        return tuple(x.new_zeros(x.shape) for x in inputs)
    with no_autocast(do):
        chunks = Chunks(inputs, scale, cu_seqlens)
        dq, dk, dw, dbeta, dg, dv = chunks.gradients(chunks.take(do).transpose(1, 2))
        return tuple(map(chunks.put, (scale * dq, dk, dv, dw, dbeta, scale * dg), inputs))
