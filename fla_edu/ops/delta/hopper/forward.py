"""The forward pass as one kernel. The numbered steps are those of `naive.py`.

    mover    | load 0 | load 1 | load 2 | o 0, load 3 | o 1, load 4 |       step 1
                      \\ loaded          / done
    solver            | X, P 0 | X, P 1 |   X, P 2    |   X, P 3    |       step 2, and the scores P
                               \\ solved
    scanner                    | scan 0 |   scan 1    |   scan 2    |       steps 3 and 4

Shared memory has room for three chunks, one for each team. The output leaves through the tile that `v` came in.
"""


import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.tiles import View, head_of, optional_view
from fla_edu.ops.delta.hopper import settings
from fla_edu.ops.delta.hopper.machine import (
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
    wait_for,
    wide,
)
from fla_edu.ops.delta.hopper.mover import Given, Owned, bring_keys, deliver, expect, expect_keys, fetch
from fla_edu.ops.delta.hopper.schedule import schedule
from fla_edu.ops.delta.hopper.solver import Keys, in_range, solver
from fla_edu.ops.delta.hopper.states import Ends, entering, leave, own, saved_state
from fla_edu.ops.delta.hopper.weights import BETA, GUESSING, READING, WRITING, across, by_column, new_weights
from fla_edu.ops.delta.records import Inputs, Options, Saved
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.split import Cuts, combine, empty_cuts, heads_to_split
from fla_edu.runtime.gluon import Shared, gl, jit
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, empty, replayed


@jit
def mover(x: Given, o: View, keys: Keys, values: Shared, done: Shared, owned: Owned, scale: tl.tensor) -> None:
    STAGES: gl.constexpr = values.shape[0]
    batch, head, column = owned.piece.batch, owned.head, owned.tile * x.K
    for n in tl.range(owned.chunks + STAGES, disable_licm=True):
        if n >= STAGES:
            wait_for(done, n - STAGES)
            if o is not None:
                deliver(stage_of(values, n), head_of(o, batch, head), owned, n - STAGES, column)
        if n < owned.chunks:
            fetch(stage_of(values, n), head_of(x.v, batch, head), owned, n, column, x.V, x.ALIGNED)
            bring_keys(x, keys, owned, n, n, scale, o is not None)
        if n + 1 < owned.chunks:
            expect_keys(x, owned, n + 1, o is not None)
            if column < x.V:
                expect(head_of(x.v, batch, head), owned, n + 1, column, x.K)


