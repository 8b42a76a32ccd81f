"""The backward's scanner, for one chunk: `update_again`, `scan_back` and `gradients`, in that order.

The formulas are those of `reverse_loop` and `delta_gradients_kernel` in `delta/backward.py`. In the first two a warp
has some of the values' channels, and in the last some of the keys'. Shared memory turns the tiles round in between.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.delta.hopper.forward import aloneT_of
from fla_edu.ops.delta.hopper.solver import Keys
from fla_edu.ops.delta.hopper.weights import (
    BETA,
    GUESSING,
    K_NORM,
    MAXIMA,
    Q_NORM,
    READING,
    WRITING,
    across,
    by_column,
    by_row,
    decays,
    vector,
)
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
    in_columns,
    in_rows,
    places,
    publish,
    send,
    stage_of,
    start,
    start_adding,
    transposed,
    wait_for,
    wide,
)
from fla_edu.ops.engine.hopper.ranges import in_range, narrowed, over, store_in_range, unit_from
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit

# What the scanner adds up over the channels, for each token. A path leads from a write to a later read.
DV_V = gl.constexpr(0)  # `dv . v`
GUESSES = gl.constexpr(1)  # the paths that end in its guess
NET = gl.constexpr(2)  # all that end at it, less those that start from its write
LEAVING = gl.constexpr(3)  # those from its write that leave the chunk, before their weight
SUMS = gl.constexpr(4)


class Room(NamedTuple):
    """The backward's shared memory, besides its `Keys`."""

    stateT: Shared
    v: Shared  # and later `dv`
    do: Shared  # and later `dq`
    fetched: Shared  # the mover's signal that these three are there
    used: Shared  # the scanner's, that it is done with them, and with the inverse
    dstateT: Shared  # these five are the scanner's own
    u: Shared
    dqk: Shared
    dkk: Shared
    passed: Shared  # shares of a sum or a maximum, between its warps
    sums: Shared  # over the channels, for each token of two chunks
    passing: Shared  # `<S, dS>`, for each of the values' channels
    done: Shared  # the signal that these are there, and `dk` in the place of `k`


class RoomUnits(NamedTuple):
    """Of four tiles in the room: see `ranges.py`."""

    state: tl.tensor
    dstate: tl.tensor
    u: tl.tensor
    dv: tl.tensor


@jit
def sums(room: Room, n: tl.tensor, KIND: gl.constexpr) -> Shared:
    return room.sums.index(n % 2 * SUMS + KIND)


