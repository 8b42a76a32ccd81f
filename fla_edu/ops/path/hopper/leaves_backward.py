"""`path_inside_kernel` and `path_gradients_kernel` in one, for 16-bit inputs and heads of up to 64.

It makes the factors once, and `ds` stays on the chip. The tiles of wider heads would not fit in shared memory.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.products import unit_for
from fla_edu.ops.common.tiles import View, head_of
from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.inverse import SQUARE
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    TOKENS,
    finish,
    finish_with,
    operand,
    places,
    publish,
    start,
    start_adding,
    tiles,
    transposed,
    vectors,
)
from fla_edu.ops.engine.hopper.ranges import measure, over, store_in_range
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, outside, own_chunk
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.hopper.inputs import (
    between,
    factors_in,
    in_unit,
    load_factors,
    load_gates,
    load_input,
    new_tile,
    sum_gates,
)
from fla_edu.ops.path.hopper.rows import Part, addresses, load_numbers, load_tile, store_rows
from fla_edu.ops.path.hopper.stream import arrive, can_be_copied, fetch, own_values
from fla_edu.ops.path.leaves import FLOOR
from fla_edu.ops.path.leaves_backward import WHOLE_WEIGHT
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.settings import PathTiles
from fla_edu.ops.path.tree_backward import BlockSums
from fla_edu.ops.path.units import LEAST_GRADIENT, LIFT, LOWER, units_of
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


class Leaf(NamedTuple):
    """A chunk's inputs, in their units, and what steps 1 to 3 make of them."""

    q: Shared
    k: Shared
    w: Shared
    scaled: Shared
    X: Shared
    minus_U: Shared
    minus_Y: Shared
    E: Shared


@jit
def rows_if(condition: tl.tensor) -> Part:
    return Part(start=0, end=gl.where(condition, CHUNK, 0))


@jit
def store_chunk(out: View, chunk: PathChunk, x: tl.tensor, WIDTH: gl.constexpr, plan: PathPlan) -> None:
    head = head_of(out, chunk.batch, chunk.head)
    store_rows(head.first + chunk.start * head.stride, head.stride, Part(start=0, end=chunk.tokens), x, WIDTH, plan)


@jit
def store_tokens(out: View, chunk: PathChunk, x: tl.tensor, LAYOUT: gl.constexpr) -> None:
    head, t = head_of(out, chunk.batch, chunk.head), gl.arange(0, CHUNK, LAYOUT)
    gl.store(head.first + (chunk.start + t) * head.stride, x.to(head.first.dtype.element_ty), t < chunk.tokens)


@jit
def load_digits(digits: tl.tensor, chunk: PathChunk, wanted: tl.tensor, plan: PathPlan) -> tl.tensor:
    first = digits + chunk.index * (CHUNK * CHUNK)
    pointers, inside = addresses(first, CHUNK, rows_if(wanted), CHUNK, CHUNK, whole_rows(CHUNK), plan)
    return gl.load(pointers, inside, other=0.0)


@jit
def scores_again(x: Leaf, kept: Shared) -> tl.tensor:
    """Steps 2 to 4, without the gates. Fills in the factors, and `E` without the balance."""
    i, j = places(SQUARE)
    overlaps, noticed = start(x.scaled, transposed(x.k), SQUARE), start(x.q, transposed(x.w), SQUARE)
    Y, plain = start(x.X, x.scaled, SQUARE), start(x.q, transposed(x.k), SQUARE)
    x.minus_U.store(gl.where(i > j, -finish(overlaps, 3), 0.0).to(gl.float16))
    noticed = gl.where(i >= j, finish(noticed, 2), 0.0)
    x.E.store((noticed * factors_in(kept, gl.SliceLayout(0, SQUARE)).balance[None, :]).to(gl.float16))
    E = operand(noticed, gl.float16, SQUARE)
    publish()
    taken = start(x.X, x.minus_U, SQUARE)
    x.minus_Y.store((-finish(Y, 2)).to(gl.float16))
    plain, taken = hopper.warpgroup_mma_wait(0, deps=[plain, taken])
    barrier()
    x.minus_U.store(taken.to(gl.float16))
    publish()
    return finish_with(start_adding(E, x.minus_U, plain), E)


