"""What a forward keeps of each chunk, for its backward: four times the size of `v` in all."""

from typing import NamedTuple

import torch
import triton.language as tl

from fla_edu.ops.common.tiles import Buffer
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import Owned, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, prefetch
from fla_edu.ops.engine.hopper.states import kept_index
from fla_edu.runtime.gluon import gl, jit


class KeptChunks(NamedTuple):
    """All are None if there will be no backward."""

    states: Buffer  # as in `Kept`
    scores: Buffer  # [chunks, H, CHUNK, CHUNK]
    inverses: Buffer  # None for GLA
    gates: Buffer  # [chunks, H, CHUNK, K], `stretched`: activating them again would hold up the backward
    finest: Buffer  # [chunks, H]


NOTHING = KeptChunks(states=None, scores=None, inverses=None, gates=None, finest=None)


def empty_kept(call: Call, erases: bool) -> KeptChunks:
    count = call.chunks.slots * call.H
    return KeptChunks(
        states=call.to_save(count * call.K * call.V, torch.bfloat16),
        scores=call.to_save(count * CHUNK.value**2, torch.bfloat16),
        inverses=call.to_save(count * CHUNK.value**2, torch.float16) if erases else None,
        gates=call.to_save(count * CHUNK.value * call.K, torch.float16),
        finest=call.to_save(count, torch.int32),
    )


@jit
def kept_tile(tiles: tl.tensor, owned: Owned, n: tl.tensor, WIDTH: gl.constexpr) -> tl.tensor:
    i = gl.arange(0, CHUNK, gl.SliceLayout(1, whole_rows(WIDTH)))[:, None]
    j = gl.arange(0, WIDTH, gl.SliceLayout(0, whole_rows(WIDTH)))[None, :]
    return tiles + kept_index(owned, n, 1) * (CHUNK * WIDTH) + (i * WIDTH + j)


@jit
def expect_tile(tiles: tl.tensor, owned: Owned, n: tl.tensor, WIDTH: gl.constexpr) -> None:
    lines = gl.arange(0, WIDTH, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch(tiles + kept_index(owned, n, 1) * (CHUNK * WIDTH) + CHUNK * lines)
