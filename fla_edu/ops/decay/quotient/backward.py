"""The backward pass: the shifts, and then the three scans of `decay/backward.py`, whose table has their roles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import VARYING, add_partials, divide, locate, new_output
from fla_edu.ops.common.products import attend, read_state
from fla_edu.ops.common.sizes import cdiv, tile_for
from fla_edu.ops.common.tiles import Constant, Rows, View, head_of, load_rows, load_tokens, peel, store_rows, view
from fla_edu.ops.common.workarounds import spare_a_buffer
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.quotient.states import (
    Sums,
    Tiling,
    channels,
    divided,
    entering,
    entries,
    nth_rows,
    split,
    tiling,
)
from fla_edu.ops.decay.records import Inputs, Options, Quotient
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import contiguous, empty, replayed

ENTRIES = 4096  # of `o`, for one program that finds shifts


@triton.jit(do_not_specialize=["T", "N", "segments", "H"])
def shift_kernel(
    do: View, o: View, shift: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    V: tl.constexpr, BV: tl.constexpr, ROWS: tl.constexpr,
) -> None:
    """`shift = do . o`. The grid is (piece, head), and a program owns `ROWS` whole rows. Lesson 05."""
    head, slot = peel(tl.program_id(0), H)
    piece, values = locate(slot, None, T, N, segments, ROWS), tl.arange(0, BV)
    rows = Rows(start=piece.start, t=tl.arange(0, ROWS), size=piece.end - piece.start)
    products = load_rows(head_of(o, piece.batch, head), rows, values, V)
    products *= load_rows(head_of(do, piece.batch, head), rows, values, V)
    at = (piece.batch.to(tl.int64) * T + rows.start + rows.t) * H + head
    tl.store(shift + at, tl.sum(products, 1), rows.t < rows.size)


def shifts(call: DecayCall, do: View, o: Tensor) -> Tensor:
    BV = tile_for(o.shape[3], 16, 512)
    pieces, shift = divide(o, None, ENTRIES // BV), empty(o, tuple(o.shape[:3]), torch.float32)
    launch(
        shift_kernel, pieces.slots * call.H, call.device, do, call.view(o), shift, pieces.T, pieces.N, pieces.segments,
        call.H, o.shape[3], BV, pieces.length,
    )
    return shift


class Roles(NamedTuple):
    """`result = q S + (mask * q k^T) v` and `S += k^T v`, with other tensors in those parts."""

    q: View
    k: View
    v: View
    result: View  # with a head for each head and tile of `k`
    inverse: View
    shift: View
    OF: Constant  # whose gradient the result is: "q", "k" or "v"


@triton.jit(do_not_specialize=VARYING)
def quotient_gradient_kernel(
    x: Roles, sums: Sums, final: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    length: tl.tensor, H: tl.tensor, tiles: Tiling,
) -> None:
    """One of the three gradients. For `dq` and `dk` the state is transposed, so `z` is its last row.

    The grid is (piece, head, tile of the state), and a program owns a `[BK, BV]` tile. Lessons 03 and 17.
    """
    SHIFTED: tl.constexpr = x.OF != "v"
    CANCELS: tl.constexpr = x.OF == "q" or (x.OF == "k" and tiles.HEIGHT > tiles.BK)
    tile, rest = peel(tl.program_id(0), tiles.TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    if piece.exists:
        inner, outer, share = channels(tiles, tile)
        batch, inside = piece.batch, (inner < tiles.HEIGHT)[:, None] & (outer < tiles.WIDTH)[None, :]
        q_head, k_head, v_head = head_of(x.q, batch, head), head_of(x.k, batch, head), head_of(x.v, batch, head)
        result_head = head_of(x.result, batch, head * tl.cdiv(tiles.HEIGHT, tiles.BK) + share)
        if SHIFTED:  # only the first share has the shifts
            state = entering(sums, piece, head, H, outer[None, :], inner[:, None], inside)
            z = entering(sums, piece, head, H, outer, sums.V, (outer < sums.K) & (share == 0))
        else:
            state = entering(sums, piece, head, H, inner[:, None], outer[None, :], inside)
        for n in tl.range(tl.cdiv(piece.end - piece.start, tiles.CHUNK), disable_licm=SHIFTED):
            rows = nth_rows(piece, n, tiles.CHUNK, sums.REVERSE)
            q, k = load_rows(q_head, rows, inner, tiles.HEIGHT), load_rows(k_head, rows, inner, tiles.HEIGHT)
            v, unit = load_rows(v_head, rows, outer, tiles.WIDTH), 1.0
            inverse = load_tokens(x.inverse, batch, head, rows)
            shift = tl.where(share == 0, load_tokens(x.shift, batch, head, rows), 0.0)
            spare_a_buffer(q)
            spare_a_buffer(k)
            if sums.REVERSE:
                v, unit = divided(v, inverse)

            # 2, 3. Read the state, and write this chunk into it.
            result = read_state(q, state, "tf32", TWICE=SHIFTED)
            state = unit * tl.dot(tl.trans(k), v, state * (1 / unit))
            if x.OF == "q":
                result -= shift[:, None] * z[None, :]
                z += tl.sum(v.to(tl.float32), 0)
            elif x.OF == "k":
                result += z[None, :]
                z -= unit * tl.sum(shift[:, None] * v, 0)

            # 4. Attend inside the chunk. The sum for `dk` does not cancel, unless it comes in shares.
            scores = tl.dot(q, tl.trans(k))
            if SHIFTED:
                scores -= shift[:, None] if x.OF == "q" else shift[None, :]
            seen = rows.t[:, None] <= rows.t[None, :] if sums.REVERSE else rows.t[:, None] >= rows.t[None, :]
            result = attend(tl.where(seen, unit * scores, 0.0), v, result, "tf32", TWICE=CANCELS)
            store_rows(result_head, rows, outer, tiles.WIDTH, inverse[:, None] * result if x.OF == "q" else result)
        if final is not None:
            if piece.opens:
                index = piece.sequence * H + head
                tl.store(entries(final, sums, index, outer[None, :], inner[:, None]), state, inside)
                tl.store(entries(final, sums, index, outer, sums.V), z, (outer < sums.K) & (share == 0))


@replayed
def backward(x: Inputs, options: Options, saved: Quotient, upstream: Upstream, mode: Mode) -> Inputs:
    call, (B, T, H, V), K = DecayCall(x, options, mode, want_dg=False), x.v.shape, x.q.shape[3]
    q, k, v, do = call.view(x.q), call.view(x.k), call.view(x.v), call.view(upstream.do)
    inverse, shift = call.view(saved.inverse), call.view(shifts(call, do, saved.o))

    def gradient(of: str, q: View, k: View, v: View, sums: Sums, final: Tensor | None = None) -> Tensor:
        tiles, chosen = tiling(call, k.data.shape[3], v.data.shape[3])
        heads = H * cdiv(k.data.shape[3], chosen.BK)
        dtype = call.dtype if heads == v.data.shape[2] else torch.float32  # shares are not rounded
        result = new_output(x.v, (B, T, heads, v.data.shape[3]), dtype, x.cu_seqlens)
        roles = Roles(q=q, k=k, v=v, result=view(result, heads), inverse=inverse, shift=shift, OF=constant(of))
        launch(
            quotient_gradient_kernel, call.pieces.slots * H * tiles.TILES.value, call.device, roles, sums, final,
            *call.pieces, H, tiles, **chosen.options,
        )
        return add_partials(result, v.data.shape[2], call.dtype)

    S, dS = split(call, k, v, contiguous(x.initial)), split(call, q, do, contiguous(upstream.dfinal), inverse, shift)
    dinitial = None if x.initial is None else empty(x.v, (call.pieces.N, H, K, V + 1), torch.float32)
    dk, dq, dv = gradient("k", v, do, q, dS, dinitial), gradient("q", do, v, k, S), gradient("v", k, q, do, dS)
    return Inputs(q=dq, k=dk, v=dv, g=None, initial=dinitial, cu_seqlens=None)  # type: ignore[arg-type]
