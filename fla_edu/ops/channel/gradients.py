"""The gradients of `q`, `k`, `g` and `beta`: steps 5, 7 and 8 of `naive.py`, once the scans have found `u` and `dv`.

As in `delta/gradients.py`, a token's query and key are two readers. A program owns a chunk and some channels, which
never meet the other channels. Its tiles are `[BK, CHUNK]`, so that what it computes is the left operand of the next
product, and stays in registers. In `dg` each path comes twice, to cancel, so those products are made `precisely`.
"""

import triton
import triton.language as tl

from fla_edu.ops.channel.levels import REACH, is_reset, sums, top_level
from fla_edu.ops.channel.plan import decayed, find_chunk, load_state, load_tile, store_tile
from fla_edu.ops.channel.tables import FROM_START, TO_END, pairs_of, span_of
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.products import dot, precisely, rounded
from fla_edu.ops.common.tiles import peel
from fla_edu.ops.delta.plan import nonzero
from fla_edu.ops.delta.prepare import load_tokens


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    t = tl.arange(0, x.shape[0])
    return tl.where(t[:, None] == t[None, :], x, 0.0).to(x.dtype)


@triton.jit
def level_of(level: tl.tensor, finest: tl.tensor, g: tl.tensor, tables: tl.tuple, plan: tl.tuple) -> tl.tuple:
    """A level's pairs, and its `d`. That is clamped on both sides, so `2 ** d` and `2 ** -d` undo each other."""
    here = pairs_of(level, level == finest, tables, plan)
    return here, tl.clamp(sums(g, tl.trans(span_of(level, tables, plan))), -REACH, REACH)


