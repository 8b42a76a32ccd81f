"""Intervals of tokens, and where the states at their edges lie in memory.

The intervals of a row are its segments, as `common/pieces.py` describes them. Inside its interval a token attends
directly, and all that lies outside reaches it through one stored state. The states at the cuts are numbered first, and
then comes one for the edge of each sequence. An `index` counts states and heads together.

A state has a row for each feature, and two layouts: the caller's `[F, V + 1]`, and our own `StoredStates`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer
from fla_edu.runtime.replay import empty, recorded


class StoredStates(NamedTuple):
    """States, with the normaliser's column apart so that the rows stay aligned."""

    S: Buffer  # [states, H, F, BV]
    z: Buffer  # [states, H, F rounded up to a multiple of 16], in float32
    mean: Buffer  # [states, H, BV], or None. If it is there, `S` holds the sums of `v - mean`
    picks: Buffer  # [F, 2, BX], or None: what a reader needs to make the features. See `features.py`
    units: Buffer  # like `z`, or None. If they are there, each row of `S` has been divided by one. See `units.py`
    sizes: Buffer  # [states, H, 2, BX, BX], likewise: the largest of each row of `S` and `z`, under its two factors


@recorded
def _no_sizes_yet(like: Tensor, count: int, H: int, BX: int) -> Tensor:
    return like.new_zeros((count, H, 2, BX, BX), dtype=torch.bfloat16)


def empty_stored(
    call: BasedCall, dtype: torch.dtype, *, at_sequence_edges: bool, centred: bool, with_picks: bool
) -> StoredStates:
    count = call.cuts + call.intervals.N * at_sequence_edges
    for_each_row, has_units = (count, call.H, 16 * cdiv(call.F, 16)), dtype == torch.float16
    return StoredStates(
        S=empty(call.like, (count, call.H, call.F, call.BV), dtype),
        z=empty(call.like, for_each_row, torch.float32),
        mean=empty(call.like, (count, call.H, call.BV), torch.float32) if centred else None,
        picks=empty(call.like, (call.F, 2, call.BX), call.like.dtype) if with_picks else None,
        units=empty(call.like, for_each_row, torch.float32) if has_units else None,
        sizes=_no_sizes_yet(call.like, count, call.H, call.BX) if has_units else None,
    )


@triton.jit
def cut_count(cu_seqlens: tl.tensor, N: tl.tensor, intervals: tl.tensor) -> tl.tensor:
    """The cuts in all rows, and so the number of the first sequence's state."""
    return (intervals - 1).to(tl.int64) * (N if cu_seqlens is None else 1)


@triton.jit
def interval_edge(
    piece: Piece, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, INTERVAL: tl.constexpr, REVERSE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """How far a piece attends directly: to the start of its interval, or in `REVERSE` to the end.

    Returns that edge, whether it is also the edge of the sequence, and the number of the state that is stored there.
    """
    intervals = tl.cdiv(T, INTERVAL)
    n = piece.start // INTERVAL
    if REVERSE:
        edge = tl.minimum(piece.sequence_end, n * INTERVAL + INTERVAL)
        of_sequence = n == tl.minimum(piece.sequence_end // INTERVAL, intervals - 1)
        cut = n
    else:
        edge = tl.maximum(piece.sequence_start, n * INTERVAL)
        of_sequence = edge == piece.sequence_start
        cut = n - 1
    cut = piece.batch.to(tl.int64) * (intervals - 1) + cut
    return edge, of_sequence, tl.where(of_sequence, cut_count(cu_seqlens, N, intervals) + piece.sequence, cut)


@triton.jit
def row_numbers_at(numbers: tl.tensor, index: tl.tensor, f: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """Pointers to the entries `f` of `z`, or of the units."""
    return numbers + index * (tl.cdiv(plan.F, 16) * 16) + f


@triton.jit
def feature_rows_at(
    states: StoredStates, index: tl.tensor, f: tl.tensor, plan: BasedPlan
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the rows `f` of `S` and of `z`."""
    S_at = states.S + index * (plan.F * plan.BV) + (f[:, None] * plan.BV + tl.arange(0, plan.BV)[None, :])
    return S_at, row_numbers_at(states.z, index, f, plan)


@triton.jit
def load_feature_rows(
    states: StoredStates, index: tl.tensor, f: tl.tensor, plan: BasedPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The rows `f` of a stored state, as `S` and `z`, with zeros past the last feature."""
    S_at, z_at = feature_rows_at(states, index, f, plan)
    S = tl.load(S_at, f[:, None] < plan.F, other=0.0)
    z = tl.load(z_at, f < tl.cdiv(plan.F, 16) * 16, other=0.0)
    return S, z


@triton.jit
def store_feature_rows(
    states: StoredStates, index: tl.tensor, f: tl.tensor, S: tl.tensor, z: tl.tensor, plan: BasedPlan
) -> None:
    """The reverse of `load_feature_rows`. It rounds `S`, and fills the padding of `z` with zeros."""
    S_at, z_at = feature_rows_at(states, index, f, plan)
    tl.store(S_at, S.to(S_at.dtype.element_ty), f[:, None] < plan.F)
    tl.store(z_at, tl.where(f < plan.F, z, 0.0), f < tl.cdiv(plan.F, 16) * 16)


@triton.jit
def load_mean(states: StoredStates, index: tl.tensor, wanted: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """The mean of the values in a stored state, as a row. Zeros if it is not `wanted`."""
    return tl.load(states.mean + index * plan.BV + tl.arange(0, plan.BV), wanted, other=0.0)[None, :]


@triton.jit
def load_callers_rows(
    states: tl.tensor, index: tl.tensor, f: tl.tensor, plan: BasedPlan
) -> tuple[tl.tensor, tl.tensor]:
    """The rows `f` of one of the caller's `[F, V + 1]` states, as `S` and `z`. Zeros if there are no `states`."""
    if states is None:
        return tl.zeros((f.shape[0], plan.BV), tl.float32), tl.zeros(f.shape, tl.float32)
    else:
        row = states + (index * plan.F + f) * (plan.V + 1)
        values = tl.arange(0, plan.BV)[None, :]
        S = tl.load(row[:, None] + values, (f[:, None] < plan.F) & (values < plan.V), other=0.0)
        z = tl.load(row + plan.V, f < plan.F, other=0.0)
        return S, z


@triton.jit
def store_callers_rows(
    states: tl.tensor, index: tl.tensor, f: tl.tensor, S: tl.tensor, z: tl.tensor, plan: BasedPlan
) -> None:
    """The reverse of `load_callers_rows`."""
    row = states + (index * plan.F + f) * (plan.V + 1)
    values = tl.arange(0, plan.BV)[None, :]
    tl.store(row[:, None] + values, S, (f[:, None] < plan.F) & (values < plan.V))
    tl.store(row + plan.V, z, f < plan.F)
