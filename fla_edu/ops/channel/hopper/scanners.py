"""The forward's scanner: one for GLA and KDA, and one for Oja's rule. The state stays in registers, transposed."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.gates import Gates, betas_of, finest_of
from fla_edu.ops.channel.hopper.kept import KeptChunks, keep_state
from fla_edu.ops.channel.hopper.pairs import Decayed, decay, pairs, sums, weighed
from fla_edu.ops.channel.hopper.previews import PREVIEW, note_whether_it_forgets
from fla_edu.ops.channel.hopper.shapes import SQUARE, STATE, TILE, WIDE, WIDTH, solved
from fla_edu.ops.channel.hopper.spans import TOP, minus, taken
from fla_edu.ops.channel.hopper.units import ChunkUnits, in_layout, most_of
from fla_edu.ops.channel.tables import TO_END
from fla_edu.ops.engine.hopper.copies import Owned
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
    noted,
    operand,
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
from fla_edu.ops.engine.hopper.ranges import measure, narrowed, over, store_in_range
from fla_edu.ops.engine.hopper.states import Ends, entering, leave
from fla_edu.runtime.gluon import Shared, barrier, gl, jit


class Rings(NamedTuple):
    """Shared memory for two chunks, besides their `Gates`."""

    q: Shared  # for Oja's rule, `do`
    k: Shared
    v: Shared  # and later `o`
    loaded: Shared  # the mover's signal that these and the gates are there
    scores: Shared
    inverses: Shared  # at first `-A`; for GLA, as in `KeptChunks`
    paired: Shared  # the scanner's signal that these two are there
    solved: Shared  # the mover's, for the inverse
    decayed: Shared  # the scanner's, that it is done with `q`, `k` and `g`
    done: Shared  # and with the rest
    units: ChunkUnits | None
    maxima: Shared  # for the scanner to `measure` in


@jit
def units_of(rings: Rings, n: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The three `ChunkUnits`."""
    if rings.units is None:
        return 1.0, 1.0, 1.0
    else:
        return noted(rings.units.q, n), noted(rings.units.k, n), noted(rings.units.scores, n)


@jit
def scanner(
    rings: Rings, gates: Gates, decayed: Decayed, ends: Ends, kept: KeptChunks, forgets: tl.tensor, kind: tl.tensor,
    owned: Owned, scale: tl.tensor, ERASES: gl.constexpr,
) -> None:
    READS: gl.constexpr = not ends.SUMMARISE
    REST: gl.constexpr = not ERASES and kept.inverses is not None
    DTYPE: gl.constexpr = rings.k.dtype
    stateT = entering(ends, owned, WIDTH, WIDTH)
    for n in tl.range(owned.chunks, disable_licm=True):
        q, k, g, vT = stage_of(rings.q, n), stage_of(rings.k, n), stage_of(gates.g, n), transposed(stage_of(rings.v, n))
        state_unit = measure(stateT, rings.maxima, DTYPE)
        wait_for(rings.loaded, n)
        q_unit, k_unit, scores_unit = units_of(rings, n)
        shorter = over(scores_unit)

        # 1, 2. The scores, `-A` for the mover, and the decays.
        betas, d = stage_of(gates.betas, n), gl.full([CHUNK, WIDTH], 0.0, gl.float32, WIDE)
        if READS or ERASES:
            scores, rest, minus_A, d = pairs(
                q, k, g, betas, k_unit, shorter, finest_of(gates, n), decayed, READS, ERASES, REST
            )
        if ERASES or REST:
            stage_of(rings.inverses, n).store(minus_A if ERASES else rest)
        if READS:
            stage_of(rings.scores, n).store(scores)
        send(rings.paired, n)
        decay(q, k, g, gl.exp2(d), decayed, READS, ERASES)
        send(rings.decayed, n)

        # 3, 4. The keys and the queries read the entering state.
        rounded = operand(stateT * over(state_unit), DTYPE, TILE)
        if ERASES:
            guessT = start(rounded, transposed(decayed.guessers), TILE)
        if READS:
            oT = start(rounded, transposed(decayed.readers), TILE)
        if kept.states is not None:
            kept_stateT = (stateT * over(state_unit)).to(DTYPE)
            keep_state(kept, owned, n, kept_stateT, state_unit, q_unit * k_unit * scores_unit)
        if READS:
            oT = finish_with(oT, rounded)

        # 3. The updates. GLA's are its values.
        if ERASES:
            aloneT = betas_of(gates, n) * (wide(vT.load(TILE)) + state_unit * k_unit * finish_with(guessT, rounded))
        across = stage_of(gates.across, n).load(gl.SliceLayout(0, STATE))[None, :]
        if ERASES:
            stateT *= across
            wait_for(rings.solved, n)
            updates, unit = narrowed(k_unit * solved(aloneT, transposed(stage_of(rings.inverses, n))), DTYPE, TILE)
            stateT *= over(in_layout(unit, STATE))
        else:
            updates, unit = operand(vT.load(TILE), DTYPE, TILE), k_unit
            stateT *= across * over(unit)

        # 4. Attend inside the chunk, and write the chunk into the state. Both are in the updates' unit.
        written = operand(updates, DTYPE, STATE)
        if READS:
            oT *= state_unit * over(unit) * shorter
            oT = start_adding(updates, transposed(stage_of(rings.scores, n)), oT)
        leaving = start_adding(written, decayed.writers, stateT)
        if READS:
            vT.store((finish_with(oT, updates, 1) * (scale * q_unit * unit * scores_unit)).to(DTYPE))
        stateT = finish_with(leaving, written) * in_layout(unit, STATE)
        send(rings.done, n)
    leave(ends, owned, stateT, WIDTH, WIDTH)
    if forgets is not None:
        if kind == PREVIEW:
            note_whether_it_forgets(forgets, owned, stateT)


