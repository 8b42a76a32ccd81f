"""The backward pass as one kernel, from the last chunk to the first. The numbered steps are those of `naive.py`.

    mover    | g, S, v, do 0 | q, k 0 | g 1 |           | dv 0; S, v, do 1 |        | q, k 1 | g 2 |
                             \\ fetched \\ loaded         / used                      / done
    scanner                  |       scan 0, u 0        |    dq 0    |     dk 0     | dg 0 | scan 1, u 1 | ...

The forward saved the state before each chunk, the scores and the inverse, so there is no solver. Shared memory has room
for one chunk, and for the next one's gates. The scanner does all that needs `S`, `dv` and `do` early, and the next ones
arrive while it goes through the levels.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl

from fla_edu.ops.channel.hopper import settings
from fla_edu.ops.channel.hopper.forward import forward_pass
from fla_edu.ops.channel.hopper.gates import Gates, bring_gates, expect_gates
from fla_edu.ops.channel.hopper.gradients import (
    Room,
    as_a_writer,
    as_readers,
    columns,
    of_the_scores,
    precisely,
    scan_back,
    sums,
)
from fla_edu.ops.channel.hopper.kept import Chunks, expect_squares, kept_square
from fla_edu.ops.channel.hopper.raw import raw_gradient
from fla_edu.ops.channel.hopper.rows import deliver_gradient, dot_rows, normalise
from fla_edu.ops.channel.hopper.shapes import (
    SQUARE,
    TILE,
    WIDTH,
    square_tile,
    wide_tile,
)
from fla_edu.ops.channel.hopper.spans import TOP, taken
from fla_edu.ops.channel.levels import is_reset
from fla_edu.ops.channel.records import Inputs, Options, Saved
from fla_edu.ops.channel.sides import Sides, by_the_callers_names, oriented
from fla_edu.ops.channel.tables import TO_END
from fla_edu.ops.common.activation import load_gate, load_gate_backward, new_dparameters
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.tiles import Buffer, Constant, View
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.engine.hopper.copies import (
    Owned,
    deliver,
    expect,
    fetch,
    keys_of,
    land,
    rows_of,
    start_of,
)
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    TOKENS,
    finish,
    in_lines,
    publish,
    send,
    signals,
    stage_of,
    start,
    tiles,
    transposed,
    vectors,
    wait_for,
)
from fla_edu.ops.engine.hopper.passes import Teams, call_for, scan, split_back
from fla_edu.ops.engine.hopper.schedule import schedule
from fla_edu.ops.engine.hopper.states import Ends, Kept, entering, expect_state, fetch_state, kept_index, leave, own
from fla_edu.ops.engine.split import Cuts
from fla_edu.runtime.gluon import Shared, async_load, barrier, gl, jit
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import replayed


class Outputs(NamedTuple):
    """Room for the gradients, by the kernels' names."""

    dq: View | None  # Oja's rule has no use for it
    dk: View
    dv: View
    dg: View
    dbeta: Buffer
    dparameters: Buffer
    WANTED: Constant  # or else the launch only summarises, and the rest are None


SUMMARY = Outputs(dq=None, dk=None, dv=None, dg=None, dbeta=None, dparameters=None, WANTED=constant(False))


@jit
def deliver_dbeta(
    x: Sides, out: Outputs, dv_v: Shared, guesses: Shared, owned: Owned, n: tl.tensor, T: tl.tensor
) -> None:
    """7. `dv . (v - guess)` is `beta * dbeta`."""
    batch, rows = owned.piece.batch, rows_of(owned, n, TOKENS)
    dbeta = (dv_v.load(TOKENS) + guesses.load(TOKENS)) / nonzero(load_gate(x.beta, batch, owned.head, rows))
    if x.beta.RAW:
        dbeta = load_gate_backward(x.beta, dbeta, batch, owned.head, rows, None)
    at = (batch.to(gl.int64) * T + rows.start + rows.t) * owned.H + owned.head
    gl.store(out.dbeta + at, dbeta.to(out.dbeta.dtype.element_ty), rows.t < rows.size)


