"""The forward pass in Triton, for one chunk at a time. The numbered steps are those of `naive.py`.

    1. readers = scale from_start * q      guessers = from_start' * a      writers = to_end * k, and to_end * b
       and the scores of each reader with each writer: qk, qb, ak, ab      (' marks the token before)
    2. X = (I - ab)^-1
    3. u = X (guessers S + ak v)
    4. o = readers S + qk v + qb u         S <- across S + k_writers^T v + b_writers^T u

Steps 1 and 2 need no state: `dplr_prepare_kernel` does them for all chunks at once.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.chunks import decayed, find_chunk, launch_over_chunks
from fla_edu.ops.channel.levels import REACH, factors, load_gates, sums, top_level
from fla_edu.ops.channel.tables import FROM_START, TO_END, UNIT, span_of, taken
from fla_edu.ops.common.pieces import VARYING, Piece
from fla_edu.ops.common.products import dot, product, rounded
from fla_edu.ops.common.tiles import Buffer, View, head_of, load_rows, store_rows
from fla_edu.ops.common.wy import invert, solve
from fla_edu.ops.dplr.records import Inputs, Options, Saved
from fla_edu.ops.dplr.settings import call_for
from fla_edu.ops.dplr.tokens import Tokens, load_keys, one_ahead, tokens
from fla_edu.ops.engine.call import Call, Plan
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import empty_cuts, split
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, replayed


class Prepared(NamedTuple):
    """What `dplr_prepare_kernel` leaves for the scans. Each row is its own token's, and what overhangs is zeros."""

    readers: Buffer  # [chunks, H, CHUNK, WIDTH]: `q`, scaled, and decayed from the chunk's start
    guessers: Buffer  # `a`, decayed from the start to the token before its own
    k_writers: Buffer  # `k`, decayed to the chunk's end
    b_writers: Buffer
    across: Buffer  # [chunks, H, WIDTH]
    qk: Buffer  # [chunks, H, CHUNK, CHUNK]
    qb: Buffer
    ak: Buffer
    inverses: Buffer
    gates: Buffer  # shaped like the writers, as `levels.load_gates` gives them. None but for the backward
    finest: Buffer  # [chunks, H]: the finest level that any of its channels needs


@triton.jit
def with_own(scores: tl.tensor, reader: tl.tensor, writer: tl.tensor) -> tl.tensor:
    """Add some channels' share of the diagonal, which crosses no gate."""
    t = tl.arange(0, scores.shape[0])
    return scores + tl.where(t[:, None] == t[None, :], tl.sum(reader * writer, 1)[:, None], 0.0)


