"""Bringing a chunk into shared memory, and taking results out.

The copies are `cp.async`, and not the TMA unit's. That fills a tile's overhang with zeros only at the end of a tensor,
so in a packed row it would bring in the next document, NaNs and all.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.tiles import Head, Rows, View, head_of
from fla_edu.ops.engine.hopper.machine import CHUNK, prefetch
from fla_edu.runtime.gluon import Shared, async_copy, async_load, constexpr_function, gl, hopper, jit

HALVES = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))  # a thread for each half of a row


class Owned(NamedTuple):
    """A program's share of the call: `K` of the values' channels, in one head of one piece."""

    piece: Piece
    head: tl.tensor
    tile: tl.tensor
    first: tl.tensor  # the piece's first chunk along the row
    chunks: tl.tensor
    index: tl.tensor  # of that chunk, counting chunks and heads together
    H: tl.tensor


@constexpr_function
def whole_rows(width: int, warps: int = 4) -> Any:
    """Each thread has 16 bytes, and neighbours go along a row."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@jit
def keys_of(x: View, owned: Owned) -> Head:
    return head_of(x, owned.piece.batch, owned.head)


@jit
def values_of(x: View, owned: Owned, K: gl.constexpr) -> Head:
    whole = keys_of(x, owned)
    return Head(first=whole.first + owned.tile * K, stride=whole.stride)


@jit
def start_of(owned: Owned, n: tl.tensor) -> tl.tensor:
    """The first token of the piece's chunk `n`."""
    return gl.maximum(owned.piece.start, (owned.first + n) * CHUNK)


@jit
def size_of(owned: Owned, n: tl.tensor) -> tl.tensor:
    return gl.minimum(owned.piece.end, (owned.first + n + 1) * CHUNK) - start_of(owned, n)


@jit
def rows_of(owned: Owned, n: tl.tensor, LAYOUT: gl.constexpr) -> Rows:
    return Rows(start=start_of(owned, n), t=gl.arange(0, CHUNK, LAYOUT), size=size_of(owned, n))


@jit
def band(
    x: Head, owned: Owned, n: tl.tensor, first: tl.tensor, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to some rows of chunk `n` of `x`, and which of those exist.

    A thread's rows are a fixed distance apart. Added last, that distance becomes part of the instruction.
    """
    LAYOUT: gl.constexpr = whole_rows(WIDTH, gl.num_warps())
    APART: gl.constexpr = 256 * gl.num_warps() // WIDTH
    t = gl.arange(0, HEIGHT, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    own, later = t & (APART - 1), first + (t & -APART)
    pointers = x.first + (start_of(owned, n) + own) * x.stride + columns
    return pointers + later * x.stride, later < size_of(owned, n) - own


@jit
def fetch(tile: Shared, x: Head, owned: Owned, n: tl.tensor, ALIGNED: gl.constexpr, wanted: tl.tensor = True) -> None:
    """Begin to copy chunk `n` of `x` into a tile. What overhangs, or is not `wanted`, becomes zeros."""
    if ALIGNED:
        pointers, inside = band(x, owned, n, 0, CHUNK, tile.shape[1])
        async_load(tile, pointers, inside & wanted)
    else:
        for first in gl.static_range(0, CHUNK, 16):  # the mover has no registers for a whole tile
            pointers, inside = band(x, owned, n, first, 16, tile.shape[1])
            tile.slice(first, 16).store(gl.load(pointers, inside & wanted, other=0.0))


@jit
def expect(x: Head, owned: Owned, n: tl.tensor, WIDTH: gl.constexpr) -> None:
    """Have chunk `n` brought to the L2 cache, a turn before `fetch` has room for it."""
    t = gl.minimum(gl.arange(0, CHUNK, gl.SliceLayout(1, HALVES)), size_of(owned, n) - 1)[:, None]
    halves = gl.arange(0, 2, gl.SliceLayout(0, HALVES))[None, :] * (WIDTH // 2)
    prefetch(x.first + (start_of(owned, n) + t) * x.stride + halves)


@jit
def land() -> None:
    """Wait for the copies, and let the tensor cores see them."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()


@jit
def deliver(tile: Shared, x: Head, owned: Owned, n: tl.tensor, ROWS: gl.constexpr = 32) -> None:
    """The reverse of `fetch`, so many `ROWS` at a time. It moves bits, so the tile may have another dtype."""
    for first in gl.static_range(0, CHUNK, ROWS):
        pointers, inside = band(x, owned, n, first, ROWS, tile.shape[1])
        rows = tile.slice(first, ROWS).load(whole_rows(tile.shape[1], gl.num_warps()))
        gl.store(pointers, rows.to(x.first.dtype.element_ty, bitcast=True), inside)


def are_aligned(*views: View | None) -> bool:
    """Whether every row starts at a multiple of 16 bytes. `per` is 1 or 2 if the strides are multiples of eight."""
    return all(x.per.value <= 2 and x.data.data_ptr() % 16 == 0 for x in views if x is not None)
