"""The gradients of `q`, `a`, `k`, `b` and `g`: steps 5, 7 and 8 of `naive.py`, once the scans have found `u` and `du`.

With the readers `[q; a]` and the writers `[k; b]` stacked, this is GLA's backward, with `[v; u]` for its values and
`[do; du]` for the gradient of its output. As in `channel/gradients.py`, a tile whose name ends in T has tokens for
columns.

In `dg` each path inside the chunk comes twice, to cancel: in its reader's flow and in its writer's. Both are formed
from the same rounded tiles that the products took, so the rounding cancels too.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.chunks import decayed, find_chunk, launch_over_chunks, store_tile
from fla_edu.ops.channel.gradients import diagonal
from fla_edu.ops.channel.levels import factors, is_reset, sums, top_level
from fla_edu.ops.channel.tables import FROM_START, TO_END, pairs_of, span_of
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.products import dot, precisely, rounded
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, Constant, View, peel
from fla_edu.ops.dplr.stacked import folded, is_first_a, is_upper, load_stacked, pairs, stacked, store_stacked, twice
from fla_edu.ops.dplr.tokens import Tokens
from fla_edu.ops.dplr.units import OF_DSTATE, OF_DU, OF_STATE, OF_U, dot_of_halves, unit_at
from fla_edu.ops.engine.call import Call, Plan, working_dtype
from fla_edu.ops.engine.states import load_state


class Known(NamedTuple):
    """What the scans and `Prepared` leave for the gradients, as one kernel argument."""

    do: View
    u: View
    du: View
    states: Buffer  # [chunks, H, V, K]: S before each chunk, transposed
    dstates: Buffer  # and dS after it
    units: Buffer  # of those four, if they are float16, and otherwise None
    gates: Buffer
    across: Buffer
    finest: Buffer
    WIDTH: Constant  # of `gates` and `across`


@triton.jit
def operand(x: tl.tensor, known: Known, plan: Plan) -> tl.tensor:
    """`x` as `times` will see it."""
    like = tl.zeros((1,), known.states.dtype.element_ty)
    return x.to(tl.float32) if like.dtype == tl.float16 else rounded(x.to(tl.float32), like, plan.PRECISION)


@triton.jit
def times(xT: tl.tensor, dscores: tl.tensor, total: tl.tensor, known: Known, plan: Plan) -> tl.tensor:
    """`total + xT @ dscores`. A level's factors span more than float16 does."""
    xT = operand(xT, known, plan)
    return dot(xT, dscores, total, plan.PRECISION) if known.units is None else dot_of_halves(xT, dscores, total)


