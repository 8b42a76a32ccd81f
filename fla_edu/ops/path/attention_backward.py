"""Steps 9 and 10 of `naive.py`: the gradients of a sweep's scores, and of the queries and keys that made them.

The queries and the keys each have a kernel, which makes `ds` for itself. One kernel would save two products of seven,
but need atomics. The keys' is PaTH's slowest kernel, then the queries' and the forward's attention. At `T = 4096` the
three take over half of the time.
"""

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import chunk_row, chunk_tile, load_chunk, matrix, outside, own_chunk, tile
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.meeting import Meeting, meeting
from fla_edu.ops.path.records import Saved, WholeRows
from fla_edu.ops.path.tree import Carried, carried_row
from fla_edu.ops.path.tree_backward import BlockSums, Crossed
from fla_edu.ops.path.units import Scaled, matmul, scaled_to_fit, units_of


@triton.jit
def load_scaled(x: Scaled, row: tl.tensor, wanted: tl.tensor, plan: PathPlan) -> tl.tensor:
    """The chunk of `x` that starts at `row`, in float32. Zeros if it is not `wanted`."""
    digits = tl.load(tile(x.digits, row, plan.CHUNK, plan.BK), wanted, 0.0)
    return tl.load(x.units + row // plan.CHUNK, wanted, 0.0) * digits.to(tl.float32)


@triton.jit
def store_scaled(x: Scaled, row: tl.tensor, chunk: tl.tensor, plan: PathPlan) -> tuple[tl.tensor, tl.tensor]:
    """The reverse. Returns the digits and the unit."""
    digits, unit = scaled_to_fit(chunk, x.digits.dtype.element_ty)
    tl.store(tile(x.digits, row, plan.CHUNK, plan.BK), digits)
    tl.store(x.units + row // plan.CHUNK, unit)
    return digits, unit


@triton.jit
def cross_back(
    dx: tl.tensor, dgates: tl.tensor, saved: Saved, crossed: Crossed, row: tl.tensor, m: Meeting, KEYS: tl.constexpr,
    plan: PathPlan,
) -> tl.tensor:
    """`dk @ P` or `dq @ P^T`, for the neighbour's `P`. Leaves what that block's own gradient needs in `crossed`."""
    P = tl.load(matrix(saved.products, m.node.product, plan))
    digits, unit = store_scaled(crossed.dx, row, dx, plan)
    tl.store(crossed.dgates + row + tl.arange(0, plan.CHUNK), dgates)
    return unit * matmul(digits, P if KEYS else tl.trans(P))


@triton.jit(do_not_specialize=VARYING)
def path_queries_kernel(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, bottom: tl.tensor, top: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dq = ds left.k + dq left.P^T`, for `ds = weights * (do left.v^T - mean)`. `dfrom_start` gains the rows' sums.

    The grid is (head, chunk). A program takes the queries of one down through a sweep. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan, LAST_FIRST=True)
    if chunk.exists & outside(chunk, 1 << bottom)[0] & ~is_marked(saved, chunk):
        units = units_of(saved, chunk, scale, plan)
        values = head_of(v_in, chunk.batch, chunk.head)
        per_unit = 1 / tl.load(whole.units + chunk.stream)
        t, j, columns = tl.arange(0, plan.CHUNK), tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        do = load_chunk(do_in, chunk, plan.V, plan.BV, plan)
        mean = tl.load(chunk_row(whole.means, chunk, plan))[:, None]
        own, begun = chunk.index * plan.CHUNK, outside(chunk, 1 << top)[0]  # by a higher sweep
        dq, dgates = load_scaled(sums.dq, own, begun, plan), tl.load(sums.dfrom_start + own + t, begun, 0.0)
        for down in tl.range(top - bottom, disable_licm=True):  # addresses kept for all levels would spill
            level = top - 1 - down
            m = meeting(chunk, level, True, plan)
            if m.works:
                tl.assume(m.tokens > 0)
                row = carried_row(chunk, level - bottom, False, plan)
                keys = carried_row(chunk, level - bottom, True, plan) + m.distance
                q = tl.load(tile(carried.queries, row, plan.CHUNK, plan.BK))
                offset = tl.load(carried.gates + row + t)[:, None]

                # 10. What the higher levels found is for queries that had crossed the left block.
                before, _ = outside(chunk, 2 << level)
                if before:
                    dq = cross_back(dq, dgates, saved, crossed, row, m, False, plan)

                # 9. This level's scores, a tile at a time. `offset` is `from_start - lse + LIFT`.
                for first in tl.range(0, m.tokens, plan.COLUMNS, num_stages=plan.STAGES):
                    k = tl.load(tile(carried.keys, keys + first, plan.COLUMNS, plan.BK))
                    tokens = Rows(start=chunk.start + m.distance + first, t=j, size=plan.COLUMNS)
                    v = load_rows(values, tokens, columns, plan.V)
                    to_end = tl.load(carried.gates + row + m.distance + first + j)[None, :]
                    scores = units.score * matmul(q, tl.trans(k)) + to_end
                    ds = tl.exp2(scores + offset) * (per_unit * matmul(do, tl.trans(v)) - mean)
                    dgates += tl.sum(ds, 1)
                    dq = matmul(ds, k, dq)
        tl.debug_barrier()  # every warp has read what is overwritten next
        store_scaled(sums.dq, own, dq, plan)
        tl.store(sums.dfrom_start + own + t, dgates)


@triton.jit(do_not_specialize=VARYING)
def path_keys_kernel(
    v_in: View, do_in: View, saved: Saved, carried: Carried, crossed: Crossed, sums: BlockSums, whole: WholeRows,
    scale: tl.tensor, bottom: tl.tensor, top: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, H: tl.tensor, plan: PathPlan,
) -> None:
    """`dk = ds^T right.q + dk right.P`, and `dv += weights^T do`. `dto_end` gains the sums of the columns of `ds`.

    The grid is (head, chunk). A program takes the keys and values of one down through a sweep. Lesson 11.
    """
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan)
    if chunk.exists & outside(chunk, 1 << bottom)[1] & ~is_marked(saved, chunk):
        units = units_of(saved, chunk, scale, plan)
        do_head = head_of(do_in, chunk.batch, chunk.head)
        per_unit = 1 / tl.load(whole.units + chunk.stream)
        t, i, columns = tl.arange(0, plan.CHUNK), tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        v = load_chunk(v_in, chunk, plan.V, plan.BV, plan)
        own, begun = chunk.index * plan.CHUNK, outside(chunk, 1 << top)[1]  # by a higher sweep
        dk, dgates = load_scaled(sums.dk, own, begun, plan), tl.load(sums.dto_end + own + t, begun, 0.0)
        dv = tl.load(chunk_tile(sums.dv, chunk, plan.BV, plan), begun, 0.0)
        for down in tl.range(top - bottom, disable_licm=True):  # addresses kept for all levels would spill
            level = top - 1 - down
            m = meeting(chunk, level, False, plan)
            if m.works:
                tl.assume(m.tokens > 0)
                row = carried_row(chunk, level - bottom, False, plan)
                k = tl.load(tile(carried.keys, carried_row(chunk, level - bottom, True, plan), plan.CHUNK, plan.BK))
                to_end = tl.load(carried.gates + row + t)[:, None]

                # 10. What the higher levels found is for keys that had crossed the right block.
                _, after = outside(chunk, 2 << level)
                if after:
                    dk = cross_back(dk, dgates, saved, crossed, row, m, True, plan)

                # 9. This level's scores, a tile at a time, with a row for each key.
                for first in tl.range(0, m.tokens, plan.COLUMNS, num_stages=plan.STAGES):
                    ahead = m.distance + first
                    q = tl.load(tile(carried.queries, row + ahead, plan.COLUMNS, plan.BK))
                    tokens = Rows(start=chunk.start + ahead, t=i, size=m.tokens - first)
                    do = load_rows(do_head, tokens, columns, plan.V)
                    scoresT = units.score * matmul(k, tl.trans(q)) + to_end
                    weightsT = tl.exp2(scoresT + tl.load(carried.gates + row + ahead + i)[None, :])
                    dv = matmul(weightsT, do, dv)
                    dweightsT = per_unit * matmul(v, tl.trans(do))
                    dsT = weightsT * (dweightsT - tl.load(whole.means + own + ahead + i)[None, :])
                    dgates += tl.sum(dsT, 1)
                    dk = matmul(dsT, q, dk)
        tl.debug_barrier()  # every warp has read what is overwritten next
        store_scaled(sums.dk, own, dk, plan)
        tl.store(chunk_tile(sums.dv, chunk, plan.BV, plan), dv)
        tl.store(sums.dto_end + own + t, dgates)


def attend_backward(
    call: PathCall, v: View, do: View, saved: Saved, carried: Carried, whole: WholeRows, scale: float, sweep: range, *,
    into: BlockSums, crossed: Crossed,
) -> None:
    """Brings the sums that belong to tokens down to the bottom of the `sweep`, in place, and fills in `crossed`."""
    arguments = v, do, saved, carried, crossed, into, whole, scale, sweep.start, sweep.stop
    if call.hopper:
        from fla_edu.ops.path.hopper import attention_backward

        attention_backward.attend_backward(call, call.hopper, *arguments)
    else:
        call.launch(path_queries_kernel, call.settings.queries, *arguments)
        call.launch(path_keys_kernel, call.settings.keys, *arguments)
