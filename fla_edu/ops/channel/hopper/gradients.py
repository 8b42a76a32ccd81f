"""The backward's scanner, for one chunk: `scan_back`, and then `gradients`.

The formulas are those of `reverse_loop` and `channel_gradients_kernel`. Every tile in registers has tokens for columns,
but for the state's gradient and the squares. A warp has 16 of its rows, which are channels.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.gates import Gates, betas_of
from fla_edu.ops.channel.hopper.shapes import SQUARE, STATE, TILE, solved
from fla_edu.ops.channel.hopper.spans import TOP, minus, span, taken
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.channel.tables import FROM_START
from fla_edu.ops.common.products import halves
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
    operand,
    places,
    publish,
    stage_of,
    start,
    start_adding,
    transposed,
    wait_for,
    wide,
)
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


class Workroom(NamedTuple):
    """The backward's shared memory, besides its `Gates`."""

    stateT: Shared
    v: Shared  # and later `dv`
    do: Shared  # and later `dq`
    fetched: Shared  # the mover's signal that these three and the gates are there
    used: Shared  # the scanner's, that it is done with the three
    q: Shared
    k: Shared
    scores: Shared  # and later `dqk`
    inverse: Shared  # and later the bits of `dkk`
    loaded: Shared  # the mover's signal that these are there
    done: Shared  # the scanner's, for these, and that the bits of `dk` are in the gates' place
    dstate: Shared  # the rest is the scanner's own
    u: Shared  # and before that the writers, and the guessers
    to_end: Shared  # that span, for good
    span: Shared  # any other
    dqk: Shared  # one level's share of each
    dkk: Shared
    own: Shared  # the diagonal of `dqk`


@jit
def columns(x: Shared) -> tl.tensor:
    return wide(transposed(x).load(TILE))


@jit
def sums(room: Workroom, which: tl.tensor, g: Shared) -> tl.tensor:
    """It also publishes what the team has stored."""
    room.span.store(span(which, SQUARE))
    publish()
    return finish(start(transposed(g), transposed(room.span), TILE))


@jit
def to_end_of(room: Workroom, g: Shared) -> tl.tensor:
    return gl.exp2(finish(start(transposed(g), transposed(room.to_end), TILE)))


