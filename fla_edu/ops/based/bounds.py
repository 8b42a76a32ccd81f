"""The largest entries of each interval's tokens, from which float16 takes its units: see `units.py`. Lesson 05."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.based.features import load_with_one
from fla_edu.ops.based.intervals import interval_edge
from fla_edu.ops.common.pieces import VARYING, Piece, locate
from fla_edu.ops.common.products import finite
from fla_edu.ops.common.tiles import Buffer, Rows, View, head_of, load_rows, peel
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty

WEIGHT, DS = tl.constexpr(0), tl.constexpr(1)  # the columns of `pairs`: `2 weight reciprocal`, and `ds / scale`


class Bounds(NamedTuple):
    """Each is `[states, H, ...]`, under the number of the state before the interval. A forward has only the first."""

    k: Buffer  # for each channel of `(k, 1)`; None unless the inputs are float16
    q: Buffer  # of `(q, 1) sqrt(reciprocal)`: two of them bound a feature of `q` times its reciprocal
    v: Buffer
    pairs: Buffer  # the bits of two floats, which `dq_kernel` raises from 0


@triton.jit
def interval_index(
    piece: Piece, head: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, plan: BasedPlan
) -> tl.tensor:
    """That of the `Bounds` of a piece's interval. An empty piece has none."""
    return interval_edge(piece, cu_seqlens, T, N, plan.INTERVAL, False)[2] * H + head


@triton.jit(do_not_specialize=VARYING)
def bounds_kernel(
    q: View, k: View, v: View, reciprocals: tl.tensor, bounds: Bounds, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: BasedPlan,
) -> None:
    """`bounds = max |x|` for each channel, over the tokens that one sequence has in one interval.

    The grid is (piece, head), and a program owns one row of each of the `bounds`. Lesson 05.
    """
    head, slot = peel(tl.program_id(0), H)
    piece = locate(slot, cu_seqlens, T, N, segments, plan.INTERVAL)
    if piece.exists & (piece.start < piece.end):
        t, columns, values = tl.arange(0, plan.TOKENS), tl.arange(0, plan.BX), tl.arange(0, plan.BV)
        of_k, of_q = tl.zeros((plan.TOKENS, plan.BX), tl.float32), tl.zeros((plan.TOKENS, plan.BX), tl.float32)
        of_v = tl.zeros((plan.TOKENS, plan.BV), tl.float32)
        for start in range(piece.start, piece.end, plan.TOKENS):
            rows = Rows(start=start, t=t, size=piece.end - start)
            of_k = tl.maximum(of_k, finite(load_with_one(head_of(k, piece.batch, head), rows, plan).to(tl.float32)))
            if q is not None:
                q_one = load_with_one(head_of(q, piece.batch, head), rows, plan).to(tl.float32)
                if reciprocals is not None:
                    at = reciprocals + (piece.batch.to(tl.int64) * H + head) * T + start + t
                    q_one *= tl.sqrt(tl.abs(tl.load(at, t < rows.size, other=0.0)))[:, None]
                v_tile = load_rows(head_of(v, piece.batch, head), rows, values, plan.V).to(tl.float32)
                of_q, of_v = tl.maximum(of_q, finite(q_one)), tl.maximum(of_v, finite(v_tile))
        index = interval_index(piece, head, cu_seqlens, T, N, H, plan)
        tl.store(bounds.k + index * plan.BX + columns, tl.max(of_k, 0))
        if q is not None:
            tl.store(bounds.q + index * plan.BX + columns, tl.max(of_q, 0))
            tl.store(bounds.v + index * plan.BV + values, tl.max(of_v, 0))
            tl.store(bounds.pairs + 2 * index + tl.arange(0, 2), 0)


def measure(
    call: BasedCall, *, k: View, q: View | None = None, v: View | None = None, reciprocals: Tensor | None = None
) -> Bounds:
    """A backward gives all of them."""
    if not call.has_units:
        return Bounds(k=None, q=None, v=None, pairs=None)

    def room(width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return empty(call.like, (call.cuts + call.intervals.N, call.H, width), dtype)

    if q is None:
        bounds = Bounds(k=room(call.BX), q=None, v=None, pairs=None)
    else:
        bounds = Bounds(k=room(call.BX), q=room(call.BX), v=room(call.BV), pairs=room(2, torch.int32))
    tiles = call.settings.bounds
    launch(
        bounds_kernel, call.intervals.slots * call.H, call.device, q, k, v, reciprocals, bounds, *call.intervals.row,
        call.H, call.plan(tiles), **tiles.options,
    )
    return bounds


@triton.jit
def note_pairs(bounds: Bounds, index: tl.tensor, weights: tl.tensor, ds: tl.tensor) -> None:
    """Raise an interval's `pairs` by the largest of each of some queries.

    The bits of positive floats are ordered as they are, and a maximum is the same in any order of atomics.
    """
    column = tl.arange(0, 2)
    largest = tl.max(finite(tl.where(column[None, :] == WEIGHT, weights[:, None], ds[:, None])), 0)
    tl.atomic_max(bounds.pairs + 2 * index + column, largest.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def load_pairs(bounds: Bounds, index: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(bounds.pairs + 2 * index + COLUMN).to(tl.float32, bitcast=True)
