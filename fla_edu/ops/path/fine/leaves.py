"""Steps 2 to 5 of `naive.py` again, with two parts for every tile, and with gates that are never subtracted."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Buffer, View, head_of, load_rows, load_tokens
from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, chunk_at, chunk_row, chunk_tile, rows_of, shared_tile
from fla_edu.ops.path.fine.choice import is_marked, to_visit
from fla_edu.ops.path.fine.parts import RAISE, Parts, apart, product, rest_of, transposed
from fla_edu.ops.path.leaves import without_floor
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.units import in_unit, load_factors, matmul, units_of

CHANNELS = tl.constexpr(64)  # of the rests, at a time: all 128 would spill, and take three times as long


class Rests(NamedTuple):
    """What `Saved` lacks. The backward finds it again, so that no call keeps room for it."""

    queries: Buffer  # [index, CHUNK, BK]
    keys: Buffer  # [shared, CHUNK, BK]
    products: Buffer  # [2 * shared, BK, BK]
    from_start: Buffer  # [index, CHUNK]: whole, and with no floor
    to_end: Buffer
    totals: Buffer  # [2 * index], likewise


class System(NamedTuple):
    """A chunk's factors. `scaled` is `beta * w`, and `X` is near `(I + A)^-1`."""

    w: Parts
    scaled: Parts
    A: Parts
    X: tl.tensor
    w_unit: tl.tensor
    beta: tl.tensor


@triton.jit
def system_of(w_in: View, betas: View, saved: Saved, chunk: PathChunk, plan: PathPlan) -> System:
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    t = tl.arange(0, plan.CHUNK)
    w, factors = load_factors(w_in, betas, chunk, DTYPE, plan)
    beta = factors.share * factors.beta
    w, scaled = apart(w, DTYPE), apart(beta[:, None] * w, DTYPE)
    A = tl.where(t[:, None] > t[None, :], product(scaled, transposed(w)), 0.0)
    X = tl.load(shared_tile(saved.inverses, chunk, plan.CHUNK, plan))
    return System(w=w, scaled=scaled, A=apart(A, DTYPE), X=X, w_unit=factors.unit, beta=beta)


@triton.jit
def solve(system: System, right: tl.tensor) -> Parts:
    """`(I + A)^-1 right`. Solving again for what is left over makes up for the rounded inverse."""
    DTYPE: tl.constexpr = system.X.dtype
    x = matmul(system.X, right.to(DTYPE))
    if DTYPE != tl.float32:
        left_over = apart(right - x - product(system.A, apart(x, DTYPE)), DTYPE)
        x += matmul(system.X, left_over.high, matmul(system.X, left_over.rest) * (1 / RAISE))
    return apart(x, DTYPE)


@triton.jit
def taken(system: System, k: Parts) -> Parts:
    """Step 2: `U`."""
    t = tl.arange(0, k.high.shape[0])
    return solve(system, tl.where(t[:, None] > t[None, :], product(system.scaled, transposed(k)), 0.0))


@triton.jit
def noticed(system: System, q: Parts) -> Parts:
    """Step 3: `E`."""
    t = tl.arange(0, q.high.shape[0])
    return apart(tl.where(t[:, None] >= t[None, :], product(q, transposed(system.w)), 0.0), q.high.dtype)


@triton.jit
def load_channels(x: View, unit: tl.tensor, chunk: PathChunk, some: tl.tensor, plan: PathPlan) -> tl.tensor:
    rows = load_rows(head_of(x, chunk.batch, chunk.head), rows_of(chunk, plan), some, plan.K)
    return in_unit(rows, unit, tl.float32)


@triton.jit
def load_input(x: View, unit: tl.tensor, chunk: PathChunk, DTYPE: tl.constexpr, plan: PathPlan) -> Parts:
    return apart(load_channels(x, unit, chunk, tl.arange(0, plan.BK), plan), DTYPE)


@triton.jit
def store_rest(
    highs: tl.tensor, rests: tl.tensor, index: tl.tensor, rows: tl.tensor, some: tl.tensor, x: tl.tensor,
    owns: tl.tensor, plan: PathPlan,
) -> None:
    """What `some` channels of the tile at `index` lack of `x`."""
    start, within = index * (rows.shape[0] * plan.BK), rows[:, None] * plan.BK + some[None, :]
    tl.store(rests + start + within, rest_of(x, tl.load(highs + start + within)), owns)


@triton.jit
def load_gates(g: View, chunk: PathChunk, scale: tl.tensor, plan: PathPlan) -> tuple[tl.tensor, tl.tensor]:
    """The gates, and a tile whose column `j` has those after token `j`."""
    t = tl.arange(0, plan.CHUNK)
    if g is None:
        gates = tl.zeros((plan.CHUNK,), tl.float32)
    else:
        gates = without_floor(load_tokens(g, chunk.batch, chunk.head, rows_of(chunk, plan)), scale)
    return gates, tl.where(t[:, None] > t[None, :], gates[:, None], 0.0)


