"""The backward pass in Triton. The numbered steps are those of `naive.py`; `backward` at the end is the outline."""

import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import decayed
from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.products import dot
from fla_edu.ops.common.tiles import head_of, load_rows, store_rows
from fla_edu.ops.common.wy import solve
from fla_edu.ops.dplr.forward import LoopInputs, forward_loop
from fla_edu.ops.dplr.gradients import Known, gradients
from fla_edu.ops.dplr.prepare import prepare
from fla_edu.ops.dplr.records import Inputs, Options, Saved
from fla_edu.ops.dplr.settings import call_for
from fla_edu.ops.dplr.tokens import tokens
from fla_edu.ops.dplr.units import OF_B, OF_DSTATE, OF_DU, OF_GUESSERS, OF_K, OF_READERS, in_units, product, unit_at
from fla_edu.ops.engine.call import Plan
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.gather import gather
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import split_back
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import contiguous, replayed


@triton.jit
def reverse_loop(
    job: Job, dstateT: tl.tensor, piece: Piece, head: tl.tensor, values: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, H: tl.tensor, plan: Plan,
) -> tl.tensor:
    """Carry the rows `values` of `dstateT`, the transposed gradient of the state, back through a piece."""
    keys, prepared = tl.arange(0, plan.BK), job.inputs.prepared
    first, last = chunks_of(piece, plan)
    for done in range(last - first):
        n = last - 1 - done
        rows, index = chunk_rows(piece, n, plan), (first_slot(piece, cu_seqlens, T, plan.CHUNK) + n) * H + head
        doT = tl.trans(load_rows(head_of(job.inputs.v, piece.batch, head), rows, values, plan.V))  # [BV, CHUNK]
        keep(job, in_units(dstateT, job, index, OF_DSTATE), piece, rows, head, values, cu_seqlens, T, H, plan)

        # 5, 6. A `u` reaches the loss through the leaving state and the outputs, and through the later ones.
        b_writers = tl.load(decayed(prepared.b_writers, index, keys, plan.BK, plan))  # [CHUNK, BK]
        duT = dot(doT, tl.load(square(prepared.qb, index, plan)), None, plan.PRECISION)
        duT = product(dstateT, tl.trans(b_writers), duT, plan.PRECISION, unit_at(prepared.units, index, OF_B))
        duT = solve(duT, tl.load(square(prepared.inverses, index, plan)))

        # 5, 7. A value does so in the same three ways; and both readers read the entering state.
        if job.o is not None:
            k_writers = tl.load(decayed(prepared.k_writers, index, keys, plan.BK, plan))
            dvT = product(dstateT, tl.trans(k_writers), None, plan.PRECISION, unit_at(prepared.units, index, OF_K))
            dvT = dot(doT, tl.load(square(prepared.qk, index, plan)), dvT, plan.PRECISION)
            dvT = product(duT, tl.load(square(prepared.ak, index, plan)), dvT, plan.PRECISION)
            store_rows(head_of(job.o, piece.batch, head), rows, values, plan.V, tl.trans(dvT))
            du = tl.trans(in_units(duT, job, index, OF_DU))
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, du)
        dstateT *= tl.load(prepared.across + index * plan.BK + keys)[None, :]
        readers = tl.load(decayed(prepared.readers, index, keys, plan.BK, plan))
        dstateT = product(doT, readers, dstateT, plan.PRECISION, unit_at(prepared.units, index, OF_READERS))
        guessers = tl.load(decayed(prepared.guessers, index, keys, plan.BK, plan))
        dstateT = product(duT, guessers, dstateT, plan.PRECISION, unit_at(prepared.units, index, OF_GUESSERS))
    return dstateT


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode, unfinished: bool) -> Inputs:
    """`unfinished` says that the caller has more of the chain rule to do: see `gradients`."""
    call = call_for(x, mode.precision)
    parts, do, dfinal = tokens(call, x), call.view(upstream.do), contiguous(upstream.dfinal)

    # 1. Prepare again, but for the inverses.
    prepared = prepare(call, parts, options.scale, inverses=saved.inverses, for_backward=True)

    # 3, 4. The forward's scan again, for `u` and for `S` before each chunk.
    again = scan(
        call, forward_loop, LoopInputs(v=parts.v, prepared=prepared), initial=contiguous(x.initial),
        carries=saved.carries, want_u=True, want_states=True,
    )

    # 5 to 7. The scan in reverse, for `dS` after each chunk. Its `u` is `du`, and its output is `dv`.
    inputs = LoopInputs(v=do, prepared=prepared)
    back = scan(
        call, reverse_loop, inputs, initial=dfinal, reverse=True, o_dtype=x.v.dtype, want_u=True, want_states=True,
        carries=split_back(call, reverse_loop, inputs, dfinal=dfinal, transitions=saved.transitions),
        want_final=x.initial is not None,
    )

    # 7, 8. The gradients on the keys' side. Then add up shared heads.
    known = Known(
        do=do, u=call.view(again.u), du=call.view(back.u), states=again.states, dstates=back.states,
        units=prepared.units, gates=prepared.gates, across=prepared.across, finest=prepared.finest, WIDTH=parts.WIDTH,
    )
    del inputs, prepared  # the gradients take their memory
    dq, dk, da, db, dg = gradients(call, parts, known, options.scale, unfinished)
    if not unfinished:
        dq, dk = gather(call, x.q, dq), gather(call, x.k, dk)
    return Inputs(q=dq, k=dk, v=back.o, a=da, b=db, g=dg, initial=back.final, cu_seqlens=None)
