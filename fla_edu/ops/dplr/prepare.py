"""Steps 1 and 2 of `forward.py`, which need no state, for all chunks at once."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.chunks import Chunk, decayed, find_chunk, launch_over_chunks
from fla_edu.ops.channel.levels import REACH, factors, load_gates, sums, top_level
from fla_edu.ops.channel.tables import FROM_START, TO_END, UNIT
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.products import dot, product, rounded, unit_for
from fla_edu.ops.common.tiles import Buffer, View
from fla_edu.ops.common.wy import invert
from fla_edu.ops.dplr.stacked import is_first_a, is_upper, load_stacked, pairs, spans, stacked, store_decayed
from fla_edu.ops.dplr.tokens import Tokens
from fla_edu.ops.dplr.units import OF_K, OF_READERS, UNITS
from fla_edu.ops.engine.call import Call, Plan
from fla_edu.ops.engine.chunks import square


class Prepared(NamedTuple):
    """What these kernels leave for the scans. Each row is its own token's, and what overhangs is zeros."""

    readers: Buffer  # [chunks, H, CHUNK, WIDTH]: `q`, scaled, and decayed from the chunk's start
    guessers: Buffer  # `a`, decayed from the start to the token before its own
    k_writers: Buffer  # `k`, decayed to the chunk's end
    b_writers: Buffer
    units: Buffer  # [chunks, H, UNITS], if those four are float16, and otherwise None
    across: Buffer  # [chunks, H, WIDTH]
    qk: Buffer  # [chunks, H, CHUNK, CHUNK]
    qb: Buffer
    ak: Buffer
    inverses: Buffer
    gates: Buffer  # shaped like the writers, as `levels.load_gates` gives them. None but for the backward
    finest: Buffer  # [chunks, H]: the finest level that any of its channels needs


@triton.jit
def into_units(
    upper: View, lower: View, scales: tl.tensor, at: Chunk, units: tl.tensor, FIRST: tl.constexpr, plan: Plan
) -> tl.tensor:
    """A column of `scales` for a stacked tile's rows, divided by the two halves' units if there are any to store."""
    if units is not None:
        largest = tl.zeros((2 * plan.CHUNK, 1), tl.float32)
        for first in tl.static_range(0, plan.K, 128):
            tile = load_stacked(upper, lower, at, first + tl.arange(0, 128), plan.K, plan)
            largest = tl.maximum(largest, tl.max(tl.abs(tile), 1, keep_dims=True) * tl.abs(scales))
        up = is_upper(plan)[:, None]
        above, below = unit_for(tl.max(tl.where(up, largest, 0.0))), unit_for(tl.max(tl.where(up, 0.0, largest)))
        tl.store(units + UNITS * at.number + FIRST, above)
        tl.store(units + UNITS * at.number + FIRST + 1, below)
        scales = scales / tl.where(up, above, below)
    return scales


@triton.jit
def as_operand(x: tl.tensor, like: tl.tensor, plan: Plan) -> tl.tensor:
    """An input for the tensor cores. They take 16 bits as they are."""
    return rounded(x, like, plan.PRECISION) if x.dtype == tl.float32 else x


