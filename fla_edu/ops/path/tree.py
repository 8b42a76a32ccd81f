"""Steps 7 and 10 of `naive.py`: joining blocks, and the gradient of that.

At `level`, blocks of `2 ** level` chunks meet in pairs. A chunk whose number has that bit set is in a right block, and
takes part with its queries; the others with their keys. So one buffer, `carried`, holds a whole level.
"""

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import head_of, store_rows
from fla_edu.ops.path.plan import (
    VARYING,
    chunk_row,
    chunk_tile,
    dot,
    matrix,
    matrix_slice,
    node,
    outside,
    own_chunk,
    rows_of,
    tile,
)
from fla_edu.ops.path.prepare import store_product
from fla_edu.ops.path.units import LIFT, scaled_to_fit, units_of


@triton.jit(do_not_specialize=VARYING)
def path_join_kernel(
    kept: tl.tuple, rests: tl.tensor, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """`P` and `total` of each pair of blocks. The right block's first chunk does the work."""
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    if chunk.exists & (chunk.number % (2 * size) == size):
        left, right = node(chunk, chunk.number - size, size), node(chunk, chunk.number, size)
        both = node(chunk, chunk.number - size, 2 * size)
        P = tl.zeros((plan.BK, plan.BK), tl.float32)
        for first in range(0, plan.BK, plan.SLICE):
            later = tl.trans(tl.load(matrix_slice(kept.products, right, first, True, plan)))
            earlier = tl.load(matrix_slice(kept.products, left, first, False, plan))
            if rests is not None:
                P = dot(tl.trans(tl.load(matrix_slice(rests, right, first, True, plan))), earlier, P)
                P = dot(later, tl.load(matrix_slice(rests, left, first, False, plan)), P)
            P = dot(later, earlier, P)
        store_product(kept.products, rests, both, P, plan)
        tl.store(kept.totals + both, tl.load(kept.totals + left) + tl.load(kept.totals + right))


@triton.jit
def carry(kept: tl.tuple, chunk: tl.tuple, level: tl.tensor, KEYS: tl.constexpr, plan: tl.tuple) -> tl.tuple:
    """A chunk's keys at the end of its block, or its queries at the start, and the gates on the way there.

    They cross at most one block of each lower level: the neighbour of their own, if it lies in their direction.
    """
    x = tl.load(chunk_tile(kept.keys if KEYS else kept.queries, chunk, plan.BK, plan))
    gates = tl.load(chunk_row(kept.to_end if KEYS else kept.from_start, chunk, plan))
    for below in range(level):
        first = ((chunk.number >> below) ^ 1) << below
        if ((first > chunk.number) == KEYS) & (first < chunk.count):
            neighbour = node(chunk, first, 1 << below)
            P = tl.load(matrix(kept.products, neighbour, plan))
            x = dot(x, tl.trans(P) if KEYS else P).to(x.dtype)
            gates += tl.load(kept.totals + neighbour)
    return x, gates


@triton.jit(do_not_specialize=VARYING)
def path_carry_kernel(
    kept: tl.tuple, carried: tl.tensor, carried_gates: tl.tensor, lse: tl.tensor, level: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """Bring the queries and keys of each pair of blocks to its middle.

    The backward passes `lse`. With that folded into the queries' gates, a score's exponential is its weight.
    """
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    if chunk.exists & (((chunk.number | size) & -size) < chunk.count):
        if chunk.number & size:
            x, gates = carry(kept, chunk, level, False, plan)
            if lse is not None:
                gates = gates - tl.load(chunk_row(lse, chunk, plan)) + LIFT
        else:
            x, gates = carry(kept, chunk, level, True, plan)
        tl.store(chunk_tile(carried, chunk, plan.BK, plan), x)
        tl.store(chunk_row(carried_gates, chunk, plan), gates)


@triton.jit(do_not_specialize=VARYING)
def path_cache_kernel(
    kept: tl.tuple, cache: tl.tuple, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """The key cache is the keys at the end of the root, whose `level` this is."""
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists & (chunk.head % cache.group == 0):
        keys = carry(kept, chunk, level, True, plan)[0].to(tl.float32) * units_of(kept, chunk, 1.0).k
        store_rows(head_of(cache, chunk.batch, chunk.head), rows_of(chunk, plan), tl.arange(0, plan.BK), plan.K, keys)


@triton.jit
def through_the_pair(
    products: tl.tensor, other: tl.tensor, dproducts: tl.tuple, pair: tl.tensor, RIGHT: tl.constexpr, plan: tl.tuple
) -> tl.tensor:
    """`P^T dpair` for a left block, and `P dpair^T` for a right one. `P` is that of the `other` block."""
    total = tl.zeros((plan.BK, plan.BK), tl.float32)
    for first in range(0, plan.BK, plan.SLICE):
        P = tl.load(matrix_slice(products, other, first, RIGHT, plan))
        total = dot(tl.trans(P), tl.load(matrix_slice(dproducts.digits, pair, first, RIGHT, plan)), total)
    return tl.load(dproducts.units + pair) * total


@triton.jit(do_not_specialize=VARYING)
def path_join_backward_kernel(
    kept: tl.tuple, carried: tl.tensor, sums: tl.tuple, dproducts: tl.tuple, dtotals: tl.tensor, level: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """The gradients of a block's `P` and `total`, from its pair's in `sums`, and from the neighbour that crossed it.

    Its first chunk does the work. Keys cross as `k P^T`, so a right block's gradient is summed transposed.
    """
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    before, after = outside(chunk, size)
    if chunk.exists & (chunk.number % size == 0) & before & after:
        right, first = (chunk.number & size) != 0, chunk.number ^ size
        neighbour = chunk.index - chunk.number + first
        dx, units = sums.dk.digits if right else sums.dq.digits, sums.dk.units if right else sums.dq.units
        dgates = sums.dto_end if right else sums.dfrom_start
        dP, dtotal = tl.zeros((plan.BK, plan.BK), tl.float32), tl.zeros((plan.CHUNK,), tl.float32)
        for n in range(tl.minimum(size, chunk.count - first)):
            row = (neighbour + n) * plan.CHUNK
            x = tl.load(tile(carried, row, plan.CHUNK, plan.BK))
            dP += tl.load(units + neighbour + n) * dot(tl.trans(x), tl.load(tile(dx, row, plan.CHUNK, plan.BK)))
            dtotal += tl.load(dgates + row + tl.arange(0, plan.CHUNK))
        total = tl.sum(dtotal, 0)

        before, after = outside(chunk, 2 * size)
        if before & after:
            pair, other = tl.minimum(chunk.index, neighbour), node(chunk, first, size)
            if right:
                dP += through_the_pair(kept.products, other, sums.dproducts, pair, True, plan)
            else:
                dP += through_the_pair(kept.products, other, sums.dproducts, pair, False, plan)
            total += tl.load(sums.dtotals + pair)
        digits, unit = scaled_to_fit(dP, carried.dtype.element_ty)
        if right:
            tl.store(tl.trans(matrix(dproducts.digits, chunk.index, plan)), digits)
        else:
            tl.store(matrix(dproducts.digits, chunk.index, plan), digits)
        tl.store(dproducts.units + chunk.index, unit)
        tl.store(dtotals + chunk.index, total)
