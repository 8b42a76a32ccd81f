"""The exact split of long sequences: find the state at every cut, so that all pieces can be scanned at once.

A piece acts on the state as `S -> transition @ S + summary`. The family's loop itself finds both: the summary from a
state of zeros, and the `[K, K]` transition from the identity, with values of zero. `dS` goes back through the same
transition, transposed, so the backward needs only summaries of its own. Lessons 06 and 14.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common import segments as policy
from fla_edu.ops.common.pieces import VARYING, locate, offset
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import peel
from fla_edu.ops.engine.call import Call, Plan
from fla_edu.ops.engine.scan import Job
from fla_edu.ops.engine.states import load_state, store_state
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.replay import empty

COMBINED_VALUES = 16  # for one program: it is a short, serial loop, so it wants many programs
TRANSITION_ENTRIES = 8192  # that it reads at a time


class Cuts(NamedTuple):
    carries: Tensor  # [cuts, H, K, V]: the state at each cut
    transitions: Tensor  # [cuts, H, K, K]: that of the piece before it


@triton.jit(do_not_specialize=VARYING)
def summarise_kernel(
    job: Job, transitions: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    length: tl.tensor, H: tl.tensor, plan: Plan, LOOP: tl.constexpr, TILES: tl.constexpr,
) -> None:
    """`summary = LOOP(0)` and `transition = LOOP(I)`, for every piece that hands its state on.

    The grid is (piece, head, tile of the values or of the identity), and a program owns `BV` columns of either. The
    piece that comes first starts from the caller's state. Its summary is a true state, and it needs no transition.
    """
    tile, rest = peel(tl.program_id(0), TILES)
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    comes_first = piece.closes if job.REVERSE else piece.opens
    comes_last = piece.opens if job.REVERSE else piece.closes
    of_values = tile < tl.cdiv(plan.V, plan.BV)
    if piece.exists & ~comes_last & (of_values | ~comes_first):
        values, keys = tile * plan.BV + tl.arange(0, plan.BV), tl.arange(0, plan.BK)  # past V, values load as zeros
        stateT = load_state(job.initial, piece.sequence * H + head, values, keys, plan.V, plan.K, True, comes_first)
        if job.REVERSE:
            stateT = LOOP(job, stateT, piece, head, values, cu_seqlens, T, H, plan)
            store_state(job.carries, (piece.cut - 1) * H + head, values, keys, plan.V, plan.K, True, stateT)
        else:
            columns = values - tl.cdiv(plan.V, plan.BV) * plan.BV  # of the identity
            stateT = tl.where(columns[:, None] == keys[None, :], 1.0, stateT)
            stateT = LOOP(job, stateT, piece, head, values, cu_seqlens, T, H, plan)
            if of_values:
                store_state(job.carries, piece.cut * H + head, values, keys, plan.V, plan.K, True, stateT)
            else:
                store_state(transitions, piece.cut * H + head, columns, keys, plan.K, plan.K, True, stateT)


@triton.jit(do_not_specialize=["T", "segments", "length", "H"])
def combine_kernel(
    carries: tl.tensor, transitions: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, segments: tl.tensor,
    length: tl.tensor, H: tl.tensor, K: tl.constexpr, V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    SLICE: tl.constexpr, REVERSE: tl.constexpr,
) -> None:
    """`carries[n] += transitions[n] @ carries[n - 1]`, in order, which turns summaries into true states.

    The grid is (sequence, head, tile of the values), and a program owns `BV` columns of the state at every cut.
    """
    tile, rest = peel(tl.program_id(0), tl.cdiv(V, BV))
    head, sequence = peel(rest, H)
    if cu_seqlens is None:
        row, first, last = sequence.to(tl.int64) * (segments - 1), segments * 0, segments - 1
    else:
        row, first = sequence.to(tl.int64) * 0, offset(cu_seqlens, sequence, T) // length
        last = tl.minimum(offset(cu_seqlens, sequence + 1, T) // length, segments - 1)
    keys, values = tl.arange(0, BK), tile * BV + tl.arange(0, BV)
    for n in range(1, last - first):  # the segments that lie wholly inside the sequence
        after = (row + (last - n if REVERSE else first + n)) * H + head  # the cut after one, and its transition
        source, target = (after, after - H) if REVERSE else (after - H, after)
        state = load_state(carries, target, keys, values, K, V, False)
        for start in tl.range(0, K, SLICE, num_stages=1):
            transition = load_state(transitions, after, keys, start + tl.arange(0, SLICE), K, K, REVERSE)
            before = load_state(carries, source, start + tl.arange(0, SLICE), values, K, V, False)
            state = tl.dot(transition, before, state, input_precision="tf32x3")
        store_state(carries, target, keys, values, K, V, False, state)
        tl.debug_barrier()  # the next turn reads this, in other threads


def heads_to_split(call: Call) -> int | None:
    """For the grids of the split, or None to skip it. Empty grids only compile, for a smaller batch of this length."""
    if call.cuts:
        return call.H
    return 0 if policy.is_long(call.T, call.card) else None


def combine(call: Call, heads: int, cuts: Cuts, *, reverse: bool) -> None:
    pieces, BK = call.pieces, call.settings.scan.BK
    launch(
        combine_kernel, pieces.N * heads * cdiv(call.V, COMBINED_VALUES), call.device, cuts.carries, cuts.transitions,
        pieces.cu_seqlens, pieces.T, pieces.segments, pieces.length, call.H, call.K, call.V, BK, COMBINED_VALUES,
        min(BK, TRANSITION_ENTRIES // BK), reverse, num_warps=8, num_stages=1,
    )


def _fill(call: Call, loop: Any, job: Job, transitions: Tensor) -> None:
    if (heads := heads_to_split(call)) is None:
        return
    tiles, pieces, reverse = call.settings.scan, call.pieces, job.REVERSE.value
    columns = call.value_tiles if reverse else call.value_tiles + cdiv(call.K, tiles.BV)
    launch(
        summarise_kernel, pieces.slots * heads * columns, call.device, job, transitions, *pieces, call.H,
        call.plan(tiles), loop, columns, **tiles.options,
    )
    combine(call, heads, Cuts(carries=job.carries, transitions=transitions), reverse=reverse)


def empty_cuts(call: Call) -> Cuts:
    rows = call.cuts * call.H * call.K
    return Cuts(carries=call.to_save(rows * call.V), transitions=call.to_save(rows * call.K))


def split(call: Call, loop: Any, inputs: Any, *, initial: Tensor | None) -> Cuts:
    """`S` at every cut, and the transitions that led there."""
    cuts = empty_cuts(call)
    _fill(call, loop, Job(inputs=inputs, initial=initial, carries=cuts.carries), cuts.transitions)
    return cuts


def split_back(call: Call, loop: Any, inputs: Any, *, dfinal: Tensor | None, transitions: Tensor) -> Tensor:
    """`dS` at every cut."""
    carries = empty(call.like, (call.cuts, call.H, call.K, call.V), torch.float32)
    _fill(call, loop, Job(inputs=inputs, initial=dfinal, carries=carries, REVERSE=constant(True)), transitions)
    return carries
