"""The backward pass in Triton. The numbered steps are those of `naive.py`; `backward` at the end is the outline.

Oja's backward is KDA's, with the parts exchanged as `sides.py` says. Its first scan then also has an output: `dq`.
"""


import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import decayed
from fla_edu.ops.channel.forward import LoopInputs, forward_loop, prepare
from fla_edu.ops.channel.gradients import Known, gradients
from fla_edu.ops.channel.records import Inputs, Options, Saved
from fla_edu.ops.channel.settings import call_for
from fla_edu.ops.channel.sides import by_the_callers_names, oriented, sides
from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.products import dot, product
from fla_edu.ops.common.tiles import (
    head_of,
    load_rows,
    store_rows,
)
from fla_edu.ops.common.wy import solve
from fla_edu.ops.engine.call import Plan
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import split_back
from fla_edu.runtime.launch import constant
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import replayed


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
        keep(job, dstateT, piece, rows, head, values, cu_seqlens, T, H, plan)

        # 5. The updates reach the loss through the leaving state and the outputs; the queries read the entering state.
        writers = tl.load(decayed(prepared.writers, index, keys, plan.BK, plan))  # [CHUNK, BK]
        scores = tl.load(square(prepared.scores, index, plan))
        dvT = dot(doT, scores, product(dstateT, tl.trans(writers), None, plan.PRECISION), plan.PRECISION)
        across = tl.load(prepared.across + index * plan.BK + keys)[None, :]
        readers = tl.load(decayed(prepared.readers, index, keys, plan.BK, plan))
        dstateT = dot(doT, readers, across * dstateT, plan.PRECISION)

        # 6, 7. Back through the inverse; the keys read the entering state too.
        if job.inputs.prepared.inverses is not None:
            beta = tl.load(prepared.betas + index * plan.CHUNK + rows.t)[None, :]
            dvT = beta * solve(dvT, tl.load(square(prepared.inverses, index, plan)))
            guessers = tl.load(decayed(prepared.guessers, index, keys, plan.BK, plan))
            dstateT = product(dvT, guessers, dstateT, plan.PRECISION)
        if job.u is not None:
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, tl.trans(dvT))
    return dstateT


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call, erases = call_for(x, options, mode.precision), x.beta is not None
    parts = sides(call, x, options, do=upstream.do)

    # 1. Prepare again, but for the inverses.
    prepared = prepare(call, parts, options.scale, inverses=saved.inverses, for_backward=True)

    # 3, 4. The forward's scan again, for `u` and for `S` before each chunk.
    again = scan(
        call, forward_loop, LoopInputs(v=parts.v, prepared=prepared), initial=oriented(x.initial, options),
        carries=saved.carries, o_dtype=call.working_dtype if options.mirrored else None, want_u=erases,
        want_states=True,
    )

    # 5, 6. The scan in reverse, for `dv` and for `dS` after each chunk.
    inputs, dfinal = LoopInputs(v=parts.do, prepared=prepared), oriented(upstream.dfinal, options)
    back = scan(
        call, reverse_loop, inputs, initial=dfinal, reverse=True, want_u=True, want_states=True,
        carries=split_back(call, reverse_loop, inputs, dfinal=dfinal, transitions=saved.transitions),
        want_final=x.initial is not None,
    )

    # 7, 8. The other gradients.
    known = Known(
        finest=prepared.finest, u=call.view(again.u) if erases else parts.v, states=again.states, dv=call.view(back.u),
        dstates=back.states, gates=prepared.gates, across=prepared.across, WIDTH=constant(call.settings.scan.BK),
    )
    del inputs, prepared, dfinal  # the gradients take their memory
    found = gradients(call, parts, known, options.scale, want_dq=not options.mirrored)
    return by_the_callers_names(
        call, x, options, dq=again.o if options.mirrored else found.dq, dk=found.dk, dv=back.u, dg=found.dg,
        dbeta=found.dbeta, dparameters=found.dparameters, dinitial=back.final,
    )