@jit
def gate_gradients(ds: tl.tensor, sums: BlockSums, chunk: PathChunk) -> tl.tensor:
    """Step 14. Going back past token t adds its pairs with earlier keys, and drops those with later queries."""
    before, after = outside(chunk, 1)
    t = gl.arange(0, CHUNK, TOKENS)
    as_query = gl.load(sums.dfrom_start + chunk.index * CHUNK + t, before & (t >= 0), other=0.0)
    as_key = gl.load(sums.dto_end + chunk.index * CHUNK + t - 1, after & (t > 0), other=0.0)  # that of token t - 1
    crossing = gl.load(sums.dtotals + chunk.index, before & after, other=0.0)
    i, j = places(SQUARE)
    ds = gl.where(i > j, ds, 0.0)
    as_query += gl.convert_layout(gl.sum(ds, 1), TOKENS) - gl.convert_layout(gl.sum(ds, 0), TOKENS)
    return tl.cumsum(as_query, 0, reverse=True) + tl.cumsum(as_key, 0) + crossing


@jit(do_not_specialize=VARYING)
def path_hopper_gradients_kernel(
    q_in: View, k_in: View, v_in: View, w_in: View, betas: View, g: View, do_in: View, dq_out: View, dk_out: View,
    dv_out: View, dw_out: View, dbeta_out: View, dg_out: View, saved: Saved, fine: tl.tensor, sums: BlockSums,
    whole: WholeRows, scale: tl.tensor, ALIGNED: gl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`ds` among a chunk's own tokens, and from it and the leaf's gradients all those of the inputs.

    The grid is (head, chunk), and a program owns one. Every tile is a `SQUARE`. Lesson 11.
    """
    DTYPE: gl.constexpr = do_in.data.dtype.element_ty
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SQUARE)
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        before, after = outside(chunk, 1)
        own, every = chunk.index * CHUNK, Part(start=0, end=CHUNK)
        x = Leaf(
            q=new_tile(CHUNK), k=new_tile(CHUNK), w=new_tile(CHUNK), scaled=new_tile(CHUNK), X=new_tile(CHUNK),
            minus_U=new_tile(CHUNK), minus_Y=new_tile(CHUNK), E=new_tile(CHUNK),
        )
        v, do, dP = own_values(v_in, chunk, ALIGNED, plan), own_values(do_in, chunk, ALIGNED, plan), new_tile(CHUNK)
        fetch(x.X, saved.inverses + chunk.shared * (CHUNK * CHUNK), CHUNK, CHUNK, CHUNK)
        fetch(dP, sums.dproducts.digits + own * CHUNK, CHUNK, rows_if(before & after).end, CHUNK)
        q, k, gates = load_input(q_in, chunk, plan), load_input(k_in, chunk, plan), load_gates(g, chunk, scale)
        units, unit = units_of(saved, chunk, scale, plan), gl.load(whole.units + chunk.stream)
        parts, kept = vectors(2, CHUNK), vectors(2, CHUNK)
        w, scaled = load_factors(w_in, betas, kept, chunk, plan)
        x.q.store(in_unit(q, units.q))
        x.k.store(in_unit(k, units.k))
        x.w.store(w.to(gl.float16))
        x.scaled.store(scaled.to(gl.float16))
        sum_gates(gates, parts)
        arrive()

        # What is loaded here arrives while the scores are made again.
        lse = load_numbers(saved.lse + own, every, SQUARE, plan)
        mean = load_numbers(whole.means + own, every, SQUARE, plan)
        earlier = load_numbers(sums.dfrom_start + own, rows_if(before), SQUARE, plan)
        dv = load_tile(sums.dv, own, rows_if(after), CHUNK, plan)
        dq_digits = load_digits(sums.dq.digits, chunk, before, plan)
        dk_digits = load_digits(sums.dk.digits, chunk, after, plan)
        dq_unit = gl.load(sums.dq.units + chunk.index, before, other=0.0)
        dk_unit = gl.load(sums.dk.units + chunk.index, after, other=0.0)
        dP_unit = gl.load(sums.dproducts.units + chunk.index, before & after, other=0.0)
        marked = is_marked(saved, chunk)
        lift = LIFT - load_numbers(saved.lse_rest + own, rows_if(marked), SQUARE, plan)
        scores = scores_again(x, kept)

        # 9, 14. The gradients of the scores, the values and the gates. A row of `ds` is mended to sum to 0.
        rounded = tiles(1, CHUNK, CHUNK, DTYPE).index(0)  # any later, it could get the place of `v` while that is read
        dweights = start(do, transposed(v), SQUARE)
        i, j = places(SQUARE)
        scores = gl.where(i >= j, units.score * scores + between(parts), -float("inf"))
        pointers, _inside = addresses(fine + own * CHUNK, CHUNK, every, CHUNK, CHUNK, SQUARE, plan)
        scores = gl.load(pointers, marked, other=scores)
        weights = gl.exp2(scores - lse[:, None] + lift[:, None])
        rounded.store(weights.to(DTYPE))
        publish()
        new_dv = start_adding(transposed(rounded), do, dv)
        dscores = weights * ((1 / unit) * finish(dweights, 1) - mean[:, None])
        dscores = gl.where(weights > WHOLE_WEIGHT, 0.0, dscores)
        dscores -= weights * ((earlier + gl.sum(dscores, 1)) * LOWER)[:, None]
        dv = finish(new_dv)
        barrier()  # a store passes through shared memory, in any place that is not named again
        store_chunk(dv_out, chunk, dv * LOWER, plan.V, plan)
        if g is not None:
            dg = gate_gradients(dscores, sums, chunk) * (unit * scale * LOWER)
            store_tokens(dg_out, chunk, gl.where(gates == FLOOR, 0.0, dg), TOKENS)

        # The four gradients that go on get one unit.
        largest = gl.max(gl.max(gl.abs(dscores), 1), 0)
        gl.store(sums.largest_ds + chunk.index, largest)
        common = gl.maximum(gl.maximum(unit_for(largest, LEAST_GRADIENT), dP_unit), gl.maximum(dq_unit, dk_unit))
        ds, dqueries, dkeys = new_tile(CHUNK), new_tile(CHUNK), new_tile(CHUNK)
        ds.store(in_unit(dscores, common))
        dqueries.store((dq_digits.to(gl.float32) * (dq_unit * over(common))).to(gl.float16))
        dkeys.store((dk_digits.to(gl.float32) * (dk_unit * over(common))).to(gl.float16))
        dP_unit *= over(common)
        unit *= common * LOWER * scale
        factors = factors_in(kept, BY_ROW)
        beta, balance = factors.beta[:, None], factors.balance[:, None]
        publish()

        # 11. Back through steps 4 and 5. Each product gets a unit of its own, and a sum is in that of its last term.
        for_dY, for_dU = start(x.w, dP, SQUARE), start(x.w, transposed(dkeys), SQUARE)
        for_dE = start_adding(dqueries, transposed(x.minus_Y), start(ds, transposed(x.minus_U), SQUARE))
        for_dY, for_dU = hopper.warpgroup_mma_wait(2, deps=[for_dY, for_dU])
        for_dU = start_adding(transposed(x.E), ds, balance * for_dU)
        for_dY = start_adding(transposed(x.E), dqueries, (dP_unit * balance) * for_dY)
        dq = start_adding(ds, x.k, dqueries.load(SQUARE).to(gl.float32))
        for_dE, for_dU, for_dY, dq = hopper.warpgroup_mma_wait(0, deps=[for_dE, for_dU, for_dY, dq])
        for_dU, for_dY = for_dU * over(balance), for_dY * over(balance)
        dU, dY, dE = x.E, dqueries, new_tile(CHUNK)  # reusing tiles leaves room for a second program
        maxima = vectors(3, CHUNK)
        dE_unit = store_in_range(dE, gl.where(i >= j, for_dE, 0.0), maxima.index(0))  # its barrier frees the other two
        dU_unit = store_in_range(dU, -for_dU, maxima.index(1))
        dY_unit = store_in_range(dY, -for_dY, maxima.index(2))
        dq *= over(dE_unit)
        publish()

        # 12. Back through the inverse.
        dq = start_adding(dE, x.w, dq)
        for_FU, for_FY = start(transposed(x.X), dU, SQUARE), start(transposed(x.X), dY, SQUARE)
        store_chunk(dq_out, chunk, (dE_unit * unit * units.k) * finish(dq, 2), plan.K, plan)
        for_FU, for_FY = hopper.warpgroup_mma_wait(0, deps=[for_FU, for_FY])
        FU, dA, through_P, for_FY = dU, dY, dP, dY_unit * for_FY
        FU_unit = store_in_range(FU, gl.where(i > j, dU_unit * for_FU, 0.0), maxima.index(1))
        FY_unit = measure(for_FY, maxima.index(2), gl.float16)
        FY = operand(for_FY * over(FY_unit), gl.float16, SQUARE)
        dk = start_adding(transposed(ds), x.q, dkeys.load(SQUARE).to(gl.float32))
        for_dA, dw = start(FY, transposed(x.minus_Y), SQUARE), start(x.minus_U, dkeys, SQUARE)
        publish()
        dk, for_dA, dw, _ = hopper.warpgroup_mma_wait(0, deps=[dk, for_dA, dw, FY])
        dk = start_adding(transposed(FU), x.scaled, dk * over(FU_unit))
        for_dA = start_adding(FU, transposed(x.minus_U), for_dA * (FY_unit * over(FU_unit)))
        dscaled = start_adding(FU, x.k, for_FY * over(FU_unit))
        dw = start_adding(transposed(dE), x.q, dw * over(dE_unit))
        for_P = start(x.w, transposed(dP), SQUARE)
        dk, for_dA, dscaled, dw, for_P = hopper.warpgroup_mma_wait(0, deps=[dk, for_dA, dscaled, dw, for_P])

        # 13. Back to beta and w, and out of the units. In `dw`, the term `-Y dP^T` is `X through_P`.
        for_dA, for_P = gl.where(i > j, FU_unit * for_dA, 0.0), -(dP_unit * beta) * for_P
        dA_unit = measure(gl.maximum(gl.abs(for_dA), gl.abs(for_P)), maxima.index(0), gl.float16)
        dA.store(in_unit(for_dA, dA_unit))
        through_P.store(in_unit(for_P, dA_unit))
        store_chunk(dk_out, chunk, (FU_unit * unit * units.q) * dk, plan.K, plan)
        dscaled, dw = dscaled * (FU_unit * over(dA_unit)), dw * (dE_unit * over(dA_unit))
        publish()
        dscaled = start_adding(dA, x.w, dscaled)
        dw = start_adding(transposed(dA), x.scaled, start_adding(x.X, through_P, dw))
        dscaled, dw = hopper.warpgroup_mma_wait(0, deps=[dscaled, dw])
        unit *= dA_unit * units.q * units.k
        dbeta = unit * factors.unit * factors.unit * gl.sum(dscaled * x.w.load(SQUARE).to(gl.float32), 1)
        store_tokens(dbeta_out, chunk, dbeta, BY_ROW)
        store_chunk(dw_out, chunk, (unit / factors.unit * factors.share)[:, None] * (dw + beta * dscaled), plan.K, plan)


def all_gradients(
    call: PathCall, settings: PathTiles, x: InputViews, do: View, saved: Saved, fine: Tensor, sums: BlockSums,
    whole: WholeRows, scale: float, *, into: InputViews,
) -> None:
    """Writes each gradient `into` the member that has its input's name."""
    aligned = can_be_copied(x.v, do)
    call.launch(path_hopper_gradients_kernel, settings, *x, do, *into, saved, fine, sums, whole, scale, aligned)
