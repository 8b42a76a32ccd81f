"""Step 7 of `naive.py` with two parts: the rests of the larger blocks, and carrying queries and keys across them.

The vectors take half a sweep at a time, so that their rests can lie where `Carried` has room for the other half.
"""

import triton
import triton.language as tl

from fla_edu.ops.path.call import VARYING, InputViews, PathCall, PathPlan
from fla_edu.ops.path.chunks import (
    PathChunk,
    chunk_at,
    chunk_row,
    chunk_tile,
    matrix,
    matrix_slice,
    node,
    outside,
    shared_tile,
    tile,
)
from fla_edu.ops.path.fine.choice import is_marked, to_visit
from fla_edu.ops.path.fine.leaves import Rests, rests_of_leaves
from fla_edu.ops.path.fine.parts import Parts, apart, load_parts, product, rest_of, transposed
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, carried_row


@triton.jit
def slice_of_product(
    saved: Saved, rests: Rests, index: tl.tensor, first: tl.tensor, TRANSPOSED: tl.constexpr, plan: PathPlan
) -> Parts:
    return load_parts(
        matrix_slice(saved.products, index, first, TRANSPOSED, plan),
        matrix_slice(rests.products, index, first, TRANSPOSED, plan),
    )


@triton.jit
def join_pair(saved: Saved, rests: Rests, chunk: PathChunk, middle: tl.tensor, size: tl.tensor, plan: PathPlan) -> None:
    """For the blocks of `size` on both sides of the chunk number `middle`. A group's first head has `P`."""
    left, right = node(chunk, middle - size, size), node(chunk, middle, size)
    both = node(chunk, middle - size, 2 * size)
    tl.store(rests.totals + both.total, tl.load(rests.totals + left.total) + tl.load(rests.totals + right.total))
    if saved.products.dtype.element_ty != tl.float32 and chunk.head % plan.GROUP == 0:
        P = tl.zeros((plan.BK, plan.BK), tl.float32)
        for first in range(0, plan.BK, plan.SLICE):
            later = transposed(slice_of_product(saved, rests, right.product, first, True, plan))
            P += product(later, slice_of_product(saved, rests, left.product, first, False, plan))
        high = tl.load(matrix(saved.products, both.product, plan))
        tl.store(matrix(rests.products, both.product, plan), rest_of(P, high))


@triton.jit(do_not_specialize=VARYING)
def path_fine_join_kernel(
    saved: Saved, rests: Rests, bottom: tl.tensor, top: tl.tensor, turns: tl.tensor, cu_seqlens: tl.tensor,
    T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """The rest of `P = right.P @ left.P`, and `total = left.total + right.total`, for a few levels.

    The programs take turns in the grid (head, chunk). The first chunk of a block at level `top` has all the pairs
    within it, but for those that start a sequence. Lesson 10.
    """
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk) & (chunk.number % (1 << top) == 0):
            end = tl.minimum(chunk.number + (1 << top), chunk.chunks)
            for level in tl.range(bottom, top, disable_licm=True):
                size = 1 << level
                for middle in tl.range(chunk.number + size, end, 2 * size, disable_licm=True):
                    if middle > size:
                        join_pair(saved, rests, chunk, middle, size, plan)
                tl.debug_barrier()  # the next level reads what other warps have stored


def find_rests(call: PathCall, x: InputViews, saved: Saved, scale: float) -> Rests:
    """Those of the leaves, and from them those of the blocks above."""
    rests = rests_of_leaves(call, x, saved, scale)
    for half in call.halves(range(call.levels - 1)):
        call.launch_few(path_fine_join_kernel, call.settings.fine.tree, saved, rests, half.start, half.stop)
    return rests


