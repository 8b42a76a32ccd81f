"""Steps 6, 8 and 9 of `naive.py`: one level's right blocks attend to its left blocks.

`tree.py` has brought queries and keys to where they meet, so these loops are those of plain flash attention, with no
causal mask and no Householder matrix. A program owns `ROWS` tokens of one block, and meets all of the other.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.tiles import head_of, load_rows, store_rows
from fla_edu.ops.path.plan import VARYING, dot, matrix, node, outside, own_chunk, tile
from fla_edu.ops.path.units import ds_unit, scaled_to_fit, units_of


class Meeting(NamedTuple):
    works: Any  # whether the program has tokens of the wanted side, and they have a neighbour
    own: Any  # its first row in the buffers
    real: Any  # [ROWS]: which of its rows are in its block
    rows: Any  # its rows in the inputs
    other: Any  # the neighbour's first row in the buffers
    distance: Any  # from the program's first token to the neighbour's
    tokens: Any  # how many the neighbour has
    node: Any  # the neighbour's


@triton.jit
def meeting(chunk: tl.tuple, size: tl.tensor, RIGHT: tl.constexpr, plan: tl.tuple) -> tl.tuple:
    span, first = tl.minimum(plan.ROWS // plan.CHUNK, size), (chunk.number ^ size) & -size
    works = chunk.exists & ((first < chunk.number) == RIGHT) & (first < chunk.count) & (chunk.number % span == 0)
    t, height = tl.arange(0, plan.ROWS), tl.minimum(span, chunk.count - chunk.number) * plan.CHUNK
    distance = (first - chunk.number) * plan.CHUNK
    return Meeting(
        works, chunk.index * plan.CHUNK, t < height, (chunk.start, t, tl.minimum(height, chunk.tokens)),
        (chunk.index - chunk.number + first) * plan.CHUNK, distance,
        tl.minimum(size * plan.CHUNK, chunk.tokens - distance), node(chunk, first, size),
    )


@triton.jit
def load_own(buffer: tl.tensor, m: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    """The program's rows of a buffer of tiles, or of numbers if `WIDTH` is 0."""
    if WIDTH:
        return tl.load(tile(buffer, m.own, m.real.shape[0], WIDTH), m.real[:, None], other=0.0)
    else:
        return tl.load(buffer + m.own + tl.arange(0, m.real.shape[0]), m.real, other=0.0)


@triton.jit
def store_own(buffer: tl.tensor, m: tl.tuple, x: tl.tensor) -> None:
    if len(x.shape) == 2:
        tl.store(tile(buffer, m.own, x.shape[0], x.shape[1]), x, m.real[:, None])
    else:
        tl.store(buffer + m.own + tl.arange(0, x.shape[0]), x, m.real)