@triton.jit(do_not_specialize=VARYING)
def dplr_prepare_kernel(
    x: Tokens, prepared: Prepared, scale: tl.tensor, INVERT: tl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """`Prepared`, with `X = (I - ab)^-1` only if `INVERT`. The grid is (chunk, head); a program owns one. Lesson 21."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    if at.rows.size > 0:
        ahead, index, t = one_ahead(at, plan), at.number, at.rows.t
        moved, is_first = (ahead.rows.t - t)[:, None], (ahead.rows.t == 0)[:, None]  # to store `a`'s rows in place
        like, finest = tl.zeros((1,), prepared.readers.dtype.element_ty), tl.full((), top_level(plan), tl.int32)
        qk, qb = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        ak, ab = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        for first in tl.range(0, x.WIDTH, plan.BK, disable_licm=True):
            keys = first + tl.arange(0, plan.BK)
            q, a = load_keys(x.q, at, keys, plan), load_keys(x.a, ahead, keys, plan)  # [CHUNK, BK]
            k, b, g = load_keys(x.k, at, keys, plan), load_keys(x.b, at, keys, plan), load_gates(x, at, keys, plan)
            if prepared.gates is not None:
                tl.store(decayed(prepared.gates, index, keys, x.WIDTH, plan), g)

            # 1. Decays. They go into the readers and the writers, so that the scans need know nothing of them.
            from_start = tl.exp2(sums(span_of(FROM_START, x.tables, plan), g))
            readers = rounded(q * from_start * scale, like, plan.PRECISION)
            tl.store(decayed(prepared.readers, index, keys, x.WIDTH, plan), readers)
            guessers = rounded(a * tl.where(is_first, 1.0, from_start), like, plan.PRECISION)
            tl.store(decayed(prepared.guessers, index, keys, x.WIDTH, plan) + moved * x.WIDTH, guessers)
            to_end = tl.exp2(sums(span_of(TO_END, x.tables, plan), g))
            tl.store(decayed(prepared.k_writers, index, keys, x.WIDTH, plan), rounded(k * to_end, like, plan.PRECISION))
            tl.store(decayed(prepared.b_writers, index, keys, x.WIDTH, plan), rounded(b * to_end, like, plan.PRECISION))
            tl.store(prepared.across + index * x.WIDTH + keys, tl.exp2(tl.sum(g.to(tl.float32), 0) / UNIT))

            # 1. The scores, from the top level down to the first that can take all the pairs that are left.
            qk, qb, ak, ab = with_own(qk, q, k), with_own(qb, q, b), with_own(ak, a, k), with_own(ab, a, b)
            level, done = tl.full((), top_level(plan) + 1, tl.int32), tl.full((), False, tl.int1)
            while ~done:
                level -= 1
                d = sums(span_of(level, x.tables, plan), g)
                done = (tl.max(tl.abs(d)) <= REACH) | (level == 0)
                later, earlier = factors(d)
                here = taken(level, done, plan.CHUNK)
                kT = tl.trans(rounded(k * earlier, like, plan.PRECISION))
                bT = tl.trans(rounded(b * earlier, like, plan.PRECISION))
                qk = tl.where(here, product(q * later, kT, qk, plan.PRECISION), qk)
                qb = tl.where(here, product(q * later, bT, qb, plan.PRECISION), qb)
                ak = tl.where(here, product(a * later, kT, ak, plan.PRECISION), ak)
                ab = tl.where(here, product(a * later, bT, ab, plan.PRECISION), ab)
            finest = tl.minimum(finest, level)

        tl.store(prepared.finest + index, finest)
        tl.store(square(prepared.qk, index, plan), rounded(scale * qk, like, plan.PRECISION))
        tl.store(square(prepared.qb, index, plan), rounded(scale * qb, like, plan.PRECISION))
        ak = rounded(tl.where(is_first, 0.0, ak), like, plan.PRECISION)
        tl.store(square(prepared.ak, index, plan) + moved * plan.CHUNK, ak)

        # 2. The inverse, once the rows of `ab` are in their places too.
        if INVERT:
            before = tl.broadcast_to((t[:, None] + plan.CHUNK - 1) % plan.CHUNK, plan.CHUNK, plan.CHUNK)
            A = tl.gather(tl.where(is_first, 0.0, -ab), before, 0)
            tl.store(square(prepared.inverses, index, plan), invert(A, prepared.inverses.dtype.element_ty))


def empty_inverses(call: Call) -> Tensor:
    return call.to_save(call.chunks.slots * call.H * call.settings.chunk**2, call.inverse_dtype)


def prepare(call: Call, x: Tokens, scale: float, *, inverses: Tensor, for_backward: bool) -> Prepared:
    """The forward fills `inverses`, and the backward takes them as they are."""
    C, width, dtype = call.settings.chunk, call.settings.scan.BK, call.working_dtype
    prepared = Prepared(
        **{name: call.per_chunk(dtype, C, width) for name in ("readers", "guessers", "k_writers", "b_writers")},
        **{name: call.per_chunk(dtype, C, C) for name in ("qk", "qb", "ak")},
        across=call.per_chunk(torch.float32, width),
        inverses=inverses,
        gates=call.per_chunk(x.tables.spans.dtype, C, width) if for_backward else None,
        finest=call.per_chunk(torch.int32),
    )
    launch_over_chunks(call, dplr_prepare_kernel, call.settings.prepare, 1, x, prepared, scale, not for_backward)
    return prepared


class LoopInputs(NamedTuple):
    """What the two loops read: their `job.inputs`."""

    v: View  # in reverse, do
    prepared: Prepared


@triton.jit
def forward_loop(
    job: Job, stateT: tl.tensor, piece: Piece, head: tl.tensor, values: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, H: tl.tensor, plan: Plan,
) -> tl.tensor:
    """Carry the rows `values` of `stateT` through a piece."""
    keys, prepared = tl.arange(0, plan.BK), job.inputs.prepared
    first, last = chunks_of(piece, plan)
    for n in range(first, last):
        rows, index = chunk_rows(piece, n, plan), (first_slot(piece, cu_seqlens, T, plan.CHUNK) + n) * H + head
        vT = tl.trans(load_rows(head_of(job.inputs.v, piece.batch, head), rows, values, plan.V))  # [BV, CHUNK]
        keep(job, stateT, piece, rows, head, values, cu_seqlens, T, H, plan)

        # 3. What each `a` reads.
        guessers = tl.load(decayed(prepared.guessers, index, keys, plan.BK, plan))  # [CHUNK, BK]
        aloneT = dot(vT, tl.trans(tl.load(square(prepared.ak, index, plan))), None, plan.PRECISION)
        aloneT = product(stateT, tl.trans(guessers), aloneT, plan.PRECISION)
        uT = solve(aloneT, tl.trans(tl.load(square(prepared.inverses, index, plan))))
        if job.u is not None:
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, tl.trans(uT))

        # 4. Read the state and attend inside the chunk; decay the state and write the chunk into it.
        if job.o is not None:
            readers = tl.load(decayed(prepared.readers, index, keys, plan.BK, plan))
            oT = product(stateT, tl.trans(readers), None, plan.PRECISION)
            oT = dot(vT, tl.trans(tl.load(square(prepared.qk, index, plan))), oT, plan.PRECISION)
            oT = product(uT, tl.trans(tl.load(square(prepared.qb, index, plan))), oT, plan.PRECISION)
            store_rows(head_of(job.o, piece.batch, head), rows, values, plan.V, tl.trans(oT))
        stateT *= tl.load(prepared.across + index * plan.BK + keys)[None, :]
        stateT = dot(vT, tl.load(decayed(prepared.k_writers, index, keys, plan.BK, plan)), stateT, plan.PRECISION)
        stateT = product(uT, tl.load(decayed(prepared.b_writers, index, keys, plan.BK, plan)), stateT, plan.PRECISION)
    return stateT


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
