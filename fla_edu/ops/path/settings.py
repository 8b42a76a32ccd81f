"""Launch settings. Hopper's were timed on an H200, which has the H100's multiprocessors."""

from typing import NamedTuple

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.runtime.hardware import Card


class PathTiles(NamedTuple):
    """The settings of one kernel."""

    warps: int
    stages: int = 1  # of prefetching
    rows: int = 0  # in a loop of attention, the tokens that a program owns
    columns: int = 0  # and those that it meets at a time
    registers: int | None = None  # a limit for each thread
    trick: int = 0


class Settings(NamedTuple):
    chunk: int
    slice: int  # the rows of a `P` that are read at a time
    product: PathTiles
    prepare: PathTiles
    tree: PathTiles
    carry: PathTiles
    join_backward: PathTiles
    attention: PathTiles
    queries: PathTiles
    keys: PathTiles
    inside: PathTiles
    gradients: PathTiles
    hopper_leaves: PathTiles = PathTiles(4)
    hopper_attention: PathTiles = PathTiles(8, 3, 128, 64, None, 32)
    hopper_queries: PathTiles = PathTiles(4, 2, 64, 64)
    hopper_keys: PathTiles = PathTiles(4, 2, 64, 64)
    forward_depth: int = 6
    backward_depth: int = 6


STREAMING = PathTiles(warps=4)  # for the kernels that multiply no tiles
DECODE = PathTiles(warps=4, stages=1, columns=64)
DECODE_PROGRAMS = 8  # for each multiprocessor, if the sequences are long enough to have that many parts


def padded(size: int, dtype: torch.dtype) -> int:
    """The width of the tiles for a head of `size` channels."""
    least = 16 if dtype == torch.float32 else 64  # narrower 16-bit tiles have been miscompiled on Hopper
    return tile_for(size, least, 128)


def choose(card: Card, dtype: torch.dtype, BK: int, BV: int) -> Settings:
    """For heads that are `padded` to `BK` and `BV`."""
    wide, float32 = max(BK, BV) > 64, dtype == torch.float32
    if float32 or not card.is_hopper:
        chunk = 16 if float32 and wide and not card.is_hopper else 32  # larger tiles do not fit in shared memory
        leaf = PathTiles(warps=8 if wide else 4)
        loop = PathTiles(warps=4, stages=1 if float32 else 2, rows=chunk, columns=chunk)
        return Settings(
            chunk=chunk, slice=32, product=leaf, prepare=leaf, tree=leaf, carry=leaf, join_backward=leaf, attention=loop, queries=loop, keys=loop,
            inside=leaf, gradients=leaf,
        )
    loop = PathTiles(warps=4, stages=3, rows=64, columns=64)  # 128 rows, 32 columns and 8 warps are each slower
    if wide:
        return Settings(
            chunk=64,
            slice=128,
            product=PathTiles(warps=4),
            prepare=PathTiles(warps=4),
            tree=PathTiles(warps=8), carry=PathTiles(warps=4), join_backward=PathTiles(warps=8),
            attention=loop,
            queries=PathTiles(warps=4, stages=2, rows=64, columns=64),
            keys=PathTiles(warps=4, stages=2, rows=64, columns=64),
            inside=PathTiles(warps=4),
            gradients=PathTiles(warps=8),
        )
    # With 168 registers, three programs fit on a multiprocessor. The leaves are slower with 128, and take twice as long
    # with 8 warps.
    leaf = PathTiles(warps=4, registers=168)
    return Settings(
        chunk=64,
        slice=64,
        product=leaf,
        prepare=leaf,
        tree=PathTiles(warps=4), carry=PathTiles(warps=4), join_backward=PathTiles(warps=4),
        attention=loop._replace(registers=168),
        queries=loop._replace(registers=168),
        keys=PathTiles(warps=4, stages=3, rows=64, columns=64, registers=168),
        inside=leaf,
        gradients=PathTiles(warps=4),
    )
