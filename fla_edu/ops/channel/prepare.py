"""Steps 1 and 2 of `naive.py`: all that a chunk can work out before the state arrives."""

import triton
import triton.language as tl

from fla_edu.ops.channel.levels import REACH, factors, load_gates, sums, top_level
from fla_edu.ops.channel.plan import decayed, find_chunk, load_tile
from fla_edu.ops.channel.tables import FROM_START, TO_END, UNIT, span_of, taken
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.products import precisely, product, rounded
from fla_edu.ops.delta.plan import nonzero, square
from fla_edu.ops.delta.prepare import load_tokens
from fla_edu.ops.delta.wy import invert


@triton.jit(do_not_specialize=VARYING)
def channel_prepare_kernel(
    x: tl.tuple, prepared: tl.tuple, scale: tl.tensor, WIDTH: tl.constexpr, INVERT: tl.constexpr,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """Fill `Prepared`; its inverses only if `INVERT`. The grid is (chunk, head)."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    if at.rows[2] > 0:
        index, t, like = at.index, at.rows[1], tl.zeros((1,), prepared.writers.dtype.element_ty)
        qk, kk = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        own, finest = tl.zeros(t.shape, tl.float32), tl.full((), top_level(plan), tl.int32)
        for first in tl.range(0, WIDTH, plan.BK, disable_licm=True):
            keys = first + tl.arange(0, plan.BK)
            k, g = load_tile(x.k, at, keys, plan.K), load_gates(x, at, keys, plan)  # [CHUNK, BK]
            if x.q is not None:
                q = load_tile(x.q, at, keys, plan.K)
                own += tl.sum(q.to(tl.float32) * k, 1)
            if prepared.gates is not None:
                tl.store(decayed(prepared.gates, index, keys, WIDTH, plan), g)

            # 1. Decays. They go into the queries and keys, so that the scans need know nothing of them.
            from_start = tl.exp2(sums(span_of(FROM_START, x.tables, plan), g))
            if x.q is not None:
                readers = rounded(q * from_start * scale, like, plan)
                tl.store(decayed(prepared.readers, index, keys, WIDTH, plan), readers)
            if x.ERASES:
                guessers = rounded(k * -from_start, like, plan)
                tl.store(decayed(prepared.guessers, index, keys, WIDTH, plan), guessers)
            to_end = tl.exp2(sums(span_of(TO_END, x.tables, plan), g))
            tl.store(decayed(prepared.writers, index, keys, WIDTH, plan), rounded(k * to_end, like, plan))
            tl.store(prepared.across + index * WIDTH + keys, tl.exp2(tl.sum(g.to(tl.float32), 0) / UNIT))

            # 1, 2. The pairs, from the top level down to the first that can take all that are left.
            level, done = tl.full((), top_level(plan) + 1, tl.int32), tl.full((), False, tl.int1)
            while ~done:
                level -= 1
                d = sums(span_of(level, x.tables, plan), g)
                done = (tl.max(tl.abs(d)) <= REACH) | (level == 0)
                later, earlier = factors(d)
                here, written = taken(level, done, plan.CHUNK), tl.trans(rounded(k * earlier, like, plan))
                if x.q is not None and (x.ERASES or like.dtype != tl.bfloat16):
                    qk = tl.where(here, product(q * later, written, qk, plan), qk)
                elif x.q is not None:  # GLA has time for one rounding fewer
                    qk = tl.where(here, precisely(q * later, written, qk), qk)
                if INVERT:
                    kk = tl.where(here, product(k * later, written, kk, plan), kk)
            finest = tl.minimum(finest, level)

        tl.store(prepared.finest + index, finest)
        if x.q is not None:
            scores = scale * tl.where(t[:, None] == t[None, :], own[:, None], qk)
            tl.store(square(prepared.scores, index, plan), rounded(scores, like, plan))
        if x.ERASES:
            beta = nonzero(load_tokens(x.beta, at.batch, at.head, at.rows))
            tl.store(prepared.betas + index * plan.CHUNK + t, beta)

        # 2. The inverse.
        if INVERT:
            X = invert(beta[:, None] * kk, prepared.inverses.dtype.element_ty)
            tl.store(square(prepared.inverses, index, plan), X)
