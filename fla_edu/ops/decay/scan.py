"""The chunked scan: `naive.chunked` with the state in registers. The numbered steps are those of `naive.py`.

    1. from_start, to_end, across, mask        the decays
    2. o = scale from_start q S
    3. S <- across S + k^T (to_end v)
    4. o += scale (mask * q k^T) v
    5. flows                                   for the gates' gradient: see `gate_gradient.py`

One kernel computes `o`, `dq`, `dk` and `dv`. They differ in which tensors play q, k and v, and in the direction of
time; `backward.py` has the table.

The loop is short of registers and of shared memory:

- The steps must stay in this order, with the flows before the last product. Others spill, and a few spills in the loop
  cost a tenth of the time or more.
- The gates are summed inside it. Prefetching the sums of a separate pass would leave no room for a second program on a
  multiprocessor.
- Explicit L2 prefetches, TMA descriptors and cache hints on the stores gained nothing worth their code.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.gates import decay_mask, power, weights
from fla_edu.ops.common.pieces import VARYING, Piece, add_partials, locate, new_output
from fla_edu.ops.common.products import attend, read_state, weigh
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, View, head_of, load_rows, peel, store_rows, view
from fla_edu.ops.common.workarounds import spare_a_buffer
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.gates import chunk_gates, gates_of
from fla_edu.ops.decay.job import DecayJob, ScanRequest, entering_state, job_for, nth_chunk, tile_of
from fla_edu.ops.decay.settings import Settings
from fla_edu.ops.engine.states import store_state
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty


@triton.jit
def scan_piece(
    job: DecayJob, piece: Piece, head: tl.tensor, tile: tl.tensor, g: View, scale: tl.tensor, T: tl.tensor,
    H: tl.tensor,
) -> None:
    """Carry one tile of one head's state through a piece, and write that tile's share of the output."""
    FLOWS: tl.constexpr = job.partner is not None
    keys, values, key_tile = tile_of(job, tile)
    q_head = head_of(job.q, piece.batch, head)
    k_head = head_of(job.k, piece.batch, head)
    v_head = head_of(job.v, piece.batch, head)
    o_head = head_of(job.o, piece.batch, head * tl.cdiv(job.K, job.BK) + key_tile)
    gates = gates_of(g, piece.batch, head, job.PER_TOKEN, job.PRECISION)
    if FLOWS:
        partner_head = head_of(job.partner, piece.batch, head)
        flows = job.flows + ((piece.batch.to(tl.int64) * H + head) * job.TILES + tile) * T

    state = entering_state(job, job.initial, job.carries, piece, head, H, keys, values, job.REVERSE)  # [BK, BV]
    chunks = tl.cdiv(piece.end - piece.start, job.CHUNK)
    for n in tl.range(chunks, disable_licm=FLOWS):  # with step 5 there are no registers for hoisted values
        rows = nth_chunk(job, piece, n, chunks)
        q = load_rows(q_head, rows, keys, job.K)  # [CHUNK, BK]
        k = load_rows(k_head, rows, keys, job.K)  # [CHUNK, BK]
        v = load_rows(v_head, rows, values, job.V)  # [CHUNK, BV]
        spare_a_buffer(q)
        spare_a_buffer(k)

        # 1. Decays.
        G, G_last = chunk_gates(gates, rows, job.PER_TOKEN, job.PRECISION)
        reading, writing = weights(G, G_last, scale, job.REVERSE)

        # 2. Read what the earlier chunks left in the state.
        o = read_state(q, state, job.PRECISION, TWICE=FLOWS)
        if FLOWS:  # 5. Each token's paths to other chunks, rounded just as the opposite scan's step 3 rounds them.
            partner = load_rows(partner_head, rows, values, job.V)
            flow = tl.sum(o * weigh(partner, reading), 1)
        o *= reading[:, None]

        # 3. Decay the state, and write this chunk into it.
        state = tl.dot(tl.trans(k), weigh(v, writing), state * power(G_last), input_precision=job.PRECISION)

        # 4. Attend inside the chunk.
        scores = tl.dot(q, tl.trans(k), input_precision=job.PRECISION) * decay_mask(G, rows.t, scale, job.REVERSE)
        if FLOWS:  # 5. Its paths to other tokens of this chunk.
            paths = scores * tl.dot(partner, tl.trans(v), input_precision=job.PRECISION)
            flow += tl.sum(tl.where(rows.t[:, None] != rows.t[None, :], paths, 0.0), 1)
            tl.store(flows + rows.start + rows.t + 1, flow, rows.start + rows.t + 1 < piece.end)  # one token late
        o = attend(scores, v, o, job.PRECISION)
        store_rows(o_head, rows, values, job.V, o)

    if job.final is not None:
        if piece.opens if job.REVERSE else piece.closes:
            store_state(job.final, piece.sequence * H + head, keys, values, job.K, job.V, job.TRANSPOSED, state)
    if FLOWS:  # 5. The paths that enter the piece from before it: <S, dS>. The reverse scan ends here, with dS.
        starting_value = 0.0
        if job.REVERSE:
            before = entering_state(job, job.forward_initial, job.forward_carries, piece, head, H, keys, values, False)
            starting_value = tl.sum(before * state)
        tl.store(flows + piece.start, starting_value, chunks > 0)


@triton.jit(do_not_specialize=VARYING)
def decay_scan_kernel(
    job: DecayJob, other: DecayJob, g: View, scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, length: tl.tensor, H: tl.tensor, TILES: tl.constexpr,
) -> None:
    """`S_t = exp(g_t) S_(t-1) + k_t v_t^T` and `o_t = scale S_t^T q_t`, for one job or for two side by side.

    The grid is (piece, head, job, tile of the state), and a program owns a `[BK, BV]` tile. Lesson 17.
    Neighbouring programs read the same rows at about the same time, so all but one find them in the L2 cache.
    """
    tile, rest = peel(tl.program_id(0), TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    if piece.exists & (tile < job.TILES):
        scan_piece(job, piece, head, tile, g, scale, T, H)
    if job.TILES < TILES:  # not an `else`: the compiler would give each branch shared memory of its own
        if piece.exists & (tile >= job.TILES):
            scan_piece(other, piece, head, tile - job.TILES, g, scale, T, H)


class ScanResults(NamedTuple):
    """Those that the request did not ask for are None."""

    o: Tensor  # shaped like the tensor that plays v
    final: Buffer  # [N, H, K, V]
    flows: Buffer  # [B, H, tiles of the state, T]


def _job_with_room(call: DecayCall, request: ScanRequest, settings: Settings) -> DecayJob:
    B, T, H, K, V = call.B, call.T, call.H, request.K, request.V
    heads = H * cdiv(K, settings.BK)  # each tile of the keys writes its share of the output into a head of its own
    is_whole = heads == request.v.data.shape[2]
    dtype = call.dtype if is_whole else torch.float32  # shares are not rounded
    o = new_output(call.like, (B, T, heads, V), dtype, call.pieces.cu_seqlens)
    final = empty(call.like, (call.pieces.N, H, K, V), torch.float32) if request.want_final else None
    flows = None if request.partner is None else empty(call.like, (B, H, request.tiles(settings), T), torch.float32)
    return job_for(call, request, settings, o=view(o, heads), final=final, flows=flows)


def _results(call: DecayCall, request: ScanRequest, job: DecayJob) -> ScanResults:
    assert job.o is not None
    o = add_partials(job.o.data, request.v.data.shape[2], call.dtype)
    return ScanResults(o=o, final=job.final, flows=job.flows)


def scan(call: DecayCall, *requests: ScanRequest) -> tuple[ScanResults, ...]:
    """Run one scan, or two in one launch."""
    chosen = [request.settings(call) for request in requests]
    jobs = [_job_with_room(call, request, settings) for request, settings in zip(requests, chosen, strict=True)]
    job, other = jobs if len(jobs) == 2 else (*jobs, None)
    tiles = sum(each.TILES.value for each in jobs)
    launch(
        decay_scan_kernel, call.pieces.slots * call.H * tiles, call.device, job, other, call.g, call.scale,
        *call.pieces, call.H, tiles,
        num_warps=max(settings.warps for settings in chosen), num_stages=min(settings.stages for settings in chosen),
    )
    return tuple(_results(call, request, each) for request, each in zip(requests, jobs, strict=True))