@triton.jit
def mix(
    x: Tokens, known: Known, finest: tl.tensor, gT: tl.tensor, dscores: tl.tensor, oursT: tl.tensor, theirsT: tl.tensor,
    doursT: tl.tensor, netT: tl.tensor, plan: Plan, REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`channel/naive.mix`. Add its paths to `netT`, and to the gradient of the readers; of the writers if `REVERSE`."""
    for level in tl.range(finest, top_level(plan) + 1, disable_licm=True, num_stages=1):
        here = tl.where(pairs(level, level == finest, plan), dscores, 0.0).to(dscores.dtype)
        d = sums(gT, tl.trans(span_of(level, x.tables, plan)))
        ours, theirs = factors(-d if REVERSE else d)
        foundT = times(theirsT * twice(theirs), here if REVERSE else tl.trans(here), None, known, plan)
        doursT += foundT * twice(ours)
        flowT = folded(operand(oursT * twice(ours), known, plan) * foundT)
        netT = netT - flowT if REVERSE else netT + flowT

    # A token's own pairs cross no gate, and stay out of the flows.
    t = tl.arange(0, 2 * plan.CHUNK) % plan.CHUNK
    own = tl.where(t[:, None] == t[None, :], dscores, 0.0).to(dscores.dtype)
    return times(theirsT, own if REVERSE else tl.trans(own), doursT, known, plan), netT


@triton.jit(do_not_specialize=VARYING)
def dplr_gradients_kernel(
    x: Tokens, known: Known, dq: View, dk: View, da: View, db: View, dg: View, scale: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """`dg[t]` is the paths that cross the chunk's end, and those that end at `t` or later, less those that start there.

    The grid is (chunk, head, tile of the keys). A program's channels never meet the others. Lesson 21.
    """
    tile, index = peel(tl.program_id(0), tl.cdiv(plan.K, plan.BK))
    at = find_chunk(index, cu_seqlens, T, N, segments, H, plan)
    if at.rows.size > 0:
        keys, finest = tile * plan.BK + tl.arange(0, plan.BK), tl.load(known.finest + at.number)
        reads, writes, is_first = stacked(at, plan, True), stacked(at, plan, False), is_first_a(plan)
        gT = tl.trans(tl.load(decayed(known.gates, at.number, keys, known.WIDTH, plan)))  # [BK, CHUNK]
        across = tl.load(known.across + at.number * known.WIDTH + keys)
        state_unit = unit_at(known.units, at.number, OF_STATE)
        dstate_unit = unit_at(known.units, at.number, OF_DSTATE)
        dread_units = tl.where(is_upper(plan), scale, unit_at(known.units, at.number, OF_DU))
        written_units = tl.where(is_upper(plan), 1.0, unit_at(known.units, at.number, OF_U))[None, :]

        # 5, 7. Every sum over the values: the readers' paths from the entering state, the writers' into the leaving
        # one, the gradients of the scores, and the paths that pass the whole chunk.
        dreadersT, dwritersT = twice(tl.zeros(gT.shape, tl.float32)), twice(tl.zeros(gT.shape, tl.float32))
        dscores = tl.zeros((2 * plan.CHUNK, 2 * plan.CHUNK), tl.float32)
        passing = tl.zeros((plan.BK, plan.BK), tl.float32)  # only its diagonal counts
        for first in tl.range(0, plan.V, plan.BV, disable_licm=True):
            values = first + tl.arange(0, plan.BV)
            state = tl.trans(load_state(known.states, at.number, values, keys, plan.V, plan.K, False))  # [BK, BV]
            dstateT = load_state(known.dstates, at.number, values, keys, plan.V, plan.K, False)
            dread = load_stacked(known.do, known.du, reads, values, plan.V, plan)  # [2 * CHUNK, BV]
            writtenT = tl.trans(load_stacked(x.v, known.u, writes, values, plan.V, plan))
            dreadersT = dot(state, tl.trans(dread), dreadersT, plan.PRECISION)
            dwritersT = dot(tl.trans(dstateT), writtenT, dwritersT, plan.PRECISION)
            dscores = dot(dread, writtenT, dscores, plan.PRECISION)
            passing = dot(state, dstateT, passing, plan.PRECISION)
        crossing = across * (tl.sum(diagonal(passing), 1) * state_unit * dstate_unit)
        dscores = operand(tl.where(is_first[:, None], 0.0, dscores * dread_units[:, None] * written_units), known, plan)

        # 1, 8. Their decays. `netT` is the paths that end at each token, less those that start there.
        readersT = tl.trans(load_stacked(x.q, x.a, reads, keys, plan.K, plan))  # [BK, 2 * CHUNK]
        writersT = tl.trans(load_stacked(x.k, x.b, writes, keys, plan.K, plan))
        from_start = twice(tl.exp2(sums(gT, tl.trans(span_of(FROM_START, x.tables, plan)))))
        dreadersT *= state_unit * dread_units[None, :] * tl.where(is_first[None, :], 1.0, from_start)
        dwritersT *= dstate_unit * written_units * twice(tl.exp2(sums(gT, tl.trans(span_of(TO_END, x.tables, plan)))))
        not_last = at.rows.t[None, :] < at.rows.size - 1  # the last token's paths cross no gate here
        leavingT = tl.where(not_last, folded(writersT * dwritersT), 0.0)
        crossing += tl.sum(leavingT, 1)
        netT = folded(tl.where(is_first[None, :], 0.0, readersT * dreadersT)) - leavingT

        # 5, 7. The paths inside the chunk. One loop over the levels for both sides would spill.
        dreadersT, netT = mix(x, known, finest, gT, dscores, readersT, writersT, dreadersT, netT, plan, False)
        store_stacked(dq, da, reads, keys, tl.trans(dreadersT), plan)
        dwritersT, netT = mix(x, known, finest, gT, dscores, writersT, readersT, dwritersT, netT, plan, True)
        store_stacked(dk, db, writes, keys, tl.trans(dwritersT), plan)

        # 8. The paths that cross the chunk's end; then, going back, add those that end and drop those that start.
        dgT = crossing[:, None] + precisely(netT, pairs_of(top_level(plan), 1, x.tables, plan), netT)
        store_tile(dg, at, keys, plan.K, tl.trans(tl.where(is_reset(gT), 0.0, dgT)))


def gradients(call: Call, x: Tokens, known: Known, scale: float, unfinished: bool) -> list[Tensor]:
    """`dq`, `dk`, `da`, `db` and `dg`, all with the heads of `v`. What is still to be added to is never float16."""
    wide = working_dtype(call.like.dtype, call.K)
    dtypes = [wide if unfinished or keys.group > 1 else keys.data.dtype for keys in (x.q, x.k, x.a, x.b)]
    found = [call.per_token(dtype, call.H, call.K) for dtype in (*dtypes, x.g.given.data.dtype)]
    tiles = call.settings.gradients
    shares = cdiv(call.K, tiles.BK)
    launch_over_chunks(call, dplr_gradients_kernel, tiles, shares, x, known, *map(call.view, found), scale)
    return found
