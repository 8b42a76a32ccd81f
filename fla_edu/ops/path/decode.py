"""The decode kernels: one turn of `naive.recurrent`, in one pass over the cache.

That is a join with a block of one token, so the comments have the numbers of steps 6 to 8. A few sequences would leave
most of the GPU idle, so each is divided into *parts*, whose softmaxes a second kernel merges.

The two kernels also keep the rule of `ends.py` between them, as no program sees all the heads. The first reports on
each head's end, and the second combines the reports.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.sizes import cdiv, tile_for
from fla_edu.ops.common.tiles import View, load_row, optional_view, peel, view
from fla_edu.ops.path.leaves import above_minus_infinity
from fla_edu.ops.path.records import CacheTensors, Inputs
from fla_edu.ops.path.settings import DECODE, DECODE_PROGRAMS
from fla_edu.ops.path.units import matmul
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty, replayed

MOST_PARTS = tl.constexpr(32)  # they are merged as one tile
HEADS_AT_A_TIME = tl.constexpr(32)
CLEARED_AT_A_TIME = tl.constexpr(1024)


@triton.jit
def bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32 if x.dtype.primitive_bitwidth == 32 else tl.int16, bitcast=True)


@triton.jit
def marked(x: tl.tensor) -> tl.tensor:
    """`ends.marked`. The lowest integer has the bits of -0.0."""
    given = bits(x)
    lowest = tl.full(x.shape, -(2 ** (x.dtype.primitive_bitwidth - 1)), given.dtype)
    return tl.where(given == 0, lowest, given).to(x.dtype, bitcast=True)


@triton.jit
def ends_elsewhere(
    keys: tl.tensor, values: tl.tensor, length: tl.tensor, capacity: tl.tensor, K: tl.constexpr, V: tl.constexpr,
    BK: tl.constexpr, BV: tl.constexpr,
) -> tl.tensor:
    """`ends.wrong` for one head, as 0 or 1."""
    c, d, end = tl.arange(0, BK), tl.arange(0, BV), length.to(tl.int64)
    has_last, has_next = (length > 0) & (length <= capacity), (length > 0) & (length < capacity)
    last_value = tl.load(values + (end - 1) * V + d, has_last & (d < V), other=0.0)
    next_value = tl.load(values + end * V + d, has_next & (d < V), other=0.0)
    next_key = tl.load(keys + end * K + c, has_next & (c < K), other=0.0)
    lowered = tl.max((bits(next_value) != 0).to(tl.int32), 0) | (1 - tl.min((next_key == 0).to(tl.int32), 0))
    raised = (length != 0) & (tl.max((bits(last_value) != 0).to(tl.int32), 0) == 0)  # or outside the cache
    return lowered | raised.to(tl.int32)


@triton.jit
def fill(start: tl.tensor, count: tl.tensor, NEGATIVE: tl.constexpr) -> None:
    """With +0.0, or -0.0."""
    zeros = tl.zeros((CLEARED_AT_A_TIME,), start.dtype.element_ty)
    if NEGATIVE:
        zeros = marked(zeros)
    for first in range(0, count, CLEARED_AT_A_TIME):
        places = first + tl.arange(0, CLEARED_AT_A_TIME)
        tl.store(start + places, zeros, places < count)


@triton.jit(do_not_specialize=["capacity", "H", "parts"])
def path_step_kernel(
    q_in: View, k_in: View, v_in: View, w_in: View, betas: View, g_in: View, cached_keys: tl.tensor,
    cached_values: tl.tensor, cached_gates: tl.tensor, lengths: tl.tensor, wrong_heads: tl.tensor, outputs: tl.tensor,
    sums: tl.tensor, scale: tl.tensor, capacity: tl.tensor, H: tl.tensor, parts: tl.tensor, K: tl.constexpr,
    V: tl.constexpr, GROUP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, BG: tl.constexpr, TOKENS: tl.constexpr,
) -> None:
    """`keys -= beta (keys w) w^T` and `gates += g`; append the token; `o = softmax(scale (q keys^T + gates)) values`.

    The grid is (sequence, head of `k`, part). A program owns the part's tokens, and attends to them with the `GROUP`
    queries of that head, as the rows of one tile. Lesson 11.
    """
    part, stream = peel(tl.program_id(0), parts)
    head, sequence = peel(stream, H)
    stream = stream.to(tl.int64)  # counts sequences and heads
    c, d, member = tl.arange(0, BK), tl.arange(0, BV), tl.arange(0, BG)[:, None]
    given = tl.load(lengths + sequence)
    length = tl.where((given >= 0) & (given < capacity), given, -1)  # a full sequence has no tokens to visit
    span = tl.cdiv(length + 1, parts * TOKENS) * TOKENS
    start, end = part * span, tl.minimum(part * span + span, length + 1)
    if wrong_heads is not None:
        if ((start <= length) & (length < end)) | ((length < 0) & (part == 0)):  # one part: that of the new token
            own_keys, own_values = cached_keys + stream * capacity * K, cached_values + stream * capacity * V
            tl.store(wrong_heads + stream, ends_elsewhere(own_keys, own_values, given, capacity, K, V, BK, BV))
            tl.debug_barrier()  # every warp has read the new token's slot before any writes it
            if length == 0:  # a new sequence: every slot but its token's is made blank
                fill(own_keys + K, (capacity - 1).to(tl.int64) * K, True)
                fill(own_values + V, (capacity - 1).to(tl.int64) * V, False)

    q = load_row(q_in, sequence, head * GROUP + member, 0, c[None, :], (member < GROUP) & (c < K)[None, :])
    w = load_row(w_in, sequence, head, 0, c, c < K)[None, :]
    beta = load_row(betas, sequence, head, 0, 0, True)
    new_k = load_row(k_in, sequence, head, 0, c, c < K)[None, :]
    new_v = load_row(v_in, sequence, head, 0, d, d < V)[None, :].to(cached_values.dtype.element_ty)
    if wrong_heads is not None:
        new_v = marked(new_v)
    if g_in is not None:
        g = load_row(g_in, sequence, head * GROUP + member, 0, 0, member < GROUP)
        gates = cached_gates + (stream * GROUP + member) * capacity

    highest, weight = tl.full((BG,), -float("inf"), tl.float32), tl.zeros((BG,), tl.float32)
    o = tl.zeros((BG, BV), tl.float32)
    for first in range(start, end, TOKENS):
        # 7. The old keys cross the new token, and then the new token is appended.
        t = first + tl.arange(0, TOKENS)
        old, new = (t < length)[:, None], (t == length)[:, None]
        keys = cached_keys + (stream * capacity + t)[:, None] * K + c[None, :]
        values = cached_values + (stream * capacity + t)[:, None] * V + d[None, :]
        k = tl.load(keys, old & (c < K)[None, :], other=0.0)
        v = tl.load(values, old & (d < V)[None, :], other=0.0)
        k = tl.where(new, new_k, k - beta * tl.sum(k * w, 1)[:, None] * w)
        v = tl.where(new, new_v, v)
        tl.store(keys, k, (old | new) & (c < K)[None, :])
        tl.store(values, v, new & (d < V)[None, :])

        # 6. The scores, with a row for each query.
        scores = matmul(q, tl.trans(k))
        if g_in is not None:
            before = (t < length)[None, :]
            between = tl.load(gates + t[None, :], before & (member < GROUP), other=0.0) + g
            scores += tl.where(before, above_minus_infinity(between), 0.0)
        scores = tl.where((t <= length)[None, :], above_minus_infinity(scale * scores), -float("inf"))

        # 8. The online softmax.
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        o = matmul(weights, v, shrink[:, None] * o)
        highest, weight = higher, shrink * weight + tl.sum(weights, 1)

    # Not as one `lse`: a large `highest` has no digits for the logarithm of `weight`. An empty part leaves `o = 0`.
    rows = (stream * GROUP + member) * parts + part
    tl.store(outputs + rows * V + d[None, :], o, (member < GROUP) & (d < V)[None, :])
    tl.store(sums + 2 * rows, highest[:, None], member < GROUP)
    tl.store(sums + 2 * rows + 1, weight[:, None], member < GROUP)

    if g_in is not None:
        tl.debug_barrier()  # several warps read each gate above, and all must have done so before it changes
        for first in range(start, end, TOKENS):
            t = first + tl.arange(0, TOKENS)[None, :]
            since = above_minus_infinity(tl.load(gates + t, (t < length) & (member < GROUP), other=0.0) + g)
            tl.store(gates + t, tl.where(t < length, since, 0.0), (t <= length) & (member < GROUP))


@triton.jit
def any_head(wrong_heads: tl.tensor, H: tl.tensor) -> tl.tensor:
    """Whether any of a sequence's `H` heads ends elsewhere."""
    found = tl.zeros((HEADS_AT_A_TIME,), tl.int32)
    for first in range(0, H, HEADS_AT_A_TIME):
        heads = first + tl.arange(0, HEADS_AT_A_TIME)
        found |= tl.load(wrong_heads + heads, heads < H, other=0)
    return tl.max(found, 0) == 1


