"""The forward pass as one kernel. The numbered steps are those of `naive.py`.

    mover    | load 0 | load 1 | load 2 | o 0, load 3 | o 1, load 4 |       step 1
                      \\ loaded          / done
    solver            | X, P 0 | X, P 1 |   X, P 2    |   X, P 3    |       step 2, and the scores P
                               \\ solved
    scanner                    | scan 0 |   scan 1    |   scan 2    |       steps 3 and 4

Shared memory has room for three chunks, one for each team. The output leaves through the tile that `v` came in.

The solver is never idle, and the scanner is for a quarter of the time. Still, giving the scores to the scanner is 6%
slower, and giving them to the mover 20%: each then spills, and works out the decays a second time.
"""


from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.tiles import View, optional_view
from fla_edu.ops.delta.hopper import settings
from fla_edu.ops.delta.hopper.mover import Given, fetch_gates, weigh_keys
from fla_edu.ops.delta.hopper.solver import Keys, solver
from fla_edu.ops.delta.hopper.weights import (
    BETA,
    GUESSING,
    MAXIMA,
    READING,
    WRITING,
    across,
    by_column,
    new_weights,
    vector,
)
from fla_edu.ops.delta.records import Inputs, Options, Saved
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import Owned, deliver, expect, fetch, keys_of, values_of
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish_with,
    in_rows,
    operand,
    send,
    signals,
    stage_of,
    start,
    start_adding,
    tiles,
    transposed,
    vectors,
    wait_for,
    wide,
)
from fla_edu.ops.engine.hopper.passes import Teams, call_for, scan, split
from fla_edu.ops.engine.hopper.ranges import in_range, measure, narrowed, over, unit_from
from fla_edu.ops.engine.hopper.schedule import schedule
from fla_edu.ops.engine.hopper.states import Ends, Kept, entering, kept_index, kept_state, leave, own
from fla_edu.ops.engine.split import Cuts, empty_cuts
from fla_edu.runtime.gluon import Shared, gl, jit
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, replayed

NOTHING = Kept(states=None, units=None)


@jit
def mover(x: Given, o: View, keys: Keys, values: Shared, done: Shared, owned: Owned, scale: tl.tensor) -> None:
    STAGES: gl.constexpr = values.shape[0]
    q, k, v, real = keys_of(x.q, owned), keys_of(x.k, owned), values_of(x.v, owned, x.K), owned.tile < x.V // x.K
    if o is not None:
        output = values_of(o, owned, x.K)
    for n in tl.range(owned.chunks + STAGES, disable_licm=True):
        g, beta = fetch_gates(x, owned, n)
        if n >= STAGES:
            wait_for(done, n - STAGES)
            if o is not None:
                deliver(stage_of(values, n), output, owned, n - STAGES)
        if n < owned.chunks:
            fetch(stage_of(keys.k, n), k, owned, n, x.ALIGNED)
            if o is not None:
                fetch(stage_of(keys.q, n), q, owned, n, x.ALIGNED)
            fetch(stage_of(values, n), v, owned, n, x.ALIGNED, o is not None or real)
            weigh_keys(x, keys, owned, n, n, g, beta, scale, o is not None)
        if o is not None and n + 1 < owned.chunks:
            expect(k, owned, n + 1, x.K)
            expect(q, owned, n + 1, x.K)
            expect(v, owned, n + 1, x.K)


@jit
def aloneT_of(
    keys: Keys, n: tl.tensor, v: Shared, guessT: tl.tensor, unit: tl.tensor, LAYOUT: gl.constexpr
) -> tl.tensor:
    """What each token would write if it were alone in its chunk."""
    missing = wide(transposed(v).load(LAYOUT)) - unit * by_column(keys.weights, n, GUESSING, LAYOUT) * guessT
    return by_column(keys.weights, n, BETA, LAYOUT) * missing


