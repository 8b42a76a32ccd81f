"""The gradients of `q`, `k`, `g` and `beta`: steps 5, 7 and 8 of `naive.py`, once the scans have found `u` and `dv`.

As in `delta/backward.py`, a token's query and key are two readers. A tile whose name ends in T has tokens for
columns, so that what a program computes is the left operand of the next product, and stays in registers. The other way
round, steep gates take up to twice as long. In `dg` each path comes twice, to cancel, so its products go `precisely`.

This is the family's slowest kernel. With two readers it spills over a hundred registers, and its time rises with their
number. One loop over the levels for both directions spills more. Small changes to the order of its lines move that
number too, so compile it and read the report after any edit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.chunks import decayed, find_chunk, launch_over_chunks, load_tile, store_tile
from fla_edu.ops.channel.levels import REACH, is_reset, store_raw_gradient, sums, top_level
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.channel.tables import FROM_START, TO_END, Tables, pairs_of, span_of
from fla_edu.ops.common.activation import load_gate, load_gate_backward, new_dparameters
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.products import dot, precisely, product, rounded
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, Constant, View, optional_view, peel
from fla_edu.ops.common.workarounds import finish_products
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.engine.call import Call, Plan
from fla_edu.ops.engine.states import load_state

STEEP = tl.constexpr(2.0**-8)  # a decay over a chunk


class Known(NamedTuple):
    """What the scans and `Prepared` leave for the gradients, as one kernel argument."""

    finest: Buffer
    u: View
    states: Buffer  # [chunks, H, V, K]: S before each chunk, transposed
    dv: View
    dstates: Buffer  # and dS after it
    gates: Buffer
    across: Buffer
    WIDTH: Constant  # of `gates` and `across`


class Gradients(NamedTuple):
    """By the kernels' names."""

    dq: Buffer  # None for Oja's rule, where it would be the gradient of `do`
    dk: Tensor
    dg: Tensor
    dbeta: Tensor | None
    dparameters: Tensor | None  # of a raw gate, with a share for each chunk


@triton.jit
def diagonal(x: tl.tensor) -> tl.tensor:
    t = tl.arange(0, x.shape[0])
    return tl.where(t[:, None] == t[None, :], x, 0.0).to(x.dtype)


@triton.jit
def level_of(
    level: tl.tensor, finest: tl.tensor, g: tl.tensor, tables: Tables, plan: Plan
) -> tuple[tl.tensor, tl.tensor]:
    """A level's pairs, and its `d`. That is clamped on both sides, so `2 ** d` and `2 ** -d` undo each other."""
    here = pairs_of(level, level == finest, tables, plan)
    return here, tl.clamp(sums(g, tl.trans(span_of(level, tables, plan))), -REACH, REACH)


