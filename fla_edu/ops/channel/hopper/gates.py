"""How a mover brings a chunk's gates and step sizes into shared memory."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.raw import quickly_activated
from fla_edu.ops.channel.hopper.shapes import (
    TILE,
    WIDTH,
)
from fla_edu.ops.channel.levels import stretched
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.channel.tables import UNIT
from fla_edu.ops.common.activation import load_gate
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.engine.hopper.copies import Owned, keys_of, rows_of, size_of, start_of
from fla_edu.ops.engine.hopper.machine import CHUNK, TOKENS, prefetch, stage_of
from fla_edu.runtime.gluon import Shared, gl, jit

ROWS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))  # a warp loads a whole row


class Gates(NamedTuple):
    """Each member is a ring."""

    g: Shared  # as `levels.load_gates` gives them
    across: Shared  # None in the backward, whose scanner has it at hand
    betas: Shared  # made `nonzero`


@jit
def bring_gates(x: Sides, gates: Gates, owned: Owned, n: tl.tensor, turn: tl.tensor, BAND: gl.constexpr) -> None:
    """The mover's part of step 1, for the piece's chunk `n`, which is the teams' chunk `turn`, in bands of rows."""
    if x.ERASES:
        beta = load_gate(x.beta, owned.piece.batch, owned.head, rows_of(owned, n, TOKENS))
    given, t = keys_of(x.g.given, owned), gl.arange(0, BAND, gl.SliceLayout(1, ROWS))[:, None]
    keys = gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS))
    pointers, left = given.first + (start_of(owned, n) + t) * given.stride + keys[None, :], size_of(owned, n) - t
    total = gl.full([4, WIDTH], 0.0, gl.float32, ROWS)
    for first in gl.static_range(0, CHUNK, BAND):
        band = gl.load(pointers + first * given.stride, left > first, other=0.0)
        g = stretched(quickly_activated(x.g, band, left > first, owned.head, keys[None, :], WIDTH), gl.float16)
        stage_of(gates.g, turn).slice(first, BAND).store(g)
        if gates.across is not None:  # each thread adds up its own rows first
            total += gl.convert_layout(gl.sum(g.to(gl.float32).reshape([BAND // 4, 4, WIDTH]), 0), ROWS)
    if gates.across is not None:
        stage_of(gates.across, turn).store(gl.exp2(gl.sum(total, 0) / UNIT))
    if x.ERASES:
        stage_of(gates.betas, turn).store(nonzero(beta))


@jit
def expect_gates(x: Sides, owned: Owned, n: tl.tensor) -> None:
    """As `copies.expect`, for rows of two or of four lines."""
    LINES: gl.constexpr = x.g.given.data.dtype.element_ty.primitive_bitwidth // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0])
    given, t = keys_of(x.g.given, owned), gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None]
    lines = gl.arange(0, LINES, gl.SliceLayout(0, LAYOUT))[None, :] * (WIDTH // LINES)
    prefetch(given.first + (start_of(owned, n) + gl.minimum(t, size_of(owned, n) - 1)) * given.stride + lines)


@jit
def betas_of(gates: Gates, n: tl.tensor) -> tl.tensor:
    return stage_of(gates.betas, n).load(gl.SliceLayout(0, TILE))[None, :]
