"""The forward's scanner: one for GLA and KDA, and one for Oja's rule. The state stays in registers, transposed."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.gates import Gates, betas_of, finest_of
from fla_edu.ops.channel.hopper.kept import KeptChunks
from fla_edu.ops.channel.hopper.pairs import Decayed, decay, pairs, sums, weighed
from fla_edu.ops.channel.hopper.previews import PREVIEW, note_whether_it_forgets
from fla_edu.ops.channel.hopper.shapes import SQUARE, STATE, TILE, WIDE, WIDTH, solved
from fla_edu.ops.channel.hopper.spans import TOP, minus, taken
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.channel.tables import TO_END
from fla_edu.ops.engine.hopper.copies import Owned
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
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
from fla_edu.ops.engine.hopper.states import Ends, entering, kept_index, kept_state, leave
from fla_edu.runtime.gluon import Shared, barrier, gl, jit


class Rings(NamedTuple):
    """Shared memory for two chunks, besides their `Gates`."""

    q: Shared  # for Oja's rule, `do`
    k: Shared
    v: Shared  # and later `o`
    loaded: Shared  # the mover's signal that these and the gates are there
    scores: Shared
    inverses: Shared  # at first `-A`
    paired: Shared  # the scanner's signal that these two are there
    solved: Shared  # the mover's, for the inverse
    decayed: Shared  # the scanner's, that it is done with `q`, `k` and `g`
    done: Shared  # and with the rest


@jit
def scanner(
    rings: Rings, gates: Gates, decayed: Decayed, ends: Ends, kept: KeptChunks, forgets: tl.tensor, kind: tl.tensor,
    owned: Owned, scale: tl.tensor, ERASES: gl.constexpr,
) -> None:
    READS: gl.constexpr = not ends.SUMMARISE
    stateT = entering(ends, owned, WIDTH, WIDTH)
    for n in tl.range(owned.chunks, disable_licm=True):
        q, k, g, vT = stage_of(rings.q, n), stage_of(rings.k, n), stage_of(gates.g, n), transposed(stage_of(rings.v, n))
        wait_for(rings.loaded, n)

        # 1, 2. The scores, `-A` for the mover, and the decays.
        betas, d = stage_of(gates.betas, n), gl.full([CHUNK, WIDTH], 0.0, gl.float32, WIDE)
        if READS or ERASES:
            scores, minus_A, d = pairs(q, k, g, betas, finest_of(gates, n), decayed, scale, READS, ERASES)
        if ERASES:
            stage_of(rings.inverses, n).store(minus_A)
        if READS:
            stage_of(rings.scores, n).store(scores)
        send(rings.paired, n)
        decay(q, k, g, gl.exp2(d), decayed, scale, READS, ERASES)
        send(rings.decayed, n)

        # 3, 4. The keys and the queries read the entering state.
        rounded = operand(stateT, gl.bfloat16, TILE)
        if ERASES:
            guessT = start(rounded, transposed(decayed.guessers), TILE)
        if READS:
            oT = start(rounded, transposed(decayed.readers), TILE)
        if kept.states is not None:
            gl.store(kept_state(kept.states, kept_index(owned, n, 1), WIDTH, STATE), stateT.to(gl.bfloat16))
        if READS:
            oT = finish_with(oT, rounded)

        # 3. The updates. GLA's are its values.
        if ERASES:
            aloneT = betas_of(gates, n) * (wide(vT.load(TILE)) + finish_with(guessT, rounded))
        stateT *= stage_of(gates.across, n).load(gl.SliceLayout(0, STATE))[None, :]
        if ERASES:
            wait_for(rings.solved, n)
            uT = solved(aloneT, transposed(stage_of(rings.inverses, n))).to(gl.bfloat16)
        else:
            uT = vT.load(TILE)

        # 4. Attend inside the chunk, and write the chunk into the state.
        updates, written = operand(uT, gl.bfloat16, TILE), operand(uT, gl.bfloat16, STATE)
        if READS:
            oT = start_adding(updates, transposed(stage_of(rings.scores, n)), oT)
        leaving = start_adding(written, decayed.writers, stateT)
        if READS:
            vT.store(finish_with(oT, updates, 1).to(gl.bfloat16))
        stateT = finish_with(leaving, written)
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
    for level in tl.range(finest, TOP + 1, disable_licm=True):
        d = sums(level, g)
        barrier()
        weights.store(taken(scores, level, level == finest, SQUARE))
        written.store(weighed(k, gl.exp2(gl.minimum(minus(d), REACH))))
        publish()
        part = start(weights, written, WIDE)
        later = gl.exp2(gl.minimum(d, REACH))
        o += later * finish(part)
    return o


@jit
def mirrored_scanner(
    rings: Rings, gates: Gates, decayed: Decayed, own: Shared, ends: Ends, owned: Owned, scale: tl.tensor
) -> None:
    """Oja's state follows KDA's rule. Its output is a read from the values' side, as in `../recall.py`."""
    stateT = entering(ends, owned, WIDTH, WIDTH)
    for n in tl.range(owned.chunks, disable_licm=True):
        asking, k, v, g = stage_of(rings.q, n), stage_of(rings.k, n), stage_of(rings.v, n), stage_of(gates.g, n)
        wait_for(rings.loaded, n)

        # 2. `-A`, for the mover.
        _, minus_A, d = pairs(asking, k, g, stage_of(gates.betas, n), finest_of(gates, n), decayed, scale, False, True)
        stage_of(rings.inverses, n).store(minus_A)
        send(rings.paired, n)

        # 4. The entering state's answer. That sums over its rows, so the tensor cores need it in shared memory.
        decayed.both.store(stateT.to(gl.bfloat16))
        publish()
        o = start(asking, decayed.both, WIDE)
        from_start = gl.exp2(d)
        o = finish(o) * from_start

        # 1, 3. The decays, and the updates.
        barrier()
        decayed.guessers.store(weighed(k, minus(from_start)))  # `decay` would overlap these, and spill `o`
        decayed.writers.store(weighed(k, gl.exp2(sums(TO_END, g))))
        publish()
        rounded = operand(stateT, gl.bfloat16, TILE)
        guessT = finish_with(start(rounded, transposed(decayed.guessers), TILE), rounded)
        aloneT = betas_of(gates, n) * (wide(transposed(v).load(TILE)) + guessT)
        stateT *= stage_of(gates.across, n).load(gl.SliceLayout(0, STATE))[None, :]
        wait_for(rings.solved, n)
        transposed(decayed.readers).store(solved(aloneT, transposed(stage_of(rings.inverses, n))).to(gl.bfloat16))
        publish()

        # 4. Write the chunk into the state, and attend inside it. These scores have no decay in them.
        scores = start(asking, transposed(decayed.readers), SQUARE)
        leaving = start_adding(transposed(decayed.readers), decayed.writers, stateT)
        i, j = places(SQUARE)
        scores = finish(scores, 1)
        own.store(gl.sum(gl.where(i == j, scores, 0.0), 1))
        stateT = finish(leaving)
        o = recall(o, scores.to(gl.bfloat16), k, g, stage_of(rings.scores, n), decayed.guessers, finest_of(gates, n))
        v.store((scale * (o + own.load(gl.SliceLayout(1, WIDE))[:, None] * wide(k.load(WIDE)))).to(gl.bfloat16))
        send(rings.decayed, n)
        send(rings.done, n)
    leave(ends, owned, stateT, WIDTH, WIDTH)
