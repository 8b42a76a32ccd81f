"""The backward pass as one kernel, from the last chunk to the first. The numbered steps are those of `naive.py`.

    mover    | g, S, v, do 0 | q, k 0 | g 1 |    | dq, dv 0; S, v, do 1 | q, k 1 | dk, dbeta 0; g 2 |
                             \\ fetched \\ loaded / used                  / done
    scanner                  | scan 0, u 0 | dq 0 |         dk 0         | dg 0 | scan 1, u 1 | dq 1 | ...

The forward kept the state before each chunk, its gates, its scores and its inverse, so there is no solver. Shared
memory has room for one chunk, and for the next one's gates. The scanner does all that needs `S`, `dv` and `do` first,
and the next ones arrive while it finds `dk`.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fla_edu.ops.channel.hopper import settings
from fla_edu.ops.channel.hopper.dbeta import OF_THE_GUESSES, deliver_dbeta, empty_parts, leave_parts
from fla_edu.ops.channel.hopper.forward import forward_pass
from fla_edu.ops.channel.hopper.gates import Gates, bring_betas, expect_gates, roots_of
from fla_edu.ops.channel.hopper.gradients import (
    TileUnits,
    Workroom,
    as_a_writer,
    as_readers,
    columns,
    of_the_scores,
    precisely,
    scan_back,
    to_end_of,
)
from fla_edu.ops.channel.hopper.kept import KeptChunks, expect_tile, kept_tile, kept_units
from fla_edu.ops.channel.hopper.raw import raw_gradient
from fla_edu.ops.channel.hopper.rows import deliver_times, normalise, through_the_norm
from fla_edu.ops.channel.hopper.shapes import SQUARE, TILE, WIDTH, square_tile, wide_tile
from fla_edu.ops.channel.hopper.spans import TOP, span, taken
from fla_edu.ops.channel.levels import is_reset
from fla_edu.ops.channel.records import Inputs, Options, Saved
from fla_edu.ops.channel.sides import Sides, by_the_callers_names, oriented
from fla_edu.ops.channel.tables import TO_END
from fla_edu.ops.common.activation import new_dparameters
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.tiles import Buffer, Constant, View
from fla_edu.ops.engine.hopper.copies import Owned, deliver, expect, fetch, keys_of, land, rows_of, start_of
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    in_lines,
    noted,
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
from fla_edu.ops.engine.hopper.states import Ends, entering, expect_state, fetch_state, kept_index, leave, own
from fla_edu.ops.engine.split import Cuts
from fla_edu.runtime.descriptors import crowded
from fla_edu.runtime.gluon import async_load, barrier, gl, jit
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import replayed


class Outputs(NamedTuple):
    """Room for the gradients, by the kernels' names."""

    dq: Any  # these four are each a `View`. Oja's rule has no use for the first
    dk: Any
    dv: Any
    dg: Any
    dbeta: Buffer
    parts: Buffer  # of `dbeta`
    dparameters: Buffer
    WANTED: Constant  # or else the launch only summarises, and the rest are None


SUMMARY = Outputs(dq=None, dk=None, dv=None, dg=None, dbeta=None, parts=None, dparameters=None, WANTED=constant(False))


@jit
def expect_values(x: Sides, kept: KeptChunks, owned: Owned, n: tl.tensor, GRADIENTS: gl.constexpr) -> None:
    """The programs fill the L2 cache about once in a turn, so nothing is asked for a whole turn ahead."""
    expect(keys_of(x.do, owned), owned, n, WIDTH)
    if GRADIENTS:
        expect(keys_of(x.v, owned), owned, n, WIDTH)
        expect_state(kept.states, kept_index(owned, n, 1), WIDTH)


@jit
def expect_keys(x: Sides, kept: KeptChunks, owned: Owned, n: tl.tensor) -> None:
    expect(keys_of(x.k, owned), owned, n, WIDTH)
    expect(keys_of(x.q, owned), owned, n, WIDTH)
    expect_tile(kept.scores, owned, n, CHUNK)
    expect_tile(kept.inverses, owned, n, CHUNK)


