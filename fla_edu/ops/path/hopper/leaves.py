"""`path_product_kernel` and `path_prepare_kernel` in one, which reads `w` once, for 16-bit inputs."""

import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import View
from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.inverse import SQUARE, complete_inverse, in_the_diagonal_blocks, invert_blocks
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
    transposed,
    vectors,
)
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, in_head, own_chunk
from fla_edu.ops.path.hopper.inputs import (
    between,
    expect,
    factors_in,
    in_unit,
    load_factors,
    load_gates,
    load_input,
    new_tile,
    sum_gates,
)
from fla_edu.ops.path.hopper.rows import Part, by_row, result, store_numbers, store_tile
from fla_edu.ops.path.hopper.stream import arrive, can_be_copied, own_values
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.settings import HopperTiles
from fla_edu.ops.path.units import rounded_to, split, units_of
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


@jit
def multiply_factors(
    w_in: View, betas: View, w: Shared, scaled: Shared, X: Shared, minus_Y: Shared, saved: Saved, rests: tl.tensor,
    chunk: PathChunk, plan: PathPlan,
) -> None:
    """Fills in the four tiles, and stores `X` and `P`."""
    VECTORS: gl.constexpr = result(plan.BK, 4)
    whole = Part(start=0, end=CHUNK)
    w_rest, kept = new_tile(plan.BK), vectors(2, CHUNK)
    x, beta_x = load_factors(w_in, betas, kept, chunk, plan)
    high, rest = split(x, gl.float16)
    w.store(high)
    w_rest.store(rest)
    scaled.store(beta_x.to(gl.float16))
    publish()

    # 1. The inverse.
    pairs = start_adding(w, transposed(w_rest), start(w_rest, transposed(w), SQUARE))
    pairs = start_adding(w, transposed(w), pairs)
    factors = factors_in(kept, gl.SliceLayout(1, SQUARE))
    minus_beta = -factors.share * factors.beta
    i, j = places(SQUARE)
    pairs = gl.where(i > j, finish(pairs), 0.0)
    minus_A = -factors.beta[:, None] * pairs
    high, rest = split(minus_beta[:, None] * pairs, gl.float16)
    A_high, A_rest = operand(high, gl.float16, VECTORS), operand(rest, gl.float16, VECTORS)
    inside = in_the_diagonal_blocks()
    below = operand(gl.where(inside, 0.0, minus_A), gl.float16, SQUARE)
    complete_inverse(invert_blocks(gl.where(inside, minus_A, 0.0)).to(gl.float16) * inside.to(gl.float16), below, X)
    publish()

    # 2. Y solves (I + A) Y = scaled. Solving again for what is left over makes up for the rounded inverse.
    rough = start(X, scaled, VECTORS)
    store_tile(saved.inverses, chunk.shared * CHUNK, whole, X.load(whole_rows(CHUNK)), plan)
    rough = rounded_to(finish(rough), gl.float16)
    minus_Y.store((-rough).to(gl.float16))
    exact = w.load(VECTORS).to(gl.float32) + w_rest.load(VECTORS).to(gl.float32)
    missing = rough + by_row(minus_beta, VECTORS) * exact  # like `correction`, it has the sign of `minus_Y`
    publish()
    missing = start_adding(A_high, minus_Y, start_adding(A_rest, minus_Y, missing))
    missing, _a, _b = hopper.warpgroup_mma_wait(0, deps=[missing, A_high, A_rest])
    correction = new_tile(plan.BK)
    correction.store(missing.to(gl.float16))
    publish()
    solved = finish(start(X, correction, VECTORS))
    barrier()
    correction.store(solved.to(gl.float16))
    publish()

    # 5. The product. That of the two small parts does not count.
    for first in gl.static_range(0, plan.BK, CHUNK):
        wT, restT = transposed(w.slice(first, CHUNK, 1)), transposed(w_rest.slice(first, CHUNK, 1))
        P = finish(start_adding(wT, minus_Y, start_adding(wT, correction, start(restT, minus_Y, VECTORS))))
        row = first + gl.arange(0, CHUNK, gl.SliceLayout(1, VECTORS))[:, None]
        P = gl.where(row == gl.arange(0, plan.BK, gl.SliceLayout(0, VECTORS))[None, :], P + 1, P)
        P_high, P_rest = split(P, gl.float16)
        store_tile(saved.products, 2 * chunk.shared * plan.BK + first, whole, P_high, plan)
        store_tile(rests, 2 * chunk.shared * plan.BK + first, whole, P_rest, plan)


