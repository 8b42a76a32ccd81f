"""`X = (I + A)^-1` for one chunk, by a team of four warps, in two parts.

Each warp inverts a diagonal block of 16 x 16 in its own registers, with no shared memory and no waiting for others.
Then substitution by blocks fills in the rest, with products that are only 16 deep.
"""

import triton.language as tl

from fla_edu.ops.engine.hopper.machine import CHUNK, finish_with, in_rows, operand, publish, start, start_adding
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit

SQUARE = gl.constexpr(in_rows(CHUNK.value, CHUNK.value))
BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))  # [4, 16, 16]: a block in each warp


@jit
def times_transposed(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + a @ b^T` in each warp. A result is laid out as `a` and `b` must be, so no entry leaves its thread."""
    left = gl.convert_layout(a.to(gl.float16), gl.DotOperandLayout(0, BLOCKS, 2))
    right = gl.convert_layout(b.to(gl.float16).permute((0, 2, 1)), gl.DotOperandLayout(1, BLOCKS, 2))
    return hopper.mma_v2(left, right, total)


@jit
def in_the_diagonal_blocks() -> tl.tensor:
    i, j = gl.arange(0, CHUNK, gl.SliceLayout(1, SQUARE)), gl.arange(0, CHUNK, gl.SliceLayout(0, SQUARE))
    return (i // 16)[:, None] == (j // 16)[None, :]


@jit
def invert_blocks(minus_A: tl.tensor) -> tl.tensor:
    """Invert a tile's diagonal blocks, by `wy.invert`'s doubling. The rest must be zeros, and comes back as copies."""
    blocks = gl.convert_layout(gl.sum(minus_A.reshape([4, 16, 4, 16]), 2), BLOCKS)
    i = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, BLOCKS)))[None, :, None]
    j = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, None, :]
    zeros = gl.full([4, 16, 16], 0.0, gl.float32, BLOCKS)
    identity, blocks = gl.where(i == j, 1.0, zeros), gl.where(i > j, blocks, 0.0)
    blocksT = times_transposed(identity, blocks, zeros)
    X, XT = gl.where(i ^ j == 1, blocks, identity), gl.where(i ^ j == 1, blocksT, identity)
    for level in gl.static_range(1, 4):
        left = gl.where((i ^ j) >> level == 1, times_transposed(X, blocksT, zeros), 0.0)
        X, XT = times_transposed(left, XT, X), times_transposed(XT, left, XT)
    twice = gl.join(X, X)
    side_by_side = gl.join(twice, twice).permute((0, 1, 3, 4, 2)).reshape([CHUNK, CHUNK])
    return gl.convert_layout(side_by_side, SQUARE)


@jit
def block_column(X: tl.tensor, WHICH: gl.constexpr) -> tl.tensor:
    """`X[:, 16 * WHICH : 16 * WHICH + 16]`."""
    halves = gl.split(X.reshape([CHUNK, 2, 32]).permute((0, 2, 1)))
    return gl.split(halves[WHICH // 2].reshape([CHUNK, 2, 16]).permute((0, 2, 1)))[WHICH % 2]


@jit
def complete_inverse(D: tl.tensor, below: tl.tensor, tile: Shared) -> None:
    """Leave `X` in `tile`, given `D`, its diagonal blocks, and the blocks of `-A` that are `below` those.

    `X = D + X R` for `R = below @ D`. The last block column of `X` is that of `D`, and each then gives those before it.
    """
    tile.store(D)
    publish()
    R = finish_with(start(below, tile, SQUARE), below)
    barrier()
    tile.store(R.to(gl.float16))
    publish()
    X = D.to(gl.float32)
    for block in gl.static_range(3, 0, -1):
        known = operand(block_column(X, block), gl.float16, SQUARE)
        X = finish_with(start_adding(known, tile.slice(16 * block, 16), X), known)
    barrier()
    tile.store(X.to(gl.float16))
