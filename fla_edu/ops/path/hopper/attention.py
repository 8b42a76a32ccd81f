"""`path_attention_kernel` without the online softmax, for bfloat16 calls that need no gradient.

A running maximum only keeps the weights within range, and bfloat16 has the range of float32. So the `lse` of the keys
met so far serves for a whole sweep. It is never too high, as the final one is higher. If it proves so low that a sum
overflows, which takes huge values too, the program stores nothing, and leaves its rows to the other kernel.
"""

import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.tiles import View, head_of
from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.machine import (
    CHUNK,
    finish_with,
    operand,
    stage_of,
    start,
    start_adding,
    tiles,
    transposed,
)
from fla_edu.ops.path.call import VARYING, PathCall, PathPlan
from fla_edu.ops.path.chunks import own_chunk
from fla_edu.ops.path.fine.choice import is_marked
from fla_edu.ops.path.hopper.rows import (
    Part,
    by_row,
    either,
    in_buffers,
    load_numbers,
    load_tile,
    result,
    store_numbers,
    store_rows,
    store_tile,
    taking_part,
)
from fla_edu.ops.path.hopper.stream import Stream, along_rows, arrive, can_be_copied, fetch, new_ring, request
from fla_edu.ops.path.meeting import meeting
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.settings import HopperTiles
from fla_edu.ops.path.tree import Carried
from fla_edu.ops.path.units import units_of
from fla_edu.runtime.gluon import barrier, gl, hopper, jit

LARGEST = gl.constexpr(2.0**120)  # of a row's sums, so that their reciprocals keep all digits


@jit(do_not_specialize=VARYING)
def path_hopper_attention_kernel(
    v_in: View, out: View, saved: Saved, carried: Carried, left_over: tl.tensor, scale: tl.tensor, bottom: tl.tensor,
    top: tl.tensor, ALIGNED: gl.constexpr, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> None:
    """`o += 2^(score - lse) v` over a sweep's keys, from the nearest back, and then divided by the weights' sum.

    The grid is (head, `ROWS` tokens), and a program owns their queries. Lesson 10.
    """
    SCORES: gl.constexpr = result(CHUNK, gl.num_warps())
    QUERIES: gl.constexpr = result(plan.BK, gl.num_warps())
    OUTPUT: gl.constexpr = result(plan.BV, gl.num_warps())
    SUMS: gl.constexpr = result(16, gl.num_warps())
    chunk = own_chunk(cu_seqlens, T, N, segments, H, plan, True)
    if chunk.exists & ((bottom == 0) | (chunk.number >> bottom > 0)) & ~is_marked(saved, chunk):
        real, own = in_buffers(chunk, plan), chunk.index * CHUNK
        last = chunk.number + real.end // CHUNK - 1
        nearest = (last >> bottom << bottom) - 1
        stream = Stream(
            first=nearest, step=-1, count=nearest + 1 - (last >> top << top), own=last, bottom=bottom,
            vectors=carried.keys, given=head_of(v_in, chunk.batch, chunk.head), gates=carried.gates, means=None,
        )
        ring, P = new_ring(gl.bfloat16, plan), tiles(1, plan.BK, plan.BK, gl.float16).index(0)
        ones = tiles(1, 16, CHUNK, gl.bfloat16).index(0)
        ones.store(gl.full([16, CHUNK], 1.0, gl.float32, whole_rows(CHUNK, gl.num_warps())).to(gl.bfloat16))
        request(ring, stream, 0, chunk, ALIGNED, plan)
        unit = units_of(saved, chunk, scale, plan).score
        lse = load_numbers(saved.lse + own, real, SCORES, plan)
        from_start = load_numbers(saved.from_start + own, real, SCORES, plan)
        o, weight = load_tile(saved.o, own, real, plan.BV, plan), gl.full([plan.ROWS, 16], 1.0, gl.float32, SUMS)
        q = operand(load_tile(saved.queries, own, real, plan.BK, plan), gl.float16, SCORES)
        done = 0 * bottom
        for level in tl.range(top, disable_licm=True):
            m = meeting(chunk, level, True, plan)
            if m.works:
                part, crosses = taking_part(chunk, level, True, plan), chunk.number >> level > 1
                total = gl.load(saved.totals + m.node.total)
                if crosses:
                    barrier()
                    fetch(P, saved.products + m.node.product * (plan.BK * plan.BK), plan.BK, plan.BK, plan.BK)
                offset = either(part, from_start - lse, -float("inf"), SCORES, plan)[:, None]
                count = gl.where(level < bottom, 0, 1 << level)  # an earlier sweep has had those

                # 6, 8. This level's scores, a chunk at a time. As in `carry_chunk`, `done` must not be a mere bound.
                for step in range(count):
                    n = done + step
                    arrive()
                    request(ring, stream, n + 1, chunk, ALIGNED, plan)
                    scores = start(q, transposed(stage_of(ring.vectors, n)), SCORES)
                    to_end = along_rows(ring.gates, n, SCORES)
                    weights = operand(gl.exp2(unit * finish_with(scores, q) + to_end + offset), gl.bfloat16, OUTPUT)
                    same = gl.convert_layout(weights, gl.DotOperandLayout(0, SUMS, 2))
                    new_o = start_adding(weights, stage_of(ring.given, n), o)
                    new_weight = start_adding(same, transposed(ones), weight)  # as rounded, so that `o` is a true mean
                    o, weight, _ = hopper.warpgroup_mma_wait(0, deps=[new_o, new_weight, weights])
                done += count

                # 7. The queries cross the block, if more keys lie beyond it.
                if crosses:
                    arrive()
                    left = operand(q, gl.float16, QUERIES)
                    crossed = finish_with(start(left, P, QUERIES), left)
                    crossed = either(part, crossed, gl.convert_layout(left, QUERIES).to(gl.float32), QUERIES, plan)
                    q = operand(crossed, gl.float16, SCORES)
                    from_start = either(part, from_start + total, from_start, SCORES, plan)
        arrive()

        total_weight = gl.convert_layout(gl.max(weight, 1), gl.SliceLayout(1, SCORES))  # its columns are all the same
        size = total_weight + gl.convert_layout(gl.sum(gl.abs(o), 1), gl.SliceLayout(1, SCORES))
        overflowed = gl.max(gl.where(size < LARGEST, 0, 1), 0)
        gl.store(left_over + chunk.index, overflowed)
        gl.store(left_over + chunk.index + (last - chunk.number), overflowed)
        if overflowed == 0:
            o *= by_row(1 / total_weight, OUTPUT)
            if chunk.number >> top == 0:
                output = head_of(out, chunk.batch, chunk.head)
                tokens = Part(start=0, end=chunk.tokens)
                store_rows(output.first + chunk.start * output.stride, output.stride, tokens, o, plan.V, plan)
            else:
                store_tile(saved.o, own, real, o, plan)
                store_numbers(saved.lse + own, real, lse + gl.log2(total_weight), SCORES, plan)


def attend_without_maximum(
    call: PathCall, settings: HopperTiles, v: View, out: View, saved: Saved, carried: Carried, scale: float,
    sweep: range,
) -> Tensor:
    """As `attention.attend`. Returns a flag for each chunk: whether it is left over for the portable kernel."""
    left_over = call.per_chunk(1, torch.int32)
    call.launch(
        path_hopper_attention_kernel, settings.attention, v, out, saved, carried, left_over, scale, sweep.start,
        sweep.stop, can_be_copied(v),
    )
    return left_over