@jit(do_not_specialize=VARYING)
def path_hopper_leaves_kernel(
    q_in: View, k_in: View, v_in: View, w_in: View, betas: View, g: View, saved: Saved, rests: tl.tensor,
    scale: tl.tensor, ALIGNED: gl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """`X`, `P`, `keys = k - U^T w`, `queries = q - E Y`, and the softmax among a chunk's own tokens.

    The grid is (head of `k`, chunk), and a program owns one, with all the heads of `q` that share it. Lesson 10.
    """
    DTYPE: gl.constexpr = v_in.data.dtype.element_ty
    VECTORS: gl.constexpr = result(plan.BK, 4)
    OUTPUT: gl.constexpr = result(plan.BV, 4)
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        expect(k_in, chunk, plan.K)
        expect(q_in, chunk, plan.K)
        expect(v_in, chunk, plan.V)
        whole, k_unit = Part(start=0, end=CHUNK), units_of(saved, chunk, scale, plan).k
        w, scaled, X, minus_Y = new_tile(plan.BK), new_tile(plan.BK), new_tile(CHUNK), new_tile(plan.BK)
        multiply_factors(w_in, betas, w, scaled, X, minus_Y, saved, rests, chunk, plan)

        # 2. What the factors take from the keys.
        k, minus_U = new_tile(plan.BK), new_tile(CHUNK)
        k.store(in_unit(load_input(k_in, chunk, plan), k_unit))
        publish()
        i, j = places(SQUARE)
        minus_U.store(gl.where(i > j, -finish(start(scaled, transposed(k), SQUARE)), 0.0).to(gl.float16))
        publish()
        taken = finish(start(X, minus_U, SQUARE))
        barrier()
        minus_U.store(taken.to(gl.float16))
        v = own_values(v_in, chunk, ALIGNED, plan)
        publish()

        # 5. The keys at the end.
        keys = finish(start_adding(transposed(minus_U), w, k.load(VECTORS).to(gl.float32)))
        store_tile(saved.keys, chunk.shared * CHUNK, whole, keys, plan)

        t, parts = gl.arange(0, CHUNK, TOKENS), vectors(2, CHUNK)
        for member in tl.range(plan.GROUP, disable_licm=True):
            own = in_head(chunk, member)
            units = units_of(saved, own, scale, plan)
            q, gates = load_input(q_in, own, plan), load_gates(g, own, scale)
            barrier()
            G, total = sum_gates(gates, parts), gl.sum(gates.to(gl.float64), 0)
            gl.store(saved.from_start + own.index * CHUNK + t, G.to(gl.float32))
            gl.store(saved.to_end + own.index * CHUNK + t, (total - G).to(gl.float32))
            gl.store(saved.totals + 2 * own.index, total.to(gl.float32))
            q = operand(in_unit(q, units.q), gl.float16, SQUARE)
            arrive()

            # 3, 4, 5. Who notices, the scores, and the queries at the start.
            noticed, plain = start(q, transposed(w), SQUARE), start(q, transposed(k), SQUARE)
            E = operand(gl.where(i >= j, finish_with(noticed, q, 1), 0.0), gl.float16, SQUARE)
            scores = hopper.warpgroup_mma_wait(0, deps=[start_adding(E, minus_U, plain), E, q])[0]
            left = operand(E, gl.float16, VECTORS)
            queries = start_adding(left, minus_Y, gl.convert_layout(q, VECTORS).to(gl.float32))
            scores = gl.where(i >= j, units.score * scores + between(parts), -float("inf"))
            store_tile(saved.queries, own.index * CHUNK, whole, finish_with(queries, left), plan)

            # 4. The first part of the softmax.
            highest = gl.max(scores, 1)
            weights = rounded_to(gl.exp2(scores - highest[:, None]), DTYPE)
            weight = gl.sum(weights, 1)  # as rounded, so that `o` is a true mean of the values
            for_o = operand(weights, DTYPE, OUTPUT)
            o = finish_with(start(for_o, v, OUTPUT), for_o) * by_row(1 / weight, OUTPUT)
            store_tile(saved.o, own.index * CHUNK, whole, o, plan)
            store_numbers(saved.lse + own.index * CHUNK, whole, highest + gl.log2(weight), SQUARE, plan)


def leaves(
    call: PathCall, settings: HopperTiles, x: InputViews, saved: Saved, rests: Tensor | None, scale: float
) -> None:
    call.launch(
        path_hopper_leaves_kernel, settings.leaves, x.q, x.k, x.v, x.w, x.beta, x.g, saved, rests, scale,
        can_be_copied(x.v), shared=True,
    )
