"""Step 7 of `naive.py`: joining blocks, and carrying queries and keys across them.

At `level`, blocks of `size = 2 ** level` chunks meet in pairs. A chunk whose number has that bit set is in a right
block, and takes part with its queries; the others with their keys. So one buffer holds a whole level.

A *sweep* is a few levels, `bottom <= level < top`, that each kernel takes in one launch.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import Buffer, View, head_of, store_rows
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import (
    PathChunk,
    chunk_row,
    chunk_tile,
    matrix,
    matrix_slice,
    node,
    own_chunk,
    rows_of,
    shared_tile,
    tile,
)
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.leaves import store_product
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.units import LIFT, matmul, units_of


@triton.jit(do_not_specialize=VARYING)
def path_join_kernel(
    saved: Saved, rests: tl.tensor, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`P = right.P @ left.P`, and `total = left.total + right.total`.

    The grid is (head of `k`, chunk). The program of a right block's first chunk owns the pair. Nothing crosses the
    pair that starts a sequence, so that one is left out. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    size = 1 << level
    if chunk.exists & (chunk.number % (2 * size) == size) & (chunk.number > size):
        left = node(chunk, chunk.number - size, size)
        right = node(chunk, chunk.number, size)
        both = node(chunk, chunk.number - size, 2 * size)
        P = tl.zeros((plan.BK, plan.BK), tl.float32)
        for first in range(0, plan.BK, plan.SLICE):
            later = tl.trans(tl.load(matrix_slice(saved.products, right.product, first, True, plan)))  # [BK, SLICE]
            earlier = tl.load(matrix_slice(saved.products, left.product, first, False, plan))  # [SLICE, BK]
            if rests is not None:  # the product of the two rests is too small to count
                P = matmul(tl.trans(tl.load(matrix_slice(rests, right.product, first, True, plan))), earlier, P)
                P = matmul(later, tl.load(matrix_slice(rests, left.product, first, False, plan)), P)
            P = matmul(later, earlier, P)
        store_product(saved.products, rests, both.product, P, plan)
        for member in range(plan.GROUP):
            totals = saved.totals + 2 * member * chunk.slots
            tl.store(totals + both.total, tl.load(totals + left.total) + tl.load(totals + right.total))


def join(call: PathCall, saved: Saved, rests: Tensor | None, level: int) -> None:
    """From the nodes of `level`, fills in those above them: in `saved.products`, `rests` and `saved.totals`."""
    call.launch(path_join_kernel, call.settings.tree, saved, rests, level, shared=True)


class Carried(NamedTuple):
    """The queries and keys of each level of a sweep, at the middle of their pair of blocks."""

    queries: Buffer  # [depth, index, CHUNK, BK], in the right blocks. None in the forward, which carries its own
    keys: Buffer  # [depth, shared, CHUNK, BK], in the left blocks
    gates: Buffer  # [depth, index, CHUNK]: their `from_start`, or their `to_end`


def empty_carried(call: PathCall, *, with_queries: bool) -> Carried:
    """The sweeps take turns in it. To keep all levels would take `T log T` memory."""
    depth = max(call.room, 1)
    keys, queries = call.per_row(depth * call.BK, call.working_dtype, shared=True), None
    if with_queries:
        queries = keys if call.group == 1 else call.per_row(depth * call.BK, call.working_dtype)
    return Carried(queries=queries, keys=keys, gates=call.per_row(depth))


@triton.jit
def carried_row(chunk: PathChunk, depth: tl.tensor, SHARED: tl.constexpr, plan: PathPlan) -> tl.tensor:
    """A chunk's first row in a buffer of a sweep, `depth` levels above its bottom."""
    if SHARED:
        return (chunk.shared + depth * (chunk.indices // plan.GROUP)) * plan.CHUNK
    else:
        return (chunk.index + depth * chunk.indices) * plan.CHUNK


@triton.jit
def carry_chunk(
    x: tl.tensor, gates: tl.tensor, saved: Saved, chunk: PathChunk, start: tl.tensor, end: tl.tensor,
    KEYS: tl.constexpr, plan: PathPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's keys or queries, and the gates on their way, from where level `start` needs them to where `end` does.

    They cross at most one block of each level: the neighbour of their own, if it lies in their direction.
    """
    for step in range(end - start):  # Triton 3.6 drops the updates of a number that only bounds an inner loop
        m = meeting(chunk, start + step, not KEYS, plan)
        if m.works:
            gates += tl.load(saved.totals + m.node.total)
            if not KEYS or chunk.head % plan.GROUP == 0:  # the group's first head carries the keys for all
                P = tl.load(matrix(saved.products, m.node.product, plan))
                x = matmul(x, tl.trans(P) if KEYS else P).to(x.dtype)
    return x, gates


@triton.jit
def carry_through(
    saved: Saved, carried: Carried, chunk: PathChunk, bottom: tl.tensor, top: tl.tensor, KEYS: tl.constexpr,
    plan: PathPlan,
) -> None:
    """Leaves a chunk's keys or queries at each level of the sweep at which they take part."""
    if KEYS:
        owns = chunk.head % plan.GROUP == 0
        x = tl.load(shared_tile(saved.keys, chunk, plan.BK, plan), owns, 0.0)
        gates, offset = tl.load(chunk_row(saved.to_end, chunk, plan)), 0.0
    else:
        owns = chunk.exists
        x = tl.load(chunk_tile(saved.queries, chunk, plan.BK, plan))
        gates = tl.load(chunk_row(saved.from_start, chunk, plan))
        offset = LIFT - tl.load(chunk_row(saved.lse, chunk, plan))
    reached = 0 * bottom
    for level in range(bottom, top):
        if meeting(chunk, level, not KEYS, plan).works:
            x, gates = carry_chunk(x, gates, saved, chunk, reached, level, KEYS, plan)
            reached += level - reached
            row = carried_row(chunk, level - bottom, KEYS, plan)
            tl.store(tile(carried.keys if KEYS else carried.queries, row, plan.CHUNK, plan.BK), x, owns)
            row = carried_row(chunk, level - bottom, False, plan)
            tl.store(carried.gates + row + tl.arange(0, plan.CHUNK), gates + offset)


@triton.jit(do_not_specialize=VARYING)
def path_carry_kernel(
    saved: Saved, carried: Carried, bottom: tl.tensor, top: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`k @ P^T` and `q @ P`, for each block between a chunk and the middle of its pair of blocks.

    The grid is (head, chunk), and a program owns one. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists & (chunk.chunks > 1 << bottom) & ~is_marked(saved, chunk):
        carry_through(saved, carried, chunk, bottom, top, True, plan)
        if carried.queries is not None:
            carry_through(saved, carried, chunk, bottom, top, False, plan)


def carry(call: PathCall, saved: Saved, sweep: range, *, into: Carried) -> None:
    """The queries' gates get `LIFT - lse` added, so that in the backward a score's exponential is its weight."""
    call.launch(path_carry_kernel, call.settings.carry, saved, into, sweep.start, sweep.stop)


@triton.jit(do_not_specialize=VARYING)
def path_cache_kernel(
    saved: Saved, cache: View, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """`cache_j = H_last ... H_(j+1) k_j`: the keys at the end of the root, whose `level` this is.

    The grid is (head of `k`, chunk), and a program owns one. Lesson 10.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists:
        keys = tl.load(shared_tile(saved.keys, chunk, plan.BK, plan))
        keys, _ = carry_chunk(keys, tl.zeros((plan.CHUNK,), tl.float32), saved, chunk, 0, level, True, plan)
        keys = keys.to(tl.float32) * units_of(saved, chunk, 1.0, plan).k
        store_rows(head_of(cache, chunk.batch, chunk.head), rows_of(chunk, plan), tl.arange(0, plan.BK), plan.K, keys)


def key_cache(call: PathCall, saved: Saved, *, like: Tensor) -> Tensor:
    cache = call.per_token(like.dtype, *like.shape[2:])
    call.launch(path_cache_kernel, call.settings.carry, saved, call.view(cache), call.levels, shared=True)
    return cache
