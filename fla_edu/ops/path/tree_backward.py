"""Step 10 of `naive.py`, for `P` and `total`. `attention_backward.py` does it for the queries and keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import Buffer
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import matrix, matrix_slice, node, outside, own_chunk, tile
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.units import Scaled, empty_scaled, matmul, scaled_to_fit


class BlockSums(NamedTuple):
    """The gradients of one level's blocks and values, as they grow from the root down. Each `Buffer` is float32.

    They start empty, not as zeros: `outside` says which have been written.
    """

    dq: Scaled  # [index, CHUNK, BK]
    dk: Scaled
    dv: Buffer  # [index, CHUNK, BV]
    dfrom_start: Buffer  # [index, CHUNK]
    dto_end: Buffer
    dproducts: Scaled  # [index, BK, BK], at a block's first chunk
    dtotals: Buffer  # [index], likewise
    largest_ds: Buffer  # [index]: among a leaf's own tokens


def empty_sums(call: PathCall) -> BlockSums:
    return BlockSums(
        dq=empty_scaled(call, call.settings.chunk),
        dk=empty_scaled(call, call.settings.chunk),
        dv=call.per_row(call.BV),
        dfrom_start=call.per_row(1),
        dto_end=call.per_row(1),
        dproducts=empty_scaled(call, call.BK),
        dtotals=call.per_chunk(1),
        largest_ds=call.per_chunk(1),
    )


class Crossed(NamedTuple):
    """The gradients of what crossed a block, at each level of a sweep: of queries if it is a left one, else of keys."""

    dx: Scaled  # [depth, index, CHUNK, BK]
    dgates: Buffer  # [depth, index, CHUNK]


def empty_crossed(call: PathCall) -> Crossed:
    depth = max(min(call.depth, call.levels - 1), 1)  # nothing crosses a half of the root
    return Crossed(dx=empty_scaled(call, call.settings.chunk, depth), dgates=call.per_row(depth))


@triton.jit
def through_the_pair(
    products: tl.tensor, other: tl.tensor, dproducts: Scaled, pair: tl.tensor, RIGHT: tl.constexpr, plan: PathPlan
) -> tl.tensor:
    """`P^T dpair` for a left block, and `P dpair^T` for a right one. `P` is that of the `other` block."""
    total = tl.zeros((plan.BK, plan.BK), tl.float32)
    for first in range(0, plan.BK, plan.SLICE):
        P = tl.load(matrix_slice(products, other, first, RIGHT, plan))
        total = matmul(tl.trans(P), tl.load(matrix_slice(dproducts.digits, pair, first, RIGHT, plan)), total)
    return tl.load(dproducts.units + pair) * total


@triton.jit(do_not_specialize=VARYING)
def path_join_backward_kernel(
    saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, dproducts: Scaled, dtotals: tl.tensor,
    bottom: tl.tensor, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """`dP = right.q^T dq + right.P^T dpair` for a left block, and `dP^T = left.k^T dk + left.P dpair^T` for a right.

    So one loop serves both sides, and a right block's `dP` is transposed until it is stored. `dtotal` has the same two
    terms. The grid is (head, chunk), and the program of a block's first chunk owns the block. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    size = 1 << level
    before, after = outside(chunk, size)
    if chunk.exists & (chunk.number % size == 0) & before & after:
        right = (chunk.number & size) != 0
        first = chunk.number ^ size  # the neighbour's first chunk
        neighbour = chunk.index - chunk.number + first

        # 10. From the neighbour's queries or keys, which crossed this block.
        distance = (first - chunk.number) * plan.CHUNK
        start = carried_row(chunk, level - bottom, False, plan) + distance
        keys = carried.keys + (carried_row(chunk, level - bottom, True, plan) + distance) * plan.BK
        vectors = keys if right else carried.queries + start * plan.BK
        dP, dtotal = tl.zeros((plan.BK, plan.BK), tl.float32), tl.zeros((plan.CHUNK,), tl.float32)
        for n in range(tl.minimum(size, chunk.chunks - first)):
            row = start + n * plan.CHUNK
            x = tl.load(tile(vectors, n * plan.CHUNK, plan.CHUNK, plan.BK))
            dx = tl.load(tile(crossed.dx.digits, row, plan.CHUNK, plan.BK))
            dP += tl.load(crossed.dx.units + row // plan.CHUNK) * matmul(tl.trans(x), dx)
            dtotal += tl.load(crossed.dgates + row + tl.arange(0, plan.CHUNK))
        total = tl.sum(dtotal, 0)

        # 10. From all that crossed the pair.
        before, after = outside(chunk, 2 * size)
        if before & after:
            pair, other = tl.minimum(chunk.index, neighbour), node(chunk, first, size).product
            if right:
                dP += through_the_pair(saved.products, other, sums.dproducts, pair, True, plan)
            else:
                dP += through_the_pair(saved.products, other, sums.dproducts, pair, False, plan)
            total += tl.load(sums.dtotals + pair)
        digits, unit = scaled_to_fit(dP, saved.keys.dtype.element_ty)
        if right:
            tl.store(tl.trans(matrix(dproducts.digits, chunk.index, plan)), digits)
        else:
            tl.store(matrix(dproducts.digits, chunk.index, plan), digits)
        tl.store(dproducts.units + chunk.index, unit)
        tl.store(dtotals + chunk.index, total)


def join_backward(
    call: PathCall, saved: Saved, carried: Carried, crossed: Crossed, pairs: BlockSums, sweep: range, level: int
) -> BlockSums:
    """The sums of the level above, with `dproducts` and `dtotals` brought down to `level`.

    Those two get new room, as both blocks of a pair read the pair's.
    """
    dproducts, dtotals = empty_scaled(call, call.BK), call.per_chunk(1)
    call.launch(
        path_join_backward_kernel, call.settings.tree, saved, carried, crossed, pairs, dproducts, dtotals,
        sweep.start, level,
    )
    return BlockSums(
        dq=pairs.dq, dk=pairs.dk, dv=pairs.dv, dfrom_start=pairs.dfrom_start, dto_end=pairs.dto_end,
        dproducts=dproducts, dtotals=dtotals, largest_ds=pairs.largest_ds,
    )