@triton.jit(do_not_specialize=VARYING)
def channel_gradients_kernel(
    x: Sides, known: Known, dq_out: View, dk_out: View, dg_out: View, dparameters: tl.tensor, guesses: tl.tensor,
    scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: Plan,
) -> None:
    """`naive.reader_backward` for the query and for the key, and the key's paths into the leaving state. Lesson 08.

    The grid is (chunk, head, tile of the keys). A program's channels never meet the others, except in `-dv . guess`,
    of which `guesses` gets its share.
    """
    tile, index = peel(tl.program_id(0), tl.cdiv(plan.K, plan.BK))
    at = find_chunk(index, cu_seqlens, T, N, segments, H, plan)
    t, count = at.rows.t, at.rows.size
    if count > 0:
        keys, finest = tile * plan.BK + tl.arange(0, plan.BK), tl.load(known.finest + at.number)
        gates = decayed(known.gates, at.number, keys, known.WIDTH, plan)
        gT, across = tl.trans(tl.load(gates)), tl.load(known.across + at.number * known.WIDTH + keys)
        qT, kT = tl.trans(load_tile(x.q, at, keys, plan.K)), tl.trans(load_tile(x.k, at, keys, plan.K))  # [BK, CHUNK]

        # 5, 7. Every sum over the values: the readers' paths from the entering state, the writer's into the leaving
        # one, the gradients of the scores, and the paths that pass the whole chunk.
        dqT, dkT = tl.zeros(kT.shape, tl.float32), tl.zeros(kT.shape, tl.float32)
        dk_guessT = tl.zeros(kT.shape, tl.float32)
        dqk, dkk = tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32), tl.zeros((plan.CHUNK, plan.CHUNK), tl.float32)
        passing = tl.zeros(keys.shape, tl.float32)
        for first in tl.range(0, plan.V, plan.BV, disable_licm=True):
            values = first + tl.arange(0, plan.BV)
            state = tl.trans(load_state(known.states, at.number, values, keys, plan.V, plan.K, False))  # [BK, BV]
            dstate = tl.trans(load_state(known.dstates, at.number, values, keys, plan.V, plan.K, False))
            uT, do = tl.trans(load_tile(known.u, at, values, plan.V)), load_tile(x.do, at, values, plan.V)
            dqT, dqk = dot(state, tl.trans(do), dqT, plan.PRECISION), dot(do, uT, dqk, plan.PRECISION)
            if x.ERASES:
                dv = load_tile(known.dv, at, values, plan.V)
                dk_guessT, dkk = dot(state, tl.trans(dv), dk_guessT, plan.PRECISION), dot(dv, uT, dkk, plan.PRECISION)
            dkT = dot(dstate, uT, dkT, plan.PRECISION)
            passing += tl.sum(state.to(tl.float32) * dstate, 1)
            finish_products(dkT)

        # 1. Their decays. An output has the gradient `scale * do`, and a guess `-dv`.
        like = tl.zeros((1,), known.states.dtype.element_ty)
        rest = (scale * dqk - rounded(scale * dqk, like, plan.PRECISION)).to(like.dtype)  # only GLA uses it
        dqk, dkk = rounded(scale * dqk, like, plan.PRECISION), rounded(-dkk, like, plan.PRECISION)
        from_start = tl.exp2(sums(gT, tl.trans(span_of(FROM_START, x.tables, plan))))
        dqT, dk_guessT = scale * dqT * from_start, -dk_guessT * from_start
        dkT *= tl.exp2(sums(gT, tl.trans(span_of(TO_END, x.tables, plan))))
        not_last = t[None, :] < count - 1  # the last token's paths cross no gate here, and would only have to cancel
        crossing = across * passing + tl.sum(tl.where(not_last, kT * dkT, 0.0), 1)

        # 5. Steep gates leave `dg` few paths, in which the `rest` that `dqk` lost in rounding would show. Only GLA,
        # whose values are exact, gains from adding it. A gentle chunk takes no turn of this loop.
        if not x.ERASES and like.dtype == tl.bfloat16:
            top = tl.where(tl.min(across) < STEEP, top_level(plan), -1)
            for level in tl.range(finest, top + 1, disable_licm=True, num_stages=1):
                here, d = level_of(level, finest, gT, x.tables, plan)
                earlier, later = tl.exp2(-d), tl.exp2(d)
                dqT = later * product(kT * earlier, tl.trans(rest * here), dqT * earlier, plan.PRECISION)
                dkT = earlier * product(qT * later, rest * here, dkT * later, plan.PRECISION)

        # 5, 7. `naive.mix` for the two readers. A sum is divided by its factor on the way in: that saves a tile.
        for level in tl.range(finest, top_level(plan) + 1, disable_licm=True, num_stages=1):
            here, d = level_of(level, finest, gT, x.tables, plan)
            earlier = tl.exp2(-d)
            dqT = precisely(kT * earlier, tl.trans(dqk * here), dqT * earlier)
            if x.ERASES:
                dk_guessT = precisely(kT * earlier, tl.trans(dkk * here), dk_guessT * earlier)
            dqT, dk_guessT = dqT * tl.exp2(d), dk_guessT * tl.exp2(d)

        # 8. `netT` is the paths that end at each token, less those that start there. A query's own token stays out.
        netT = qT * dqT
        if dq_out is not None:
            store_tile(dq_out, at, keys, plan.K, tl.trans(dot(kT, diagonal(dqk), dqT, plan.PRECISION)))
        if x.ERASES:  # `dkT` takes in `dk_guessT`, to free registers; `netT` loses it again with the rest of `dkT`
            netT, dkT = netT + tl.where(not_last, 2.0, 1.0) * (kT * dk_guessT), dkT + dk_guessT
            tl.store(guesses + tl.program_id(0).to(tl.int64) * plan.CHUNK + t, tl.sum(kT * dk_guessT, 0))

        # 5, 7. `naive.mix` in reverse, for the key as a writer.
        for level in tl.range(finest, top_level(plan) + 1, disable_licm=True, num_stages=1):
            here, d = level_of(level, finest, gT, x.tables, plan)
            later = tl.exp2(d)
            dkT = precisely(qT * later, dqk * here, dkT * later)
            if x.ERASES:
                dkT = precisely(kT * later, dkk * here, dkT)
            dkT *= tl.exp2(-d)
        netT -= tl.where(not_last, kT * dkT, 0.0)
        store_tile(dk_out, at, keys, plan.K, tl.trans(dot(qT, diagonal(dqk), dkT, plan.PRECISION)))

        # 8. The paths that cross the chunk's end; then, going back, add those that end and drop those that start.
        after, resets = pairs_of(top_level(plan), 1, x.tables, plan), is_reset(tl.load(gates))
        dgT = crossing[:, None] + precisely(netT, after, netT)
        if x.g.RAW:
            store_raw_gradient(x, dg_out, dparameters, at, keys, tl.trans(dgT), plan)
        else:
            store_tile(dg_out, at, keys, plan.K, tl.where(resets, 0.0, tl.trans(dgT)))


