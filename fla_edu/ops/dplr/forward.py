"""The forward pass in Triton, for one chunk at a time. The numbered steps are those of `naive.py`.

    1. readers = scale from_start * q      guessers = from_start' * a      writers = to_end * k, and to_end * b
       and the scores of each reader with each writer: qk, qb, ak, ab      (' marks the token before)
    2. X = (I - ab)^-1
    3. u = X (guessers S + ak v)
    4. o = readers S + qk v + qb u         S <- across S + k_writers^T v + b_writers^T u

Steps 1 and 2 need no state: `prepare.py` does them for all chunks at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.chunks import decayed
from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.products import dot
from fla_edu.ops.common.tiles import View, head_of, load_rows, store_rows
from fla_edu.ops.common.wy import solve
from fla_edu.ops.dplr.prepare import Prepared, prepare
from fla_edu.ops.dplr.records import Inputs, Options, Saved
from fla_edu.ops.dplr.settings import call_for
from fla_edu.ops.dplr.tokens import tokens
from fla_edu.ops.dplr.units import OF_B, OF_GUESSERS, OF_K, OF_READERS, OF_STATE, OF_U, in_units, product, unit_at
from fla_edu.ops.engine.call import Call, Plan
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import empty_cuts, split
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, replayed


class LoopInputs(NamedTuple):
    """What the two loops read: their `job.inputs`."""

    v: View  # in reverse, do
    prepared: Prepared


@triton.jit
def forward_loop(
    job: Job, stateT: tl.tensor, piece: Piece, head: tl.tensor, values: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, H: tl.tensor, plan: Plan,
) -> tl.tensor:
    """Carry the rows `values` of `stateT` through a piece. Only float16 tiles have units: see `units.py`."""
    keys, prepared = tl.arange(0, plan.BK), job.inputs.prepared
    first, last = chunks_of(piece, plan)
    for n in range(first, last):
        rows, index = chunk_rows(piece, n, plan), (first_slot(piece, cu_seqlens, T, plan.CHUNK) + n) * H + head
        vT = tl.trans(load_rows(head_of(job.inputs.v, piece.batch, head), rows, values, plan.V))  # [BV, CHUNK]
        keep(job, in_units(stateT, job, index, OF_STATE), piece, rows, head, values, cu_seqlens, T, H, plan)

        # 3. What each `a` reads.
        guessersT = tl.trans(tl.load(decayed(prepared.guessers, index, keys, plan.BK, plan)))  # [BK, CHUNK]
        aloneT = dot(vT, tl.trans(tl.load(square(prepared.ak, index, plan))), None, plan.PRECISION)
        aloneT = product(stateT, guessersT, aloneT, plan.PRECISION, unit_at(prepared.units, index, OF_GUESSERS))
        uT = solve(aloneT, tl.trans(tl.load(square(prepared.inverses, index, plan))))
        if job.u is not None:
            u = tl.trans(in_units(uT, job, index, OF_U))
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, u)

        # 4. Read the state and attend inside the chunk; decay the state and write the chunk into it.
        if job.o is not None:
            readers = tl.load(decayed(prepared.readers, index, keys, plan.BK, plan))
            oT = product(stateT, tl.trans(readers), None, plan.PRECISION, unit_at(prepared.units, index, OF_READERS))
            oT = dot(vT, tl.trans(tl.load(square(prepared.qk, index, plan))), oT, plan.PRECISION)
            oT = product(uT, tl.trans(tl.load(square(prepared.qb, index, plan))), oT, plan.PRECISION)
            store_rows(head_of(job.o, piece.batch, head), rows, values, plan.V, tl.trans(oT))
        stateT *= tl.load(prepared.across + index * plan.BK + keys)[None, :]
        k_writers = tl.load(decayed(prepared.k_writers, index, keys, plan.BK, plan))
        stateT = product(vT, k_writers, stateT, plan.PRECISION, unit_at(prepared.units, index, OF_K))
        b_writers = tl.load(decayed(prepared.b_writers, index, keys, plan.BK, plan))
        stateT = product(uT, b_writers, stateT, plan.PRECISION, unit_at(prepared.units, index, OF_B))
    return stateT


def empty_inverses(call: Call) -> Tensor:
    return call.to_save(call.chunks.slots * call.H * call.settings.chunk**2, call.inverse_dtype)


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, initial = call_for(x, mode.precision), contiguous(x.initial)
    parts = tokens(call, x)
    prepared = prepare(call, parts, options.scale, inverses=empty_inverses(call), for_backward=False)  # steps 1, 2
    inputs = LoopInputs(v=parts.v, prepared=prepared)
    cuts = split(call, forward_loop, inputs, initial=initial)  # where each piece of a long sequence starts from
    found = scan(  # steps 3 and 4
        call, forward_loop, inputs, initial=initial, carries=cuts.carries, o_dtype=x.v.dtype,
        want_final=options.want_final,
    )
    saved = Saved(carries=cuts.carries, transitions=cuts.transitions, inverses=prepared.inverses)
    return Results(o=found.o, final=found.final, saved=saved)


def empty_saved(call: Call) -> Saved:
    return Saved(**empty_cuts(call)._asdict(), inverses=empty_inverses(call))
