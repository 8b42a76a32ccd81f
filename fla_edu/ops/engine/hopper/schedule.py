"""Which program takes which piece.

A program has a multiprocessor to itself, and programs start in the order of their numbers. In a packed row the longest
pieces therefore go first, and the short ones fill the gaps at the end. That evens out the work without more cuts, each
of which costs a summary. So a sequence that is no longer than a segment stays whole, wherever it lies.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import Piece, locate, offset
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.engine.call import Call
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty

RANKED, COMPARED = tl.constexpr(16), tl.constexpr(128)  # pieces for one program, and sequences at a time


class Schedule(NamedTuple):
    order: Tensor | None  # of a packed row's slots: those that start at a cut, and then those that open a sequence
    pieces: int
    summaries: int  # the first so many are enough for a launch that summarises


@triton.jit
def opening(
    cu_seqlens: tl.tensor, n: tl.tensor, T: tl.tensor, segments: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The segment in which sequence `n` opens, and the tokens of its first piece."""
    start, end = offset(cu_seqlens, n, T), offset(cu_seqlens, n + 1, T)
    size = tl.where(end - start > length, length - start % length, end - start)
    return tl.minimum(start // length, segments - 1), size


@triton.jit(do_not_specialize=["T", "N", "segments", "length"])
def order_kernel(
    order: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor
) -> None:
    """`order[rank] = slot`, by counting. A program owns `RANKED` sequences, and as many cuts. Lesson 20."""
    own = tl.program_id(0) * RANKED + tl.arange(0, RANKED)
    segment, size = opening(cu_seqlens, tl.minimum(own, N - 1), T, segments, length)
    longer, opened = tl.zeros_like(own), tl.zeros_like(own)
    for first in range(0, N, COMPARED):
        n = first + tl.arange(0, COMPARED)[None, :]
        their_segment, their_size = opening(cu_seqlens, tl.minimum(n, N - 1), T, segments, length)
        ahead = (their_size > size[:, None]) | ((their_size == size[:, None]) & (n < own[:, None]))
        longer += tl.sum((ahead & (n < N)).to(tl.int32), 1)
        opened += tl.sum(((their_segment <= own[:, None]) & (n < N)).to(tl.int32), 1)  # before the cut
    tl.store(order + own, own + opened, own < segments - 1)
    tl.store(order + segments - 1 + longer, own + segment, own < N)


def schedule(call: Call) -> Schedule:
    pieces = call.pieces
    if pieces.cu_seqlens is None:
        return Schedule(order=None, pieces=pieces.slots, summaries=pieces.slots)
    order = empty(call.like, (pieces.slots,), torch.int32)
    launch(order_kernel, cdiv(pieces.slots, RANKED.value), call.device, order, *pieces)
    return Schedule(order=order, pieces=pieces.slots, summaries=call.cuts)


@triton.jit
def piece_for(
    rank: tl.tensor, order: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    length: tl.tensor, BEFORE: tl.constexpr,
) -> Piece:
    """The piece of that `rank`; or the one `BEFORE` it along the row, which ends at the cut where that one starts."""
    if order is None:
        return locate(rank, None, T, N, segments, length)
    else:
        piece = locate(tl.load(order + rank) - BEFORE, cu_seqlens, T, N, segments, length)
        whole = piece.sequence_end - piece.sequence_start <= length
        return Piece(
            exists=piece.exists & (piece.opens | ~whole), batch=piece.batch, sequence=piece.sequence, start=piece.start,
            end=tl.where(whole, piece.sequence_end, piece.end), sequence_start=piece.sequence_start,
            sequence_end=piece.sequence_end, opens=piece.opens, closes=piece.closes | whole, cut=piece.cut,
        )
