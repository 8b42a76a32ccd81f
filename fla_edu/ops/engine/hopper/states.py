"""Where a scanner's state comes from and goes to, and how the forward saves states for the backward."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.tiles import Buffer, Constant, peel
from fla_edu.ops.engine.chunks import first_slot
from fla_edu.ops.engine.hopper.copies import Owned
from fla_edu.ops.engine.hopper.machine import CHUNK, in_rows, prefetch
from fla_edu.ops.engine.hopper.schedule import piece_for
from fla_edu.ops.engine.states import load_state, store_state
from fla_edu.runtime.gluon import Shared, async_load, gl, jit


class Ends(NamedTuple):
    """The states at the ends of the pieces, as in `engine/scan.py` and `engine/split.py`."""

    initial: Buffer  # [N, H, K, V], or None for zeros. In reverse, all these are gradients
    carries: Buffer  # [cuts, H, K, V]
    final: Buffer  # or None
    transitions: Buffer  # [cuts, H, K, K], when a forward summarises; otherwise None
    SUMMARISE: Constant  # the launch is to fill in the `carries`, and not to start from them
    REVERSE: Constant


class Kept(NamedTuple):
    """The state that enters each chunk, which a forward keeps for its backward."""

    states: Buffer  # [chunks, H, V / K, K / 8, K, 8], in the inputs' dtype; or None
    units: Buffer  # [chunks, H, V / K], with float16


@jit
def comes_first(ends: Ends, piece: Piece) -> tl.tensor:
    return piece.closes if ends.REVERSE else piece.opens


@jit
def comes_last(ends: Ends, piece: Piece) -> tl.tensor:
    return piece.opens if ends.REVERSE else piece.closes


@jit
def own(
    TILES: gl.constexpr, ends: Ends, order: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, length: tl.tensor, H: tl.tensor,
) -> tuple[Owned, tl.tensor]:
    """This program's share, and whether there is anything to do. A tile past the values' is the identity's."""
    tile, rest = peel(gl.program_id(0), TILES + (0 if ends.transitions is None else 1))
    head, rank = peel(rest, H)
    piece = piece_for(rank, order, cu_seqlens, T, N, segments, length, 1 if ends.SUMMARISE and not ends.REVERSE else 0)
    first = piece.start // CHUNK
    chunks = gl.where(piece.start < piece.end, gl.cdiv(piece.end, CHUNK) - first, 0)
    index = (first_slot(piece, cu_seqlens, T, CHUNK) + first) * H + head
    needed = piece.exists
    if ends.SUMMARISE:
        needed &= ~comes_last(ends, piece) & ((tile < TILES) | ~comes_first(ends, piece))
    return Owned(piece=piece, head=head, tile=tile, first=first, chunks=chunks, index=index, H=H), needed


@jit
def channels(owned: Owned, K: gl.constexpr, TRANSPOSED: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and the columns of a scanner's state: keys and values, or values and keys if it is `TRANSPOSED`."""
    rows, columns = gl.arange(0, K, gl.SliceLayout(1, in_rows(K, K))), gl.arange(0, K, gl.SliceLayout(0, in_rows(K, K)))
    if TRANSPOSED:
        return owned.tile * K + rows, columns
    else:
        return rows, owned.tile * K + columns


@jit
def entering(ends: Ends, owned: Owned, K: gl.constexpr, V: gl.constexpr, TRANSPOSED: gl.constexpr = True) -> tl.tensor:
    HEIGHT: gl.constexpr = V if TRANSPOSED else K
    WIDTH: gl.constexpr = K if TRANSPOSED else V
    piece = owned.piece
    rows, columns = channels(owned, K, TRANSPOSED)
    state = gl.where(rows[:, None] - V == columns[None, :], 1.0, 0.0)  # zeros, but for the identity's tile
    if comes_first(ends, piece):
        if ends.initial is not None:
            sequence = piece.sequence * owned.H + owned.head
            state += load_state(ends.initial, sequence, rows, columns, HEIGHT, WIDTH, TRANSPOSED)
    elif not ends.SUMMARISE:
        cut = piece.cut if ends.REVERSE else piece.cut - 1
        state = load_state(ends.carries, cut * owned.H + owned.head, rows, columns, HEIGHT, WIDTH, TRANSPOSED)
    return state


@jit
def leave(
    ends: Ends, owned: Owned, state: tl.tensor, K: gl.constexpr, V: gl.constexpr, TRANSPOSED: gl.constexpr = True
) -> None:
    HEIGHT: gl.constexpr = V if TRANSPOSED else K
    WIDTH: gl.constexpr = K if TRANSPOSED else V
    piece = owned.piece
    rows, columns = channels(owned, K, TRANSPOSED)
    if ends.SUMMARISE:
        cut = (piece.cut - 1 if ends.REVERSE else piece.cut) * owned.H + owned.head
        if owned.tile < V // K:
            store_state(ends.carries, cut, rows, columns, HEIGHT, WIDTH, TRANSPOSED, state)
        elif ends.transitions is not None:  # only a forward has them, and its state is transposed
            store_state(ends.transitions, cut, rows - V, columns, K, K, True, state)
    elif ends.final is not None:
        if comes_last(ends, piece):
            sequence = piece.sequence * owned.H + owned.head
            store_state(ends.final, sequence, rows, columns, HEIGHT, WIDTH, TRANSPOSED, state)


@jit
def kept_index(owned: Owned, n: tl.tensor, TILES: gl.constexpr) -> tl.tensor:
    return (owned.index + n * owned.H) * TILES + owned.tile


@jit
def kept_state(states: tl.tensor, index: tl.tensor, K: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tensor:
    """Pointers to a `stateT`.

    A product leaves eight columns of eight rows in each warp's register. In this order they are one line of memory, so
    the scanner stores them itself.
    """
    values, keys = gl.arange(0, K, gl.SliceLayout(1, LAYOUT)), gl.arange(0, K, gl.SliceLayout(0, LAYOUT))
    return states + index * (K * K) + (values[:, None] * 8 + (keys // 8 * (8 * K) + keys % 8)[None, :])


@jit
def fetch_state(tile: Shared, states: tl.tensor, index: tl.tensor) -> None:
    """The `tile` is `in_lines`. In a swizzled one each line would be scattered over eight, at eight times the cost."""
    async_load(tile, kept_state(states, index, tile.shape[0], gl.BlockedLayout([1, 8], [32, 1], [1, 4], [1, 0])))


@jit
def expect_state(states: tl.tensor, index: tl.tensor, K: gl.constexpr) -> None:
    prefetch(states + index * (K * K) + 64 * gl.arange(0, K * K // 64, gl.BlockedLayout([1], [32], [4], [0])))
