"""How a mover brings a chunk's gates and step sizes into shared memory."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.kept import KeptChunks, kept_tile
from fla_edu.ops.channel.hopper.raw import quickly_activated
from fla_edu.ops.channel.hopper.shapes import ROWS, TILE, WIDTH
from fla_edu.ops.channel.hopper.spans import TOP
from fla_edu.ops.channel.hopper.units import reach, with_roots
from fla_edu.ops.channel.levels import stretched
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.channel.tables import UNIT
from fla_edu.ops.common.activation import load_gate
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.engine.hopper.copies import HALVES, Owned, keys_of, rows_of, size_of, start_of, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, TOKENS, note, noted, prefetch, stage_of
from fla_edu.ops.engine.hopper.states import kept_index
from fla_edu.runtime.gluon import Shared, gl, jit

QUARTERS = gl.constexpr(gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0]))  # one sum of `ROWS` for each channel


class Gates(NamedTuple):
    """Each member is a ring. The backward has only the first three."""

    g: Shared  # `stretched`
    betas: Shared  # made `nonzero`
    roots: Shared  # from `with_roots`, for a backward in float16
    across: Shared
    finest: Shared  # the finest level that any channel needs


@jit
def bring_betas(x: Sides, gates: Gates, owned: Owned, n: tl.tensor, turn: tl.tensor) -> None:
    """For the piece's chunk `n`, which is the teams' chunk `turn`."""
    if x.ERASES:
        beta = load_gate(x.beta, owned.piece.batch, owned.head, rows_of(owned, n, TOKENS))
        if gates.roots is not None:
            beta, roots = with_roots(beta)
            stage_of(gates.roots, turn).store(roots)
        else:
            beta = nonzero(beta)
        stage_of(gates.betas, turn).store(beta)


@jit
def reach_of(g: tl.tensor, REACH: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The coarsest level each of whose half blocks is within `REACH`; and each channel's sum over the chunk."""
    MOST: gl.constexpr = UNIT * (REACH - 1)  # of a sum of `stretched` gates, with a margin for their rounding
    within = gl.full([4, WIDTH], 0, gl.int32, QUARTERS)
    for level in gl.static_range(1, TOP):  # all this stays inside a thread
        g = gl.sum(g.reshape([CHUNK >> level, 2, WIDTH]), 1)
        largest = gl.max(gl.abs(g).reshape([4, 16 >> level, WIDTH]), 1)
        within += (gl.convert_layout(largest, QUARTERS) <= MOST).to(gl.int32)
    halves = gl.sum(g.reshape([2, 2, WIDTH]), 1)
    return gl.min(within) + (gl.max(gl.abs(halves)) <= MOST).to(gl.int32), gl.sum(halves, 0)


@jit
def bring_gates(x: Sides, gates: Gates, kept: KeptChunks, owned: Owned, n: tl.tensor) -> tl.tensor:
    """The forward's mover's part of step 1. Returns the finest level that the gates need.

    Its loads bypass the L1 cache, which is tiny here, and holds the spills.
    """
    given, t = keys_of(x.g.given, owned), gl.arange(0, CHUNK, gl.SliceLayout(1, ROWS))[:, None]
    keys, own, later = gl.arange(0, WIDTH, gl.SliceLayout(0, ROWS))[None, :], t & -16, t & 15  # as in `copies.band`
    pointers, inside = given.first + (start_of(owned, n) + own) * given.stride + keys, later < size_of(owned, n) - own
    g = gl.load(pointers + later * given.stride, inside, other=0.0, cache_modifier=".cg")
    bring_betas(x, gates, owned, n, n)
    g = stretched(quickly_activated(x.g, g, inside, owned.head, keys, WIDTH), gl.float32)
    stage_of(gates.g, n).store(g.to(gl.float16))
    finest, total = reach_of(g, reach(x.k.data.dtype.element_ty))
    stage_of(gates.across, n).store(gl.exp2(total / UNIT))
    if kept.gates is not None:
        gl.store(kept_tile(kept.gates, owned, n, WIDTH), stage_of(gates.g, n).load(whole_rows(WIDTH)))
    return finest


@jit
def note_finest(gates: Gates, kept: KeptChunks, owned: Owned, n: tl.tensor, finest: tl.tensor) -> None:
    note(gates.finest, n, finest)
    if kept.finest is not None:
        gl.store(kept.finest + kept_index(owned, n, 1), finest)


@jit
def finest_of(gates: Gates, n: tl.tensor) -> tl.tensor:
    return noted(gates.finest, n).to(gl.int32)


@jit
def expect_gates(x: Sides, owned: Owned, n: tl.tensor) -> None:
    """As `copies.expect`, for rows of two or of four lines."""
    LINES: gl.constexpr = x.g.given.data.dtype.element_ty.primitive_bitwidth // 8
    given, t = keys_of(x.g.given, owned), gl.arange(0, CHUNK, gl.SliceLayout(1, HALVES))[:, None]
    lines = gl.arange(0, LINES, gl.SliceLayout(0, HALVES))[None, :] * (WIDTH // LINES)
    prefetch(given.first + (start_of(owned, n) + gl.minimum(t, size_of(owned, n) - 1)) * given.stride + lines)


@jit
def betas_of(gates: Gates, n: tl.tensor) -> tl.tensor:
    return stage_of(gates.betas, n).load(gl.SliceLayout(0, TILE))[None, :]


@jit
def roots_of(gates: Gates, n: tl.tensor) -> tl.tensor:
    return 1.0 if gates.roots is None else stage_of(gates.roots, n).load(gl.SliceLayout(0, TILE))[None, :]
