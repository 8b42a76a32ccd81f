"""The states `(S, z)` and their gradients: where they lie, and what they are at the cuts of a long sequence."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common import segments
from fla_edu.ops.common.pieces import VARYING, Piece, locate
from fla_edu.ops.common.products import float16_unit, weigh
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, Constant, Rows, View, head_of, load_rows, load_tokens, peel
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.settings import Settings, for_scan
from fla_edu.ops.decay.split import combine
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.replay import empty


class Sums(NamedTuple):
    """Arrays of `[K, V + 1]` states, or in `REVERSE` of their gradients."""

    initial: Buffer  # for each sequence and head, or None for zeros
    carries: Buffer  # for each cut and head
    K: Constant
    V: Constant
    REVERSE: Constant


class Tiling(NamedTuple):
    """Of a scan whose state is `[HEIGHT, WIDTH]`: `S`, or its transpose."""

    HEIGHT: Constant
    WIDTH: Constant
    BK: Constant
    BV: Constant
    TILES: Constant
    CHUNK: Constant


def tiling(call: DecayCall, height: int, width: int) -> tuple[Tiling, Settings]:
    chosen = for_scan(call.card, call.dtype, height, width)
    tiles = cdiv(height, chosen.BK) * cdiv(width, chosen.BV)
    return Tiling._make(map(constant, (height, width, chosen.BK, chosen.BV, tiles, chosen.rows))), chosen


@triton.jit
def channels(tiles: Tiling, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of the state that a program owns, and which share of the output those rows make."""
    across, share = peel(tile, tl.cdiv(tiles.WIDTH, tiles.BV))
    return share * tiles.BK + tl.arange(0, tiles.BK), across * tiles.BV + tl.arange(0, tiles.BV), share


@triton.jit
def nth_rows(piece: Piece, n: tl.tensor, CHUNK: tl.constexpr, REVERSE: tl.constexpr) -> Rows:
    start = piece.start + (tl.cdiv(piece.end - piece.start, CHUNK) - 1 - n if REVERSE else n) * CHUNK
    return Rows(start=start, t=tl.arange(0, CHUNK), size=tl.minimum(piece.end - start, CHUNK))


@triton.jit
def entries(states: tl.tensor, sums: Sums, index: tl.tensor, keys: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Pointers into one state. `keys` and `values` come broadcast, so a tile may lie either way."""
    return states + index * (sums.K * (sums.V + 1)) + (keys * (sums.V + 1) + values)


@triton.jit
def entering(
    sums: Sums, piece: Piece, head: tl.tensor, H: tl.tensor, keys: tl.tensor, values: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """The caller's state at the edge of a sequence, and a carried one inside it."""
    at_edge, cut = piece.closes if sums.REVERSE else piece.opens, piece.cut if sums.REVERSE else piece.cut - 1
    found = tl.load(entries(sums.carries, sums, cut * H + head, keys, values), inside & ~at_edge, other=0.0)
    if sums.initial is not None:
        given = entries(sums.initial, sums, piece.sequence * H + head, keys, values)
        found += tl.load(given, inside & at_edge, other=0.0)
    return found


@triton.jit
def divided(q: tl.tensor, inverse: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`inverse * q` in the dtype of `q`, and its unit: in float16 it would underflow after a few thousand tokens."""
    if q.dtype == tl.float16:
        unit = float16_unit(tl.maximum(tl.max(tl.abs(q * inverse[:, None])), 2.0**-60))
        return weigh(q, inverse * (1 / unit)), unit
    else:
        return weigh(q, inverse), 1.0


@triton.jit(do_not_specialize=VARYING)
def quotient_summarise_kernel(
    k: View, v: View, inverse: View, shift: View, sums: Sums, passing: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, tiles: Tiling,
) -> None:
    """`(S, z) += k^T (v, 1)` over a piece; in reverse, `(dS, dz) += (inverse q)^T (do, -shift)`.

    The grid is (piece, head, tile of the state), and a program owns a `[BK, BV]` tile of a summary. Lesson 04.
    """
    tile, rest = peel(tl.program_id(0), tiles.TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    comes_first = piece.closes if sums.REVERSE else piece.opens
    if piece.exists & ~(piece.opens if sums.REVERSE else piece.closes):
        keys, values, _ = channels(tiles, tile)
        inside, has_z = (keys < sums.K)[:, None] & (values < sums.V)[None, :], (keys < sums.K) & (tl.min(values) == 0)
        state = entering(sums, piece, head, H, keys[:, None], values[None, :], inside & comes_first)
        z = entering(sums, piece, head, H, keys, sums.V, has_z & comes_first)
        for n in range(tl.cdiv(piece.end - piece.start, tiles.CHUNK)):
            rows = nth_rows(piece, n, tiles.CHUNK, sums.REVERSE)
            writers, unit = load_rows(head_of(k, piece.batch, head), rows, keys, sums.K), 1.0
            written = load_rows(head_of(v, piece.batch, head), rows, values, sums.V)
            if sums.REVERSE:
                writers, unit = divided(writers, load_tokens(inverse, piece.batch, head, rows))
                z -= unit * tl.sum(load_tokens(shift, piece.batch, head, rows)[:, None] * writers, 0)
            else:
                # As a product, so that only the tensor cores read the tile: see `workarounds.finish_products`.
                z += tl.max(tl.dot(tl.trans(writers), tl.full((tiles.CHUNK, 16), 1.0, writers.dtype)), 1)
            state = unit * tl.dot(tl.trans(writers), written, state * (1 / unit))
        index = (piece.cut - 1 if sums.REVERSE else piece.cut) * H + head
        tl.store(entries(sums.carries, sums, index, keys[:, None], values[None, :]), state, inside)
        tl.store(entries(sums.carries, sums, index, keys, sums.V), z, has_z)
        tl.store(passing + index, tl.where(comes_first, 0.0, 1.0), tile == 0)


def split(
    call: DecayCall, k: View, v: View, initial: Tensor | None, inverse: View | None = None, shift: View | None = None
) -> Sums:
    """The states with which a scan enters its pieces. With `inverse` and `shift`, it is a scan in reverse."""
    H, K, V, reverse = call.H, k.data.shape[3], v.data.shape[3], inverse is not None
    carries = empty(call.like, (call.cuts, H, K, V + 1), torch.float32)
    sums = Sums(initial=initial, carries=carries, K=constant(K), V=constant(V), REVERSE=constant(reverse))
    if call.cuts or segments.is_long(call.T, call.card):  # as in `decay/split.py`, an empty grid only compiles
        (tiles, chosen), passing = tiling(call, K, V), empty(call.like, (call.cuts * H,), torch.float32)
        launch(
            quotient_summarise_kernel, call.pieces.slots * H * tiles.TILES.value * bool(call.cuts), call.device, k, v,
            inverse, shift, sums, passing, *call.pieces, H, tiles, **chosen.options,
        )
        combine(call, carries, passing, reverse)
    return sums