@jit
def mover(
    x: Sides, kept: KeptChunks, out: Outputs, room: Workroom, gates: Gates, owned: Owned, T: tl.tensor,
    how: settings.How,
) -> None:
    """In each turn it sees the last turn's chunk out, and brings this turn's."""
    for turn in tl.range(owned.chunks + 1, disable_licm=True):
        n = owned.chunks - 1 - turn
        if n >= 0:
            async_load(stage_of(gates.g, turn), kept_tile(kept.gates, owned, n, WIDTH))
            expect_values(x, kept, owned, n, out.WANTED)
            if not out.WANTED:  # such a turn is short
                expect_keys(x, kept, owned, n)
            bring_betas(x, gates, owned, n, turn)
        if turn > 0:
            wait_for(room.used, turn - 1)
            if out.dq is not None:
                deliver(room.do, keys_of(out.dq, owned), owned, n + 1)
            if out.WANTED:
                if gates.roots is not None:
                    unit = noted(room.dv_unit, turn - 1)
                    deliver_times(room.v, unit, stage_of(gates.roots, turn - 1), out.dv, owned, n + 1)
                else:
                    deliver(room.v, keys_of(out.dv, owned), owned, n + 1)
                if x.g.RAW:
                    expect_gates(x, owned, n + 1)
        if n >= 0:
            fetch(room.do, keys_of(x.do, owned), owned, n, how.ALIGNED)
            if out.WANTED:
                fetch(room.v, keys_of(x.v, owned), owned, n, how.ALIGNED)
                fetch_state(room.stateT, kept.states, kept_index(owned, n, 1))
                expect_keys(x, kept, owned, n)
            land()
            send(room.fetched, turn)
        if turn > 0:
            wait_for(room.done, turn - 1)
        if n >= 0:
            fetch(room.k, keys_of(x.k, owned), owned, n, how.ALIGNED)
            fetch(room.q, keys_of(x.q, owned), owned, n, how.ALIGNED)
            async_load(room.scores, kept_tile(kept.scores, owned, n, CHUNK))
            async_load(room.inverse, kept_tile(kept.inverses, owned, n, CHUNK))
            land()
            if how.NORMALISE:
                normalise(room.k, 32)
                normalise(room.q, 32)
            send(room.loaded, turn)

        # What nobody waits for.
        if out.WANTED and turn > 0:
            if how.NORMALISE:
                expect(keys_of(x.q, owned), owned, n + 1, WIDTH)
                expect(keys_of(x.k, owned), owned, n + 1, WIDTH)
            deliver(stage_of(gates.g, turn - 1), keys_of(out.dk, owned), owned, n + 1, 16)
            if how.NORMALISE:
                through_the_norm(x.q, out.dq, owned, n + 1)
                through_the_norm(x.k, out.dk, owned, n + 1)
            if x.ERASES:
                deliver_dbeta(x, out.parts, gates, out.dbeta, owned, turn - 1, T)


@jit
def as_bits(x: tl.tensor, DTYPE: gl.constexpr) -> tl.tensor:
    """A float32 tile as one of 16 bits and twice the width, for a place that has that dtype."""
    bits = x.to(gl.uint32, bitcast=True)
    return gl.join(bits.to(gl.uint16), (bits >> 16).to(gl.uint16)).reshape([WIDTH, WIDTH]).to(DTYPE, bitcast=True)


@jit
def from_bits(x: tl.tensor) -> tl.tensor:
    low, high = gl.split(x.to(gl.uint16, bitcast=True).reshape([WIDTH, CHUNK, 2]))
    return gl.convert_layout((low.to(gl.uint32) | high.to(gl.uint32) << 16).to(gl.float32, bitcast=True), TILE)


@jit
def pointers_to(x: View, owned: Owned, n: tl.tensor, t: tl.tensor, keys: tl.tensor) -> tl.tensor:
    head = keys_of(x, owned)
    return head.first + (start_of(owned, n) + (t & 6)) * head.stride + keys + (t & ~6) * head.stride