@jit
def aloneT_of(keys: Keys, n: tl.tensor, v: Shared, guessT: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """What each token would write if it were alone in its chunk."""
    missing = wide(transposed(v).load(LAYOUT)) - by_column(keys.weights, n, GUESSING, LAYOUT) * guessT
    return by_column(keys.weights, n, BETA, LAYOUT) * missing


@jit
def scanner(
    keys: Keys, values: Shared, done: Shared, ends: Ends, states: tl.tensor, owned: Owned, V: gl.constexpr
) -> None:
    """The state stays in registers, transposed, so that each result is the left operand of the next product."""
    K: gl.constexpr = keys.k.shape[2]
    DTYPE: gl.constexpr = keys.k.dtype
    STATE: gl.constexpr = in_rows(K, K)
    TILE: gl.constexpr = in_rows(K, CHUNK)
    stateT = entering(ends, owned, K, V)
    for n in range(owned.chunks):
        q, k, v = stage_of(keys.q, n), stage_of(keys.k, n), stage_of(values, n)
        rounded = operand(stateT, DTYPE, TILE)
        if states is not None:
            gl.store(saved_state(states, owned, n, K, V, STATE), stateT.to(DTYPE))
        wait_for(keys.loaded, n)

        # 3, 4. The keys and the queries read the entering state.
        guessT = finish_with(start(rounded, transposed(k), TILE), rounded)
        aloneT, unit = in_range(aloneT_of(keys, n, v, guessT, TILE), TILE)
        if not ends.SUMMARISE:
            oT = start(rounded, transposed(q), TILE)
        stateT *= across(keys.weights, n)
        if not ends.SUMMARISE:
            oT = finish_with(oT, rounded)

        # 3. The updates.
        wait_for(keys.solved, n)
        uT = start(aloneT, transposed(stage_of(keys.inverses, n)), TILE)
        if not ends.SUMMARISE:
            oT *= by_column(keys.weights, n, READING, TILE)
        uT = unit * finish_with(uT, aloneT)

        # 4. Attend inside the chunk, and write the chunk into the state.
        written = operand(by_column(keys.weights, n, WRITING, TILE) * uT, DTYPE, STATE)
        if not ends.SUMMARISE:
            updates = operand(uT, DTYPE, TILE)
            oT = start_adding(updates, transposed(stage_of(keys.scores, n)), oT)
        leaving = start_adding(written, k, stateT)
        if not ends.SUMMARISE:
            transposed(v).store(finish_with(oT, updates, 1).to(DTYPE))
        stateT = finish_with(leaving, written)
        send(done, n)
    leave(ends, owned, stateT, K, V)


@jit(do_not_specialize=VARYING)
def hopper_forward_kernel(
    x: Given, ends: Ends, o: View, states: tl.tensor, scale: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, teams: settings.Teams,
) -> None:
    """`o`, and the state that leaves a piece. The grid is (piece, head, tile of the values). Lessons 06 and 20."""
    DTYPE: gl.constexpr = x.k.data.dtype.element_ty
    owned, needed = own(x, ends, order, cu_seqlens, T, N, segments, length, H)
    if needed:
        keys = Keys(
            q=tiles(teams.STAGES, CHUNK, x.K, DTYPE), k=tiles(teams.STAGES, CHUNK, x.K, DTYPE),
            weights=new_weights(teams.STAGES), loaded=signals(teams.STAGES),
            inverses=tiles(2, CHUNK, CHUNK, gl.float16), scores=tiles(teams.STAGES, CHUNK, CHUNK, DTYPE),
            solved=signals(2),
        )
        values, done = tiles(teams.STAGES, CHUNK, x.K, DTYPE), signals(teams.STAGES)
        gl.warp_specialize(
            [
                (mover, (x, o, keys, values, done, owned, scale)),
                (solver, (keys, done, owned.chunks, scale, o is not None)),
                (scanner, (keys, values, done, ends, states, owned, x.V)),
            ],
            [4, x.K // 16],
            [teams.SOLVER, teams.SCANNER],
        )


def empty_states(call: Call) -> Tensor:
    return call.to_save(call.chunks.slots * call.H * call.K * call.V, call.working_dtype)


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, initial = settings.call_for(x, mode.precision), contiguous(x.initial)
    given, cuts, chosen = settings.given(call, x, options), empty_cuts(call), settings.FORWARD[call.K]
    plan = schedule(call)

    def run(programs: int, ends: Ends, o: Tensor | None = None, states: Tensor | None = None) -> None:
        launch(
            hopper_forward_kernel, programs, call.device, given, ends, optional_view(o, call.H),
            states, options.scale, plan.order, *call.pieces, call.H, chosen.teams, **chosen.options,
        )

    if (heads := heads_to_split(call)) is not None:  # where each piece of a long sequence starts from
        summaries = Ends(
            initial=initial, carries=cuts.carries, final=None, transitions=cuts.transitions, SUMMARISE=constant(True),
            REVERSE=constant(False),
        )
        run(plan.summaries * heads * (call.value_tiles + 1), summaries)
        combine(call, heads, cuts, reverse=False)

    o, states = call.per_token(x.v.dtype, call.H, call.V), empty_states(call) if mode.training else None
    final = empty(x.v, (call.pieces.N, call.H, call.K, call.V), torch.float32) if options.want_final else None
    ends = Ends(
        initial=initial, carries=cuts.carries, final=final, transitions=None, SUMMARISE=constant(False),
        REVERSE=constant(False),
    )
    run(plan.pieces * call.H * call.value_tiles, ends, o, states)
    return Results(o=o, final=final, saved=_saved(cuts, states))


def _saved(cuts: Cuts, states: Tensor | None) -> Saved:
    return Saved(transitions=cuts.transitions, states=states)


def empty_saved(x: Inputs, options: Options, mode: Mode) -> Saved:
    call = settings.call_for(x, mode.precision)
    return _saved(empty_cuts(call), empty_states(call))
