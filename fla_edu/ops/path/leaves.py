"""Steps 1 to 5 of `naive.py`: the leaves of the tree, which are the chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.gates import LOG2_E
from fla_edu.ops.common.tiles import View, load_tokens
from fla_edu.ops.common.wy import invert
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import (
    PathChunk,
    chunk_row,
    chunk_tile,
    in_head,
    load_chunk,
    matrix,
    own_chunk,
    rows_of,
    shared_tile,
)
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.units import fine_matmul, in_unit, load_factors, matmul, rounded_to, split, units_of

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
# The least scaled gate: 48 bits still hold the small gates beside it. Scores that could make up for it go to `fine/`.
FLOOR = tl.constexpr(-1e6)


@triton.jit
def store_product(products: tl.tensor, rests: tl.tensor, node: tl.tensor, P: tl.tensor, plan: PathPlan) -> None:
    """`P` as a float16 tile, and a float16 *rest*: what rounding it lost. In float32 there are no `rests`.

    Hundreds of products multiply, so the joins need the digits of both, and get them with no splitting in their loop.
    The carries read the first alone.
    """
    rounded, rest = split(P, products.dtype.element_ty)
    tl.store(matrix(products, node, plan), rounded)
    if rests is not None:
        tl.store(matrix(rests, node, plan), rest)


@triton.jit(do_not_specialize=VARYING)
def path_product_kernel(
    w_in: View, betas: View, saved: Saved, rests: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`X = (I + A)^-1` for `A = beta * pairs`, and `P = I - w^T X (beta w)`.

    The grid is (head of `k`, chunk), and a program owns one. Lesson 10.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        t, c = tl.arange(0, plan.CHUNK), tl.arange(0, plan.BK)
        w, factors = load_factors(w_in, betas, chunk, DTYPE, plan)
        beta = (factors.share * factors.beta)[:, None]
        scaled = beta * w
        if w_in.data.dtype.element_ty.primitive_bitwidth == 16:
            w = w.to(DTYPE)  # loses nothing, and saves products

        # 1. The inverse.
        pairs = tl.where(t[:, None] > t[None, :], fine_matmul(w, tl.trans(w), DTYPE), 0.0)
        X = invert(factors.beta[:, None] * pairs, DTYPE)
        tl.store(shared_tile(saved.inverses, chunk, plan.CHUNK, plan), X)

        # 2. Y solves (I + A) Y = scaled. Solving again for what is left over makes up for the rounded inverse.
        rough = matmul(X, scaled.to(DTYPE)).to(DTYPE)
        left_over = scaled - rough.to(tl.float32) - fine_matmul(beta * pairs, rough, DTYPE)
        Y = matmul(X, left_over.to(DTYPE), rough.to(tl.float32))

        # 5. The product. The leaves are the tree's even nodes.
        P = tl.where(c[:, None] == c[None, :], 1.0, 0.0) - fine_matmul(tl.trans(w), Y, DTYPE)
        store_product(saved.products, rests, 2 * chunk.shared, P, plan)


@triton.jit
def above_minus_infinity(x: tl.tensor) -> tl.tensor:
    """As in `naive.py`."""
    return tl.where(x < LOWEST, LOWEST, x)


@triton.jit
def without_floor(gates: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return above_minus_infinity(gates) * scale * LOG2_E


@triton.jit
def in_base_2(gates: tl.tensor, scale: tl.tensor) -> tl.tensor:
    gates = without_floor(gates, scale)
    return tl.where(gates < FLOOR, FLOOR, gates)


@triton.jit
def scaled_gates(g: View, chunk: PathChunk, scale: tl.tensor, plan: PathPlan) -> tl.tensor:
    """Without gates they are zeros, and the other kernels need not know."""
    if g is None:
        return tl.zeros((plan.CHUNK,), tl.float32)
    else:
        return in_base_2(load_tokens(g, chunk.batch, chunk.head, rows_of(chunk, plan)), scale)


@triton.jit
def taken(k: tl.tensor, scaled: tl.tensor, X: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Step 2: `-U` and `-Y`. The signs save the callers a subtraction. `scaled` is `beta * w`."""
    t = tl.arange(0, X.shape[0])
    overlaps = tl.where(t[:, None] > t[None, :], matmul(scaled, tl.trans(k)), 0.0)
    return (-matmul(X, overlaps.to(X.dtype))).to(X.dtype), (-matmul(X, scaled)).to(X.dtype)