@triton.jit(do_not_specialize=VARYING)
def dplr_prepare_kernel(
    x: Tokens, prepared: Prepared, scale: tl.tensor, ab_out: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: Plan,
) -> None:
    """Step 1: `scores = [q; a] [k; b]^T` with its decays, and the decayed tiles. Lesson 21.

    The grid is (chunk, head), and a program owns one.
    """
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    if at.rows.size > 0:
        reads, writes, index = stacked(at, plan, True), stacked(at, plan, False), at.number
        t, is_q, is_first = writes.rows.t, is_upper(plan)[:, None], is_first_a(plan)[:, None]
        like, finest = tl.zeros((1,), prepared.qk.dtype.element_ty), tl.full((), top_level(plan), tl.int32)
        scales, scores = tl.where(is_q, scale, 1.0), tl.zeros((2 * plan.CHUNK, 2 * plan.CHUNK), tl.float32)
        reading = into_units(x.q, x.a, scales, reads, prepared.units, OF_READERS, plan)
        writing = into_units(x.k, x.b, tl.full(scales.shape, 1.0, tl.float32), writes, prepared.units, OF_K, plan)
        for first in tl.range(0, x.WIDTH, plan.BK, disable_licm=True):
            keys = first + tl.arange(0, plan.BK)
            readers = load_stacked(x.q, x.a, reads, keys, plan.K, plan)  # [2 * CHUNK, BK]
            writers, g = load_stacked(x.k, x.b, writes, keys, plan.K, plan), load_gates(x, at, keys, plan)
            if prepared.gates is not None:
                tl.store(decayed(prepared.gates, index, keys, x.WIDTH, plan), g)

            # 1. Decays. They go into the readers and the writers, so that the scans need know nothing of them.
            from_start = reading * tl.where(is_first, 1.0, tl.exp2(sums(spans(FROM_START, x.tables, plan), g)))
            store_decayed(prepared.readers, prepared.guessers, reads, keys, x.WIDTH, readers * from_start, plan)
            to_end = writing * tl.exp2(sums(spans(TO_END, x.tables, plan), g))
            store_decayed(prepared.k_writers, prepared.b_writers, writes, keys, x.WIDTH, writers * to_end, plan)
            tl.store(prepared.across + index * x.WIDTH + keys, tl.exp2(tl.sum(g.to(tl.float32), 0) / UNIT))

            # 1. The scores: a token's own, which cross no gate; then the levels, down to one that can take the rest.
            writersT = tl.trans(as_operand(writers, like, plan))
            own = dot(as_operand(readers, like, plan), writersT, scores, plan.PRECISION)
            scores = tl.where(t[:, None] == t[None, :], own, scores)
            level, done = tl.full((), top_level(plan) + 1, tl.int32), tl.full((), False, tl.int1)
            while ~done:
                level -= 1
                d = sums(spans(level, x.tables, plan), g)
                done = (tl.max(tl.abs(d)) <= REACH) | (level == 0)
                later, earlier = factors(d)
                earlierT = tl.trans(rounded(writers * earlier, like, plan.PRECISION))
                found = product(readers * later, earlierT, scores, plan.PRECISION)
                scores = tl.where(pairs(level, done, plan), found, scores)
            finest = tl.minimum(finest, level)

        # The four quarters go their own ways, with the rows of `a` back in their places.
        tl.store(prepared.finest + index, finest)
        scores, is_k = tl.where(is_first, 0.0, scales * scores), is_upper(plan)[None, :]
        offsets = index * (plan.CHUNK * plan.CHUNK) + (reads.rows.t[:, None] * plan.CHUNK + t[None, :])
        quarters = tl.where(is_q, tl.where(is_k, prepared.qk, prepared.qb), prepared.ak)
        tl.store(quarters + offsets, rounded(scores, like, plan.PRECISION), is_q | is_k)
        if ab_out is not None:
            tl.store(ab_out + offsets, scores, ~is_q & ~is_k)


@triton.jit(do_not_specialize=VARYING)
def dplr_invert_kernel(
    tiles: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: Plan
) -> None:
    """Step 2: `X = (I - ab)^-1`, in the place of `ab`. The grid is (chunk, head), and a warp owns one. Lesson 21."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    if at.rows.size > 0:
        ab = tl.load(square(tiles, at.number, plan))
        tl.store(square(tiles, at.number, plan), invert(-ab.to(tl.float32), ab.dtype))


def prepare(call: Call, x: Tokens, scale: float, *, inverses: Tensor, for_backward: bool) -> Prepared:
    """The forward fills `inverses`, and the backward takes them as they are."""
    C, width, dtype, tiles = call.settings.chunk, call.settings.scan.BK, call.working_dtype, call.settings.prepare
    has_units = dtype == torch.float16
    prepared = Prepared(
        **{name: call.per_chunk(dtype, C, width) for name in ("readers", "guessers", "k_writers", "b_writers")},
        **{name: call.per_chunk(torch.float32 if has_units else dtype, C, C) for name in ("qk", "qb", "ak")},
        units=call.per_chunk(torch.float32, UNITS.value) if has_units else None,
        across=call.per_chunk(torch.float32, width),
        inverses=inverses,
        gates=call.per_chunk(x.tables.spans.dtype, C, width) if for_backward else None,
        finest=call.per_chunk(torch.int32),
    )
    launch_over_chunks(call, dplr_prepare_kernel, tiles, 1, x, prepared, scale, None if for_backward else inverses)
    if not for_backward:
        launch_over_chunks(call, dplr_invert_kernel, tiles._replace(warps=1), 1, inverses)
    return prepared
