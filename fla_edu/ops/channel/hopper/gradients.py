"""The backward's scanner, for one chunk: `scan_back`, and then `gradients`.

The formulas are those of `reverse_loop` and `channel_gradients_kernel`. Every tile in registers has tokens for columns,
but for the state's gradient and the squares. A warp has 16 of its rows, which are channels.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.dbeta import OF_THE_VALUES, leave_parts
from fla_edu.ops.channel.hopper.gates import Gates, betas_of, roots_of
from fla_edu.ops.channel.hopper.pairs import in_16_bits
from fla_edu.ops.channel.hopper.shapes import SQUARE, STATE, TILE, solved
from fla_edu.ops.channel.hopper.spans import TOP, minus, span, taken
from fla_edu.ops.channel.hopper.units import in_two, of_the_sources
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.channel.tables import FROM_START
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
    note,
    places,
    publish,
    stage_of,
    start,
    start_adding,
    transposed,
    wait_for,
    wide,
)
from fla_edu.ops.engine.hopper.ranges import measure, narrowed, over, store_in_range
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


class Workroom(NamedTuple):
    """The backward's shared memory, besides its `Gates`."""

    stateT: Shared
    v: Shared  # and later `dv`
    do: Shared  # and later `dq`
    fetched: Shared  # the mover's signal that these three and the gates are there
    dv_unit: Shared
    used: Shared  # the scanner's, that it is done with the three, and has noted that unit
    q: Shared
    k: Shared
    scores: Shared  # and later `dqk`
    inverse: Shared  # as in `KeptChunks`, and later the bits of `dkk`
    loaded: Shared  # the mover's signal that these are there
    done: Shared  # the scanner's, for these, and that the bits of `dk` are in the gates' place
    dstate: Shared  # the rest is the scanner's own
    u: Shared  # and before that the writers, and the guessers
    to_end: Shared  # that span, for good
    span: Shared  # any other
    dqk: Shared  # one level's share of each
    dkk: Shared
    own: Shared  # the diagonal of `dqk`
    maxima: Shared  # to `measure` in


class TileUnits(NamedTuple):
    """Of the tiles that `scan_back` leaves in the room."""

    state: tl.tensor
    dstate: tl.tensor
    u: tl.tensor
    dv: tl.tensor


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
    room: Workroom, gates: Gates, dstate: tl.tensor, n: tl.tensor, state_unit: tl.tensor, scores_unit: tl.tensor,
    parts: tl.tensor, scale: tl.tensor, ERASES: gl.constexpr, GRADIENTS: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor, TileUnits]:
    """`dstate` before the chunk, and each channel's paths from there to after it.

    For the `GRADIENTS` it leaves `u`, `dv` and the `dstate` after the chunk in the room. A decayed key is no
    larger than the key, and so needs no unit. In float16 the rows of `dv` lack their roots: see `units.with_roots`.
    """
    DTYPE: gl.constexpr = room.k.dtype
    g, uT, passing, u_unit, dv_unit = stage_of(gates.g, n), transposed(room.u), 0.0, 1.0, 1.0
    dstate_unit = store_in_range(room.dstate, dstate, room.maxima)
    wait_for(room.fetched, n)
    if GRADIENTS:
        passing = state_unit * gl.sum(wide(transposed(room.stateT).load(STATE)) * dstate, 1)

    # 5. The updates reach the loss through the outputs and the leaving state; the queries read the entering state.
    to_end = to_end_of(room, g)
    wait_for(room.loaded, n)
    dvT = start(transposed(room.do), room.scores, TILE)
    if not ERASES:
        dvT = start_adding(transposed(room.do), room.inverse, dvT)
    barrier()
    uT.store((columns(room.k) * to_end).to(DTYPE))
    from_start = sums(room, FROM_START, g)
    dvT = start_adding(transposed(room.dstate), uT, finish(dvT) * (scale * scores_unit * over(dstate_unit)))
    from_start = gl.exp2(from_start)
    readersT, unit = narrowed(columns(room.q) * (scale * from_start), DTYPE, STATE)
    guessersT = (columns(room.k) * minus(from_start) * roots_of(gates, n)).to(DTYPE)
    across = gl.max(gl.where(gl.arange(0, CHUNK, gl.SliceLayout(0, TILE))[None, :] == CHUNK - 1, from_start, 0.0), 1)
    dstate *= gl.convert_layout(across, gl.SliceLayout(1, STATE))[:, None] * over(unit)
    if GRADIENTS:
        passing = across * gl.convert_layout(passing, gl.SliceLayout(1, TILE))
    dvT = finish(dvT) * dstate_unit
    before = start_adding(readersT, room.do, dstate)
    barrier()
    if ERASES:
        uT.store(guessersT)
    dstate = finish_with(before, readersT)
    if GRADIENTS:
        vT = transposed(room.v).load(TILE)

    if ERASES:
        # 6. Back through the inverse.
        dvT = betas_of(gates, n) * over(roots_of(gates, n)) * solved(dvT, room.inverse)
        dv_unit = measure(dvT, room.maxima, DTYPE)
        dvT = (dvT * over(dv_unit)).to(DTYPE)
        transposed(room.v).store(dvT)
        note(room.dv_unit, n, dv_unit)
        publish()

        # 7. The keys read the entering state too, for their guesses. 3. Those give the updates again.
        if GRADIENTS:
            guessT = start(room.stateT, uT, TILE)
        before = start_adding(uT, room.v, dstate * (unit * over(dv_unit)))
        if GRADIENTS:
            leave_parts(parts, n, OF_THE_VALUES, wide(dvT) * wide(vT), dv_unit)
            aloneT = betas_of(gates, n) * (wide(vT) + state_unit * over(roots_of(gates, n)) * finish(guessT, 1))
        dstate = finish(before) * dv_unit
        if GRADIENTS:
            updatesT = solved(aloneT, transposed(room.inverse))
            barrier()
            u_unit = store_in_range(uT, updatesT, room.maxima)
    else:
        dstate *= unit
        if GRADIENTS:
            transposed(room.v).store(dvT.to(DTYPE))
            uT.store(vT)
    publish()
    return dstate, passing, TileUnits(state=state_unit, dstate=dstate_unit, u=u_unit, dv=dv_unit)


