"""The tiles of both kernels, and their layouts among the eight warps of a scanner."""

import triton.language as tl

from fla_edu.ops.engine.hopper.machine import CHUNK, finish_with, in_columns, in_rows, start, tiles
from fla_edu.ops.engine.hopper.ranges import in_range
from fla_edu.runtime.gluon import Shared, gl, jit

WIDTH = gl.constexpr(128)  # of keys and values
STATE = gl.constexpr(in_rows(WIDTH.value, WIDTH.value))
TILE = gl.constexpr(in_rows(WIDTH.value, CHUNK.value))  # its columns are tokens
WIDE = gl.constexpr(in_columns(8, WIDTH.value))  # its rows are
SQUARE = gl.constexpr(in_columns(8, CHUNK.value))
ROWS = gl.constexpr(gl.BlockedLayout([16, 4], [1, 32], [4, 1], [1, 0]))  # for a mover: each warp has 16 whole rows


@jit
def wide_tiles(STAGES: gl.constexpr, DTYPE: gl.constexpr) -> Shared:
    return tiles(STAGES, CHUNK, WIDTH, DTYPE)


@jit
def wide_tile(DTYPE: gl.constexpr) -> Shared:
    return wide_tiles(1, DTYPE).index(0)


@jit
def square_tile(DTYPE: gl.constexpr) -> Shared:
    return tiles(1, CHUNK, CHUNK, DTYPE).index(0)


@jit
def solved(aloneT: tl.tensor, X: Shared) -> tl.tensor:
    """As `wy.solve`."""
    left, unit = in_range(aloneT, TILE)
    return unit * finish_with(start(left, X, TILE), left)
