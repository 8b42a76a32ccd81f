"""The forward pass in Triton. The steps are those of `delta/forward.py`, and ' marks the decay up to the token before.

    1. from_start, to_end, across, mask        the decays
    2. X = (I + A)^-1                          for A = mask' * beta p k^T, below the diagonal
    3. u = X beta (v - from_start' p S)        the updates
    4. o = scale (from_start q S + (mask * q k^T) u)          S <- across S + (to_end k)^T u
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import find_chunk, launch_over_chunks, load_tile
from fla_edu.ops.common.gates import decay_mask, in_base_two, power, weights
from fla_edu.ops.common.l2norm import normalised
from fla_edu.ops.common.pieces import VARYING, Piece
from fla_edu.ops.common.tiles import Head, Rows, View, fetch_tokens, head_of, load_rows, load_tokens, store_rows
from fla_edu.ops.common.workarounds import plus
from fla_edu.ops.common.wy import invert, solve
from fla_edu.ops.delta.forward import OF_THE_OUTPUT, OF_THE_UPDATE, Prepared, load_weights, weights_at
from fla_edu.ops.delta.records import Saved
from fla_edu.ops.dplr.comba.records import Inputs, Options
from fla_edu.ops.dplr.comba.settings import call_for
from fla_edu.ops.dplr.comba.units import OF_THE_STATE, OF_THE_TOKEN, in_units
from fla_edu.ops.dplr.units import product
from fla_edu.ops.engine.call import Call, Plan, working_dtype
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import Cuts, empty_cuts, split
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, replayed


class LoopInputs(NamedTuple):
    """What the two loops read: their `job.inputs`."""

    q: View
    k: View
    p: View
    v: View  # in reverse, do
    prepared: Prepared
    units: View | None = None  # room for those of what a scan stores


def loop_inputs(call: Call, x: Inputs, options: Options, prepared: Prepared) -> LoopInputs:
    """Under the L2 norm, `q`, `k` and `p` are normalised copies."""
    q, k, p = (call.view(normalised(keys, keys.dtype) if options.normalise else keys) for keys in (x.q, x.k, x.p))
    return LoopInputs(q=q, k=k, p=p, v=call.view(x.v), prepared=prepared)


@triton.jit(do_not_specialize=VARYING)
def comba_prepare_kernel(
    x: LoopInputs, g: View, betas: View, scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """`X = (I + A)^-1`, and the rest of `Prepared`. The grid is (chunk, head), and a program owns one. Lesson 21."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    if at.rows.size > 0:
        t, index, prepared = at.rows.t, at.number, x.prepared
        beta = load_tokens(betas, at.batch, at.head, at.rows)

        # 1. Decays.
        gates = in_base_two(fetch_tokens(g, at.batch, at.head, at.rows), plan.PRECISION)
        G, G_last = tl.cumsum(gates, 0), tl.sum(gates, 0)
        G_before = G - gates
        from_start, to_end = weights(G, G_last, scale, False)

        # 2, 4. The products of both readers with the keys.
        qk, pk = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        for first in range(0, plan.K, plan.BK):
            keys = first + tl.arange(0, plan.BK)
            q, p = load_tile(x.q, at, keys, plan.K), load_tile(x.p, at, keys, plan.K)  # [CHUNK, BK]
            kT = tl.trans(load_tile(x.k, at, keys, plan.K))
            qk, pk = tl.dot(q, kT, qk, input_precision=plan.PRECISION), tl.dot(p, kT, pk, input_precision="tf32x3")

        # 3, 4. The weights and the scores.
        tl.store(weights_at(prepared, index, OF_THE_UPDATE, plan), tl.join(beta, power(G_before)))
        tl.store(weights_at(prepared, index, OF_THE_OUTPUT, plan), tl.join(from_start, to_end))
        tl.store(prepared.across + index, power(G_last))
        scores = qk * decay_mask(G, t, scale, False)
        tl.store(square(prepared.scores, index, plan), scores.to(prepared.scores.dtype.element_ty))

        # 2. The inverse.
        A = tl.where(t[:, None] > t[None, :], beta[:, None] * pk * power(G_before[:, None] - G[None, :]), 0.0)
        tl.store(square(prepared.inverses, index, plan), invert(A, prepared.inverses.dtype.element_ty))


