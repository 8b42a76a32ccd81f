"""Launch settings: a table, not an autotuner. A first call then compiles only what it runs, and every setting that
ships can be checked on a GPU.

Hopper's were timed on an H100, with Triton 3.6 and 3.9. The other cards' follow the compiler's reports of spills.
"""

import functools
from typing import NamedTuple

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.runtime.hardware import Card


class Settings(NamedTuple):
    rows: int  # tokens in a tile: a scan's chunk, or the queries of one program of the quadratic form
    BK: int  # a program takes this many keys' channels
    BV: int  # and values' channels
    warps: int
    stages: int  # of prefetching

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def _float32_tile(size: int) -> int:
    return 16 if size <= 16 else 64


@functools.cache
def for_scan(card: Card, dtype: torch.dtype, K: int, V: int, *, flows: bool = False) -> Settings:
    """For a scan whose state is `[K, V]`, and which may record `flows` for the gates' gradient.

    One program for a whole state, transposed, with 8 warps, was a little faster with fixed gates. It was much slower
    with flows, whose row sums then cross warps.
    """
    BK = tile_for(K, 64, 128)  # no 16-bit tile is narrower than 64, so that one shape serves all small heads
    if not card.is_hopper:  # both operands of a product stay in registers: narrow tiles, over more warps
        if dtype == torch.float32:
            return Settings(rows=32, BK=_float32_tile(K), BV=16, warps=4, stages=2)
        return Settings(rows=64, BK=BK, BV=32, warps=8, stages=3)
    if dtype == torch.float32:
        return Settings(rows=64, BK=_float32_tile(K), BV=_float32_tile(V), warps=4, stages=2)
    if K > 128 and not flows:
        return Settings(rows=64, BK=256, BV=64, warps=4, stages=2)
    # Two programs fit on a multiprocessor only at 113 KiB of shared memory or less, which the scan with flows must keep
    # to as well. Three stages do, thanks to `spare_a_buffer`. With two, no load overlaps its own program's arithmetic.
    return Settings(rows=64, BK=BK, BV=64, warps=4, stages=3)


def for_quadratic(card: Card, dtype: torch.dtype, K: int, V: int) -> Settings:
    if dtype == torch.float32:
        return Settings(rows=64, BK=64, BV=64, warps=4, stages=1)
    if not card.is_hopper:
        return Settings(rows=64, BK=tile_for(K, 64, 128), BV=64, warps=4, stages=2)
    return Settings(rows=128, BK=tile_for(K, 64, 128), BV=tile_for(V, 64, 128), warps=8, stages=3)


def longest_piece(dtype: torch.dtype, per_token: bool) -> int:
    """Tokens between two restarts of the running sum in `gate_gradient.py`.

    Its error grows as `sqrt(length)` in the gradient of a token's gate, and as `length` in that of a head's.
    """
    if dtype == torch.float32:
        return 1024 if per_token else 128
    return 16384 if per_token else 1024
