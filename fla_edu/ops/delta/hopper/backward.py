"""The backward pass as one kernel, from the last chunk to the first. The numbered steps are those of `naive.py`.

    mover    | q, k 0 | S, v, do 0 | q, k 1 |                | dv, dq 0; S, v, do 1 | dk, dg 0; q, k 2 |
                      \\ loaded     \\ fetched                 / used                 / done
    solver            |   X, P 0   |        | P 1, X 1 ...   | ... X 1 |
                                   \\ solved
    scanner                        | u 0 | scan 0 |   dq 0   |         dk 0         | u 1 | scan 1 | ...

The forward saved the state before each chunk, and nothing else that is large. `u`, `dS` and the gradients of the
scores never leave the multiprocessor. That fills its shared memory, so only `q` and `k` have room for two chunks.
The scanner does all that needs `S`, `dv` and `do` early, and the next ones arrive while it does the rest.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.activation import activated_backward, load_gate_backward, new_dparameters, parameter_gradients
from fla_edu.ops.common.gates import FLOOR
from fla_edu.ops.common.pieces import VARYING, add_partials
from fla_edu.ops.common.tiles import Buffer, Constant, View, fetch_tokens, head_of, view
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.delta.hopper import settings
from fla_edu.ops.delta.hopper.gradients import (
    DV_V,
    GUESSES,
    LEAVING,
    NET,
    SUMS,
    Room,
    RoomUnits,
    gradients,
    row_sums,
    scan_back,
    sums,
    total,
    update_again,
)
from fla_edu.ops.delta.hopper.mover import Given, fetch_gates, weigh_keys
from fla_edu.ops.delta.hopper.solver import Keys, solver
from fla_edu.ops.delta.hopper.weights import BETA, WRITING, across, new_weights, vector
from fla_edu.ops.delta.records import Inputs, Options, Saved
from fla_edu.ops.engine.gather import gather
from fla_edu.ops.engine.hopper.copies import (
    Owned,
    deliver,
    expect,
    fetch,
    keys_of,
    land,
    rows_of,
    size_of,
    values_of,
    whole_rows,
)
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    TOKENS,
    in_lines,
    publish,
    send,
    signals,
    stage_of,
    tiles,
    vectors,
    wait_for,
)
from fla_edu.ops.engine.hopper.passes import Teams, call_for, scan, split_back
from fla_edu.ops.engine.hopper.ranges import measure, over
from fla_edu.ops.engine.hopper.schedule import schedule
from fla_edu.ops.engine.hopper.states import Ends, Kept, entering, expect_state, fetch_state, kept_index, leave, own
from fla_edu.ops.engine.states import load_state
from fla_edu.runtime.gluon import gl, jit
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import contiguous, replayed


class Later(NamedTuple):
    """What the backward reads besides the `Given`."""

    do: View
    initial: Buffer  # [N, H, K, V], or None
    dfinal: Buffer
    kept: Kept
    GRADIENTS: Constant  # or else the launch only summarises


class Found(NamedTuple):
    """Room for the gradients. All but `dv` are sums over the values, and have a share for each head and tile."""

    dq: View
    dk: View
    dv: View
    dg: Buffer
    dbeta: Buffer
    dparameters: Buffer
    TILES: Constant


@jit
def unrounded_passing(x: Given, later: Later, owned: Owned) -> tl.tensor:
    """`<S, dS>` for a chunk that is a whole sequence, from the caller's float32 states. It is then most of `dg`."""
    LAYOUT: gl.constexpr = whole_rows(x.K)
    values, passing = owned.tile * x.K + gl.arange(0, x.K, gl.SliceLayout(0, LAYOUT)), 0.0
    index = owned.piece.sequence * owned.H + owned.head
    for first in range(0, x.K, 8):
        keys = first + gl.arange(0, 8, gl.SliceLayout(1, LAYOUT))
        state = load_state(later.initial, index, keys, values, x.K, x.V, False)
        passing += gl.sum(row_sums(state, load_state(later.dfinal, index, keys, values, x.K, x.V, False)), 0)
    return passing


@jit
def flipped(x: tl.tensor) -> tl.tensor:
    """With this, a sum from the end takes half the shuffles of `tl.cumsum(reverse=True)`."""
    return gl.gather(x, CHUNK - 1 - gl.arange(0, CHUNK, TOKENS), 0)