@triton.jit(do_not_specialize=VARYING)
def dbeta_kernel(
    x: Sides, dv: View, guesses: tl.tensor, dbeta: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """Step 7: `dbeta = dv . (v - guess) / beta`. The grid is (chunk, head), and a program owns one. Lesson 09."""
    TILES: tl.constexpr = (plan.K + plan.BK - 1) // plan.BK
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    start, t, count = at.rows.start, at.rows.t, at.rows.size
    if count > 0:
        beta, total = nonzero(load_gate(x.beta, at.batch, at.head, at.rows)), tl.zeros(t.shape, tl.float32)
        for tile in tl.static_range(TILES):
            total += tl.load(guesses + (at.number * TILES + tile) * plan.CHUNK + t)
        for first in range(0, plan.V, plan.BV):
            values = first + tl.arange(0, plan.BV)
            total += tl.sum(load_tile(dv, at, values, plan.V).to(tl.float32) * load_tile(x.v, at, values, plan.V), 1)
        tokens = at.batch.to(tl.int64) * T + start + t
        total /= beta
        if x.beta.RAW:
            total = load_gate_backward(x.beta, total, at.batch, at.head, at.rows, None)
        tl.store(dbeta + tokens * H + at.head, total.to(dbeta.dtype.element_ty), t < count)


def gradients(call: Call, x: Sides, known: Known, scale: float, want_dq: bool) -> Gradients:
    H, tiles = call.H, call.settings.gradients
    shares = cdiv(call.K, tiles.BK)
    dq = call.per_token(call.working_dtype, H, call.K) if want_dq else None
    dk, dg = call.per_token(call.working_dtype, H, call.K), call.per_token(x.g.given.data.dtype, H, call.K)
    dparameters = new_dparameters(x.g, call.chunks.slots, H, call.K)
    guesses = None if x.beta.given is None else call.per_chunk(torch.float32, shares, call.settings.chunk)
    results = optional_view(dq, H), call.view(dk), call.view(dg), dparameters, guesses
    launch_over_chunks(call, channel_gradients_kernel, tiles, shares, x, known, *results, scale)
    if x.beta.given is None:
        return Gradients(dq=dq, dk=dk, dg=dg, dbeta=None, dparameters=dparameters)
    dbeta = call.per_token(x.beta.given.data.dtype, H)
    launch_over_chunks(call, dbeta_kernel, tiles, 1, x, known.dv, guesses, dbeta)
    return Gradients(dq=dq, dk=dk, dg=dg, dbeta=dbeta, dparameters=dparameters)
