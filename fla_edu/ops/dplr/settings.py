"""Launch settings. Hopper's for bfloat16 were timed on an H200, and the others follow the compiler's reports."""

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.ops.dplr.gdn2 import records as gdn2
from fla_edu.ops.dplr.records import Inputs
from fla_edu.ops.engine.call import Call, Settings, Tiles, working_dtype
from fla_edu.runtime import hardware
from fla_edu.runtime.hardware import Card


def choose(card: Card, dtype: torch.dtype, K: int, V: int) -> Settings:
    """An interval is one chunk. Every `BK` must divide that of the scans, as prepared tiles are read without masks.

    A chunk has 32 tokens: a turn of the scan loads nine tiles, and the gradients hold two `[CHUNK, CHUNK]` ones. With
    64, the gradients take twice as long.
    """
    if working_dtype(dtype, K) == torch.float32:
        BK = tile_for(K, 16, 256)
        return Settings(
            chunk=32,
            interval=32,
            prepare=Tiles(BK=min(BK, 32), BV=0, warps=4, stages=1),
            scan=Tiles(BK=BK, BV=16, warps=4, stages=1),
            gradients=Tiles(BK=min(BK, 32), BV=32, warps=4, stages=1),
        )
    BK, BV = tile_for(K, 64, 256), tile_for(V, 64, 128) if card.is_hopper else 32
    return Settings(
        chunk=32,
        interval=32,
        prepare=Tiles(BK=32, BV=0, warps=2, stages=1),  # one warp or four take 1.7 to 2 times as long
        scan=Tiles(BK=BK, BV=BV, warps=max(4, BV // 16), stages=3 if card.is_hopper and K <= 128 else 1),
        gradients=Tiles(BK=64, BV=128, warps=4, stages=2),
    )


def call_for(x: Inputs | gdn2.Inputs, precision: str) -> Call:
    K, V, card = x.k.shape[3], x.v.shape[3], hardware.describe(x.v.device)
    settings = choose(card, x.v.dtype, K, V)
    return Call(like=x.v, K=K, V=V, cu_seqlens=x.cu_seqlens, card=card, settings=settings, precision=precision)