@triton.jit
def load_keys(x: Head, rows: Rows, prepared: Prepared, plan: Plan) -> tl.tensor:
    """In the dtype of the scores. But float16 has the digits of TF32, and `units.product` sees to its range."""
    tile = load_rows(x, rows, tl.arange(0, plan.BK), plan.K)
    return tile if tile.dtype == tl.float16 and plan.PRECISION == "tf32" else tile.to(prepared.scores.dtype.element_ty)


@triton.jit
def forward_loop(
    job: Job, stateT: tl.tensor, piece: Piece, head: tl.tensor, values: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    H: tl.tensor, plan: Plan,
) -> tl.tensor:
    """Carry the rows `values` of `stateT` through a piece."""
    prepared = job.inputs.prepared
    first, last = chunks_of(piece, plan)
    for n in range(first, last):
        rows, index = chunk_rows(piece, n, plan), (first_slot(piece, cu_seqlens, T, plan.CHUNK) + n) * H + head
        p = load_keys(head_of(job.inputs.p, piece.batch, head), rows, prepared, plan)  # [CHUNK, BK]
        k = load_keys(head_of(job.inputs.k, piece.batch, head), rows, prepared, plan)
        vT = tl.trans(load_rows(head_of(job.inputs.v, piece.batch, head), rows, values, plan.V))  # [BV, CHUNK]
        inverse = tl.load(square(prepared.inverses, index, plan))
        across = tl.load(prepared.across + index)
        kept = in_units(stateT, job.inputs.units, piece, head, rows, OF_THE_STATE)
        keep(job, kept, piece, rows, head, values, cu_seqlens, T, H, plan)

        # 3. The updates.
        guessT = product(stateT, tl.trans(p), None, plan.PRECISION)
        beta, guessing = load_weights(prepared, index, OF_THE_UPDATE, plan)
        uT = solve(beta * plus(vT, -guessing * guessT), tl.trans(inverse))
        if job.u is not None:
            u = tl.trans(in_units(uT, job.inputs.units, piece, head, rows, OF_THE_TOKEN))
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, u)

        # 4. Read the state and attend inside the chunk; decay the state and write the chunk into it.
        reading, writing = load_weights(prepared, index, OF_THE_OUTPUT, plan)
        if job.o is not None:
            q = load_keys(head_of(job.inputs.q, piece.batch, head), rows, prepared, plan)
            scoresT = tl.trans(tl.load(square(prepared.scores, index, plan)))
            oT = product(uT, scoresT, reading * product(stateT, tl.trans(q), None, plan.PRECISION), plan.PRECISION)
            store_rows(head_of(job.o, piece.batch, head), rows, values, plan.V, tl.trans(oT))
        stateT = product(writing * uT, k, across * stateT, plan.PRECISION)
    return stateT


def empty_prepared(call: Call) -> Prepared:
    C, chunks = call.settings.chunk, call.chunks.slots * call.H
    return Prepared(
        inverses=call.to_save(chunks * C * C, call.inverse_dtype),
        scores=call.to_save(chunks * C * C, working_dtype(call.like.dtype, call.K)),
        weights=call.to_save(chunks * C * 4),
        across=call.to_save(chunks),
        norms=None,
    )


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, initial = call_for(x, mode.precision), contiguous(x.initial)
    inputs = loop_inputs(call, x, options, empty_prepared(call))
    gates = call.view(x.g), call.view(x.beta)
    launch_over_chunks(call, comba_prepare_kernel, call.settings.prepare, 1, inputs, *gates, options.scale)  # 1, 2
    cuts = split(call, forward_loop, inputs, initial=initial)  # where each piece of a long sequence starts from
    found = scan(  # steps 3 and 4
        call, forward_loop, inputs, initial=initial, carries=cuts.carries, o_dtype=x.v.dtype,
        want_final=options.want_final,
    )
    return Results(o=found.o, final=found.final, saved=_saved(cuts, inputs.prepared))


def _saved(cuts: Cuts, prepared: Prepared) -> Saved:
    return Saved(**cuts._asdict(), **prepared._asdict())


def empty_saved(x: Inputs, mode: Mode) -> Saved:
    call = call_for(x, mode.precision)
    return _saved(empty_cuts(call), empty_prepared(call))