@jit
def shares_of(x: tl.tensor, SHARES: gl.constexpr) -> tl.tensor:
    """The sums over equal parts of each row, end to end. Each four warps have a part, and need not wait for others."""
    return gl.sum(x.reshape([CHUNK, SHARES, x.shape[1] // SHARES]), 2).permute((1, 0)).reshape([SHARES * CHUNK])


@jit
def row_shares(x: Shared, y: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    return shares_of(wide(x.load(LAYOUT)) * y, x.shape[1] // 64)


@jit
def total(shares: Shared, LAYOUT: gl.constexpr) -> tl.tensor:
    LENGTH: gl.constexpr = shares.shape[0]
    found = shares.slice(0, CHUNK).load(LAYOUT)
    for first in gl.static_range(CHUNK, LENGTH, CHUNK):
        found += shares.slice(first, CHUNK).load(LAYOUT)
    return found


@jit
def row_sums(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return gl.sum(wide(a) * wide(b), 1)


@jit
def rest_of_dv(keys: Keys, units: RoomUnits, n: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """What each row of `room.v` lacks of `dv = beta * dalone`: float16 has no range for a tiny `beta`."""
    return units.dv * nonzero(by_row(keys.weights, n, BETA, LAYOUT)) if keys.k.dtype == gl.float16 else 1.0


@jit
def update_again(
    keys: Keys, room: Room, dstateT: tl.tensor, state_unit: tl.tensor, dstate_unit: tl.tensor, n: tl.tensor,
    GATED: gl.constexpr,
) -> tl.tensor:
    """3. `u`, from the saved state, and its unit. Meanwhile that state's paths to the later `dstateT` are added up."""
    K: gl.constexpr = keys.k.shape[2]
    TILE: gl.constexpr = in_rows(K, CHUNK)
    guessT = start(room.stateT, transposed(stage_of(keys.k, n)), TILE)
    if GATED:
        passing = row_sums(room.stateT.load(in_rows(K, K)), dstateT)
        stage_of(room.passing, n).store(state_unit * passing * dstate_unit)
    aloneT, unit = in_range(aloneT_of(keys, n, room.v, finish(guessT), state_unit, TILE), TILE)
    wait_for(keys.solved, n)
    uT = unit * finish_with(start(aloneT, transposed(stage_of(keys.inverses, n)), TILE), aloneT)
    return store_in_range(transposed(room.u), uT, room.passed)


@jit
def scan_back(
    keys: Keys, room: Room, dstateT: tl.tensor, dstate_unit: tl.tensor, n: tl.tensor, WANT_DV: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`dstateT` before the chunk, from that after it, which must be in the room too; and the unit of `dv`."""
    K: gl.constexpr = keys.k.shape[2]
    DTYPE: gl.constexpr = keys.k.dtype
    STATE: gl.constexpr = in_rows(K, K)
    TILE: gl.constexpr = in_rows(K, CHUNK)
    ROWS: gl.constexpr = gl.BlockedLayout([1, 8], [8, 4], [K // 16, 1], [0, 1])
    q, k, doT = stage_of(keys.q, n), stage_of(keys.k, n), transposed(room.do)

    # 5. The updates reach the loss through the leaving state and the outputs; the queries read the entering state.
    duT = start(room.dstateT, transposed(k), TILE)
    read, read_unit = narrowed(by_column(keys.weights, n, READING, TILE) * wide(doT.load(TILE)), DTYPE, STATE)
    dstateT *= dstate_unit * across(keys.weights, n) * over(read_unit)
    wait_for(keys.solved, n)
    scores_unit = unit_from(vector(keys.weights, n, MAXIMA), DTYPE)
    duT = dstate_unit * over(scores_unit) * by_column(keys.weights, n, WRITING, TILE) * finish(duT)
    duT = start_adding(doT, stage_of(keys.scores, n), duT)
    before = start_adding(read, q, dstateT)

    # 6. Back through the inverse.
    duT, unit = in_range(finish(duT, 1), TILE)
    dstateT = finish_with(before, read)
    daloneT = unit * scores_unit * finish_with(start(duT, stage_of(keys.inverses, n), TILE), duT)
    dvT = nonzero(by_column(keys.weights, n, BETA, TILE)) * daloneT

    # 7. The keys read the entering state too, for their guesses.
    guessed, unit = narrowed(-by_column(keys.weights, n, GUESSING, TILE) * dvT, DTYPE, STATE)
    before = start_adding(guessed, k, dstateT * (read_unit * over(unit)))
    dv_unit = 1.0
    if WANT_DV:
        v = room.v.load(ROWS)
        barrier()
        dv_unit = store_in_range(transposed(room.v), daloneT if DTYPE == gl.float16 else dvT, room.passed)
        publish()
        sums(room, n, DV_V).store(dv_unit * row_shares(room.v, wide(v), ROWS))
    return unit * finish_with(before, guessed), dv_unit


@jit
def through_the_norm(room: Room, gradient: tl.tensor, x: Shared, norm: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """Take out what only stretches a row. As in `engine/gather.py`, the gradient has its first `norm` already."""
    row = wide(x.load(LAYOUT))
    room.passed.store(shares_of(row * gradient, x.shape[1] // 64))
    barrier()
    return gradient - row * (total(room.passed, gl.SliceLayout(1, LAYOUT))[:, None] * norm * norm)


@jit
def gradients(
    keys: Keys, room: Room, units: RoomUnits, n: tl.tensor, size: tl.tensor, scale: tl.tensor, NORMALISE: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """`dq` and `dk`, and the sums from which the mover makes `dbeta` and `dg`."""
    K: gl.constexpr = keys.k.shape[2]
    DTYPE: gl.constexpr = keys.k.dtype
    SQUARE: gl.constexpr = in_columns(K // 16, CHUNK)
    WIDE: gl.constexpr = in_columns(K // 16, K)
    q, k, dv, weights = stage_of(keys.q, n), stage_of(keys.k, n), room.v, keys.weights
    i, j = places(SQUARE)

    # 5, 7. The gradients of the scores. A query's score with its own key is kept apart, as `own`.
    dqk, dkk = start(room.do, transposed(room.u), SQUARE), start(dv, transposed(room.u), SQUARE)
    mask = gl.where(i > j, decays(weights, n, SQUARE), 0.0)
    dqk = finish(dqk, 1) * (units.u * scale * by_row(weights, n, Q_NORM, SQUARE))
    dkk = finish(dkk) * (units.u * -by_row(weights, n, K_NORM, SQUARE))
    dkk_unit = store_in_range(room.dkk, dkk * mask, room.passed)
    dqk_unit = store_in_range(room.dqk, dqk * mask, room.passed)
    room.passed.store(shares_of(gl.where(i == j, dqk, 0.0), K // 64))
    dq, dk_guess = start(room.do, room.stateT, WIDE), start(dv, room.stateT, WIDE)
    publish()
    own = total(room.passed, gl.SliceLayout(1, WIDE))[:, None] * by_row(weights, n, K_NORM, WIDE)

    # 5, 7. The query and the key as readers.
    dq = start_adding(room.dqk, k, finish(dq, 1) * (by_row(weights, n, READING, WIDE) * units.state * over(dqk_unit)))
    dk_guess = finish(dk_guess, 1) * (-by_row(weights, n, GUESSING, WIDE) * units.state * over(dkk_unit))
    dk_guess = start_adding(room.dkk, k, dk_guess)
    dq = dqk_unit * finish(dq, 1)
    if GATED:  # 8. The paths that end in each token's output. Kept in registers, their sum would be put off, and spill.
        sums(room, n, NET).store(row_shares(q, dq, WIDE))
    dq += own * wide(k.load(WIDE))
    if NORMALISE:
        dq = through_the_norm(room, dq, q, by_row(weights, n, Q_NORM, WIDE), WIDE)
    dk_guess = dkk_unit * finish(dk_guess) * rest_of_dv(keys, units, n, WIDE)
    barrier()
    room.do.store(dq.to(DTYPE))
    if DTYPE == gl.float16:  # `dv` is about to leave, and the next product with `dkk` sums over its rows
        dv.store((rest_of_dv(keys, units, n, WIDE) * dv.load(WIDE)).to(DTYPE))
        dkk = dkk_unit * rest_of_dv(keys, units, n, SQUARE) * room.dkk.load(SQUARE)
        dkk_unit = store_in_range(room.dkk, dkk, room.passed)
        hopper.fence_async_shared()
    send(room.used, n)
    dk = start(room.u, room.dstateT, WIDE)
    guesses = row_shares(k, dk_guess, WIDE)  # those that end in its guess
    sums(room, n, GUESSES).store(guesses)

    # 5, 7. The key as a writer: for later chunks, and for this one's queries and keys.
    dk = finish(dk)
    if GATED:
        sums(room, n, LEAVING).store(units.u * units.dstate * row_shares(k, dk, WIDE))
    dk = dk * (units.u * units.dstate * by_row(weights, n, WRITING, WIDE)) + dk_guess
    dk = start_adding(transposed(room.dqk), q, dk * over(dqk_unit))
    if DTYPE == gl.float16:
        dk = finish(dk) * (dqk_unit * over(dkk_unit))
    dk = dkk_unit * finish(start_adding(transposed(room.dkk), k, dk))
    if GATED:
        not_last = gl.arange(0, K, guesses.type.layout) % CHUNK < size - 1  # the last token's paths would only cancel
        starting = gl.where(not_last, row_shares(k, dk, WIDE) - guesses, 0.0)
        sums(room, n, NET).store(sums(room, n, NET).load(guesses.type.layout) + guesses - starting)
    dk += own * wide(q.load(WIDE))
    if NORMALISE:
        dk = through_the_norm(room, dk, k, by_row(weights, n, K_NORM, WIDE), WIDE)
    barrier()
    k.store(dk.to(DTYPE))
