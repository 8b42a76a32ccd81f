"""Launch settings: the gated delta rule's, with less prefetching where the tiles of `p` would not fit."""

import torch

from fla_edu.ops.common.sizes import tile_for
from fla_edu.ops.delta import settings as delta
from fla_edu.ops.dplr.comba.records import Inputs
from fla_edu.ops.engine.call import Call, Settings, Tiles
from fla_edu.runtime import hardware
from fla_edu.runtime.backend import triton_release
from fla_edu.runtime.hardware import Card


def has_units(card: Card, dtype: torch.dtype, K: int, V: int) -> bool:
    """For `units.py`, one program must hold a whole state. Only tiles of 128 have been run on a GPU."""
    return dtype == torch.float16 and card.is_hopper and 64 < K <= 128 and 64 < V <= 128


def choose(card: Card, dtype: torch.dtype, K: int, V: int) -> Settings:
    settings = delta.choose(card, dtype, K, V)
    if dtype == torch.float16 and card.is_hopper and 32 <= K <= 128:  # its scans multiply float16 tiles
        BV = tile_for(V, 64, 128)
        settings = settings._replace(scan=Tiles(BK=tile_for(K, 64, 128), BV=BV, warps=BV // 16, stages=3))
        if has_units(card, dtype, K, V):  # and so do its gradients
            gradients = Tiles(BK=32, BV=BV, warps=4, stages=2)
            settings = settings._replace(interval=64, gradients=gradients)  # 128 spills more, and takes a tenth longer
        return settings
    if card.is_hopper and dtype == torch.bfloat16 and min(K, V) > 64 and triton_release() >= (3, 9):
        gradients = settings.gradients._replace(warps=4)  # that release's ptxas spills far more of the larger tiles
        settings = settings._replace(interval=64, gradients=gradients)
    stages = settings.scan.stages if max(K, V) <= 64 else max(1, settings.scan.stages - 1)
    return settings._replace(scan=settings.scan._replace(stages=stages))


def call_for(x: Inputs, precision: str) -> Call:
    K, V, card = x.k.shape[3], x.v.shape[3], hardware.describe(x.v.device)
    settings = choose(card, x.v.dtype, K, V)
    call = Call(like=x.v, K=K, V=V, cu_seqlens=x.cu_seqlens, card=card, settings=settings, precision=precision)
    if has_units(card, x.v.dtype, K, V):
        call.working_dtype = torch.float16
    return call
