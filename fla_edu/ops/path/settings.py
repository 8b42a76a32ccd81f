"""Launch settings. Hopper's were timed on an H100, or on an H200, which has the same multiprocessors."""

from typing import NamedTuple

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.runtime.hardware import Card


class PathTiles(NamedTuple):
    """The settings of one kernel."""

    warps: int
    stages: int = 1  # of prefetching
    rows: int = 0  # the tokens that a program owns, if they are more than a chunk
    columns: int = 0  # in a loop of attention, those that it meets at a time
    registers: int | None = None  # a limit for each thread


class HopperTiles(NamedTuple):
    """For the kernels in `hopper/`. They have a warp for each 16 rows."""

    leaves: PathTiles
    attention: PathTiles
    queries: PathTiles
    keys: PathTiles
    gradients: PathTiles | None  # None takes the portable kernels


class FineTiles(NamedTuple):
    """For the kernels in `fine/`."""

    leaves: PathTiles
    scores: PathTiles
    tree: PathTiles
    carry: PathTiles
    attention: PathTiles
    gradients: PathTiles


class Settings(NamedTuple):
    chunk: int
    slice: int  # the rows of a `P` that are read at a time
    product: PathTiles
    prepare: PathTiles
    tree: PathTiles  # the joins, and their backward
    carry: PathTiles
    attention: PathTiles
    queries: PathTiles
    keys: PathTiles
    inside: PathTiles
    gradients: PathTiles
    fine: FineTiles
    hopper: HopperTiles | None = None


# The levels of a sweep: an even number. Each takes room for a tensor like `k`, and for two in the backward.
DEPTH = 6
FEW_PROGRAMS = 12  # for each multiprocessor: whole waves, whether one to four fit at a time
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
        loop = PathTiles(warps=4, stages=1 if float32 else 2, columns=chunk)
        return Settings(
            chunk=chunk, slice=32, product=leaf, prepare=leaf, tree=leaf, carry=leaf, attention=loop, queries=loop,
            keys=loop, inside=leaf, gradients=leaf,
            fine=FineTiles(leaves=leaf, scores=leaf, tree=leaf, carry=leaf, attention=loop, gradients=loop),
        )
    four, eight = PathTiles(warps=4), PathTiles(warps=8)
    if wide:
        loop = PathTiles(warps=4, stages=2, columns=64)
        pair = PathTiles(warps=8, rows=128)  # shared memory has room for only one program of the backward
        return Settings(
            chunk=64, slice=128, product=four, prepare=four, tree=eight, carry=four, attention=loop, queries=loop,
            keys=loop, inside=four, gradients=eight,
            # With no prefetching, two programs fit. With eight warps, Triton 3.9 has made a race in the leaves.
            fine=FineTiles(leaves=four, scores=four, tree=four, carry=four, attention=four, gradients=four),
            hopper=HopperTiles(leaves=four, attention=four, queries=pair, keys=pair, gradients=None),
        )
    # With 168 registers, three programs fit on a multiprocessor. That beats fewer programs of 128 rows by a tenth.
    third, loop = PathTiles(warps=4, registers=168), PathTiles(warps=4, stages=3, columns=64, registers=168)
    two_stages, deep = PathTiles(warps=4, stages=2), PathTiles(warps=4, stages=3)
    return Settings(
        chunk=64, slice=64, product=third, prepare=third, tree=four, carry=four, attention=loop, queries=loop,
        keys=loop, inside=third, gradients=four,
        fine=FineTiles(leaves=four, scores=four, tree=four, carry=four, attention=two_stages, gradients=deep),
        hopper=HopperTiles(
            leaves=third, attention=PathTiles(warps=4, registers=128), queries=third, keys=third, gradients=four
        ),
    )