@jit
def precisely(x: tl.tensor, y: Shared, y_unit: tl.tensor, total: tl.tensor, rest: Shared = None) -> tl.tensor:
    """As `products.precisely`. The `rest` is what `y` lost in rounding."""
    high, low, unit = in_two(x, y.dtype, y_unit)
    product = start_adding(low, y, start_adding(high, y, total * over(unit)))
    if rest is not None:
        product = start_adding(high, rest, product)
    return hopper.warpgroup_mma_wait(0, deps=[product, high, low])[0] * unit


@jit
def level_of(room: Workroom, level: tl.tensor, finest: tl.tensor, g: Shared) -> tl.tensor:
    """As in `../gradients.py`: put a level's pairs in the room, and return its `d`."""
    dqk = taken(room.scores.load(SQUARE), level, level == finest, SQUARE)
    dkk = taken(room.inverse.load(SQUARE), level, level == finest, SQUARE)
    barrier()
    room.dqk.store(dqk)
    room.dkk.store(dkk.to(room.dkk.dtype, bitcast=True))
    return tl.clamp(sums(room, level, g), -REACH, REACH)


@jit
def of_the_scores(room: Workroom, units: TileUnits, scale: tl.tensor, ERASES: gl.constexpr) -> tl.tensor:
    """5, 7. `dqk` and `dkk`, in the unit that it returns.

    GLA has no second reader, and so has time for what rounding takes from `dqk` instead.
    """
    DTYPE: gl.constexpr = room.k.dtype
    dqk = start(room.do, transposed(room.u), SQUARE)
    if ERASES:
        dkk = finish(start(room.v, transposed(room.u), SQUARE)) * minus(units.dv * units.u)
    dqk = finish(dqk) * (scale * units.u)
    unit = measure(gl.maximum(gl.abs(dqk), gl.abs(dkk)) if ERASES else dqk, room.maxima, DTYPE)
    rounded, other = in_16_bits(dqk * over(unit), DTYPE)
    if ERASES:
        other = (dkk * over(unit)).to(DTYPE)
    room.scores.store(rounded)
    room.inverse.store(other.to(room.inverse.dtype, bitcast=True))
    i, j = places(SQUARE)
    room.own.store(gl.sum(gl.where(i == j, dqk, 0.0), 1))
    return unit


@jit
def as_readers(
    room: Workroom, g: Shared, finest: tl.tensor, units: TileUnits, pairs_unit: tl.tensor, scale: tl.tensor,
    ERASES: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """5, 7. `naive.recall` for the query and for the key: their paths from the entering state, and from the chunk."""
    from_start = sums(room, FROM_START, g)
    dqT, dk_guessT = start(transposed(room.stateT), transposed(room.do), TILE), 0.0
    if ERASES:
        dk_guessT = start(transposed(room.stateT), transposed(room.v), TILE)
    from_start = gl.exp2(from_start)
    dqT = finish(dqT) * (scale * units.state * from_start)
    if ERASES:
        dk_guessT = finish(dk_guessT) * (minus(units.state * units.dv) * from_start)
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        d = level_of(room, level, finest, g)
        earlier = gl.exp2(minus(d))
        writersT = columns(room.k) * of_the_sources(earlier, level, finest, room.k.dtype, False)
        if ERASES:  # a sum is divided by its factor on the way in: that saves a tile
            high, low, unit = in_two(writersT, room.k.dtype, pairs_unit)
            dqT, dk_guessT = dqT * (earlier * over(unit)), dk_guessT * (earlier * over(unit))
            for_q = start_adding(low, transposed(room.dqk), start_adding(high, transposed(room.dqk), dqT))
            for_k = start_adding(low, transposed(room.dkk), start_adding(high, transposed(room.dkk), dk_guessT))
            later = gl.exp2(d) * unit
            dqT, dk_guessT, _, _ = hopper.warpgroup_mma_wait(0, deps=[for_q, for_k, high, low])
            dqT, dk_guessT = dqT * later, dk_guessT * later
        else:
            dqT = precisely(writersT, transposed(room.dqk), pairs_unit, dqT * earlier, transposed(room.dkk))
            dqT *= gl.exp2(d)
    return dqT, dk_guessT


@jit
def as_a_writer(
    room: Workroom, gates: Gates, n: tl.tensor, dkT: tl.tensor, finest: tl.tensor, pairs_unit: tl.tensor,
    ERASES: gl.constexpr,
) -> tl.tensor:
    """5, 7. `dkT`, plus `naive.mix` in reverse: the key's paths to the chunk's later queries and keys."""
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        later = gl.exp2(level_of(room, level, finest, stage_of(gates.g, n)))
        reading = of_the_sources(later, level, finest, room.k.dtype, True)
        if ERASES:
            dkT = precisely(columns(room.q) * reading, room.dqk, pairs_unit, dkT * later)
            dkT = precisely(columns(room.k) * reading * roots_of(gates, n), room.dkk, pairs_unit, dkT)
        else:
            dkT = precisely(columns(room.q) * reading, room.dqk, pairs_unit, dkT * later, room.dkk)
        dkT *= gl.rsqrt(later * later)  # half the instructions of a division
    return dkT
