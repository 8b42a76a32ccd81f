"""`path_product_kernel` and `path_prepare_kernel` in one, which reads `w` once, for 16-bit inputs."""

import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Rows, View, head_of, load_tokens
from fla_edu.ops.engine.hopper.copies import HALVES, are_aligned, whole_rows
from fla_edu.ops.engine.hopper.inverse import SQUARE, complete_inverse, in_the_diagonal_blocks, invert_blocks
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    TOKENS,
    finish,
    finish_with,
    operand,
    places,
    prefetch,
    publish,
    start,
    start_adding,
    tiles,
    transposed,
    vectors,
)
from fla_edu.ops.engine.hopper.ranges import over
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, in_head, own_chunk
from fla_edu.ops.path.hopper.rows import Part, addresses, by_row, result, store_numbers, store_tile
from fla_edu.ops.path.hopper.stream import arrive, fetch
from fla_edu.ops.path.leaves import in_base_2
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.settings import HopperTiles
from fla_edu.ops.path.units import rounded_to, split, unit_of_direction, units_of
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


@jit
def load_input(x: View, chunk: PathChunk, plan: PathPlan) -> tl.tensor:
    """A chunk of `q`, `k` or `w`."""
    head, tokens = head_of(x, chunk.batch, chunk.head), Part(start=0, end=chunk.tokens)
    first = head.first + chunk.start * head.stride
    pointers, inside = addresses(first, head.stride, tokens, plan.K, plan.BK, whole_rows(plan.BK), plan)
    return gl.load(pointers, inside, other=0.0)


@jit
def expect(x: View, chunk: PathChunk, WIDTH: gl.constexpr) -> None:
    """Have a chunk brought to the L2 cache, long before there is room for it."""
    head = head_of(x, chunk.batch, chunk.head)
    t = gl.minimum(gl.arange(0, CHUNK, gl.SliceLayout(1, HALVES)), chunk.tokens - 1)[:, None]
    halves = gl.arange(0, 2, gl.SliceLayout(0, HALVES))[None, :] * (WIDTH // 2)
    prefetch(head.first + (chunk.start + t) * head.stride + halves)


@jit
def new_tile(WIDTH: gl.constexpr) -> Shared:
    return tiles(1, CHUNK, WIDTH, gl.float16).index(0)


@jit
def multiply_factors(
    w_in: View, betas: View, w: Shared, scaled: Shared, X: Shared, minus_Y: Shared, saved: Saved, rests: tl.tensor,
    chunk: PathChunk, plan: PathPlan,
) -> None:
    """Fills in the four tiles, and stores `X` and `P`."""
    ROWS: gl.constexpr = whole_rows(plan.BK)
    VECTORS: gl.constexpr = result(plan.BK, 4)
    t, whole = gl.arange(0, CHUNK, gl.SliceLayout(1, ROWS)), Part(start=0, end=CHUNK)
    beta = load_tokens(betas, chunk.batch, chunk.head, Rows(start=chunk.start, t=t, size=chunk.tokens))
    x = load_input(w_in, chunk, plan).to(gl.float32)
    unit = unit_of_direction(gl.max(gl.abs(x), 1), beta)
    x, beta = x * over(unit)[:, None], beta * unit * unit
    high, rest = split(x, gl.float16)
    w_rest, strengths = new_tile(plan.BK), vectors(1, CHUNK).index(0)
    w.store(high)
    w_rest.store(rest)
    scaled.store((beta[:, None] * x).to(gl.float16))
    strengths.store(beta)
    publish()

    # 1. The inverse.
    pairs = start_adding(w, transposed(w_rest), start(w_rest, transposed(w), SQUARE))
    pairs = start_adding(w, transposed(w), pairs)
    minus_beta = -strengths.load(gl.SliceLayout(1, SQUARE))
    i, j = places(SQUARE)
    minus_A = gl.where(i > j, minus_beta[:, None] * finish(pairs), 0.0)
    high, rest = split(minus_A, gl.float16)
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


@jit
def sum_gates(g: View, sums: Shared, saved: Saved, chunk: PathChunk, scale: tl.tensor) -> None:
    """Stores the chunk's gates, and leaves their running sum in `sums`, as two float32 parts."""
    t = gl.arange(0, CHUNK, TOKENS)
    if g is None:
        gates = gl.full([CHUNK], 0.0, gl.float64, TOKENS)
    else:
        given = load_tokens(g, chunk.batch, chunk.head, Rows(start=chunk.start, t=t, size=chunk.tokens))
        gates = in_base_2(given, scale).to(gl.float64)
    G, total = tl.cumsum(gates, 0), gl.sum(gates, 0)
    high = G.to(gl.float32)
    sums.index(0).store(high)
    sums.index(1).store((G - high.to(gl.float64)).to(gl.float32))
    gl.store(saved.from_start + chunk.index * CHUNK + t, high)
    gl.store(saved.to_end + chunk.index * CHUNK + t, (total - G).to(gl.float32))
    gl.store(saved.totals + 2 * chunk.index, total.to(gl.float32))


@jit
def between(sums: Shared) -> tl.tensor:
    return sums.load(gl.SliceLayout(1, SQUARE))[:, None] - sums.load(gl.SliceLayout(0, SQUARE))[None, :]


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
        given = load_input(k_in, chunk, plan)
        k.store((given.to(gl.float32) * over(k_unit)).to(gl.float16))
        publish()
        i, j = places(SQUARE)
        minus_U.store(gl.where(i > j, -finish(start(scaled, transposed(k), SQUARE)), 0.0).to(gl.float16))
        publish()
        taken = finish(start(X, minus_U, SQUARE))
        barrier()
        minus_U.store(taken.to(gl.float16))
        v, values = tiles(1, CHUNK, plan.BV, DTYPE).index(0), head_of(v_in, chunk.batch, chunk.head)
        fetch(v, values.first + chunk.start * values.stride, values.stride, chunk.tokens, plan.V, ALIGNED)
        publish()

        # 5. The keys at the end.
        keys = finish(start_adding(transposed(minus_U), w, k.load(VECTORS).to(gl.float32)))
        store_tile(saved.keys, chunk.shared * CHUNK, whole, keys, plan)

        sums = vectors(2, CHUNK)
        for member in tl.range(plan.GROUP, disable_licm=True):
            own = in_head(chunk, member)
            units = units_of(saved, own, scale, plan)
            q = load_input(q_in, own, plan)
            barrier()
            sum_gates(g, sums, saved, own, scale)
            q = operand(q.to(gl.float32) * over(units.q), gl.float16, SQUARE)
            arrive()

            # 3, 4, 5. Who notices, the scores, and the queries at the start.
            noticed, plain = start(q, transposed(w), SQUARE), start(q, transposed(k), SQUARE)
            E = operand(gl.where(i >= j, finish_with(noticed, q, 1), 0.0), gl.float16, SQUARE)
            scores = hopper.warpgroup_mma_wait(0, deps=[start_adding(E, minus_U, plain), E, q])[0]
            left = operand(E, gl.float16, VECTORS)
            queries = start_adding(left, minus_Y, gl.convert_layout(q, VECTORS).to(gl.float32))
            gates = between(sums.index(0)) + between(sums.index(1))
            scores = gl.where(i >= j, units.score * scores + gates, -float("inf"))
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
        are_aligned(x.v), shared=True,
    )