@triton.jit(do_not_specialize=["capacity", "H", "parts"])
def path_merge_kernel(
    outputs: tl.tensor, sums: tl.tensor, out: tl.tensor, cached_values: tl.tensor, lengths: tl.tensor,
    wrong_heads: tl.tensor, capacity: tl.tensor, H: tl.tensor, parts: tl.tensor, V: tl.constexpr, GROUP: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """`o = sum(shrink outputs) / sum(shrink weight)`: `naive.merge` for all parts at once. With no token, it is NaN.

    The grid is (sequence, head of `q`), and a program owns one output. The first of a sequence owns its length too.
    Lesson 11.
    """
    row = tl.program_id(0).to(tl.int64)
    part, d = tl.arange(0, MOST_PARTS), tl.arange(0, BV)
    highest = tl.load(sums + 2 * (row * parts + part), part < parts, other=-float("inf"))
    weight = tl.load(sums + 2 * (row * parts + part) + 1, part < parts, other=0.0)
    shrink = tl.exp(highest - tl.max(highest, 0))
    inside = (part < parts)[:, None] & (d < V)[None, :]
    o = tl.load(outputs + (row * parts + part)[:, None] * V + d[None, :], inside, other=0.0)
    o = tl.sum(shrink[:, None] * o, 0) / tl.sum(shrink * weight, 0)

    sequence = row // H
    if wrong_heads is not None:
        wrong = any_head(wrong_heads + sequence * (H // GROUP), H // GROUP)
        o = tl.where(wrong, float("nan"), o)
        if wrong & (row % GROUP == 0):  # its keys have been spoilt, so no other length may bring it back
            tl.store(cached_values + row // GROUP * capacity * V + d, o.to(cached_values.dtype.element_ty), d < V)
    tl.store(out + row * V + d, o.to(out.dtype.element_ty), d < V)
    if row % H == 0:
        length = tl.minimum(tl.load(lengths + sequence) + 1, capacity)
        if wrong_heads is not None:
            length = tl.where(wrong, capacity, length)  # as a full sequence, it goes on giving NaN
        tl.store(lengths + sequence, length)


@replayed
def decode(x: Inputs, cache: CacheTensors, scale: float, keeps_ends: bool) -> Tensor:
    """The output for one new token in each sequence. `H` counts the heads of `k`, and `HQ` those of `q`."""
    N, H, capacity, K = cache.k.shape
    HQ, V, device = x.q.shape[2], x.v.shape[3], x.q.device
    group = HQ // H
    BK, BV, BG = tile_for(K, 16, 128), tile_for(V, 16, 128), tile_for(group, 16, HQ * 16)
    wanted = cdiv(DECODE_PROGRAMS * hardware.describe(device).multiprocessors, N * H)
    parts = min(wanted, cdiv(capacity, DECODE.columns), MOST_PARTS.value)

    outputs = empty(x.q, (N * HQ * parts, V), torch.float32)
    sums = empty(x.q, (N * HQ * parts, 2), torch.float32)  # each part's `highest` and `weight`
    wrong_heads = empty(x.q, (N * H,), torch.int32) if keeps_ends else None
    launch(
        path_step_kernel, N * H * parts, device, view(x.q, HQ), view(x.k, H), view(x.v, H), view(x.w, H),
        view(x.beta, H), optional_view(x.g, HQ), cache.k, cache.v, cache.gates, cache.lengths, wrong_heads, outputs,
        sums, scale, capacity, H, parts, K, V, group, BK, BV, BG, DECODE.columns,
        num_warps=DECODE.warps, num_stages=DECODE.stages,
    )
    o = empty(x.q, (N, 1, HQ, V), x.q.dtype)
    launch(
        path_merge_kernel, N * HQ, device, outputs, sums, o, cache.v, cache.lengths, wrong_heads, capacity, HQ, parts,
        V, group, BV,
    )
    return o
