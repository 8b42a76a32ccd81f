"""Step 7's `dbeta = dv . (v - guess) / beta`, between the backward's two teams.

Both terms sum over a tile's rows, which eight warps share, and shared memory has no room for them to meet. So each
warp leaves its part in a little global memory of the program's own, and the mover adds those up.
"""

import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.hopper.gates import Gates
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.common.activation import load_gate_backward
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import Owned, rows_of
from fla_edu.ops.engine.hopper.machine import CHUNK, stage_of
from fla_edu.runtime.gluon import gl, jit
from fla_edu.runtime.replay import empty

WARPS = gl.constexpr(8)
OF_THE_VALUES, OF_THE_GUESSES = gl.constexpr(0), gl.constexpr(1)
PARTS = gl.constexpr(gl.BlockedLayout([2 * WARPS.value, 1], [1, 32], [2, 2], [1, 0]))


def empty_parts(call: Call, programs: int) -> Tensor:
    """For two turns, as the mover is a turn behind."""
    return empty(call.like, (programs, 2, 2 * WARPS.value, CHUNK.value), torch.float32)


@jit
def parts_at(parts: tl.tensor, turn: tl.tensor, first: gl.constexpr, like: tl.tensor) -> tl.tensor:
    rows = first + gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))[:, None]
    t = gl.arange(0, CHUNK, gl.SliceLayout(0, like.type.layout))[None, :]
    return parts + (gl.program_id(0).to(gl.int64) * 2 + turn % 2) * (2 * WARPS * CHUNK) + (rows * CHUNK + t)


@jit
def leave_parts(parts: tl.tensor, turn: tl.tensor, TERM: gl.constexpr, x: tl.tensor, unit: tl.tensor) -> None:
    sums = unit * gl.sum(x.reshape([WARPS, x.shape[0] // WARPS, CHUNK]), 1)
    gl.store(parts_at(parts, turn, TERM * WARPS, sums), sums)


@jit
def deliver_dbeta(
    x: Sides, parts: tl.tensor, gates: Gates, dbeta: tl.tensor, owned: Owned, turn: tl.tensor, T: tl.tensor
) -> None:
    batch, rows = owned.piece.batch, rows_of(owned, owned.chunks - 1 - turn, gl.SliceLayout(0, PARTS))
    found = gl.load(parts_at(parts, turn, 0, gl.full([2 * WARPS, CHUNK], 0, gl.int32, PARTS)), cache_modifier=".cg")
    if gates.roots is not None:  # the first term was found from rows of `dv` that lacked them
        of_the_values = gl.arange(0, 2 * WARPS, gl.SliceLayout(1, PARTS))[:, None] // WARPS == OF_THE_VALUES
        found *= gl.where(of_the_values, stage_of(gates.roots, turn).load(gl.SliceLayout(0, PARTS))[None, :], 1.0)
    total = gl.sum(found, 0) / stage_of(gates.betas, turn).load(gl.SliceLayout(0, PARTS))
    if x.beta.RAW:
        total = load_gate_backward(x.beta, total, batch, owned.head, rows, None)
    at = (batch.to(gl.int64) * T + rows.start + rows.t) * owned.H + owned.head
    gl.store(dbeta + at, total.to(dbeta.dtype.element_ty), rows.t < rows.size)
