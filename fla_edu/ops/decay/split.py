"""The exact split of long sequences: find the state at every cut, so that all pieces can be scanned at once.

A piece acts on the state as `S -> decay * S + summary`. `decay_summarise_kernel` finds both for all pieces in parallel,
and `decay_combine_kernel` applies them in order, which is the same recurrence with a piece for a token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common import segments
from fla_edu.ops.common.gates import power, weights
from fla_edu.ops.common.pieces import VARYING, locate
from fla_edu.ops.common.products import weigh
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import View, head_of, load_rows, peel
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.gates import chunk_gates, gates_of
from fla_edu.ops.decay.job import DecayJob, Entering, ScanRequest, job_for, nth_chunk, tile_of
from fla_edu.ops.engine.states import load_state, store_state
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty

ENTRIES = 512  # of a state, that one program combines


@triton.jit(do_not_specialize=VARYING)
def decay_summarise_kernel(
    job: DecayJob, decays: tl.tensor, g: View, scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, length: tl.tensor, H: tl.tensor,
) -> None:
    """`leaving = decay * entering + summary`: find both terms, for every piece that hands its state on.

    The grid is (piece, head, tile of the state), and a program owns a `[BK, BV]` tile of a summary. Lesson 04.
    """
    tile, rest = peel(tl.program_id(0), job.TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    comes_first = piece.closes if job.REVERSE else piece.opens
    comes_last = piece.opens if job.REVERSE else piece.closes
    if piece.exists & ~comes_last:
        keys, values, _ = tile_of(job, tile)
        k_head = head_of(job.k, piece.batch, head)
        v_head = head_of(job.v, piece.batch, head)
        gates = gates_of(g, piece.batch, head, job.PER_TOKEN, job.PRECISION)
        sequence = piece.sequence * H + head
        state = load_state(job.initial, sequence, keys, values, job.K, job.V, job.TRANSPOSED, comes_first)
        decay = tl.where(comes_first, 0.0, 1.0)  # nothing survives from the sequence before
        chunks = tl.cdiv(piece.end - piece.start, job.CHUNK)
        for n in range(chunks):
            rows = nth_chunk(job, piece, n, chunks)
            k = load_rows(k_head, rows, keys, job.K)
            v = load_rows(v_head, rows, values, job.V)

            # 1. Decays.
            G, G_last = chunk_gates(gates, rows, job.PER_TOKEN, job.PRECISION)
            reading, writing = weights(G, G_last, scale, job.REVERSE)

            # 3. Decay the state, and write this chunk into it.
            state = tl.dot(tl.trans(k), weigh(v, writing), state * power(G_last), input_precision=job.PRECISION)
            decay *= power(G_last)
        index = (piece.cut - 1 if job.REVERSE else piece.cut) * H + head
        store_state(job.carries, index, keys, values, job.K, job.V, job.TRANSPOSED, state)
        tl.store(decays + index, decay, tile == 0)


@triton.jit(do_not_specialize=["cuts", "H", "reverse"])
def decay_combine_kernel(
    carries: tl.tensor, decays: tl.tensor, cuts: tl.tensor, H: tl.tensor, reverse: tl.tensor, SIZE: tl.constexpr,
    ENTRIES: tl.constexpr,
) -> None:
    """`S <- decay * S + summary`, from cut to cut. Each summary in `carries` is replaced by the true state.

    The grid is (batch row, head, tile), and a program owns `ENTRIES` of a state's `SIZE` entries. Lesson 04.
    """
    tile, rest = peel(tl.program_id(0), tl.cdiv(SIZE, ENTRIES))
    head, batch = peel(rest, H)
    entries = tile * ENTRIES + tl.arange(0, ENTRIES)
    state = tl.zeros((ENTRIES,), tl.float32)
    for n in range(cuts):
        index = (batch.to(tl.int64) * cuts + tl.where(reverse != 0, cuts - 1 - n, n)) * H + head
        decay = tl.load(decays + index)
        summary = tl.load(carries + index * SIZE + entries, entries < SIZE)
        state = tl.where(decay == 0, 0.0, decay * state) + summary  # 0 * NaN would cross into the next sequence
        tl.store(carries + index * SIZE + entries, state, entries < SIZE)


def combine(call: DecayCall, carries: Tensor, decays: Tensor, reverse: bool) -> None:
    size = carries.shape[2] * carries.shape[3]
    launch(
        decay_combine_kernel, call.B * call.H * cdiv(size, ENTRIES) if call.cuts else 0, call.device, carries, decays,
        call.pieces.segments - 1, call.H, int(reverse), size, ENTRIES,
    )


def split(call: DecayCall, *, q: View, k: View, v: View, initial: Tensor | None, reverse: bool = False) -> Entering:
    """The states with which the scan of these roles enters its pieces."""
    H, K, V = call.H, k.data.shape[3], v.data.shape[3]
    entering = Entering(initial=initial, carries=empty(call.like, (call.cuts, H, K, V), torch.float32))
    if not (call.cuts or segments.is_long(call.T, call.card)):
        return entering

    # Long rows without a cut launch empty grids. That compiles the kernels now, for a later and smaller batch.
    request = ScanRequest(q=q, k=k, v=v, entering=entering, reverse=reverse)
    settings, decays = request.settings(call), empty(call.like, (call.cuts * H,), torch.float32)
    programs = call.pieces.slots * H * request.tiles(settings) if call.cuts else 0
    launch(
        decay_summarise_kernel, programs, call.device, job_for(call, request, settings), decays, call.g, call.scale,
        *call.pieces, H, **settings.options,
    )
    combine(call, entering.carries, decays, reverse)
    return entering