@jit
def mover(
    x: Sides, kept: Chunks, out: Outputs, room: Room, gates: Gates, owned: Owned, T: tl.tensor, how: settings.How
) -> None:
    """In each turn it sees the last turn's chunk out, and brings this turn's."""
    states, dv_v = Kept(states=kept.states, units=None), vectors(1, CHUNK).index(0)
    for turn in tl.range(owned.chunks + 1, disable_licm=True):
        n = owned.chunks - 1 - turn
        if n >= 0:
            bring_gates(x, gates, owned, n, turn, 16)
            expect(keys_of(x.do, owned), owned, n, WIDTH)
            if out.WANTED:
                expect(keys_of(x.v, owned), owned, n, WIDTH)
                expect_state(states, kept_index(owned, n, 1), WIDTH)
        if turn > 0:
            wait_for(room.used, turn - 1)
            if out.dq is not None:
                deliver_gradient(room.do, x.q, out.dq, owned, n + 1, how.NORMALISE)
            if out.WANTED:
                deliver(room.v, keys_of(out.dv, owned), owned, n + 1)
        if n >= 0:
            expect(keys_of(x.k, owned), owned, n, WIDTH)
            expect(keys_of(x.q, owned), owned, n, WIDTH)
            fetch(room.do, keys_of(x.do, owned), owned, n, how.ALIGNED)
            if out.WANTED:
                fetch_state(room.stateT, states, kept_index(owned, n, 1))
        if out.dbeta is not None:
            if turn > 0:
                dot_rows(room.v, x.v, owned, n + 1, dv_v)
                deliver_dbeta(x, out, dv_v, room.guesses, owned, n + 1, T)
        if n >= 0:
            if out.WANTED:
                fetch(room.v, keys_of(x.v, owned), owned, n, how.ALIGNED)
            land()
            send(room.fetched, turn)
        if turn > 0:
            wait_for(room.done, turn - 1)
        if n >= 0:
            fetch(room.k, keys_of(x.k, owned), owned, n, how.ALIGNED)
            async_load(room.scores, kept_square(kept.scores, owned, n))
            if x.ERASES:
                async_load(room.inverse, kept_square(kept.inverses, owned, n))
            fetch(room.q, keys_of(x.q, owned), owned, n, how.ALIGNED)
            land()
            if how.NORMALISE:
                normalise(room.k)
                normalise(room.q)
            send(room.loaded, turn)
        if out.WANTED:
            if turn > 0:
                deliver_gradient(stage_of(gates.g, turn - 1), x.k, out.dk, owned, n + 1, how.NORMALISE)
        if n > 0:
            expect_gates(x, owned, n - 1)
            expect_squares(kept, owned, n - 1)


@jit
def pointers_to(x: View, owned: Owned, n: tl.tensor, t: tl.tensor, keys: tl.tensor) -> tl.tensor:
    head = keys_of(x, owned)
    return head.first + (start_of(owned, n) + (t & 6)) * head.stride + keys + (t & ~6) * head.stride


@jit
def gradients(
    x: Sides, out: Outputs, room: Room, gates: Gates, passing: tl.tensor, finest: tl.tensor, owned: Owned,
    turn: tl.tensor, scale: tl.tensor,
) -> None:
    """Steps 5, 7 and 8, once `scan_back` has found `u` and `dv`."""
    n = owned.chunks - 1 - turn
    g, rows = stage_of(gates.g, turn), rows_of(owned, n, gl.SliceLayout(0, TILE))
    of_the_scores(room, scale, x.ERASES)
    dqT, dk_guessT = as_readers(room, g, finest, scale, x.ERASES)

    # 8. `netT` is the paths that end at each token, less those that start there. A query's own token stays out.
    netT = columns(room.q) * dqT
    barrier()
    transposed(room.do).store((dqT + room.own.load(gl.SliceLayout(0, TILE))[None, :] * columns(room.k)).to(gl.bfloat16))
    not_last = (rows.t & ~6)[None, :] < (rows.size - 1 - (rows.t & 6))[None, :]  # its paths would only have to cancel
    if x.ERASES:  # `dkT` takes in `dk_guessT`, to free registers; `netT` loses it again with the rest of `dkT`
        guesses = columns(room.k) * dk_guessT
        netT += gl.where(not_last, 2.0, 1.0) * guesses
        room.guesses.store(gl.sum(guesses, 0))
    send(room.used, turn)

    # 5, 7. The key as a writer: into the leaving state, and for the chunk's own readers.
    to_end = sums(room, TO_END, g)
    dkT = start(room.dstate, transposed(room.u), TILE)
    to_end = gl.exp2(to_end)
    dkT = finish(dkT) * to_end
    crossing = passing + gl.sum(gl.where(not_last, columns(room.k) * dkT, 0.0), 1)
    dkT = as_a_writer(room, g, dkT + dk_guessT, finest, x.ERASES)
    netT -= gl.where(not_last, columns(room.k) * dkT, 0.0)
    dkT += room.own.load(gl.SliceLayout(0, TILE))[None, :] * columns(room.q)
    gT = transposed(g).load(TILE)
    barrier()
    transposed(g).store(dkT.to(gl.bfloat16).to(gl.float16, bitcast=True))
    send(room.done, turn)

    # 8. The paths that cross the chunk's end; then, going back, add those that end and drop those that start.
    room.dqk.store(taken(gl.full([CHUNK, CHUNK], 1.0, gl.bfloat16, SQUARE), TOP, True, SQUARE))
    publish()
    dgT = crossing[:, None] + precisely(netT, room.dqk, netT)
    t, keys = rows.t[None, :], gl.arange(0, WIDTH, gl.SliceLayout(1, TILE))
    inside = (t & ~6) < rows.size - (t & 6)
    if x.g.RAW:
        raw = gl.load(pointers_to(x.g.given, owned, n, t, keys[:, None]), inside, other=0.0)
        dgT = raw_gradient(x.g, raw, gT, dgT, inside, owned.head, keys, out.dparameters, kept_index(owned, n, 1))
    else:
        dgT = gl.where(is_reset(gT), 0.0, dgT)
    gl.store(pointers_to(out.dg, owned, n, t, keys[:, None]), dgT.to(out.dg.data.dtype.element_ty), inside)


