"""`path_queries_kernel` and `path_keys_kernel`, for 16-bit inputs."""

from typing import Any

import triton.language as tl

from fla_edu.ops.common.products import unit_for
from fla_edu.ops.common.tiles import View, head_of
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish,
    finish_with,
    operand,
    stage_of,
    start,
    start_adding,
    tiles,
    transposed,
)
from fla_edu.ops.engine.hopper.ranges import over
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import PathChunk, outside, own_chunk
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.hopper.rows import (
    Part,
    among,
    either,
    in_buffers,
    load_numbers,
    load_tile,
    result,
    store_numbers,
    store_tile,
    taking_part,
)
from fla_edu.ops.path.hopper.stream import (
    Stream,
    along_rows,
    arrive,
    can_be_copied,
    fetch,
    new_ring,
    own_values,
    request,
)
from fla_edu.ops.path.meeting import Meeting, meeting
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.settings import HopperTiles
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.tree_backward import BlockSums, Crossed
from fla_edu.ops.path.units import LEAST_GRADIENT, Scaled, units_of
from fla_edu.runtime.gluon import Shared, barrier, gl, hopper, jit


@jit
def load_scaled(x: Scaled, row: tl.tensor, part: Part, plan: PathPlan) -> tl.tensor:
    """The program's rows of `x`, in float32."""
    t, inside = among(part, result(plan.BK, gl.num_warps()), plan)
    units = gl.load(x.units + row // CHUNK + t // CHUNK, inside, other=0.0)
    return units[:, None] * load_tile(x.digits, row, part, plan.BK, plan).to(gl.float32)


@jit
def store_scaled(x: Scaled, row: tl.tensor, part: Part, rows: tl.tensor, plan: PathPlan) -> tuple[tl.tensor, tl.tensor]:
    """The reverse. Returns the digits, and the one unit that all the program's chunks get."""
    unit = unit_for(gl.max(gl.max(gl.abs(rows), 1), 0), LEAST_GRADIENT)
    digits = (rows * over(unit)).to(gl.float16)
    store_tile(x.digits, row, part, digits, plan)
    gl.store(x.units + row // CHUNK + part.start // CHUNK, unit)
    gl.store(x.units + row // CHUNK + (part.end // CHUNK - 1), unit)
    return digits, unit


@jit
def enter_level(
    dx: tl.tensor, dgates: tl.tensor, x: Shared, P: Shared, saved: Saved, carried: Carried, crossed: Crossed,
    chunk: PathChunk, m: Meeting, level: tl.tensor, bottom: tl.tensor, KEYS: gl.constexpr, plan: PathPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """Step 10. Requests the level's own keys or queries for `x`. Returns their gradient so far, and their gates.

    That is `dk @ P` or `dq @ P^T`, for the neighbour's `P`. What that block's own gradient needs is left in `crossed`.
    """
    SCORES: gl.constexpr = result(CHUNK, gl.num_warps())
    VECTORS: gl.constexpr = result(plan.BK, gl.num_warps())
    part, row = taking_part(chunk, level, not KEYS, plan), carried_row(chunk, level - bottom, False, plan)
    first = (carried.keys if KEYS else carried.queries) + carried_row(chunk, level - bottom, KEYS, plan) * plan.BK
    barrier()
    fetch(x, first, plan.BK, part.end, plan.BK, True, part.start)
    gates = either(part, load_numbers(carried.gates + row, part, SCORES, plan), -float("inf"), SCORES, plan)
    if outside(chunk, 2 << level)[1 if KEYS else 0]:
        fetch(P, saved.products + m.node.product * (plan.BK * plan.BK), plan.BK, plan.BK, plan.BK)
        digits, unit = store_scaled(crossed.dx, row, part, dx, plan)
        store_numbers(crossed.dgates + row, part, dgates, SCORES, plan)
        arrive()
        left = operand(digits, gl.float16, VECTORS)
        back = finish_with(start(left, P if KEYS else transposed(P), VECTORS), left)
        dx = either(part, unit * back, dx, VECTORS, plan)
    return dx, gates[:, None]


@jit(do_not_specialize=VARYING)
def path_hopper_queries_kernel(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, bottom: tl.tensor, top: tl.tensor, ALIGNED: gl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dq = ds left.k + dq left.P^T`, for `ds = weights * (do left.v^T - mean)`, from the farthest keys on.

    The grid is (head, `ROWS` tokens). A program takes their queries down through a sweep. Lesson 11.
    """
    SCORES: gl.constexpr = result(CHUNK, gl.num_warps())
    VECTORS: gl.constexpr = result(plan.BK, gl.num_warps())
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan, True)
    real, own = in_buffers(chunk, plan), chunk.index * CHUNK
    last = chunk.number + real.end // CHUNK - 1
    if chunk.exists & (last >> bottom > 0) & ~is_marked(saved, chunk):
        farthest = last >> top << top
        stream = Stream(
            first=farthest, step=1, count=(last >> bottom << bottom) - farthest, own=last, bottom=bottom,
            vectors=carried.keys, given=head_of(v_in, chunk.batch, chunk.head), gates=carried.gates, means=None,
        )
        ring, P = new_ring(v_in.data.dtype.element_ty, plan), tiles(1, plan.BK, plan.BK, gl.float16).index(0)
        q, do = tiles(1, plan.ROWS, plan.BK, gl.float16).index(0), own_values(do_in, chunk, ALIGNED, plan)
        request(ring, stream, 0, chunk, ALIGNED, plan)
        unit, per_unit = units_of(saved, chunk, scale, plan).score, 1 / gl.load(whole.units + chunk.stream)
        mean = load_numbers(whole.means + own, real, SCORES, plan)[:, None]
        begun = Part(start=0, end=gl.where(farthest > 0, real.end, 0))  # by a higher sweep
        dgates, dq = load_numbers(sums.dfrom_start + own, begun, SCORES, plan), load_scaled(sums.dq, own, begun, plan)
        done = 0 * bottom
        for down in tl.range(top - bottom, disable_licm=True):
            level = top - 1 - down
            m = meeting(chunk, level, True, plan)
            if m.works:
                dq, offset = enter_level(
                    dq, dgates, q, P, saved, carried, crossed, chunk, m, level, bottom, False, plan
                )

                # 9. The weights are made while `do` meets the values.
                for step in range(1 << level):
                    n = done + step
                    arrive()
                    request(ring, stream, n + 1, chunk, ALIGNED, plan)
                    k = stage_of(ring.vectors, n)
                    scores = start(q, transposed(k), SCORES)
                    dweights = start(do, transposed(stage_of(ring.given, n)), SCORES)
                    to_end = along_rows(ring.gates, n, SCORES)
                    weights = gl.exp2(unit * finish(scores, 1) + to_end + offset)
                    ds = weights * (per_unit * finish(dweights) - mean)
                    left = operand(ds, gl.float16, VECTORS)
                    new_dq = start_adding(left, k, dq)
                    dgates += gl.sum(ds, 1)
                    dq = finish_with(new_dq, left)
                done += 1 << level
        arrive()
        store_scaled(sums.dq, own, real, dq, plan)
        store_numbers(sums.dfrom_start + own, real, dgates, SCORES, plan)


@jit(do_not_specialize=VARYING)
def path_hopper_keys_kernel(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, bottom: tl.tensor, top: tl.tensor, ALIGNED: gl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dk = ds^T right.q + dk right.P`, and `dv += weights^T do`, from the farthest queries back.

    The grid is (head, `ROWS` tokens). A program takes their keys and values down through a sweep. Lesson 11.
    """
    DTYPE: gl.constexpr = do_in.data.dtype.element_ty
    SCORES: gl.constexpr = result(CHUNK, gl.num_warps())
    VECTORS: gl.constexpr = result(plan.BK, gl.num_warps())
    VALUES: gl.constexpr = result(plan.BV, gl.num_warps())
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists & outside(chunk, 1 << bottom)[1] & ~is_marked(saved, chunk):
        real, own = in_buffers(chunk, plan), chunk.index * CHUNK
        farthest = gl.minimum(chunk.number | ((1 << top) - 1), chunk.chunks - 1)
        stream = Stream(
            first=farthest, step=-1, count=farthest - (chunk.number | ((1 << bottom) - 1)), own=chunk.number,
            bottom=bottom, vectors=carried.queries, given=head_of(do_in, chunk.batch, chunk.head), gates=carried.gates,
            means=whole.means,
        )
        ring, P = new_ring(DTYPE, plan), tiles(1, plan.BK, plan.BK, gl.float16).index(0)
        k, v = tiles(1, plan.ROWS, plan.BK, gl.float16).index(0), own_values(v_in, chunk, ALIGNED, plan)
        request(ring, stream, 0, chunk, ALIGNED, plan)
        unit, per_unit = units_of(saved, chunk, scale, plan).score, 1 / gl.load(whole.units + chunk.stream)
        begun = Part(start=0, end=gl.where(farthest + 1 < chunk.chunks, real.end, 0))  # by a higher sweep
        dgates = load_numbers(sums.dto_end + own, begun, SCORES, plan)
        dv, dk = load_tile(sums.dv, own, begun, plan.BV, plan), load_scaled(sums.dk, own, begun, plan)
        done = 0 * bottom
        for down in tl.range(top - bottom, disable_licm=True):
            level = top - 1 - down
            m = meeting(chunk, level, False, plan)
            if m.works:
                dk, to_end = enter_level(dk, dgates, k, P, saved, carried, crossed, chunk, m, level, bottom, True, plan)
                count = gl.cdiv(m.tokens, CHUNK).to(gl.int32)

                # 9. With a row for each key. `ds` is made while the weights meet `do`.
                for step in range(count):
                    n = done + step
                    arrive()
                    request(ring, stream, n + 1, chunk, ALIGNED, plan)
                    q, do = stage_of(ring.vectors, n), stage_of(ring.given, n)
                    scoresT, dweightsT = start(k, transposed(q), SCORES), start(v, transposed(do), SCORES)
                    offset = along_rows(ring.gates, n, SCORES)
                    weightsT = gl.exp2(unit * finish(scoresT, 1) + to_end + offset)
                    for_dv = operand(weightsT, DTYPE, VALUES)
                    new_dv = start_adding(for_dv, do, dv)
                    dsT = weightsT * (per_unit * finish(dweightsT, 1) - along_rows(ring.means, n, SCORES))
                    dgates += gl.sum(dsT, 1)
                    for_dk = operand(dsT, gl.float16, VECTORS)
                    new_dk = start_adding(for_dk, q, dk)
                    dv, dk, _a, _b = hopper.warpgroup_mma_wait(0, deps=[new_dv, new_dk, for_dv, for_dk])
                done += count
        arrive()
        store_scaled(sums.dk, own, real, dk, plan)
        store_tile(sums.dv, own, real, dv, plan)
        store_numbers(sums.dto_end + own, real, dgates, SCORES, plan)


def attend_backward(call: PathCall, settings: HopperTiles, v: View, do: View, *others: Any) -> None:
    """Takes the arguments of the portable kernels."""
    call.launch(path_hopper_queries_kernel, settings.queries, v, do, *others, can_be_copied(v, do))
    call.launch(path_hopper_keys_kernel, settings.keys, v, do, *others, can_be_copied(v, do))
