"""Launch settings. Hopper's for 16 bits were timed on an H100, and the others follow the compiler's reports."""

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.ops.dplr.gdn2 import records as gdn2
from fla_edu.ops.dplr.records import Inputs
from fla_edu.ops.engine.call import Call, Settings, Tiles, working_dtype
from fla_edu.runtime import hardware
from fla_edu.runtime.hardware import Card


def tiles_dtype(card: Card, dtype: torch.dtype, K: int, V: int) -> torch.dtype:
    """The engine's `working_dtype`; or float16 with `units.py`, which need one program to hold a state."""
    has_units = dtype == torch.float16 and card.is_hopper and K >= 32 and V <= 128
    return torch.float16 if has_units else working_dtype(dtype, K)


def choose(card: Card, dtype: torch.dtype, K: int, V: int) -> Settings:
    """An interval is one chunk. Every `BK` must divide that of the scans, as prepared tiles are read without masks.

    A chunk has 32 tokens, so that a stacked tile has 64 rows. Longer ones would not fit the gradients' registers.
    """
    if tiles_dtype(card, dtype, K, V) == torch.float32:
        BK, roomy = tile_for(K, 16, 256), card.is_hopper and dtype == torch.float16 and 32 < K <= 128
        return Settings(
            chunk=32,
            interval=32,
            prepare=Tiles(BK=min(BK, 32), BV=0, warps=4, stages=1),
            scan=Tiles(BK=BK, BV=128, warps=8, stages=2) if roomy else Tiles(BK=BK, BV=16, warps=4, stages=1),
            gradients=Tiles(BK=64 if roomy else min(BK, 32), BV=32, warps=4, stages=2 if roomy else 1),
        )
    BK, BV = tile_for(K, 64, 256), tile_for(V, 64, 128) if card.is_hopper else 32
    stages = 3 if dtype == torch.bfloat16 else 2  # with three, the backward's scans take a third longer in float16
    return Settings(
        chunk=32,
        interval=32,
        prepare=Tiles(BK=64 if dtype == torch.bfloat16 else 32, BV=0, warps=4, stages=1),
        scan=Tiles(BK=BK, BV=BV, warps=max(4, BV // 16), stages=stages if card.is_hopper and K <= 128 else 1),
        gradients=Tiles(BK=64, BV=32, warps=4, stages=3),
    )


def call_for(x: Inputs | gdn2.Inputs, precision: str) -> Call:
    K, V, card = x.k.shape[3], x.v.shape[3], hardware.describe(x.v.device)
    settings = choose(card, x.v.dtype, K, V)
    call = Call(like=x.v, K=K, V=V, cu_seqlens=x.cu_seqlens, card=card, settings=settings, precision=precision)
    call.working_dtype = tiles_dtype(card, x.v.dtype, K, V)
    return call