@triton.jit
def at_the_leaf(
    saved: Saved, rests: Rests, chunk: PathChunk, KEYS: tl.constexpr, plan: PathPlan
) -> tuple[Parts, tl.tensor]:
    """A chunk's keys or queries, and their gates."""
    if KEYS:
        high, rest = shared_tile(saved.keys, chunk, plan.BK, plan), shared_tile(rests.keys, chunk, plan.BK, plan)
    else:
        high, rest = chunk_tile(saved.queries, chunk, plan.BK, plan), chunk_tile(rests.queries, chunk, plan.BK, plan)
    return load_parts(high, rest), tl.load(chunk_row(rests.to_end if KEYS else rests.from_start, chunk, plan))


@triton.jit
def pointers(
    carried: Carried, chunk: PathChunk, level: tl.tensor, room: tl.tensor, distance: tl.tensor, KEYS: tl.constexpr,
    plan: PathPlan,
) -> tuple[Parts, tl.tensor]:
    """To the keys or queries that lie a `distance` of tokens from the chunk's own, and to their gates."""
    vectors = carried.keys if KEYS else carried.queries
    high = carried_row(chunk, level % room, KEYS, plan) + distance
    rest = carried_row(chunk, (level + room // 2) % room, KEYS, plan) + distance
    gates = carried.gates + carried_row(chunk, level % room, False, plan) + distance + tl.arange(0, plan.CHUNK)
    return Parts(high=tile(vectors, high, plan.CHUNK, plan.BK), rest=tile(vectors, rest, plan.CHUNK, plan.BK)), gates


@triton.jit
def load_carried(
    carried: Carried, chunk: PathChunk, level: tl.tensor, room: tl.tensor, distance: tl.tensor, KEYS: tl.constexpr,
    plan: PathPlan,
) -> tuple[Parts, tl.tensor]:
    x, gates = pointers(carried, chunk, level, room, distance, KEYS, plan)
    return load_parts(x.high, x.rest), tl.load(gates)


@triton.jit
def carry_finely(
    saved: Saved, rests: Rests, carried: Carried, chunk: PathChunk, bottom: tl.tensor, top: tl.tensor, room: tl.tensor,
    KEYS: tl.constexpr, plan: PathPlan,
) -> None:
    """Leaves a chunk's keys or queries at each level from `bottom` on at which they take part."""
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    owns = chunk.head % plan.GROUP == 0 if KEYS else chunk.exists
    sides = (~chunk.number if KEYS else chunk.number) & ((1 << top) - 1)  # a bit for each level that may need them
    if sides >> bottom > 0:
        x, gates = at_the_leaf(saved, rests, chunk, KEYS, plan)
        for level in tl.range(top, disable_licm=True):
            m = meeting(chunk, level, not KEYS, plan)
            if m.works:
                if level >= bottom:
                    for_parts, for_gates = pointers(carried, chunk, level, room, 0, KEYS, plan)
                    tl.store(for_parts.high, x.high, owns)
                    if DTYPE != tl.float32:
                        tl.store(for_parts.rest, x.rest, owns)
                    tl.store(for_gates, gates)

                # They cross the neighbour, if more tokens lie beyond it.
                if (sides >> level > 1) & outside(chunk, 2 << level)[KEYS]:
                    gates += tl.load(rests.totals + m.node.total)
                    if owns:
                        index = m.node.product
                        P = load_parts(matrix(saved.products, index, plan), matrix(rests.products, index, plan))
                        x = apart(product(x, transposed(P) if KEYS else P), DTYPE)


@triton.jit(do_not_specialize=VARYING)
def path_fine_carry_kernel(
    saved: Saved, rests: Rests, carried: Carried, bottom: tl.tensor, top: tl.tensor, room: tl.tensor, turns: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`k @ P^T` and `q @ P`, for each block between a chunk and the middle of its pair of blocks.

    The programs take turns in the grid (head, chunk). Lesson 10.
    """
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk):
            for KEYS in tl.static_range(2):
                carry_finely(saved, rests, carried, chunk, bottom, top, room, KEYS, plan)


def carry_with_rests(call: PathCall, saved: Saved, rests: Rests, half: range, *, into: Carried) -> None:
    call.launch_few(
        path_fine_carry_kernel, call.settings.fine.carry, saved, rests, into, half.start, half.stop, call.room
    )
