"""Steps 9 and 11 to 14 of `naive.py`: from the gradients of the leaves to those of the inputs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.products import inverse, unit_for
from fla_edu.ops.common.tiles import View, head_of, load_rows, optional_view
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import (
    PathChunk,
    chunk_row,
    chunk_tile,
    load_chunk,
    matrix_slice,
    outside,
    own_chunk,
    rows_of,
    shared_tile,
    store_chunk,
)
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.leaves import FLOOR, noticed, scaled_gates, scores_inside, taken
from fla_edu.ops.path.records import Inputs, Saved, WholeRows
from fla_edu.ops.path.tree_backward import BlockSums
from fla_edu.ops.path.units import LEAST_GRADIENT, LIFT, LOWER, in_unit, load_factors, matmul, scaled_to_fit, units_of
from fla_edu.runtime.replay import empty, recorded

LEAST = tl.constexpr(2.0**-40)  # for the unit of a product, as the terms beside it are divided by that
WHOLE_WEIGHT = tl.constexpr(2.0**LIFT.value - 1)  # with it, the rest of a row has less than 2^-LIFT


@triton.jit(do_not_specialize=VARYING)
def path_inside_kernel(
    q_in: View, k_in: View, v_in: View, w_in: View, betas: View, g: View, do_in: View, dv_out: View, dg_out: View,
    ds_out: View, saved: Saved, fine: tl.tensor, sums: BlockSums, whole: WholeRows, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`ds = weights * (do v^T - mean)` among a chunk's own tokens, which completes `dv` and `dg`.

    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        t = tl.arange(0, plan.CHUNK)
        units = units_of(saved, chunk, scale, plan)
        unit = tl.load(whole.units + chunk.stream)
        before, after = outside(chunk, 1)
        q = in_unit(load_chunk(q_in, chunk, plan.K, plan.BK, plan), units.q, DTYPE)
        k = in_unit(load_chunk(k_in, chunk, plan.K, plan.BK, plan), units.k, DTYPE)
        v = load_chunk(v_in, chunk, plan.V, plan.BV, plan)
        do = load_chunk(do_in, chunk, plan.V, plan.BV, plan)
        w, factors = load_factors(w_in, betas, chunk, DTYPE, plan)
        X = tl.load(shared_tile(saved.inverses, chunk, plan.CHUNK, plan))
        gates = scaled_gates(g, chunk, scale, plan)

        # 2, 3, 4. The scores again.
        minus_U, _minus_Y = taken(k, (factors.beta[:, None] * w).to(DTYPE), X)
        E = noticed(q, w.to(DTYPE))
        scores = scores_inside(q, k, minus_U, E, tl.cumsum(gates.to(tl.float64), 0), units.score)
        marked = is_marked(saved, chunk)
        if marked:
            scores = tl.load(chunk_tile(fine, chunk, plan.CHUNK, plan))

        # 9. The gradients of the scores and the values.
        lift = LIFT - tl.load(chunk_row(saved.lse_rest, chunk, plan), marked, 0.0)
        weights = tl.exp2(scores - tl.load(chunk_row(saved.lse, chunk, plan))[:, None] + lift[:, None])
        dweights = (1 / unit) * matmul(do, tl.trans(v))
        ds = weights * (dweights - tl.load(chunk_row(whole.means, chunk, plan))[:, None])
        # A whole row of `ds` sums to 0. What is left is the error of its mean, which a large weight would pass on.
        earlier = tl.load(chunk_row(sums.dfrom_start, chunk, plan), before, 0.0)
        ds = tl.where(weights > WHOLE_WEIGHT, 0.0, ds)  # nothing but that error
        ds -= weights * ((earlier + tl.sum(ds, 1)) * LOWER)[:, None]
        largest = tl.max(tl.abs(ds))
        tl.store(sums.largest_ds + chunk.index, largest)
        store_chunk(ds_out, chunk, plan.CHUNK, in_unit(ds, unit_for(largest, LEAST_GRADIENT), DTYPE), plan)
        weightsT = tl.trans(weights.to(do.dtype))
        dv = matmul(weightsT, do, tl.load(chunk_tile(sums.dv, chunk, plan.BV, plan), after, 0.0))
        store_chunk(dv_out, chunk, plan.V, dv * LOWER, plan)

        # 14. Going back past token t adds its pairs with earlier keys, and drops those with later queries.
        if g is not None:
            ds = tl.where(t[:, None] > t[None, :], ds, 0.0)
            as_query = tl.sum(ds, 1) - tl.sum(ds, 0) + earlier
            as_key = tl.load(chunk_row(sums.dto_end, chunk, plan) - 1, after & (t > 0), 0.0)  # that of token t - 1
            dg = tl.cumsum(as_query, 0, reverse=True) + tl.cumsum(as_key, 0)
            dg += tl.load(sums.dtotals + chunk.index, before & after, 0.0)
            dg = tl.where(gates == FLOOR, 0.0, dg * (unit * scale * LOWER))
            store_chunk(dg_out, chunk, 1, dg[:, None], plan)


class InsideGradients(NamedTuple):
    ds: Tensor  # [B, T, H, at least CHUNK]: each query's, for the keys of its own chunk; see `largest_ds`
    dv: Tensor  # a share for each head of `q`
    dg: Tensor | None


@recorded
def _reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(dtype)


def inside(
    call: PathCall, x: Inputs, views: InputViews, do: View, saved: Saved, fine: Tensor, sums: BlockSums,
    whole: WholeRows, scale: float, *, spare: Tensor,
) -> InsideGradients:
    """`ds` borrows the memory of `spare`, which is shaped like `q`, if its rows are long enough."""
    dv = call.shares(x.v)
    dg = None if x.g is None else call.shares(x.g)
    if call.K >= call.settings.chunk:
        ds = _reinterpret(spare, call.working_dtype)
    else:
        ds = empty(spare, (call.B, call.T, call.H, call.settings.chunk), call.working_dtype)
    call.launch(
        path_inside_kernel, call.settings.inside, views.q, views.k, views.v, views.w, views.beta, views.g, do,
        call.view(dv), optional_view(dg, call.H), call.view(ds), saved, fine, sums, whole, scale,
    )
    return InsideGradients(ds=ds, dv=dv, dg=dg)


@triton.jit
def w_times(
    dP: tl.tensor, w_in: View, w_unit: tl.tensor, chunk: PathChunk, TRANSPOSED: tl.constexpr, plan: PathPlan
) -> tl.tensor:
    """`w dP` or `w dP^T`, for the digits of a `Scaled`."""
    before, after = outside(chunk, 1)
    total = tl.zeros((plan.CHUNK, plan.BK), tl.float32)
    for first in range(0, plan.BK, plan.SLICE):
        some = first + tl.arange(0, plan.SLICE)
        w = load_rows(head_of(w_in, chunk.batch, chunk.head), rows_of(chunk, plan), some, plan.K)
        part = tl.load(matrix_slice(dP, chunk.index, first, TRANSPOSED, plan), before & after, 0.0)
        total = matmul(in_unit(w, w_unit[:, None], part.dtype), part, total)
    return total


@triton.jit(do_not_specialize=VARYING)
def path_gradients_kernel(
    q_in: View, k_in: View, w_in: View, betas: View, dq_out: View, dk_out: View, dw_out: View, dbeta_out: View,
    ds_in: View, saved: Saved, sums: BlockSums, whole: WholeRows, scale: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dq = dqueries + ds k + dE w`, `dk = dkeys + ds^T q + FU^T scaled`, `dw` and `dbeta`: `naive.prepare_backward`.

    The grid is (head, chunk), and a program owns one. Lesson 11.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        t = tl.arange(0, plan.CHUNK)
        units = units_of(saved, chunk, scale, plan)
        before, after = outside(chunk, 1)

        # The four gradients that arrive are sums over up to T tokens. They get one unit, this chunk's `own`.
        ds = load_chunk(ds_in, chunk, plan.CHUNK, plan.CHUNK, plan).to(tl.float32)
        dq_unit = tl.load(sums.dq.units + chunk.index, before, 0.0)
        dk_unit = tl.load(sums.dk.units + chunk.index, after, 0.0)
        dP_unit = tl.load(sums.dproducts.units + chunk.index, before & after, 0.0)
        ds_unit = unit_for(tl.load(sums.largest_ds + chunk.index), LEAST_GRADIENT)
        own = tl.maximum(tl.maximum(ds_unit, dP_unit), tl.maximum(dq_unit, dk_unit))
        dqueries = (tl.load(chunk_tile(sums.dq.digits, chunk, plan.BK, plan), before, 0.0) * (dq_unit / own)).to(DTYPE)
        dkeys = (tl.load(chunk_tile(sums.dk.digits, chunk, plan.BK, plan), after, 0.0) * (dk_unit / own)).to(DTYPE)
        ds = (ds * (ds_unit / own)).to(DTYPE)
        dP_unit = dP_unit / own
        unit = own * LOWER * scale * tl.load(whole.units + chunk.stream)

        # 2, 3. The factors again. `E` is without the balance: a weak factor's `dbeta` is as large as any.
        q = in_unit(load_chunk(q_in, chunk, plan.K, plan.BK, plan), units.q, DTYPE)
        k = in_unit(load_chunk(k_in, chunk, plan.K, plan.BK, plan), units.k, DTYPE)
        w, factors = load_factors(w_in, betas, chunk, DTYPE, plan)
        w_unit, balance, beta, share = factors
        w, scaled = w.to(DTYPE), (beta[:, None] * w).to(DTYPE)
        X = tl.load(shared_tile(saved.inverses, chunk, plan.CHUNK, plan))
        minus_U, minus_Y = taken(k, scaled, X)
        E = tl.where(t[:, None] >= t[None, :], matmul(q, tl.trans(w)) * balance[None, :], 0.0).to(DTYPE)
        back = inverse(balance)[:, None]

        # 11. Back through steps 4 and 5. Each product gets a unit of its own, and a sum is in that of its last term.
        # No bound will do, as a chunk's queries and keys may be far below their units.
        dE = matmul(dqueries, tl.trans(minus_Y), matmul(ds, tl.trans(minus_U)))
        dE, dE_unit = scaled_to_fit(tl.where(t[:, None] >= t[None, :], dE, 0.0), DTYPE, LEAST)
        dq = matmul(dE, w, matmul(ds, k, dqueries.to(tl.float32)) * (1 / dE_unit))
        store_chunk(dq_out, chunk, plan.K, dE_unit * unit * units.k * dq, plan)
        dU, dU_unit = scaled_to_fit(-matmul(w, tl.trans(dkeys), back * matmul(tl.trans(E), ds)), DTYPE, LEAST)
        dY = (dP_unit * balance)[:, None] * w_times(sums.dproducts.digits, w_in, w_unit, chunk, False, plan)
        dY, dY_unit = scaled_to_fit(-back * matmul(tl.trans(E), dqueries, dY), DTYPE, LEAST)

        # 12. Back through the inverse.
        FU = tl.where(t[:, None] > t[None, :], dU_unit * matmul(tl.trans(X), dU), 0.0)
        FU, FU_unit = scaled_to_fit(FU, DTYPE, LEAST)
        dk = matmul(tl.trans(FU), scaled, matmul(tl.trans(ds), q, dkeys.to(tl.float32)) * (1 / FU_unit))
        store_chunk(dk_out, chunk, plan.K, FU_unit * unit * units.q * dk, plan)
        FY, FY_unit = scaled_to_fit(dY_unit * matmul(tl.trans(X), dY), DTYPE, LEAST)
        dA = matmul(FU, tl.trans(minus_U), matmul(FY, tl.trans(minus_Y)) * (FY_unit / FU_unit))
        dA, dA_unit = scaled_to_fit(tl.where(t[:, None] > t[None, :], FU_unit * dA, 0.0), DTYPE, LEAST)

        # 13. Back to beta and w, and out of the units. In `dw`, the term `-Y dP^T` is `X through_P`.
        dscaled = matmul(FU, k, FY.to(tl.float32) * (FY_unit / FU_unit))
        dscaled = dA_unit * matmul(dA, w, dscaled * (FU_unit / dA_unit))
        unit *= units.q * units.k
        dbeta = unit * w_unit * w_unit * tl.sum(dscaled * w.to(tl.float32), 1)
        store_chunk(dbeta_out, chunk, 1, dbeta[:, None], plan)
        dw = matmul(tl.trans(dE), q, matmul(minus_U, dkeys, beta[:, None] * dscaled) * (1 / dE_unit))
        dw = matmul(tl.trans(dA), scaled, dw * (dE_unit / dA_unit))
        through_P = -(dP_unit * beta)[:, None] * w_times(sums.dproducts.digits, w_in, w_unit, chunk, True, plan)
        through_P, P_unit = scaled_to_fit(through_P, DTYPE, LEAST)
        dw = matmul(X, through_P, dw * (dA_unit / P_unit))
        store_chunk(dw_out, chunk, plan.K, (P_unit * unit / w_unit * share)[:, None] * dw, plan)


class LeafGradients(NamedTuple):
    """All but `dq` have a share for each head of `q`."""

    dq: Tensor
    dk: Tensor
    dw: Tensor
    dbeta: Tensor


def gradients(
    call: PathCall, x: Inputs, views: InputViews, ds: Tensor, saved: Saved, sums: BlockSums, whole: WholeRows,
    scale: float, *, dq: Tensor,
) -> LeafGradients:
    """`dq` is the room for that gradient. It may hold `ds`: a program reads its rows before it writes them."""
    dk, dw, dbeta = call.shares(x.k), call.shares(x.w), call.shares(x.beta)
    call.launch(
        path_gradients_kernel, call.settings.gradients, views.q, views.k, views.w, views.beta, call.view(dq),
        call.view(dk), call.view(dw), call.view(dbeta), call.view(ds), saved, sums, whole, scale,
    )
    return LeafGradients(dq=dq, dk=dk, dw=dw, dbeta=dbeta)