@jit
def recall(
    o: tl.tensor, scores: tl.tensor, k: Shared, g: Shared, weights: Shared, written: Shared, finest: tl.tensor
) -> tl.tensor:
    """`o + naive.mix(scores, k)`. The decay comes after the sum over the tokens. The two tiles are room to work in."""
    most = most_of(finest, k.dtype)
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        d = sums(level, g)
        barrier()
        weights.store(taken(scores, level, level == finest, SQUARE))
        written.store(weighed(k, gl.exp2(gl.minimum(minus(d), most))))
        publish()
        part = start(weights, written, WIDE)
        later = gl.exp2(gl.minimum(d, most))
        o += later * finish(part)
    return o


@jit
def mirrored_scanner(
    rings: Rings, gates: Gates, decayed: Decayed, own: Shared, ends: Ends, owned: Owned, scale: tl.tensor
) -> None:
    """Oja's state follows KDA's rule. Its output is a read from the values' side, as in `../recall.py`."""
    DTYPE: gl.constexpr = rings.k.dtype
    stateT = entering(ends, owned, WIDTH, WIDTH)
    for n in tl.range(owned.chunks, disable_licm=True):
        asking, k, v, g = stage_of(rings.q, n), stage_of(rings.k, n), stage_of(rings.v, n), stage_of(gates.g, n)
        state_unit = measure(stateT, rings.maxima, DTYPE)
        wait_for(rings.loaded, n)
        k_unit = units_of(rings, n)[1]

        # 2. `-A`, for the mover.
        betas = stage_of(gates.betas, n)
        _, _, minus_A, d = pairs(asking, k, g, betas, k_unit, 1.0, finest_of(gates, n), decayed, False, True)
        stage_of(rings.inverses, n).store(minus_A)
        send(rings.paired, n)

        # 4. The entering state's answer. That sums over its rows, so the tensor cores need it in shared memory.
        decayed.both.store((stateT * over(state_unit)).to(DTYPE))
        publish()
        o = start(asking, decayed.both, WIDE)
        from_start = gl.exp2(d)
        o = finish(o) * from_start

        # 1, 3. The decays, and the updates.
        barrier()
        decayed.guessers.store(weighed(k, minus(from_start)))  # `decay` would overlap these, and spill `o`
        decayed.writers.store(weighed(k, gl.exp2(sums(TO_END, g))))
        publish()
        rounded = operand(stateT * over(state_unit), DTYPE, TILE)
        guessT = state_unit * k_unit * finish_with(start(rounded, transposed(decayed.guessers), TILE), rounded)
        aloneT = betas_of(gates, n) * (wide(transposed(v).load(TILE)) + guessT)
        stateT *= stage_of(gates.across, n).load(gl.SliceLayout(0, STATE))[None, :]
        wait_for(rings.solved, n)
        uT = k_unit * solved(aloneT, transposed(stage_of(rings.inverses, n)))
        unit = store_in_range(transposed(decayed.readers), uT, rings.maxima)
        publish()

        # 4. Write the chunk into the state, and attend inside it. These scores have no decay in them.
        scores = start(asking, transposed(decayed.readers), SQUARE)
        leaving = start_adding(transposed(decayed.readers), decayed.writers, stateT * over(unit))
        i, j = places(SQUARE)
        scores = finish(scores, 1)
        scores_unit = gl.maximum(measure(gl.where(i >= j, scores, 0.0), rings.maxima, DTYPE), 1.0)
        scores *= over(scores_unit)
        own.store(gl.sum(gl.where(i == j, scores, 0.0), 1))
        stateT = finish(leaving) * unit
        o *= state_unit * over(unit * scores_unit)
        o = recall(o, scores.to(DTYPE), k, g, stage_of(rings.scores, n), decayed.guessers, finest_of(gates, n))
        o += own.load(gl.SliceLayout(1, WIDE))[:, None] * wide(k.load(WIDE))
        v.store((o * (scale * unit * scores_unit)).to(DTYPE))
        send(rings.decayed, n)
        send(rings.done, n)
    leave(ends, owned, stateT, WIDTH, WIDTH)
