"""What both movers do: bring a chunk into shared memory, weigh its tokens, and take results out.

They copy with `cp.async`, and not with the TMA unit. That fills a tile's overhang with zeros only at the end of a
tensor, so in a packed row it would bring in the next document, NaNs and all.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fla_edu.ops.common.activation import Gate, fetch_gate, load_gate
from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.tiles import Constant, Head, Rows, View, addresses, head_of, store_rows
from fla_edu.ops.delta.hopper.machine import CHUNK, send, stage_of
from fla_edu.ops.delta.hopper.solver import Keys
from fla_edu.ops.delta.hopper.weights import TOKENS, inverse_lengths, weigh
from fla_edu.runtime.gluon import Shared, async_copy, async_load, constexpr_function, gl, hopper, jit


class Given(NamedTuple):
    """The inputs of a call, as one kernel argument."""

    q: View
    k: View
    v: View
    g: Gate
    beta: Gate
    K: Constant
    V: Constant
    NORMALISE: Constant
    ALIGNED: Constant  # every row starts at a multiple of 16 bytes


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
def whole_rows(width: int) -> Any:
    """Each thread has 16 bytes, and neighbours go along a row."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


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
def band(owned: Owned, n: tl.tensor, first: tl.tensor, LAYOUT: gl.constexpr) -> Rows:
    """Sixteen of them. The mover has too few registers for a whole tile."""
    t = gl.arange(0, 16, gl.SliceLayout(1, LAYOUT))
    return Rows(start=start_of(owned, n) + first, t=t, size=size_of(owned, n) - first)


@jit
def fetch(
    tile: Shared, x: Head, owned: Owned, n: tl.tensor, column: tl.tensor, WIDTH: gl.constexpr, ALIGNED: gl.constexpr
) -> None:
    """Begin to copy chunk `n` of `x` into a tile, from a `column` on. What overhangs becomes zeros."""
    LAYOUT: gl.constexpr = whole_rows(tile.shape[1])
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    for first in gl.static_range(0, CHUNK, 16):
        pointers, inside = addresses(x, band(owned, n, first, LAYOUT), columns, WIDTH)
        if ALIGNED:
            async_load(tile.slice(first, 16), pointers, inside)
        else:
            tile.slice(first, 16).store(gl.load(pointers, inside, other=0.0))


@jit
def land() -> None:
    """Wait for the copies, and let the tensor cores see them."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()


@jit
def deliver(tile: Shared, x: Head, owned: Owned, n: tl.tensor, column: tl.tensor, WIDTH: gl.constexpr) -> None:
    """The reverse of `fetch`."""
    LAYOUT: gl.constexpr = whole_rows(tile.shape[1])
    columns = column + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))
    for first in gl.static_range(0, CHUNK, 16):
        store_rows(x, band(owned, n, first, LAYOUT), columns, WIDTH, tile.slice(first, 16).load(LAYOUT))


@jit
def bring_keys(
    x: Given, keys: Keys, owned: Owned, n: tl.tensor, turn: tl.tensor, scale: tl.tensor, QUERIES: gl.constexpr
) -> None:
    """Load and weigh the piece's chunk `n`, which is the teams' chunk `turn`. Copies begun earlier land too."""
    batch, head, rows = owned.piece.batch, owned.head, rows_of(owned, n, TOKENS)
    q, k = stage_of(keys.q, turn), stage_of(keys.k, turn)
    fetch(k, head_of(x.k, batch, head), owned, n, 0, x.K, x.ALIGNED)
    if QUERIES:
        fetch(q, head_of(x.q, batch, head), owned, n, 0, x.K, x.ALIGNED)

    # 1. Decays.
    ones = gl.full([CHUNK], 1.0, gl.float32, TOKENS)
    g = 0 * ones if x.g.given is None else fetch_gate(x.g, batch, head, rows)
    beta = load_gate(x.beta, batch, head, rows)
    land()
    q_norm = inverse_lengths(q) if x.NORMALISE and QUERIES else ones
    weigh(keys.weights, turn, g, beta, q_norm, inverse_lengths(k) if x.NORMALISE else ones, scale)
    send(keys.loaded, turn)