@triton.jit(do_not_specialize=VARYING)
def channel_gradients_kernel(
    x: tl.tuple, scanned: tl.tuple, dq_out: tl.tuple, dk_out: tl.tuple, dg_out: tl.tuple, guesses: tl.tensor,
    scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: tl.tuple,
) -> None:
    """The grid is (chunk, head, tile of the keys). `guesses` gets each program's share of `-dv . guess`."""
    tile, index = peel(tl.program_id(0), tl.cdiv(plan.K, plan.BK))
    at = find_chunk(index, cu_seqlens, T, N, segments, H, plan)
    _, t, count = at.rows
    if count > 0:
        keys, finest = tile * plan.BK + tl.arange(0, plan.BK), tl.load(scanned.finest + at.index)
        gates = decayed(scanned.gates, at.index, keys, scanned.WIDTH, plan)
        g, across = tl.trans(tl.load(gates)), tl.load(scanned.across + at.index * scanned.WIDTH + keys)
        q, k = tl.trans(load_tile(x.q, at, keys, plan.K)), tl.trans(load_tile(x.k, at, keys, plan.K))  # [BK, CHUNK]

        # 5, 7. Every sum over the values: the readers' paths from the entering state, the writer's into the leaving
        # one, the gradients of the scores, and the paths that pass the whole chunk.
        dq, dk, dk_guess = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
        dqk, dkk = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        passing = tl.zeros(keys.shape, tl.float32)
        for first in tl.range(0, plan.V, plan.BV, disable_licm=True):
            values = first + tl.arange(0, plan.BV)
            state = tl.trans(load_state(scanned.states, at, values, keys, plan))  # [BK, BV]
            dstate = tl.trans(load_state(scanned.dstates, at, values, keys, plan))
            u, do = tl.trans(load_tile(scanned.u, at, values, plan.V)), load_tile(x.do, at, values, plan.V)
            dq, dqk = dot(state, tl.trans(do), dq, plan), dot(do, u, dqk, plan)
            if x.ERASES:
                dv = load_tile(scanned.dv, at, values, plan.V)
                dk_guess, dkk = dot(state, tl.trans(dv), dk_guess, plan), dot(dv, u, dkk, plan)
            dk = dot(dstate, u, dk, plan)
            passing += tl.sum(state.to(tl.float32) * dstate, 1)

        # 1. Their decays. An output has the gradient `scale * do`, and a guess `-dv`.
        like = tl.zeros((1,), scanned.states.dtype.element_ty)
        dqk, dkk = rounded(scale * dqk, like, plan), rounded(-dkk, like, plan)
        from_start = tl.exp2(sums(g, tl.trans(span_of(FROM_START, x.tables, plan))))
        dq, dk_guess = scale * dq * from_start, -dk_guess * from_start
        dk *= tl.exp2(sums(g, tl.trans(span_of(TO_END, x.tables, plan))))
        not_last = t[None, :] < count - 1  # the last token's paths cross no gate here, and would only have to cancel
        crossing = across * passing + tl.sum(tl.where(not_last, k * dk, 0.0), 1)

        # 5, 7. `naive.mix` for the two readers. A sum is divided by its factor on the way in: that saves a tile.
        for level in tl.range(finest, top_level(plan) + 1, disable_licm=True, num_stages=1):
            here, d = level_of(level, finest, g, x.tables, plan)
            earlier = tl.exp2(-d)
            dq = precisely(k * earlier, tl.trans(dqk * here), dq * earlier)
            if x.ERASES:
                dk_guess = precisely(k * earlier, tl.trans(dkk * here), dk_guess * earlier)
            dq, dk_guess = dq * tl.exp2(d), dk_guess * tl.exp2(d)

        # 8. `net` is the paths that end at each token, less those that start there. A query's own token stays out.
        net = q * dq
        if dq_out is not None:
            store_tile(dq_out, at, keys, plan.K, tl.trans(dot(k, diagonal(dqk), dq, plan)))
        if x.ERASES:  # `dk` takes in `dk_guess`, to free its registers; `net` will lose it again with the rest of `dk`
            net, dk = net + tl.where(not_last, 2.0, 1.0) * (k * dk_guess), dk + dk_guess
            tl.store(guesses + tl.program_id(0).to(tl.int64) * plan.CHUNK + t, tl.sum(k * dk_guess, 0))

        # 5, 7. `naive.mix` in reverse, for the key as a writer.
        for level in tl.range(finest, top_level(plan) + 1, disable_licm=True, num_stages=1):
            here, d = level_of(level, finest, g, x.tables, plan)
            later = tl.exp2(d)
            dk = precisely(q * later, dqk * here, dk * later)
            if x.ERASES:
                dk = precisely(k * later, dkk * here, dk)
            dk *= tl.exp2(-d)
        net -= tl.where(not_last, k * dk, 0.0)
        store_tile(dk_out, at, keys, plan.K, tl.trans(dot(q, diagonal(dqk), dk, plan)))

        # 8. The paths that cross the chunk's end; then, going back, add those that end and drop those that start.
        after, resets = pairs_of(top_level(plan), 1, x.tables, plan), is_reset(tl.load(gates))
        dg = crossing[:, None] + precisely(net, after, net)
        store_tile(dg_out, at, keys, plan.K, tl.where(resets, 0.0, tl.trans(dg)))


@triton.jit(do_not_specialize=VARYING)
def dbeta_kernel(
    x: tl.tuple, dv: tl.tuple, guesses: tl.tensor, dbeta: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """Step 7: `dv . (v - guess)` is `beta * dbeta`. The grid is (chunk, head)."""
    TILES: tl.constexpr = (plan.K + plan.BK - 1) // plan.BK
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    start, t, count = at.rows
    if count > 0:
        beta, total = nonzero(load_tokens(x.beta, at.batch, at.head, at.rows)), tl.zeros(t.shape, tl.float32)
        for tile in tl.static_range(TILES):
            total += tl.load(guesses + (at.index * TILES + tile) * plan.CHUNK + t)
        for first in range(0, plan.V, plan.BV):
            values = first + tl.arange(0, plan.BV)
            total += tl.sum(load_tile(dv, at, values, plan.V).to(tl.float32) * load_tile(x.v, at, values, plan.V), 1)
        tokens = at.batch.to(tl.int64) * T + start + t
        tl.store(dbeta + tokens * H + at.head, (total / beta).to(dbeta.dtype.element_ty), t < count)
