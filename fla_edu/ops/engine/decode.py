"""A token loop with the state in registers. Its cost is to read the state and write it back. Lesson 12.

A family's recurrence is called as `TOKEN(x, state, at, scale, K, V)`, and returns the new state and the token's output.
It should fetch all of a token's rows before it widens any: see `tiles.fetch_row`. At batch 1, fetching each row where
it is used takes up to a sixth longer.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import add_partials, new_output, whole_sequence
from fla_edu.ops.common.sizes import cdiv, sequences, tile_for
from fla_edu.ops.common.tiles import peel
from fla_edu.ops.engine.states import load_state, store_state
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Results
from fla_edu.runtime.replay import contiguous, empty

# The entries of the state for one program. They do not depend on the batch size, so neither do a sequence's results.
# At batch 1, 8,192 leave too few programs and take a fifth longer. At batch 256, 2,048 take up to a tenth longer.
ENTRIES = 4096
MIRRORED_ENTRIES = 16384  # a whole state of 128 x 128, as the output then sums over the columns. Eight warps spill


class FamilyRecord(NamedTuple):
    """Stands for any family's record in an annotation, where Triton does not allow `Any`."""


class Token(NamedTuple):
    """Where a program is, and which tile of the state it holds."""

    batch: tl.tensor
    head: tl.tensor
    t: tl.tensor
    key_channels: tl.tensor
    value_channels: tl.tensor  # not `values`, which Triton keeps for itself in a record


@triton.jit
def store_output(
    o: tl.tensor, o_t: tl.tensor, at: Token, tile: tl.tensor, T: tl.tensor, H: tl.tensor, K: tl.constexpr,
    V: tl.constexpr, MIRRORED: tl.constexpr,
) -> None:
    """A program's channels of one token's output; or if `MIRRORED`, its share of all of them."""
    keys, values, row = at.key_channels, at.value_channels, (at.batch.to(tl.int64) * T + at.t) * H + at.head
    if MIRRORED:
        tl.store(o + (row * tl.cdiv(V, values.shape[0]) + tile) * K + keys, o_t.to(o.dtype.element_ty), keys < K)
    else:
        tl.store(o + row * V + values, o_t.to(o.dtype.element_ty), values < V)


@triton.jit(do_not_specialize=["T", "H"])
def decode_kernel(
    x: FamilyRecord, o: tl.tensor, initial: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor, scale: tl.tensor,
    T: tl.tensor, H: tl.tensor, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    TOKEN: tl.constexpr, MIRRORED: tl.constexpr,
) -> None:
    """`state, o[t] = TOKEN(state)` for each token in turn.

    The grid is (sequence, head, tile of the values), and a program owns all `K` rows of `BV` columns of the state.
    If `MIRRORED`, the state lies transposed and is read from the values' side, so each program has a share of `o`.
    """
    tile, index = peel(tl.program_id(0), tl.cdiv(V, BV))
    head, sequence = peel(index, H)
    batch, start, end = whole_sequence(sequence, cu_seqlens, T)
    keys, values = tl.arange(0, BK), tile * BV + tl.arange(0, BV)

    state = load_state(initial, index.to(tl.int64), keys, values, K, V, MIRRORED)
    for t in range(start, end):
        at = Token(batch=batch, head=head, t=t, key_channels=keys, value_channels=values)
        state, o_t = TOKEN(x, state, at, scale, K, V)
        store_output(o, o_t, at, tile, T, H, K, V, MIRRORED)
    if final is not None:
        store_state(final, index.to(tl.int64), keys, values, K, V, MIRRORED, state)


def tiles_for(K: int, V: int, mirrored: bool, entries: int = ENTRIES) -> tuple[int, int]:
    """`BK` and `BV`."""
    BK = tile_for(K, 16, 512)
    return BK, tile_for(V, 16, (MIRRORED_ENTRIES if mirrored else entries) // BK)


def decode(
    token: Any, inputs: Any, *, like: Tensor, K: int, V: int, initial: Tensor | None, cu_seqlens: Tensor | None,
    scale: float, want_final: bool, mirrored: bool = False,
) -> Results:
    """Run a family's `token` on its `inputs`. The output is shaped and typed `like`."""
    B, T, H, width = like.shape
    N, (BK, BV) = sequences(like, cu_seqlens), tiles_for(K, V, mirrored)
    shares = cdiv(V, BV) if mirrored else 1
    o = new_output(like, (B, T, H * shares, width), like.dtype if shares == 1 else torch.float32, cu_seqlens)
    final = empty(like, (N, H, V, K) if mirrored else (N, H, K, V), torch.float32) if want_final else None
    launch(
        decode_kernel, N * H * cdiv(V, BV), like.device, inputs, o, contiguous(initial), final, cu_seqlens, scale, T, H,
        K, V, BK, BV, token, mirrored,
    )
    return Results(o=o if shares == 1 else add_partials(o, H, like.dtype), final=final)