@triton.jit
def noticed(q: tl.tensor, w: tl.tensor) -> tl.tensor:
    """Step 3: `E`."""
    t = tl.arange(0, q.shape[0])
    return tl.where(t[:, None] >= t[None, :], matmul(q, tl.trans(w)), 0.0).to(w.dtype)


@triton.jit
def scores_inside(
    q: tl.tensor, k: tl.tensor, minus_U: tl.tensor, E: tl.tensor, G: tl.tensor, unit: tl.tensor
) -> tl.tensor:
    """Step 4. `G` is the running sum of the gates, in float64: as two float32 parts it subtracts without loss."""
    t = tl.arange(0, q.shape[0])
    high = G.to(tl.float32)
    low = (G - high).to(tl.float32)
    between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    causal = t[:, None] >= t[None, :]
    return tl.where(causal, unit * matmul(E, minus_U, matmul(q, tl.trans(k))) + between, -float("inf"))


@triton.jit(do_not_specialize=VARYING)
def path_prepare_kernel(
    q_in: View, k_in: View, v_in: View, w_in: View, betas: View, g: View, saved: Saved, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`queries = q - E Y`, `keys = k - U^T w`, and `o = softmax(q k^T - E U + gates) v` among a chunk's own tokens.

    The grid is (head of `k`, chunk), and a program owns one, with all the heads of `q` that share it. Lesson 10.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        k = in_unit(load_chunk(k_in, chunk, plan.K, plan.BK, plan), units_of(saved, chunk, scale, plan).k, DTYPE)
        v = load_chunk(v_in, chunk, plan.V, plan.BV, plan)
        w, factors = load_factors(w_in, betas, chunk, DTYPE, plan)
        w, scaled = w.to(DTYPE), (factors.beta[:, None] * w).to(DTYPE)
        X = tl.load(shared_tile(saved.inverses, chunk, plan.CHUNK, plan))

        # 2, 5. What the factors take, and the keys at the end.
        minus_U, minus_Y = taken(k, scaled, X)
        keys = matmul(tl.trans(minus_U), w, k.to(tl.float32))
        tl.store(shared_tile(saved.keys, chunk, plan.BK, plan), keys.to(DTYPE))

        for member in range(plan.GROUP):
            own = in_head(chunk, member)
            units = units_of(saved, own, scale, plan)
            q = in_unit(load_chunk(q_in, own, plan.K, plan.BK, plan), units.q, DTYPE)
            gates = scaled_gates(g, own, scale, plan).to(tl.float64)
            G, total = tl.cumsum(gates, 0), tl.sum(gates, 0)

            # 3, 5. Who notices, and the queries at the start.
            E = noticed(q, w)
            tl.store(chunk_tile(saved.queries, own, plan.BK, plan), matmul(E, minus_Y, q.to(tl.float32)).to(DTYPE))
            tl.store(chunk_row(saved.from_start, own, plan), G.to(tl.float32))
            tl.store(chunk_row(saved.to_end, own, plan), (total - G).to(tl.float32))
            tl.store(saved.totals + 2 * own.index, total.to(tl.float32))

            # 4. The first part of the softmax.
            scores = scores_inside(q, k, minus_U, E, G, units.score)
            highest = tl.max(scores, 1)
            weights = rounded_to(tl.exp2(scores - highest[:, None]), v.dtype)
            weight = tl.sum(weights, 1)  # as rounded, so that `o` is a true mean of the values
            tl.store(chunk_tile(saved.o, own, plan.BV, plan), matmul(weights, v) * (1 / weight)[:, None])
            tl.store(chunk_row(saved.lse, own, plan), highest + tl.log2(weight))


def prepare(call: PathCall, x: InputViews, saved: Saved, scale: float) -> Tensor | None:
    """Fills in all that `saved` has of the leaves. Returns their products' rests, with room for the other nodes'."""
    in_float32 = call.working_dtype == torch.float32
    rests = None if in_float32 else call.per_chunk(2 * call.BK * call.BK, call.working_dtype, shared=True)
    if call.hopper:
        from fla_edu.ops.path.hopper.leaves import leaves

        leaves(call, call.hopper, x, saved, rests, scale)
    else:
        call.launch(path_product_kernel, call.settings.product, x.w, x.beta, saved, rests, shared=True)
        call.launch(path_prepare_kernel, call.settings.prepare, *x, saved, scale, shared=True)
    return rests
