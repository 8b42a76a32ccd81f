"""Step 7 of `naive.py` with two parts: queries and keys walk to the middle of their pair of blocks.

They cross one leaf at a time, since the larger blocks have no rests. And they take half a sweep at a time, so that
their rests can lie where `Carried` has room for the other half.
"""

import triton
import triton.language as tl

from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, chunk_at, chunk_row, chunk_tile, matrix, shared_tile, tile
from fla_edu.ops.path.fine.choice import is_marked, to_visit
from fla_edu.ops.path.fine.leaves import Rests
from fla_edu.ops.path.fine.parts import Parts, apart, product, together, transposed
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.tree import Carried, carried_row


@triton.jit
def at_the_leaf(
    saved: Saved, rests: Rests, chunk: PathChunk, KEYS: tl.constexpr, plan: PathPlan
) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's keys or queries in float32, and their gates."""
    if KEYS:
        high, rest = shared_tile(saved.keys, chunk, plan.BK, plan), shared_tile(rests.keys, chunk, plan.BK, plan)
    else:
        high, rest = chunk_tile(saved.queries, chunk, plan.BK, plan), chunk_tile(rests.queries, chunk, plan.BK, plan)
    gates = tl.load(chunk_row(rests.to_end if KEYS else rests.from_start, chunk, plan))
    return together(Parts(high=tl.load(high), rest=tl.load(rest))), gates


@triton.jit
def walk(
    x: tl.tensor, gates: tl.tensor, walked: tl.tensor, saved: Saved, rests: Rests, chunk: PathChunk, level: tl.tensor,
    KEYS: tl.constexpr, plan: PathPlan,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """On to the edge of the chunk's block at `level`. `walked` counts the leaves that have been crossed."""
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    leaves = ((~chunk.number if KEYS else chunk.number) & ((1 << level) - 1)).to(tl.int32)
    for step in range(leaves - walked):
        distance = (walked + step + 1) * (1 if KEYS else -1)
        P = Parts(
            high=tl.load(matrix(saved.products, 2 * (chunk.shared + distance), plan)),
            rest=tl.load(matrix(rests.products, chunk.shared + distance, plan)),
        )
        x = product(apart(x, DTYPE), transposed(P) if KEYS else P)
        gates += tl.load(rests.from_start + (chunk.index + distance + 1) * plan.CHUNK - 1)  # that leaf's total
    return x, gates, leaves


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
    return Parts(high=tl.load(x.high), rest=tl.load(x.rest)), tl.load(gates)


@triton.jit
def scores_across(q: Parts, k: Parts, from_start: tl.tensor, to_end: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Step 6. Every kernel must get the same bits: in a score of 10^7, the last one doubles a weight."""
    return tl.fma(product(q, transposed(k)), unit, from_start[:, None] + to_end[None, :])


@triton.jit
def carry_through(
    saved: Saved, rests: Rests, carried: Carried, chunk: PathChunk, bottom: tl.tensor, top: tl.tensor, room: tl.tensor,
    KEYS: tl.constexpr, plan: PathPlan,
) -> None:
    DTYPE: tl.constexpr = saved.keys.dtype.element_ty
    owns = chunk.head % plan.GROUP == 0 if KEYS else chunk.exists
    x, gates = at_the_leaf(saved, rests, chunk, KEYS, plan)
    walked = 0 * bottom
    for level in tl.range(bottom, top, disable_licm=True):
        if meeting(chunk, level, not KEYS, plan).works:
            x, gates, walked = walk(x, gates, walked, saved, rests, chunk, level, KEYS, plan)
            parts = apart(x, DTYPE)
            for_parts, for_gates = pointers(carried, chunk, level, room, 0, KEYS, plan)
            tl.store(for_parts.high, parts.high, owns)
            if DTYPE != tl.float32:
                tl.store(for_parts.rest, parts.rest, owns)
            tl.store(for_gates, gates)


@triton.jit(do_not_specialize=VARYING)
def path_fine_carry_kernel(
    saved: Saved, rests: Rests, carried: Carried, bottom: tl.tensor, top: tl.tensor, room: tl.tensor, turns: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`k @ P^T` and `q @ P`, for each leaf between a chunk and the middle of its pair of blocks.

    The programs take turns in the grid (head, chunk). Lesson 10.
    """
    for turn in tl.range(tl.program_id(0), to_visit(saved, turns), tl.num_programs(0), disable_licm=True):
        chunk = chunk_at(turn, turns, cu_seqlens, T, N, segments, H, plan)
        if is_marked(saved, chunk):
            carry_through(saved, rests, carried, chunk, bottom, top, room, True, plan)
            if carried.queries is not None:
                carry_through(saved, rests, carried, chunk, bottom, top, room, False, plan)


def carry_with_rests(call: PathCall, saved: Saved, rests: Rests, half: range, *, into: Carried) -> None:
    call.launch_few(
        path_fine_carry_kernel, call.settings.fine.carry, saved, rests, into, half.start, half.stop, call.room
    )
