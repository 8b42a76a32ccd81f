"""The forward pass: one scan gives the numerator and the denominator, and divides them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import VARYING, add_partials, locate, new_output
from fla_edu.ops.common.products import attend, read_state
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import View, head_of, load_rows, optional_view, peel, store_rows
from fla_edu.ops.common.workarounds import spare_a_buffer
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.quotient.states import Sums, Tiling, channels, entering, entries, nth_rows, split, tiling
from fla_edu.ops.decay.records import EPSILON, Inputs, Options, Quotient
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, empty, recorded, replayed

_EPSILON = tl.constexpr(EPSILON)
ONES = tl.constexpr(16)  # the narrowest product. Each of its columns holds `z`


@triton.jit(do_not_specialize=VARYING)
def quotient_kernel(
    q: View, k: View, v: View, o: View, unrounded: View, inverse: View, sums: Sums, final: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor,
    tiles: Tiling,
) -> None:
    """`(S, z) += k^T (v, 1)` and `o = q S / (q . z)`. It also writes `unrounded` and `inverse`, if they are given.

    The grid is (piece, head, tile of the state), and a program owns a `[BK, BV]` tile. Lessons 01 and 17.
    If the keys have several tiles, there is no `o`, and those two get shares of the numerator and the denominator.
    """
    tile, rest = peel(tl.program_id(0), tiles.TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    if piece.exists:
        keys, values, share = channels(tiles, tile)
        batch, own, leads = piece.batch, head * tl.cdiv(sums.K, tiles.BK) + share, tl.min(values) == 0
        q_head, k_head, v_head = head_of(q, batch, head), head_of(k, batch, head), head_of(v, batch, head)
        inside, last = (keys < sums.K)[:, None] & (values < sums.V)[None, :], tl.full((1, ONES), sums.V, tl.int32)
        state = entering(sums, piece, head, H, keys[:, None], values[None, :], inside)
        z = entering(sums, piece, head, H, keys[:, None], last, (keys < sums.K)[:, None])
        for n in tl.range(tl.cdiv(piece.end - piece.start, tiles.CHUNK), disable_licm=True):
            rows = nth_rows(piece, n, tiles.CHUNK, False)
            queries, writers = load_rows(q_head, rows, keys, sums.K), load_rows(k_head, rows, keys, sums.K)
            written = load_rows(v_head, rows, values, sums.V)
            spare_a_buffer(queries)
            spare_a_buffer(writers)

            # 2, 3. Read the state, and write this chunk into it.
            denominator = tl.max(read_state(queries, z, "tf32", TWICE=True), 1)
            z = tl.dot(tl.trans(writers), tl.full((tiles.CHUNK, ONES), 1.0, written.dtype), z)
            numerator = read_state(queries, state, "tf32", TWICE=True)
            state = tl.dot(tl.trans(writers), written, state)

            # 4. Attend inside the chunk.
            scores = tl.where(rows.t[:, None] >= rows.t[None, :], tl.dot(queries, tl.trans(writers)), 0.0)
            denominator += tl.sum(scores, 1)
            numerator = attend(scores, written, numerator, "tf32", TWICE=True)
            if o is not None:
                denominator = scale / (scale * denominator + _EPSILON)
                numerator *= denominator[:, None]
                store_rows(head_of(o, batch, head), rows, values, sums.V, numerator)
            if unrounded is not None:
                store_rows(head_of(unrounded, batch, own), rows, values, sums.V, numerator)
                per_token = head_of(inverse, batch, own)
                pointers = per_token.first + (rows.start + rows.t) * per_token.stride
                tl.store(pointers, denominator, (rows.t < rows.size) & leads)
        if final is not None:
            if piece.closes:
                index = piece.sequence * H + head
                tl.store(entries(final, sums, index, keys[:, None], values[None, :]), state, inside)
                tl.store(entries(final, sums, index, keys, sums.V), tl.max(z, 1), (keys < sums.K) & leads)


@recorded
def _inverse(denominator: Tensor, scale: float) -> Tensor:
    return scale / (scale * denominator + EPSILON)


@recorded
def _times(numerator: Tensor, inverse: Tensor, dtype: torch.dtype) -> Tensor:
    return (numerator * inverse[..., None]).to(dtype)


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, (B, T, H, V), K = DecayCall(x, options, mode, want_dg=False), x.v.shape, x.q.shape[3]
    q, k, v, (tiles, chosen) = call.view(x.q), call.view(x.k), call.view(x.v), tiling(call, K, V)
    sums, heads = split(call, k, v, contiguous(x.initial)), H * cdiv(K, chosen.BK)
    o = new_output(x.v, (B, T, H, V), x.v.dtype, x.cu_seqlens) if heads == H else None
    unrounded: Any = None
    inverse: Any = None
    if mode.training or o is None:
        unrounded = new_output(x.v, (B, T, heads, V), torch.float32, x.cu_seqlens)
        inverse = new_output(x.v, (B, T, heads), torch.float32, x.cu_seqlens)
    final = empty(x.v, (call.pieces.N, H, K, V + 1), torch.float32) if options.want_final else None
    launch(
        quotient_kernel, call.pieces.slots * H * tiles.TILES.value, call.device, q, k, v, optional_view(o, H),
        optional_view(unrounded, heads), optional_view(inverse, heads), sums, final, options.scale, *call.pieces, H,
        tiles, **chosen.options,
    )
    if o is None:
        numerator, denominator = add_partials(unrounded, H, torch.float32), add_partials(inverse, H, torch.float32)
        inverse = _inverse(denominator, options.scale)
        o, unrounded = _times(numerator, inverse, x.v.dtype), _times(numerator, inverse, torch.float32)
    return Results(o=o, final=final, saved=Quotient(o=unrounded, inverse=inverse) if mode.training else None)