@jit
def gradients(
    x: Sides, out: Outputs, room: Workroom, gates: Gates, passing: tl.tensor, finest: tl.tensor, units: TileUnits,
    owned: Owned, turn: tl.tensor, scale: tl.tensor,
) -> None:
    """Steps 5, 7 and 8, once `scan_back` has found `u` and `dv`."""
    DTYPE: gl.constexpr = room.k.dtype
    n = owned.chunks - 1 - turn
    g, rows = stage_of(gates.g, turn), rows_of(owned, n, gl.SliceLayout(0, TILE))
    pairs_unit = of_the_scores(room, units, scale, x.ERASES)
    dqT, dk_guessT = as_readers(room, g, finest, units, pairs_unit, scale, x.ERASES)

    # 8. `netT` is the paths that end at each token, less those that start there. A query's own token stays out.
    netT = columns(room.q) * dqT
    barrier()
    transposed(room.do).store((dqT + room.own.load(gl.SliceLayout(0, TILE))[None, :] * columns(room.k)).to(DTYPE))
    not_last = (rows.t & ~6)[None, :] < (rows.size - 1 - (rows.t & 6))[None, :]  # its paths would only have to cancel
    if x.ERASES:  # `dkT` takes in `dk_guessT`, to free registers; `netT` loses it again with the rest of `dkT`
        dk_guessT *= roots_of(gates, turn)
        guesses = columns(room.k) * dk_guessT
        netT += gl.where(not_last, 2.0, 1.0) * guesses
        leave_parts(out.parts, turn, OF_THE_GUESSES, guesses, 1.0)
    send(room.used, turn)

    # 5, 7. The key as a writer: into the leaving state, and for the chunk's own readers.
    dkT = start(room.dstate, transposed(room.u), TILE)
    to_end = to_end_of(room, g) * (units.dstate * units.u)
    dkT = finish(dkT) * to_end
    crossing = passing + gl.sum(gl.where(not_last, columns(room.k) * dkT, 0.0), 1)
    parked = as_bits(netT, DTYPE)  # the loop has no registers for it
    barrier()
    room.dstate.store(parked)
    dkT = as_a_writer(room, gates, turn, dkT + dk_guessT, finest, pairs_unit, x.ERASES)
    netT = from_bits(room.dstate.load(parked.type.layout)) - gl.where(not_last, columns(room.k) * dkT, 0.0)
    dkT += room.own.load(gl.SliceLayout(0, TILE))[None, :] * columns(room.q)
    gT = transposed(g).load(TILE)
    barrier()
    transposed(g).store(dkT.to(DTYPE).to(gl.float16, bitcast=True))
    send(room.done, turn)

    # 8. The paths that cross the chunk's end; then, going back, add those that end and drop those that start.
    room.dqk.store(taken(gl.full([CHUNK, CHUNK], 1.0, DTYPE, SQUARE), TOP, True, SQUARE))
    publish()
    dgT = crossing[:, None] + precisely(netT, room.dqk, 1.0, netT)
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
    x: Sides, kept: KeptChunks, out: Outputs, room: Workroom, gates: Gates, ends: Ends, owned: Owned, scale: tl.tensor
) -> None:
    """The state's gradient is not transposed: the decayed queries and keys are then left operands."""
    room.to_end.store(span(TO_END, SQUARE))
    publish()
    dstate = entering(ends, owned, WIDTH, WIDTH, False)
    for turn in tl.range(owned.chunks, disable_licm=True):
        n = owned.chunks - 1 - turn
        finest = gl.load(kept.finest + kept_index(owned, n, 1))
        state_unit, scores_unit = kept_units(kept, owned, n)
        dstate, passing, units = scan_back(
            room, gates, dstate, turn, state_unit, scores_unit, out.parts, scale, x.ERASES, out.WANTED
        )
        if out.WANTED:
            gradients(x, out, room, gates, passing, finest, units, owned, turn, scale)
        else:
            send(room.used, turn)
            send(room.done, turn)
    leave(ends, owned, dstate, WIDTH, WIDTH, False)


@crowded
@jit(do_not_specialize=VARYING)
def channel_backward_kernel(
    x: Sides, ends: Ends, kept: KeptChunks, out: Outputs, scale: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, H: tl.tensor, teams: Teams,
    how: settings.How,
) -> None:
    """Every gradient of a piece. The grid is (piece, head). Lessons 09 and 20."""
    owned, needed = own(1, ends, order, cu_seqlens, T, N, segments, length, H)
    DTYPE: gl.constexpr = x.k.data.dtype.element_ty
    if needed:
        room = Workroom(
            stateT=gl.allocate_shared_memory(DTYPE, [WIDTH, WIDTH], in_lines(WIDTH)), v=wide_tile(DTYPE),
            do=wide_tile(DTYPE), fetched=signals(1), dv_unit=vectors(1, 1), used=signals(1),
            q=wide_tile(DTYPE), k=wide_tile(DTYPE), scores=square_tile(DTYPE),
            inverse=square_tile(kept.inverses.dtype.element_ty), loaded=signals(1), done=signals(1),
            dstate=tiles(1, WIDTH, WIDTH, DTYPE).index(0), u=wide_tile(DTYPE), to_end=square_tile(gl.float16),
            span=square_tile(gl.float16), dqk=square_tile(DTYPE), dkk=square_tile(DTYPE),
            own=vectors(1, CHUNK).index(0), maxima=vectors(1, WIDTH).index(0),
        )
        gates = Gates(
            g=tiles(2, CHUNK, WIDTH, gl.float16), betas=vectors(2, CHUNK),
            roots=vectors(2, CHUNK) if x.ERASES and DTYPE == gl.float16 else None, across=None, finest=None,
        )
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
    kept = KeptChunks(**{name: getattr(saved, name) for name in KeptChunks._fields})

    def run(programs: int, ends: Ends, out: Outputs = SUMMARY) -> None:
        launch(
            channel_backward_kernel, programs, call.device, parts, ends, kept, out, options.scale, plan.order,
            *call.pieces, H, settings.BACKWARD.teams, how, **settings.BACKWARD.options,
        )

    def rows(dtype: torch.dtype = x.v.dtype) -> View:
        return call.view(call.per_token(dtype, H, WIDTH.value))

    dfinal = oriented(upstream.dfinal, options)
    carries = split_back(call, plan, run, dfinal=dfinal, transitions=saved.transitions)  # for a long sequence
    out = Outputs(
        dq=None if options.mirrored else rows(), dk=rows(), dv=rows(), dg=rows(x.g.dtype),
        dbeta=None if x.beta is None else call.per_token(x.beta.dtype, H),
        parts=None if x.beta is None else empty_parts(call, plan.pieces * H),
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