@triton.jit
def own_times(x: tl.tuple, m: tl.tuple, P: tl.tensor, plan: tl.tuple) -> tl.tensor:
    """The program's rows of a `Scaled`, times `P`."""
    units = tl.load(x.units + m.own // plan.CHUNK + tl.arange(0, plan.ROWS) // plan.CHUNK, m.real, other=0.0)
    return units[:, None] * dot(load_own(x.digits, m, plan.BK), P)


@triton.jit
def store_scaled(x: tl.tuple, m: tl.tuple, rows: tl.tensor, plan: tl.tuple) -> None:
    t = tl.arange(0, plan.ROWS)
    digits, unit = scaled_to_fit(tl.where(m.real[:, None], rows, 0.0), x.digits.dtype.element_ty)
    tl.debug_barrier()  # every warp has read the old unit
    store_own(x.digits, m, digits)
    tl.store(x.units + m.own // plan.CHUNK + t // plan.CHUNK, unit, m.real & (t % plan.CHUNK == 0))


@triton.jit(do_not_specialize=VARYING)
def path_attention_kernel(
    v_in: tl.tuple, out: tl.tuple, kept: tl.tuple, carried: tl.tensor, gates: tl.tensor, scale: tl.tensor,
    level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: tl.tuple,
) -> None:
    """Merge the left block's keys into the softmax of the right block's queries."""
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    m = meeting(chunk, size, True, plan)
    if m.works:
        tl.assume(m.tokens > 0)
        units, values = units_of(kept, chunk, scale), head_of(v_in, chunk.batch, chunk.head)
        j, columns = tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        q = load_own(carried, m, plan.BK)
        highest, weight = tl.full((plan.ROWS,), -float("inf"), tl.float32), tl.zeros((plan.ROWS,), tl.float32)
        o = tl.zeros((plan.ROWS, plan.BV), tl.float32)
        for first in tl.range(0, m.tokens, plan.COLUMNS, num_stages=plan.STAGES):
            k = tl.load(tile(carried, m.other + first, plan.COLUMNS, plan.BK))
            v = load_rows(values, (chunk.start + m.distance + first, j, plan.COLUMNS), columns, plan.V)
            scores = units.score * dot(q, tl.trans(k)) + tl.load(gates + m.other + first + j)[None, :]
            higher = tl.maximum(highest, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - higher[:, None]).to(v.dtype), tl.exp2(highest - higher)
            o = dot(weights, v, shrink[:, None] * o)
            highest, weight = higher, shrink * weight + tl.sum(weights.to(tl.float32), 1)

        # 8. A query's own gates are the same for all these keys. They only count against those of the lower levels.
        lse, lse_below = highest + tl.log2(weight) + load_own(gates, m, 0), load_own(kept.lse, m, 0)
        highest = tl.maximum(lse, lse_below)
        share, share_below = tl.exp2(lse - highest), tl.exp2(lse_below - highest)
        total = share + share_below
        o_below = load_own(kept.o, m, plan.BV)
        o = (share / (total * weight))[:, None] * o + (share_below / total)[:, None] * o_below
        tl.debug_barrier()  # other warps may hold copies of the rows that are overwritten next
        store_own(kept.o, m, o)
        store_own(kept.lse, m, highest + tl.log2(total))
        if chunk.number < 2 * size:  # this pair of blocks starts the sequence, so the output is final
            store_rows(head_of(out, chunk.batch, chunk.head), m.rows, columns, plan.V, o)


@triton.jit(do_not_specialize=VARYING)
def path_queries_kernel(
    v_in: tl.tuple, do_in: tl.tuple, kept: tl.tuple, carried: tl.tensor, gates: tl.tensor, sums: tl.tuple,
    largest: tl.tensor, means: tl.tensor, scale: tl.tensor, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """Bring the gradients of a right block's queries back over the left block, and add those of this level's scores."""
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    m = meeting(chunk, size, True, plan)
    if m.works:
        tl.assume(m.tokens > 0)
        units, values = units_of(kept, chunk, scale), head_of(v_in, chunk.batch, chunk.head)
        per_unit = 1 / ds_unit(largest, chunk, plan)
        j, columns = tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        dq, dgates = tl.zeros((plan.ROWS, plan.BK), tl.float32), tl.zeros((plan.ROWS,), tl.float32)
        q = load_own(carried, m, plan.BK)
        do = load_rows(head_of(do_in, chunk.batch, chunk.head), m.rows, columns, plan.V)
        offset, mean = load_own(gates, m, 0)[:, None], load_own(means, m, 0)[:, None]
        for first in tl.range(0, m.tokens, plan.COLUMNS, num_stages=plan.STAGES):
            k = tl.load(tile(carried, m.other + first, plan.COLUMNS, plan.BK))
            v = load_rows(values, (chunk.start + m.distance + first, j, plan.COLUMNS), columns, plan.V)
            scores = units.score * dot(q, tl.trans(k)) + tl.load(gates + m.other + first + j)[None, :]
            ds = tl.exp2(scores + offset) * (per_unit * dot(do, tl.trans(v)) - mean)
            dq = dot(ds, k, dq)
            dgates += tl.sum(ds, 1)

        # 10. What the higher levels found is for queries that had crossed the left block.
        if outside(chunk, 2 * size)[0]:
            dgates += load_own(sums.dfrom_start, m, 0)
            dq += own_times(sums.dq, m, tl.trans(tl.load(matrix(kept.products, m.node, plan))), plan)
        store_scaled(sums.dq, m, dq, plan)
        store_own(sums.dfrom_start, m, dgates)


@triton.jit(do_not_specialize=VARYING)
def path_keys_kernel(
    v_in: tl.tuple, do_in: tl.tuple, kept: tl.tuple, carried: tl.tensor, gates: tl.tensor, sums: tl.tuple,
    largest: tl.tensor, means: tl.tensor, scale: tl.tensor, level: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple,
) -> None:
    """The same for a left block's keys and values. Its tiles are the transposes, with a row for each key."""
    chunk, size = own_chunk(cu_seqlens, T, N, segments, H, plan), 1 << level
    m = meeting(chunk, size, False, plan)
    if m.works:
        tl.assume(m.tokens > 0)
        units, outputs = units_of(kept, chunk, scale), head_of(do_in, chunk.batch, chunk.head)
        per_unit = 1 / ds_unit(largest, chunk, plan)
        i, columns = tl.arange(0, plan.COLUMNS), tl.arange(0, plan.BV)
        dk, dgates = tl.zeros((plan.ROWS, plan.BK), tl.float32), tl.zeros((plan.ROWS,), tl.float32)
        dv = tl.zeros((plan.ROWS, plan.BV), tl.float32)
        k, v = load_own(carried, m, plan.BK), load_rows(head_of(v_in, chunk.batch, chunk.head), m.rows, columns, plan.V)
        own_gates = load_own(gates, m, 0)[:, None]
        for first in tl.range(0, m.tokens, plan.COLUMNS, num_stages=plan.STAGES):
            q = tl.load(tile(carried, m.other + first, plan.COLUMNS, plan.BK))
            do = load_rows(outputs, (chunk.start + m.distance + first, i, m.tokens - first), columns, plan.V)
            scores = units.score * dot(k, tl.trans(q)) + own_gates
            weights = tl.exp2(scores + tl.load(gates + m.other + first + i)[None, :])
            dv = dot(weights, do, dv)
            ds = weights * (per_unit * dot(v, tl.trans(do)) - tl.load(means + m.other + first + i)[None, :])
            dk = dot(ds, q, dk)
            dgates += tl.sum(ds, 1)

        if outside(chunk, 2 * size)[1]:
            dgates += load_own(sums.dto_end, m, 0)
            dv += load_own(sums.dv, m, plan.BV)
            dk += own_times(sums.dk, m, tl.load(matrix(kept.products, m.node, plan)), plan)
        store_scaled(sums.dk, m, dk, plan)
        store_own(sums.dv, m, dv)
        store_own(sums.dto_end, m, dgates)
