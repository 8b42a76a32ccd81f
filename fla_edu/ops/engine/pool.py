"""The token loop of `decode.py`, on states that stay where they are: each is read once, and written once. Lesson 12."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import ASSERTING, add_partials, new_output, whole_sequence
from fla_edu.ops.common.pool_slots import SlotTable, check_slots, first_slot_of, slot_in, table_for
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import cdiv, sequences
from fla_edu.ops.common.tiles import Buffer, peel
from fla_edu.ops.engine.decode import FamilyRecord, Token, store_output, tiles_for
from fla_edu.runtime.launch import launch

# Of the state, for one program. With half as many, a tile's rows are single cache lines, and with the slots in a random
# order a step at batch 256 takes a tenth longer.
ENTRIES = 8192


class Pool(NamedTuple):
    """`[slots, H, K, V]` with any strides, so that a state may lie transposed, or inside a larger page."""

    data: Buffer
    slot: int
    head: int
    key: int
    value: int


@triton.jit(do_not_specialize=["T", "H", "N", "size"])
def pool_kernel(
    x: FamilyRecord, o: tl.tensor, pool: Pool, table: SlotTable, cu_seqlens: tl.tensor, scale: tl.tensor, T: tl.tensor,
    H: tl.tensor, N: tl.tensor, size: tl.tensor, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    TOKEN: tl.constexpr, MIRRORED: tl.constexpr,
) -> None:
    """`pool[slot], o[t] = TOKEN(pool[slot])` for each token in turn. With drafts, each token has a slot of its own.

    The grid is (sequence, head, tile of the values), and a program owns the same tile in each of a sequence's slots.
    """
    tile, index = peel(tl.program_id(0), tl.cdiv(V, BV))
    head, sequence = peel(index, H)
    batch, start, end = whole_sequence(sequence, cu_seqlens, T)
    keys, values = tl.arange(0, BK), tile * BV + tl.arange(0, BV)
    first = first_slot_of(table, sequence, end - start, size)
    entries = pool.data + head.to(tl.int64) * pool.head
    entries += keys.to(tl.int64)[:, None] * pool.key + values.to(tl.int64)[None, :] * pool.value
    inside = (keys < K)[:, None] & (values < V)[None, :] & (first >= 0)

    state = tl.load(entries + first * pool.slot, inside, other=0.0).to(tl.float32)
    for t in range(start, end):
        at = Token(batch=batch, head=head, t=t, key_channels=keys, value_channels=values)
        state, o_t = TOKEN(x, state, at, scale, K, V)
        store_output(o, tl.where(first >= 0, o_t, 0.0), at, tile, T, H, K, V, MIRRORED)
        if table.DRAFTS:
            slot, kept = slot_in(table, sequence, t - start, size), state.to(pool.data.dtype.element_ty)
            tl.debug_barrier()  # one thread may overwrite what another has to read
            tl.store(entries + slot * pool.slot, kept, inside & (slot >= 0))
            state = kept.to(tl.float32)  # as a later call would find it
    if not table.DRAFTS:
        tl.debug_barrier()
        tl.store(entries + first * pool.slot, state.to(pool.data.dtype.element_ty), inside)
    if (head == 0) & (tile == 0):
        check_slots(table, sequence, first, end - start, N, size)


def step(
    token: Any, inputs: Any, *, like: Tensor, pool: Any, slots: Slots, cu_seqlens: Tensor | None, scale: float,
    mirrored: bool = False,
) -> Tensor:
    """Run a family's `token` on its `inputs`. The output is shaped and typed `like`."""
    (B, T, H, width), N, table = like.shape, sequences(like, cu_seqlens), table_for(slots, pool, like, cu_seqlens)
    key, value = (3, 2) if mirrored else (2, 3)
    K, V = pool.shape[key], pool.shape[value]
    BK, BV = tiles_for(K, V, mirrored, ENTRIES)
    shares = cdiv(V, BV) if mirrored else 1
    o = new_output(like, (B, T, H * shares, width), like.dtype if shares == 1 else torch.float32, cu_seqlens)
    states = Pool(data=pool, slot=pool.stride(0), head=pool.stride(1), key=pool.stride(key), value=pool.stride(value))
    launch(
        pool_kernel, N * H * cdiv(V, BV), like.device, inputs, o, states, table, cu_seqlens, scale, T, H, N,
        pool.shape[0], K, V, BK, BV, token, mirrored, **ASSERTING,
    )
    return o if shares == 1 else add_partials(o, H, like.dtype)