@jit
def scanner(
    x: Sides, kept: Chunks, out: Outputs, room: Room, gates: Gates, ends: Ends, owned: Owned, scale: tl.tensor
) -> None:
    """The state's gradient is not transposed: the decayed queries and keys are then left operands."""
    dstate = entering(ends, owned, WIDTH, WIDTH, False)
    for turn in tl.range(owned.chunks, disable_licm=True):
        if out.WANTED:
            finest = gl.load(kept.finest + kept_index(owned, owned.chunks - 1 - turn, 1))
        dstate, passing = scan_back(room, gates, dstate, turn, scale, x.ERASES, out.WANTED)
        if out.WANTED:
            gradients(x, out, room, gates, passing, finest, owned, turn, scale)
        else:
            send(room.used, turn)
            send(room.done, turn)
    leave(ends, owned, dstate, WIDTH, WIDTH, False)


@jit(do_not_specialize=VARYING)
def channel_backward_kernel(
    x: Sides, ends: Ends, kept: Chunks, out: Outputs, scale: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, teams: Teams,
    how: settings.How,
) -> None:
    """Every gradient of a piece. The grid is (piece, head). Lessons 09 and 20."""
    owned, needed = own(1, ends, order, cu_seqlens, T, N, segments, length, H)
    if needed:
        room = Room(
            stateT=gl.allocate_shared_memory(gl.bfloat16, [WIDTH, WIDTH], in_lines(WIDTH)), v=wide_tile(),
            do=wide_tile(), fetched=signals(1), used=signals(1),
            q=wide_tile(), k=wide_tile(), scores=square_tile(gl.bfloat16), inverse=square_tile(gl.float16),
            guesses=vectors(1, CHUNK).index(0), loaded=signals(1), done=signals(1),
            dstate=tiles(1, WIDTH, WIDTH, gl.bfloat16).index(0), u=wide_tile(), span=square_tile(gl.float16),
            dqk=square_tile(gl.bfloat16), dkk=square_tile(gl.bfloat16), own=vectors(1, CHUNK).index(0),
        )
        gates = Gates(g=tiles(2, CHUNK, WIDTH, gl.float16), across=None, betas=vectors(2, CHUNK))
        gl.warp_specialize(
            [
                (mover, (x, kept, out, room, gates, owned, T, how)),
                (scanner, (x, kept, out, room, gates, ends, owned, scale)),
            ],
            [8],
            [teams.SCANNER],
        )


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call = call_for(x.k, x.v, x.cu_seqlens, mode.precision)
    (parts, how), plan, H = settings.given(call, x, options, upstream.do), schedule(call), call.H
    if options.mirrored:  # 1 to 4. The forward's scan again, with `do` for queries, and `dq` for an output
        dq, _, saved = forward_pass(
            call, plan, parts, how, options.scale, initial=oriented(x.initial, options), keeps=True, want_final=False,
            cuts=Cuts(carries=saved.carries, transitions=saved.transitions),
        )
    kept = Chunks(states=saved.states, scores=saved.scores, inverses=saved.inverses, finest=saved.finest)

    def run(programs: int, ends: Ends, out: Outputs = SUMMARY) -> None:
        launch(
            channel_backward_kernel, programs, call.device, parts, ends, kept, out, options.scale, plan.order,
            *call.pieces, H, settings.BACKWARD.teams, how, **settings.BACKWARD.options,
        )

    def rows(dtype: torch.dtype = torch.bfloat16) -> View:
        return call.view(call.per_token(dtype, H, WIDTH.value))

    dfinal = oriented(upstream.dfinal, options)
    carries = split_back(call, plan, run, dfinal=dfinal, transitions=saved.transitions)  # for a long sequence
    out = Outputs(
        dq=None if options.mirrored else rows(), dk=rows(), dv=rows(), dg=rows(x.g.dtype),
        dbeta=None if x.beta is None else call.per_token(x.beta.dtype, H),
        dparameters=new_dparameters(parts.g, call.chunks.slots, H, WIDTH.value), WANTED=constant(True),
    )
    dinitial = scan(
        call, plan, partial(run, out=out), initial=dfinal, carries=carries, want_final=x.initial is not None,
        reverse=True,
    )
    return by_the_callers_names(
        call, x, settings.left_to_the_host(options), dq=dq if out.dq is None else out.dq.data, dk=out.dk.data,
        dv=out.dv.data, dg=out.dg.data, dbeta=out.dbeta, dparameters=out.dparameters, dinitial=dinitial,
    )
