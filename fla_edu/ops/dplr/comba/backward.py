"""The backward pass in Triton. The steps are those of `delta/backward.py`; `backward` at the end is the outline."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.gates import FLOOR, decay_mask, in_base_two, power, weights
from fla_edu.ops.common.pieces import VARYING, Piece, add_partials, locate
from fla_edu.ops.common.products import dot, weigh
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, Rows, View, head_of, load_rows, load_tokens, peel, store_rows, view
from fla_edu.ops.common.wy import nonzero, solve
from fla_edu.ops.delta.backward import unrounded_passing
from fla_edu.ops.delta.forward import OF_THE_OUTPUT, OF_THE_UPDATE, Prepared, load_weights
from fla_edu.ops.delta.records import Saved
from fla_edu.ops.dplr.comba.forward import forward_loop, load_keys, loop_inputs
from fla_edu.ops.dplr.comba.records import Inputs, Options
from fla_edu.ops.dplr.comba.settings import call_for
from fla_edu.ops.dplr.comba.units import (
    OF_THE_STATE,
    OF_THE_TOKEN,
    empty_units,
    in_units,
    plus_product,
    unit_of_state,
    units_of_tokens,
    with_a_unit,
)
from fla_edu.ops.dplr.units import product
from fla_edu.ops.engine.call import Call, Plan, working_dtype
from fla_edu.ops.engine.chunks import chunk_rows, chunks_of, first_slot, square
from fla_edu.ops.engine.gather import gather
from fla_edu.ops.engine.scan import Job, keep, scan
from fla_edu.ops.engine.split import split_back
from fla_edu.ops.engine.states import load_state
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import cast_to, contiguous, replayed


@triton.jit
def reverse_loop(
    job: Job, dstateT: tl.tensor, piece: Piece, head: tl.tensor, values: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, H: tl.tensor, plan: Plan,
) -> tl.tensor:
    """Carry the rows `values` of `dstateT`, the transposed gradient of the state, back through a piece."""
    prepared = job.inputs.prepared
    first, last = chunks_of(piece, plan)
    for done in range(last - first):
        n = last - 1 - done
        rows, index = chunk_rows(piece, n, plan), (first_slot(piece, cu_seqlens, T, plan.CHUNK) + n) * H + head
        q = load_keys(head_of(job.inputs.q, piece.batch, head), rows, prepared, plan)  # [CHUNK, BK]
        k = load_keys(head_of(job.inputs.k, piece.batch, head), rows, prepared, plan)
        p = load_keys(head_of(job.inputs.p, piece.batch, head), rows, prepared, plan)
        doT = tl.trans(load_rows(head_of(job.inputs.v, piece.batch, head), rows, values, plan.V)).to(tl.float32)
        inverse = tl.load(square(prepared.inverses, index, plan))
        scores = tl.load(square(prepared.scores, index, plan))
        across = tl.load(prepared.across + index)
        kept = in_units(dstateT, job.inputs.units, piece, head, rows, OF_THE_STATE)
        keep(job, kept, piece, rows, head, values, cu_seqlens, T, H, plan)

        # 5. The updates reach the loss through the leaving state and the outputs; the queries read the entering state.
        reading, writing = load_weights(prepared, index, OF_THE_OUTPUT, plan)
        duT = product(doT, scores, writing * product(dstateT, tl.trans(k), None, plan.PRECISION), plan.PRECISION)
        dstateT = product(reading * doT, q, across * dstateT, plan.PRECISION)

        # 6. Back through the inverse.
        daloneT = solve(duT, inverse)
        beta, guessing = load_weights(prepared, index, OF_THE_UPDATE, plan)
        dvT = nonzero(beta) * daloneT  # [BV, CHUNK]
        if job.u is not None:
            dv = tl.trans(in_units(dvT, job.inputs.units, piece, head, rows, OF_THE_TOKEN))
            store_rows(head_of(job.u, piece.batch, head), rows, values, plan.V, dv)

        # 7. `p` reads the entering state too, for its guess.
        dstateT = product(-guessing * dvT, p, dstateT, plan.PRECISION)
    return dstateT


class Edges(NamedTuple):
    """The states at the ends of intervals and sequences. In `Known` itself they would need a constant: see `Job`."""

    states: Buffer  # [intervals, H, V, K]: S before each interval, transposed
    dstates: Buffer  # and dS after it
    initial: Buffer  # [N, H, K, V], or None
    dfinal: Buffer


class Known(NamedTuple):
    """What the gradients are made from, as one kernel argument."""

    edges: Edges
    q: View
    k: View
    p: View
    v: View
    g: View
    beta: View
    do: View
    u: View
    dv: View
    units: View | None  # of `u` and the states, with float16: see `units.py`
    dunits: View | None  # and of `dv` and the dstates


@triton.jit(do_not_specialize=VARYING)
def comba_gradients_kernel(
    x: Known, dq_out: View, dk_out: View, dp_out: View, dg_out: tl.tensor, dbeta_out: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """`dq`, `dk`, `dp`, `dg` and `dbeta`, from `u`, `dv` and the states at both ends of an interval. Lesson 21.

    As DPLR's `a` is, `p` is one more query of the token before, and its output has the gradient `-dv`. So row i has the
    `p` and `dv` of token `i + 1`, and the last row those of the first token. With `mask` strictly below the diagonal,

        dqk = scale mask * do u^T        dq = scale from_start do S^T + dqk k + q_own k        q_own = scale do . u
        dpk = -mask * dv u^T             dp = -from_start dv S^T + dpk k + p_own k             p_own = -dv . u
                                         dk = to_end u dS^T + dqk^T q + dpk^T p + q_own q + p_own p

    The grid is (interval, head, tile of the values), and each result has a share for every head and tile.
    """
    TILES: tl.constexpr = (plan.V + plan.BV - 1) // plan.BV
    share, slot = peel(tl.program_id(0), H * TILES)
    tile, head = peel(share, TILES)
    interval = locate(slot, cu_seqlens, T, N, segments, plan.INTERVAL)
    if interval.exists & (interval.start < interval.end):
        batch, index, t = interval.batch, slot.to(tl.int64) * H + head, tl.arange(0, plan.INTERVAL)
        rows = Rows(start=interval.start, t=t, size=interval.end - interval.start)
        ahead = Rows(start=rows.start, t=(t + 1) % plan.INTERVAL, size=rows.size)
        is_first = t == plan.INTERVAL - 1  # that `p` reads the entering state as it is, and nothing else
        values = tile * plan.BV + tl.arange(0, plan.BV)
        g, beta = load_tokens(x.g, batch, head, rows), nonzero(load_tokens(x.beta, batch, head, ahead))
        do = load_rows(head_of(x.do, batch, head), rows, values, plan.V)  # [INTERVAL, BV]
        u = load_rows(head_of(x.u, batch, head), rows, values, plan.V)
        dv = load_rows(head_of(x.dv, batch, head), ahead, values, plan.V)
        v = load_rows(head_of(x.v, batch, head), ahead, values, plan.V)
        u_unit, dv_unit = units_of_tokens(x.units, batch, head, rows), units_of_tokens(x.dunits, batch, head, ahead)
        state_unit = unit_of_state(x.units, batch, head, interval.start)
        dstate_unit = unit_of_state(x.dunits, batch, head, interval.end - 1)
        dv_v = dv_unit * tl.sum(dv.to(tl.float32) * v, 1)
        q_own = (scale * u_unit * tl.sum(do.to(tl.float32) * u, 1))[:, None]
        p_own = tl.where(is_first, 0.0, -dv_unit * (u_unit * tl.sum(dv.to(tl.float32) * u, 1)))[:, None]
        if x.dunits is not None:  # the caller's `dv` takes its place
            tl.debug_barrier()
            store_rows(head_of(x.dv, batch, head), ahead, values, plan.V, dv_unit[:, None] * dv)

        # 1. Decays, and the gradients of the scores.
        gates = in_base_two(g, plan.PRECISION)
        G, G_last = tl.cumsum(gates, 0), tl.sum(gates, 0)
        from_start, to_end = weights(G, G_last, 1.0, False)
        dqk, dpk = dot(do, tl.trans(u), None, plan.PRECISION), dot(dv, tl.trans(u), None, plan.PRECISION)
        mask = tl.where(t[:, None] > t[None, :], decay_mask(G, t, u_unit[None, :], False), 0.0)
        dqk, dqk_unit = with_a_unit(dqk * scale * mask, u, plan.PRECISION)
        dpk, dpk_unit = with_a_unit(dpk * tl.where(is_first, 0.0, -1.0)[:, None] * mask, u, plan.PRECISION)
        largest = tl.max(dv_unit)  # the rows of `dpk` still lack their `dv_unit`

        # 8. A *path* leads from a write to a later read, and `dg[t]` is the sum of those that cross token t's gate.
        guesses = tl.zeros(t.shape, tl.float32)  # the paths that end in each guess
        net = tl.zeros(t.shape, tl.float32)  # those that end in each row, less those that start from its write
        leaving = tl.zeros(t.shape, tl.float32)  # those from its write that leave the interval
        passing = tl.zeros((plan.BV,), tl.float32)  # those that start before the interval and end after it
        not_last = t < rows.size - 1  # the last token's paths cross no gate here, and would only have to cancel

        for first in tl.range(0, plan.K, plan.BK, disable_licm=True):  # hoisted addresses would spill
            keys = first + tl.arange(0, plan.BK)
            q = load_rows(head_of(x.q, batch, head), rows, keys, plan.K)  # [INTERVAL, BK]
            k = load_rows(head_of(x.k, batch, head), rows, keys, plan.K)
            p = load_rows(head_of(x.p, batch, head), ahead, keys, plan.K)
            stateT = load_state(x.edges.states, index, values, keys, plan.V, plan.K, False)  # [BV, BK]
            dstateT = load_state(x.edges.dstates, index, values, keys, plan.V, plan.K, False)

            # 5. The query.
            dq = dot(do, stateT, None, plan.PRECISION) * (scale * state_unit * from_start)[:, None]
            dq = plus_product(dqk, k, dq, dqk_unit, plan.PRECISION)
            net += tl.sum(q * dq, 1)
            store_rows(head_of(dq_out, batch, share), rows, keys, plan.K, dq + q_own * k)

            # 7. The key that guesses.
            dp = dot(dv, stateT, None, plan.PRECISION) * (-state_unit * tl.where(is_first, 1.0, from_start))[:, None]
            dp = dv_unit[:, None] * plus_product(dpk, k, dp, dpk_unit, plan.PRECISION)
            net += tl.where(is_first, 0.0, tl.sum(p * dp, 1))
            dp += p_own * k
            guesses += tl.sum(p * dp, 1)
            store_rows(head_of(dp_out, batch, share), ahead, keys, plan.K, dp)

            # 5, 7. The key that writes: for later intervals, and for both of this one's readers.
            dk = dot(u, dstateT, None, plan.PRECISION) * (dstate_unit * u_unit * to_end)[:, None]
            leaving += tl.where(not_last, tl.sum(k * dk, 1), 0.0)
            dk = plus_product(tl.trans(dqk), q, dk, dqk_unit, plan.PRECISION)
            weighed = p if x.dunits is None else weigh(p, dv_unit / largest)
            dk = plus_product(tl.trans(dpk), weighed, dk, dpk_unit * largest, plan.PRECISION)
            net -= tl.where(not_last, tl.sum(k * dk, 1), 0.0)
            store_rows(head_of(dk_out, batch, share), rows, keys, plan.K, dk + q_own * q + p_own * p)
            passing += tl.sum(stateT.to(tl.float32) * dstateT.to(tl.float32), 1)

        # 7. The step size: `dv . (v - guess)` is `beta * dbeta`.
        start, dbeta = (batch.to(tl.int64) * T + rows.start) * (H * TILES) + share, (dv_v + guesses) / beta
        tl.store(dbeta_out + start + ahead.t * (H * TILES), dbeta.to(dbeta_out.dtype.element_ty), ahead.t < rows.size)

        # 8. The gates: the paths that leave; then, going back, add those that end and drop those that start.
        through = state_unit * (dstate_unit * tl.sum(passing))
        if x.edges.initial is not None and x.edges.dfinal is not None:
            if (interval.start == interval.sequence_start) & (interval.end == interval.sequence_end):
                through = unrounded_passing(x.edges, interval.sequence * H + head, values, plan)
        dg = tl.where(g < FLOOR, 0.0, power(G_last) * through + tl.sum(leaving) + tl.cumsum(net, 0, reverse=True))
        tl.store(dg_out + start + t * (H * TILES), dg.to(dg_out.dtype.element_ty), t < rows.size)


def gradients(call: Call, known: Known, options: Options) -> list[Tensor]:
    """`dq`, `dk`, `dp`, `dg` and `dbeta`, with a head for each head of `v` and tile of the values."""
    tiles = call.settings.gradients
    heads = call.H * cdiv(call.V, tiles.BV)
    finished = heads == known.q.data.shape[2] and not options.normalise
    dtype = known.q.data.dtype if finished else working_dtype(call.like.dtype, call.K)
    of_keys = [call.per_token(dtype, heads, call.K) for _ in range(3)]
    dg = call.per_token(known.g.data.dtype if heads == call.H else torch.float32, heads)  # shares are not rounded
    dbeta = call.per_token(known.beta.data.dtype if heads == call.H else torch.float32, heads)
    launch(
        comba_gradients_kernel, call.intervals.slots * heads, call.device, known, *(view(x, heads) for x in of_keys),
        dg, dbeta, options.scale, *call.intervals.row, call.H, call.plan(tiles), **tiles.options,
    )
    return [*of_keys, dg, dbeta]


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call, initial, dfinal = call_for(x, mode.precision), contiguous(x.initial), contiguous(upstream.dfinal)
    prepared = Prepared(
        inverses=saved.inverses, scores=saved.scores, weights=saved.weights, across=saved.across, norms=None
    )

    # 3, 4. The forward's scan again. Its states are too large to save.
    inputs = loop_inputs(call, x, options, prepared)._replace(units=empty_units(call))
    again = scan(call, forward_loop, inputs, initial=initial, carries=saved.carries, want_u=True, want_states=True)

    # 5, 6. The scan in reverse.
    reverse = inputs._replace(v=call.view(upstream.do), units=None)
    carries = split_back(call, reverse_loop, reverse, dfinal=dfinal, transitions=saved.transitions)
    reverse = reverse._replace(units=empty_units(call))
    back = scan(
        call, reverse_loop, reverse, initial=dfinal, carries=carries, reverse=True, want_u=True, want_states=True,
        want_final=initial is not None,
    )
    dv, dstates, dinitial = back.u, back.states, back.final  # in reverse, each result is the gradient's

    # 7, 8. The other gradients. Then add up their shares, and go back through the norms.
    edges = Edges(states=again.states, dstates=dstates, initial=initial, dfinal=dfinal)
    known = Known(
        q=inputs.q, k=inputs.k, p=inputs.p, v=inputs.v, g=call.view(x.g), beta=call.view(x.beta), do=reverse.v,
        u=call.view(again.u), dv=call.view(dv), edges=edges, units=inputs.units, dunits=reverse.units,
    )
    dq, dk, dp, dg, dbeta = gradients(call, known, options)
    return Inputs(
        q=gather(call, x.q, dq, normalised=options.normalise),
        k=gather(call, x.k, dk, normalised=options.normalise),
        v=dv if dv.dtype == x.v.dtype else cast_to(dv, x.v.dtype),
        p=gather(call, x.p, dp, normalised=options.normalise),
        g=add_partials(dg, call.H, x.g.dtype),
        beta=add_partials(dbeta, call.H, x.beta.dtype),
        initial=dinitial,
        cu_seqlens=None,
    )