@triton.jit(do_not_specialize=VARYING)
def path_fine_leaves_kernel(
    q_in: View, k_in: View, w_in: View, betas: View, g: View, saved: Saved, rests: Rests, scale: tl.tensor,
    turns: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: PathPlan,
) -> None:
    """The rests of `queries = q - E Y`, `keys = k - U^T w` and `P = I - w^T Y`, and the sums of the gates.

    The programs take turns in the grid (head, chunk). A group's first head has its keys and `P`. Lesson 10.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk):
            gates, later = load_gates(g, chunk, scale, plan)
            tl.store(chunk_row(rests.from_start, chunk, plan), tl.cumsum(gates, 0))
            tl.store(chunk_row(rests.to_end, chunk, plan), tl.sum(later, 0))
            tl.store(rests.totals + 2 * chunk.index, tl.sum(gates, 0))
            if DTYPE != tl.float32:
                units, owns = units_of(saved, chunk, scale, plan), chunk.head % plan.GROUP == 0
                system = system_of(w_in, betas, saved, chunk, plan)
                U = taken(system, load_input(k_in, units.k, chunk, DTYPE, plan))
                E = noticed(system, load_input(q_in, units.q, chunk, DTYPE, plan))
                t, c = tl.arange(0, plan.CHUNK), tl.arange(0, plan.BK)
                for first in tl.range(0, plan.BK, CHANNELS, disable_licm=True):
                    some = first + tl.arange(0, CHANNELS)

                    # 5. The keys at the end.
                    w = load_channels(w_in, system.w_unit[:, None], chunk, some, plan)
                    keys = load_channels(k_in, units.k, chunk, some, plan) - product(transposed(U), apart(w, DTYPE))
                    store_rest(saved.keys, rests.keys, chunk.shared, t, some, keys, owns, plan)

                    # 2, 5. The queries at the start, and the product.
                    Y = solve(system, system.beta[:, None] * w)
                    queries = load_channels(q_in, units.q, chunk, some, plan) - product(E, Y)
                    store_rest(saved.queries, rests.queries, chunk.index, t, some, queries, True, plan)
                    P = tl.where(c[:, None] == some[None, :], 1.0, 0.0) - product(transposed(system.w), Y)
                    store_rest(saved.products, rests.products, 2 * chunk.shared, c, some, P, owns, plan)


def rests_of_leaves(call: PathCall, x: InputViews, saved: Saved, scale: float) -> Rests:
    """With room for the other blocks'. In float32 nothing is lacking, and the first three are never used."""
    whole, dtype = call.working_dtype == torch.float32, call.working_dtype
    rests = Rests(
        queries=saved.queries if whole else call.per_row(call.BK, dtype),
        keys=saved.keys if whole else call.per_row(call.BK, dtype, shared=True),
        products=saved.products if whole else call.per_chunk(2 * call.BK * call.BK, dtype, shared=True),
        from_start=call.per_row(1),
        to_end=call.per_row(1),
        totals=call.per_chunk(2),
    )
    call.launch_few(path_fine_leaves_kernel, call.settings.fine.leaves, x.q, x.k, x.w, x.beta, x.g, saved, rests, scale)
    return rests


@triton.jit(do_not_specialize=VARYING)
def path_fine_scores_kernel(
    q_in: View, k_in: View, w_in: View, betas: View, g: View, saved: Saved, inside: tl.tensor, scale: tl.tensor,
    turns: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: PathPlan,
) -> None:
    """`scores = q k^T - E U + gates` among a chunk's own tokens: step 4.

    The programs take turns in the grid (head, chunk). Lesson 10.
    """
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk):
            t, units = tl.arange(0, plan.CHUNK), units_of(saved, chunk, scale, plan)
            system = system_of(w_in, betas, saved, chunk, plan)
            k = load_input(k_in, units.k, chunk, DTYPE, plan)
            U = taken(system, k)
            q = load_input(q_in, units.q, chunk, DTYPE, plan)
            scores = units.score * (product(q, transposed(k)) - product(noticed(system, q), U))
            _gates, later = load_gates(g, chunk, scale, plan)
            scores = tl.where(t[:, None] >= t[None, :], scores + tl.cumsum(later, 0), -float("inf"))
            tl.store(chunk_tile(inside, chunk, plan.CHUNK, plan), scores)


def fine_scores_inside(call: PathCall, x: InputViews, saved: Saved, scale: float) -> Tensor:
    """`[index, CHUNK, CHUNK]`, in base 2. Forward and backward run one kernel for them, and so get the same bits."""
    inside = call.per_row(call.settings.chunk)
    tiles = call.settings.fine.scores
    call.launch_few(path_fine_scores_kernel, tiles, x.q, x.k, x.w, x.beta, x.g, saved, inside, scale)
    return inside