@jit
def scanner(
    keys: Keys, values: Shared, done: Shared, maxima: Shared, ends: Ends, kept: Kept, owned: Owned, V: gl.constexpr
) -> None:
    """The state stays in registers, transposed, so that each result is the left operand of the next product."""
    K: gl.constexpr = keys.k.shape[2]
    DTYPE: gl.constexpr = keys.k.dtype
    STATE: gl.constexpr = in_rows(K, K)
    TILE: gl.constexpr = in_rows(K, CHUNK)
    stateT = entering(ends, owned, K, V)
    unit = gl.full([K], 1.0, gl.float32, gl.SliceLayout(1, STATE))[:, None] if DTYPE == gl.float16 else 1.0  # its rows'
    for n in tl.range(owned.chunks, disable_licm=True):
        q, k, v = stage_of(keys.q, n), stage_of(keys.k, n), stage_of(values, n)
        state_unit = measure(unit * gl.max(gl.abs(stateT), 1)[:, None], maxima, DTYPE)
        scaled = (stateT * (unit * over(state_unit))).to(DTYPE)
        rounded = operand(scaled, DTYPE, TILE)
        if kept.states is not None:
            gl.store(kept_state(kept.states, kept_index(owned, n, V // K), K, STATE), scaled)
        if kept.units is not None:
            gl.store(kept.units + kept_index(owned, n, V // K), state_unit)
        wait_for(keys.loaded, n)

        # 3, 4. The keys and the queries read the entering state.
        guessT = finish_with(start(rounded, transposed(k), TILE), rounded)
        aloneT, alone_unit = in_range(aloneT_of(keys, n, v, guessT, state_unit, TILE), TILE)
        if not ends.SUMMARISE:
            oT = finish_with(start(rounded, transposed(q), TILE), rounded)

        # 3. The updates.
        wait_for(keys.solved, n)
        uT = start(aloneT, transposed(stage_of(keys.inverses, n)), TILE)
        if not ends.SUMMARISE:
            oT *= state_unit * by_column(keys.weights, n, READING, TILE)
        uT = alone_unit * finish_with(uT, aloneT)

        # 4. Attend inside the chunk, and write the chunk into the state.
        if not ends.SUMMARISE:
            updates, o_unit = narrowed(uT, DTYPE, TILE)
            o_unit *= unit_from(vector(keys.weights, n, MAXIMA), DTYPE)
        written, next_unit = narrowed(by_column(keys.weights, n, WRITING, TILE) * uT, DTYPE, STATE)
        stateT *= unit * across(keys.weights, n) * over(next_unit)
        if not ends.SUMMARISE:
            oT = start_adding(updates, transposed(stage_of(keys.scores, n)), oT * over(o_unit))
        leaving = start_adding(written, k, stateT)
        if not ends.SUMMARISE:
            transposed(v).store((o_unit * finish_with(oT, updates, 1)).to(DTYPE))
        stateT, unit = finish_with(leaving, written), next_unit
        send(done, n)
    leave(ends, owned, unit * stateT, K, V)


@jit(do_not_specialize=VARYING)
def hopper_forward_kernel(
    x: Given, ends: Ends, o: View, kept: Kept, scale: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, teams: Teams,
) -> None:
    """`o`, and the state that leaves a piece. The grid is (piece, head, tile of the values). Lessons 06 and 20."""
    DTYPE: gl.constexpr = x.k.data.dtype.element_ty
    owned, needed = own(x.V // x.K, ends, order, cu_seqlens, T, N, segments, length, H)
    if needed:
        keys = Keys(
            q=tiles(teams.STAGES, CHUNK, x.K, DTYPE), k=tiles(teams.STAGES, CHUNK, x.K, DTYPE),
            weights=new_weights(teams.STAGES), loaded=signals(teams.STAGES),
            inverses=tiles(2, CHUNK, CHUNK, gl.float16), scores=tiles(teams.STAGES, CHUNK, CHUNK, DTYPE),
            solved=signals(2),
        )
        values, done = tiles(teams.STAGES, CHUNK, x.K, DTYPE), signals(teams.STAGES)
        maxima = vectors(1, x.K).index(0)
        gl.warp_specialize(
            [
                (mover, (x, o, keys, values, done, owned, scale)),
                (solver, (keys, done, owned.chunks, scale, o is not None)),
                (scanner, (keys, values, done, maxima, ends, kept, owned, x.V)),
            ],
            [4, x.K // 16],
            [teams.SOLVER, teams.SCANNER],
        )


def empty_kept(call: Call) -> Kept:
    count, dtype = call.chunks.slots * call.H * call.value_tiles, call.like.dtype
    units = call.to_save(count) if dtype == torch.float16 else None
    return Kept(states=call.to_save(count * call.K * call.K, dtype), units=units)


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, initial = call_for(x.k, x.v, x.cu_seqlens, mode.precision), contiguous(x.initial)
    given, chosen, plan = settings.given(call, x, options), settings.FORWARD[call.K, x.v.dtype], schedule(call)

    def run(programs: int, ends: Ends, o: Tensor | None = None, kept: Kept = NOTHING) -> None:
        launch(
            hopper_forward_kernel, programs, call.device, given, ends, optional_view(o, call.H),
            kept, options.scale, plan.order, *call.pieces, call.H, chosen.teams, **chosen.options,
        )

    cuts = split(call, plan, run, initial=initial)  # where each piece of a long sequence starts from
    o, kept = call.per_token(x.v.dtype, call.H, call.V), empty_kept(call) if mode.training else NOTHING
    final = scan(
        call, plan, partial(run, o=o, kept=kept), initial=initial, carries=cuts.carries, want_final=options.want_final
    )
    return Results(o=o, final=final, saved=_saved(cuts, kept))


def _saved(cuts: Cuts, kept: Kept) -> Saved:
    return Saved(transitions=cuts.transitions, states=kept.states, units=kept.units)


def empty_saved(x: Inputs, options: Options, mode: Mode) -> Saved:
    call = call_for(x.k, x.v, x.cu_seqlens, mode.precision)
    return _saved(empty_cuts(call), empty_kept(call))