@jit
def scan_back(
    room: Workroom, gates: Gates, dstate: tl.tensor, n: tl.tensor, scale: tl.tensor, ERASES: gl.constexpr,
    GRADIENTS: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`dstate` before the chunk, and each channel's paths from there to after it.

    For the `GRADIENTS` it leaves `u`, `dv` and the `dstate` after the chunk in the room.
    """
    g, uT, passing = stage_of(gates.g, n), transposed(room.u), 0.0
    room.dstate.store(dstate.to(gl.bfloat16))
    wait_for(room.fetched, n)
    if GRADIENTS:
        passing = gl.sum(wide(transposed(room.stateT).load(STATE)) * dstate, 1)

    # 5. The updates reach the loss through the leaving state and the outputs; the queries read the entering state.
    to_end = to_end_of(room, g)
    wait_for(room.loaded, n)
    barrier()
    uT.store((columns(room.k) * to_end).to(gl.bfloat16))
    from_start = sums(room, FROM_START, g)
    dvT = start_adding(transposed(room.do), room.scores, start(transposed(room.dstate), uT, TILE))
    from_start = gl.exp2(from_start)
    readersT = operand(columns(room.q) * (scale * from_start), gl.bfloat16, STATE)
    guessersT = (columns(room.k) * minus(from_start)).to(gl.bfloat16)
    across = gl.max(gl.where(gl.arange(0, CHUNK, gl.SliceLayout(0, TILE))[None, :] == CHUNK - 1, from_start, 0.0), 1)
    dstate *= gl.convert_layout(across, gl.SliceLayout(1, STATE))[:, None]
    if GRADIENTS:
        passing = across * gl.convert_layout(passing, gl.SliceLayout(1, TILE))
    dvT = finish(dvT)
    before = start_adding(readersT, room.do, dstate)
    barrier()
    if ERASES:
        uT.store(guessersT)
    dstate = finish_with(before, readersT)

    # 6. Back through the inverse.
    if ERASES:
        dvT = betas_of(gates, n) * solved(dvT, room.inverse)
    if GRADIENTS:
        vT = transposed(room.v).load(TILE)
    transposed(room.v).store(dvT.to(gl.bfloat16))

    # 7. The keys read the entering state too, for their guesses. 3. Those give the updates again.
    if ERASES:
        publish()
        if GRADIENTS:
            guessT = start(room.stateT, uT, TILE)
        before = start_adding(uT, room.v, dstate)
        if GRADIENTS:
            aloneT = betas_of(gates, n) * (wide(vT) + finish(guessT, 1))
        dstate = finish(before)
        if GRADIENTS:
            vT = solved(aloneT, transposed(room.inverse)).to(gl.bfloat16)
    if GRADIENTS:
        barrier()
        uT.store(vT)
        publish()
    return dstate, passing


@jit
def precisely(x: tl.tensor, y: Shared, total: tl.tensor, rest: Shared = None) -> tl.tensor:
    """As `products.precisely`. The `rest` is what `y` lost in rounding."""
    high, low = halves(x)
    high, low = operand(high, gl.bfloat16, TILE), operand(low, gl.bfloat16, TILE)
    product = start_adding(low, y, start_adding(high, y, total))
    if rest is not None:
        product = start_adding(high, rest, product)
    return hopper.warpgroup_mma_wait(0, deps=[product, high, low])[0]


@jit
def level_of(room: Workroom, level: tl.tensor, finest: tl.tensor, g: Shared) -> tl.tensor:
    """As in `../gradients.py`: put a level's pairs in the room, and return its `d`."""
    dqk = taken(room.scores.load(SQUARE), level, level == finest, SQUARE)
    dkk = taken(room.inverse.load(SQUARE), level, level == finest, SQUARE)
    barrier()
    room.dqk.store(dqk)
    room.dkk.store(dkk.to(gl.bfloat16, bitcast=True))
    return tl.clamp(sums(room, level, g), -REACH, REACH)


@jit
def of_the_scores(room: Workroom, scale: tl.tensor, ERASES: gl.constexpr) -> None:
    """5, 7. `dqk` and `dkk`. GLA has no second reader, and so has time for what rounding takes from `dqk` instead."""
    dqk = start(room.do, transposed(room.u), SQUARE)
    if ERASES:
        dkk = minus(finish(start(room.v, transposed(room.u), SQUARE)))
    dqk = scale * finish(dqk)
    if not ERASES:
        dkk = dqk - wide(dqk.to(gl.bfloat16))
    room.scores.store(dqk.to(gl.bfloat16))
    room.inverse.store(dkk.to(gl.bfloat16).to(gl.float16, bitcast=True))
    i, j = places(SQUARE)
    room.own.store(gl.sum(gl.where(i == j, dqk, 0.0), 1))


@jit
def as_readers(
    room: Workroom, g: Shared, finest: tl.tensor, scale: tl.tensor, ERASES: gl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """5, 7. `naive.recall` for the query and for the key: their paths from the entering state, and from the chunk."""
    from_start = sums(room, FROM_START, g)
    dqT, dk_guessT = start(transposed(room.stateT), transposed(room.do), TILE), 0.0
    if ERASES:
        dk_guessT = start(transposed(room.stateT), transposed(room.v), TILE)
    from_start = gl.exp2(from_start)
    dqT = finish(dqT) * (scale * from_start)
    if ERASES:
        dk_guessT = finish(dk_guessT) * minus(from_start)
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        d = level_of(room, level, finest, g)
        earlier = gl.exp2(minus(d))
        if ERASES:  # a sum is divided by its factor on the way in: that saves a tile
            dqT, dk_guessT = dqT * earlier, dk_guessT * earlier
            high, low = halves(columns(room.k) * earlier)
            high, low = operand(high, gl.bfloat16, TILE), operand(low, gl.bfloat16, TILE)
            for_q = start_adding(low, transposed(room.dqk), start_adding(high, transposed(room.dqk), dqT))
            for_k = start_adding(low, transposed(room.dkk), start_adding(high, transposed(room.dkk), dk_guessT))
            later = gl.exp2(d)
            dqT, dk_guessT, _, _ = hopper.warpgroup_mma_wait(0, deps=[for_q, for_k, high, low])
            dqT, dk_guessT = dqT * later, dk_guessT * later
        else:
            dqT = precisely(columns(room.k) * earlier, transposed(room.dqk), dqT * earlier, transposed(room.dkk))
            dqT *= gl.exp2(d)
    return dqT, dk_guessT


@jit
def as_a_writer(room: Workroom, g: Shared, dkT: tl.tensor, finest: tl.tensor, ERASES: gl.constexpr) -> tl.tensor:
    """5, 7. `dkT`, plus `naive.mix` in reverse: the key's paths to the chunk's later queries and keys."""
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        later = gl.exp2(level_of(room, level, finest, g))
        if ERASES:
            dkT = precisely(columns(room.q) * later, room.dqk, dkT * later)
            dkT = precisely(columns(room.k) * later, room.dkk, dkT)
        else:
            dkT = precisely(columns(room.q) * later, room.dqk, dkT * later, room.dkk)
        dkT *= gl.rsqrt(later * later)  # half the instructions of a division
    return dkT