@jit
def deliver_gates(
    x: Given, later: Later, found: Found, keys: Keys, room: Room, owned: Owned, n: tl.tensor, turn: tl.tensor,
    T: tl.tensor,
) -> None:
    """The last of steps 7 and 8, from the scanner's sums over the channels."""
    batch, head, rows = owned.piece.batch, owned.head, rows_of(owned, n, TOKENS)
    at = ((batch.to(gl.int64) * T + rows.start + rows.t) * owned.H + head) * found.TILES + owned.tile
    real = rows.t < rows.size

    # 7. The step size: `dv . (v - guess)` is `beta * dbeta`.
    beta, dv_v = nonzero(vector(keys.weights, turn, BETA).load(TOKENS)), total(sums(room, turn, DV_V), TOKENS)
    dbeta = ((beta * dv_v if room.v.dtype == gl.float16 else dv_v) + total(sums(room, turn, GUESSES), TOKENS)) / beta
    if x.beta.RAW:
        dbeta = load_gate_backward(x.beta, dbeta, batch, head, rows, None)
    gl.store(found.dbeta + at, dbeta.to(found.dbeta.dtype.element_ty), real)

    # 8. The gates: the paths that pass and that leave; then, going back, add those that end and drop those that start.
    if x.g.given is not None:
        g = fetch_tokens(x.g.given, batch, head, rows)
        passing = gl.sum(stage_of(room.passing, turn).load(gl.BlockedLayout([x.K // 32], [32], [4], [0])), 0)
        if later.initial is not None and later.dfinal is not None:
            if rows.size == owned.piece.sequence_end - owned.piece.sequence_start:
                passing = unrounded_passing(x, later, owned)
        leaving = vector(keys.weights, turn, WRITING).load(TOKENS) * total(sums(room, turn, LEAVING), TOKENS)
        dg = across(keys.weights, turn) * passing + gl.sum(gl.where(rows.t < rows.size - 1, leaving, 0.0), 0)
        dg += flipped(tl.cumsum(flipped(total(sums(room, turn, NET), TOKENS)), 0))
        if x.g.RAW:
            share = (owned.index + n * owned.H) * found.TILES + owned.tile
            dg = activated_backward(x.g, g, dg, real, head, 0, 1, found.dparameters, share)
        else:
            dg = gl.where(g < FLOOR, 0.0, dg)
        gl.store(found.dg + at, dg.to(found.dg.dtype.element_ty), real)


@jit
def mover(
    x: Given, later: Later, found: Found, keys: Keys, room: Room, owned: Owned, scale: tl.tensor, T: tl.tensor
) -> None:
    """In each turn it sees the last turn's chunk out, and brings this turn's values and the next one's keys."""
    q, k, do = keys_of(x.q, owned), keys_of(x.k, owned), values_of(later.do, owned, x.K)
    if later.GRADIENTS:
        v, dv = values_of(x.v, owned, x.K), values_of(found.dv, owned, x.K)
        share = owned.head * found.TILES + owned.tile
        dq, dk = head_of(found.dq, owned.piece.batch, share), head_of(found.dk, owned.piece.batch, share)
    for turn in tl.range(-1, owned.chunks + 1, disable_licm=True):
        n = owned.chunks - 1 - turn
        arriving = (turn >= 0) & (n >= 0)
        if turn > 0:
            wait_for(room.used, turn - 1)
        if later.GRADIENTS:
            if arriving:
                fetch_state(room.stateT, later.kept.states, kept_index(owned, n, found.TILES))
            if turn > 0:
                deliver(room.v, dv, owned, n + 1)
                deliver(room.do, dq, owned, n + 1)
        if arriving:
            fetch(room.do, do, owned, n, x.ALIGNED)
            if later.GRADIENTS:
                fetch(room.v, v, owned, n, x.ALIGNED)
            land()
            send(room.fetched, turn)
        if n > 0:
            expect(k, owned, n - 1, x.K)
            expect(q, owned, n - 1, x.K)
        if turn > 0:
            wait_for(room.done, turn - 1)
            if later.GRADIENTS:
                deliver(stage_of(keys.k, turn - 1), dk, owned, n + 1)
                deliver_gates(x, later, found, keys, room, owned, n + 1, turn - 1, T)
        if n > 0:
            g, beta = fetch_gates(x, owned, n - 1)
            fetch(stage_of(keys.k, turn + 1), k, owned, n - 1, x.ALIGNED)
            fetch(stage_of(keys.q, turn + 1), q, owned, n - 1, x.ALIGNED)
            weigh_keys(x, keys, owned, n - 1, turn + 1, g, beta, scale, True)
            expect(do, owned, n - 1, x.K)
            if later.GRADIENTS:
                expect(v, owned, n - 1, x.K)
                expect_state(later.kept.states, kept_index(owned, n - 1, found.TILES), x.K)


@jit
def scanner(
    keys: Keys, room: Room, ends: Ends, kept: Kept, owned: Owned, scale: tl.tensor, V: gl.constexpr,
    NORMALISE: gl.constexpr, GATED: gl.constexpr,
) -> None:
    K: gl.constexpr = keys.k.shape[2]
    dstateT = entering(ends, owned, K, V)
    for turn in tl.range(owned.chunks, disable_licm=True):
        n = owned.chunks - 1 - turn
        state_unit = 1.0 if kept.units is None else gl.load(kept.units + kept_index(owned, n, V // K))
        dstate_unit = measure(dstateT, room.passed, room.dstateT.dtype)
        dstateT *= over(dstate_unit)
        room.dstateT.store(dstateT.to(room.dstateT.dtype))
        publish()
        wait_for(keys.loaded, turn)
        wait_for(room.fetched, turn)
        if not ends.SUMMARISE:
            u_unit = update_again(keys, room, dstateT, state_unit, dstate_unit, turn, GATED)
        dstateT, dv_unit = scan_back(keys, room, dstateT, dstate_unit, turn, not ends.SUMMARISE)
        if ends.SUMMARISE:
            send(room.used, turn)
        else:
            units = RoomUnits(state=state_unit, dstate=dstate_unit, u=u_unit, dv=dv_unit)
            gradients(keys, room, units, turn, size_of(owned, n), scale, NORMALISE, GATED)
        send(room.done, turn)
    leave(ends, owned, dstateT, K, V)


@jit(do_not_specialize=VARYING)
def hopper_backward_kernel(
    x: Given, ends: Ends, later: Later, found: Found, scale: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, teams: Teams,
) -> None:
    """Every gradient of a piece. The grid is (piece, head, tile of the values). Lessons 07 and 20."""
    DTYPE: gl.constexpr = x.k.data.dtype.element_ty
    owned, needed = own(x.V // x.K, ends, order, cu_seqlens, T, N, segments, length, H)
    if needed:
        keys = Keys(
            q=tiles(2, CHUNK, x.K, DTYPE), k=tiles(2, CHUNK, x.K, DTYPE), weights=new_weights(2), loaded=signals(2),
            inverses=tiles(1, CHUNK, CHUNK, gl.float16), scores=tiles(2, CHUNK, CHUNK, DTYPE), solved=signals(1),
        )
        room = Room(
            stateT=gl.allocate_shared_memory(DTYPE, [x.K, x.K], in_lines(x.K)), v=tiles(1, CHUNK, x.K, DTYPE).index(0),
            do=tiles(1, CHUNK, x.K, DTYPE).index(0), fetched=signals(1), used=signals(1),
            dstateT=tiles(1, x.K, x.K, DTYPE).index(0), u=tiles(1, CHUNK, x.K, DTYPE).index(0),
            dqk=tiles(1, CHUNK, CHUNK, DTYPE).index(0), dkk=tiles(1, CHUNK, CHUNK, DTYPE).index(0),
            passed=vectors(1, x.K).index(0), sums=vectors(2 * SUMS, x.K), passing=vectors(2, x.K), done=signals(2),
        )
        gl.warp_specialize(
            [
                (mover, (x, later, found, keys, room, owned, scale, T)),
                (solver, (keys, room.used, owned.chunks, scale, True)),
                (scanner, (keys, room, ends, later.kept, owned, scale, x.V, x.NORMALISE, x.g.given is not None)),
            ],
            [4, x.K // 16],
            [teams.SOLVER, teams.SCANNER],
        )


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call = call_for(x.k, x.v, x.cu_seqlens, mode.precision)
    initial, dfinal = contiguous(x.initial), contiguous(upstream.dfinal)
    kept = Kept(states=saved.states, units=saved.units)
    H, K, V, do, plan = call.H, call.K, call.V, call.view(upstream.do), schedule(call)
    given, chosen, shares = settings.given(call, x, options, do), settings.BACKWARD[K], H * call.value_tiles

    def run(programs: int, ends: Ends, found: Found | None = None) -> None:
        later = Later(do=do, initial=initial, dfinal=dfinal, kept=kept, GRADIENTS=constant(bool(found)))
        launch(
            hopper_backward_kernel, programs, call.device, given, ends, later, found, options.scale, plan.order,
            *call.pieces, H, chosen.teams, **chosen.options,
        )

    def like(gate: Tensor) -> Tensor:
        return call.per_token(gate.dtype if shares == H else torch.float32, shares)  # shares are not rounded

    carries = split_back(call, plan, run, dfinal=dfinal, transitions=saved.transitions)  # for a long sequence
    found = Found(
        dq=view(call.per_token(x.q.dtype, shares, K), shares), dk=view(call.per_token(x.k.dtype, shares, K), shares),
        dv=call.view(call.per_token(x.v.dtype, H, V)), dg=None if x.g is None else like(x.g), dbeta=like(x.beta),
        dparameters=new_dparameters(given.g, call.chunks.slots, H, call.value_tiles), TILES=constant(call.value_tiles),
    )
    dinitial = scan(
        call, plan, partial(run, found=found), initial=dfinal, carries=carries, want_final=x.initial is not None,
        reverse=True,
    )
    dA_log, ddt_bias = parameter_gradients(found.dparameters, x.A_log, x.dt_bias)  # only a raw gate has them
    return Inputs(
        q=gather(call, x.q, found.dq.data),
        k=gather(call, x.k, found.dk.data),
        v=found.dv.data,
        g=None if x.g is None else add_partials(found.dg, H, x.g.dtype),
        beta=add_partials(found.dbeta, H, x.beta.dtype),
        A_log=dA_log,
        dt_bias=ddt_bias,
        initial=dinitial,
        cu_seqlens=None,
    )
