"""What a forward keeps of each chunk, for its backward: four times the size of `v` in all."""

from typing import NamedTuple

import torch
import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import STATE, WIDTH
from fla_edu.ops.common.tiles import Buffer
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import Owned, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, prefetch
from fla_edu.ops.engine.hopper.states import kept_index, kept_state
from fla_edu.runtime.gluon import gl, jit


class KeptChunks(NamedTuple):
    """All are None if there will be no backward."""

    states: Buffer  # as in `Kept`
    scores: Buffer  # [chunks, H, CHUNK, CHUNK]
    inverses: Buffer  # GLA has none, and keeps here what rounding took from its scores
    gates: Buffer  # [chunks, H, CHUNK, K], `stretched`: activating them again would hold up the backward
    finest: Buffer  # [chunks, H]
    units: Buffer  # [chunks, H, 2]: of the state and of the scores, with float16


NOTHING = KeptChunks(states=None, scores=None, inverses=None, gates=None, finest=None, units=None)


def empty_kept(call: Call, erases: bool) -> KeptChunks:
    count, dtype = call.chunks.slots * call.H, call.like.dtype
    return KeptChunks(
        states=call.to_save(count * call.K * call.V, dtype),
        scores=call.to_save(count * CHUNK.value**2, dtype),
        inverses=call.to_save(count * CHUNK.value**2, torch.float16 if erases else dtype),
        gates=call.to_save(count * CHUNK.value * call.K, torch.float16),
        finest=call.to_save(count, torch.int32),
        units=call.to_save(count * 2) if dtype == torch.float16 else None,
    )


@jit
def kept_tile(tiles: tl.tensor, owned: Owned, n: tl.tensor, COLUMNS: gl.constexpr) -> tl.tensor:
    i = gl.arange(0, CHUNK, gl.SliceLayout(1, whole_rows(COLUMNS)))[:, None]
    j = gl.arange(0, COLUMNS, gl.SliceLayout(0, whole_rows(COLUMNS)))[None, :]
    return tiles + kept_index(owned, n, 1) * (CHUNK * COLUMNS) + (i * COLUMNS + j)


@jit
def keep_state(
    kept: KeptChunks, owned: Owned, n: tl.tensor, stateT: tl.tensor, state_unit: tl.tensor, scores_unit: tl.tensor
) -> None:
    index = kept_index(owned, n, 1)
    gl.store(kept_state(kept.states, index, WIDTH, STATE), stateT)
    if kept.units is not None:
        gl.store(kept.units + 2 * index, state_unit)
        gl.store(kept.units + 2 * index + 1, scores_unit)


@jit
def kept_units(kept: KeptChunks, owned: Owned, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if kept.units is None:
        return 1.0, 1.0
    else:
        return gl.load(kept.units + 2 * kept_index(owned, n, 1)), gl.load(kept.units + 2 * kept_index(owned, n, 1) + 1)


@jit
def expect_tile(tiles: tl.tensor, owned: Owned, n: tl.tensor, COLUMNS: gl.constexpr) -> None:
    lines = gl.arange(0, COLUMNS, gl.BlockedLayout([1], [32], [4], [0]))
    prefetch(tiles + kept_index(owned, n, 1) * (CHUNK * COLUMNS) + CHUNK * lines)
