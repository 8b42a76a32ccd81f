"""The kernel of `rotary.py`. It moves two tensors, where the PyTorch lines move seven."""

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import divide, locate
from fla_edu.ops.common.sizes import cdiv, tile_for
from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows, peel, store_rows, view
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import contiguous, empty, replayed

ENTRIES = 1024  # of a tile: one load of 16 bytes for each thread
HEADS = 4  # of a program. They share its sines and cosines, which take longer than one head's loads


@triton.jit(do_not_specialize=["T", "N", "segments", "positions_stride"])
def rotary_kernel(
    x: View, y: View, positions: tl.tensor, speeds: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    positions_stride: tl.tensor, H: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    HEADS: tl.constexpr, BACK: tl.constexpr,
) -> None:
    """`(a, b) -> (a cos - b sin, b cos + a sin)`. The grid is (piece of `ROWS` tokens, group of heads)."""
    group, slot = peel(tl.program_id(0), tl.cdiv(H, HEADS))
    piece, t, c = locate(slot, None, T, N, segments, ROWS), tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    here = positions + piece.batch.to(tl.int64) * positions_stride + piece.start + t
    position = tl.load(here, t < piece.end - piece.start, other=0).to(tl.float32)
    angle = position[:, None] * tl.load(speeds + HALF + c, c < HALF, other=0.0)[None, :]
    cos, sin = tl.cos(angle), -tl.sin(angle) if BACK else tl.sin(angle)
    for n in tl.static_range(HEADS):
        head = group * HEADS + n
        rows = Rows(start=piece.start, t=t, size=tl.where(head < H, piece.end - piece.start, 0))
        source, target = head_of(x, piece.batch, head), head_of(y, piece.batch, head)
        a, b = load_rows(source, rows, c, HALF), load_rows(source, rows, HALF + c, 2 * HALF)
        store_rows(target, rows, c, HALF, a * cos - b * sin)
        store_rows(target, rows, HALF + c, 2 * HALF, b * cos + a * sin)


@replayed
def turn(x: Tensor, positions: Tensor, speeds: Tensor, back: bool) -> Tensor:
    (_, T, H, K), y = x.shape, empty(x, tuple(x.shape), x.dtype)
    columns = tile_for(K // 2, 8, 256)
    pieces = divide(x, None, ENTRIES // columns)
    if y.numel():
        launch(
            rotary_kernel, pieces.slots * cdiv(H, HEADS), x.device, view(x, H), view(y, H), contiguous(positions),
            speeds, T, pieces.N, pieces.segments, T if len(positions) > 1 else 0, H, K // 2, pieces.length, columns,
            min(H, HEADS), back,
        )
    return y
