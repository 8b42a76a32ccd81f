"""Step 4 of `naive.py`: the state at the edge of every interval.

Nothing decays, so a state is a plain sum. `moments_kernel` sums each interval on its own, all intervals at once, and
`prefix_kernel` adds those sums up along each sequence. With `q` and `do` for `k` and `v`, in reverse, they give `dS`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based.bounds import Bounds, interval_index
from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.based.features import coefficient, columns_of, features_transposed, store_picks
from fla_edu.ops.based.intervals import (
    StoredStates,
    cut_count,
    empty_stored,
    load_callers_rows,
    load_feature_rows,
    store_callers_rows,
    store_feature_rows,
)
from fla_edu.ops.based.units import SMALLEST, in_row_units, narrow_product
from fla_edu.ops.common.pieces import VARYING, locate, offset
from fla_edu.ops.common.products import unit_for
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows, peel
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty


@triton.jit
def load_quotient(quotient: tl.tensor, first_token: tl.tensor, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    """`reciprocal` and `delta` (see `backward.py`), with a column for each of some queries.

    They lie side by side. Loaded apart, each would be fetched again by every thread.
    """
    at = quotient + 2 * (first_token + rows.start) + (2 * rows.t[:, None] + tl.arange(0, 2)[None, :])
    reciprocal, delta = tl.split(tl.load(at, rows.t[:, None] < rows.size, other=0.0))
    return reciprocal[None, :], delta[None, :]


@triton.jit(do_not_specialize=VARYING)
def moments_kernel(
    k: View, v: View, quotient: tl.tensor, bounds: Bounds, sums: StoredStates, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: BasedPlan, REVERSE: tl.constexpr, FINAL: tl.constexpr,
) -> None:
    """`(S, z) = sum of features(k) (v, 1)^T`, over the tokens that one sequence has in one interval.

    The grid is (piece, head, tile of the features), and a program owns `ROWS` rows of one piece's sum. Lesson 05.

    In reverse, `(v, 1)` gives way to `(do, -delta) * reciprocal`, or without a normaliser to `(do, 0)`. The piece that
    comes last counts only towards the `FINAL` state.
    """
    tile, rest = peel(tl.program_id(0), tl.cdiv(plan.F, plan.ROWS))
    head, slot = peel(rest, H)
    piece = locate(slot, cu_seqlens, T, N, segments, plan.INTERVAL)
    comes_last = piece.opens if REVERSE else piece.closes
    if piece.exists & (~comes_last | FINAL):
        f = tile * plan.ROWS + tl.arange(0, plan.ROWS)
        t = tl.arange(0, plan.TOKENS)
        k_head, v_head = head_of(k, piece.batch, head), head_of(v, piece.batch, head)
        first_token = (piece.batch.to(tl.int64) * H + head) * T  # of this head, in `quotient`
        S, z = tl.zeros((plan.ROWS, plan.BV), tl.float32), tl.zeros((plan.ROWS,), tl.float32)
        count = piece.end - piece.start
        unit = tl.full((plan.ROWS,), 1.0, tl.float32)
        if bounds.k is not None:
            index = interval_index(piece, head, cu_seqlens, T, N, H, plan)
            largest = (bounds.q if REVERSE else bounds.k) + index * plan.BX
            a, b = columns_of(f, plan)
            wanted = (f < plan.F) & (count > 0)
            unit = unit_for(tl.load(largest + a, wanted, 1.0) * tl.load(largest + b, wanted, 1.0), SMALLEST)

        # 4. Write. There is always one turn: if the loop might be skipped, ptxas serialises its products.
        for done in range(0, tl.maximum(count, 1), plan.TOKENS):
            rows = Rows(start=piece.start + done, t=t, size=count - done)
            k_tile = load_rows(k_head, rows, tl.arange(0, plan.BK), plan.K)
            v_tile = load_rows(v_head, rows, tl.arange(0, plan.BV), plan.V)
            writesT = features_transposed(k_tile, f, unit, plan)  # [ROWS, TOKENS]
            if quotient is not None:
                reciprocal, delta = load_quotient(quotient, first_token, rows)
                writesT *= reciprocal
                z -= tl.sum(writesT * delta, 1)
            if not REVERSE:
                # Centring subtracts `z * mean` from `S`, so the two must be rounded alike: `z` is a product too.
                ones = tl.full((plan.TOKENS, 16), 1.0, tl.float32).to(v_tile.dtype)
                z += tl.max(narrow_product(writesT, ones, None, plan.PRECISION), 1)  # any one of 16 equal columns
            S = narrow_product(writesT, v_tile, S, plan.PRECISION)
        S, z = S * unit[:, None], z * unit
        if not REVERSE:
            z = tl.where(f == 0, count, z)  # feature 0 is 1, even for the tokens that a short last tile lacked

        cut = piece.cut - 1 if REVERSE else piece.cut
        number = tl.where(comes_last, cut_count(cu_seqlens, N, segments) + piece.sequence, cut)
        store_feature_rows(sums, number * H + head, f, S, z, plan)


def moments(
    call: BasedCall, k: View, v: View, *, quotient: Tensor | None, bounds: Bounds, want_final: bool,
    reverse: bool,
) -> StoredStates:
    """Each piece's own sum, in float32, under the number of the state that it leads to."""
    sums = empty_stored(call, torch.float32, at_sequence_edges=want_final, centred=False, with_picks=False)
    tiles = call.settings.moments
    launch(
        moments_kernel, call.intervals.slots * call.H * cdiv(call.F, tiles.rows), call.device, k, v, quotient, bounds,
        sums, *call.intervals.row, call.H, call.plan(tiles), reverse, want_final, **tiles.options,
    )
    return sums


@triton.jit
def store_for_readers(
    states: StoredStates, index: tl.tensor, f: tl.tensor, S: tl.tensor, z: tl.tensor, total: tl.tensor,
    count: tl.tensor, reading: tl.tensor, plan: BasedPlan,
) -> None:
    """Store the rows `f` of a state, times `reading`. `total` and `count` are its row 0: the sums of `v` and of 1.

    The values' mean grows the state like `T`, and the part that `dq` depends on only like `sqrt(T)`. Rounding would
    bury that part, so the mean is taken out first.
    """
    if states.mean is not None:
        mean = total / tl.maximum(count, 1.0)[:, None]
        S -= z[:, None] * mean
        tl.store(states.mean + index * plan.BV + tl.arange(0, plan.BV)[None, :], mean, tl.min(f) == 0)
    S, z = S * reading[:, None], z * reading
    if states.units is not None:
        S = in_row_units(states, index, f, *columns_of(f, plan), S, z, plan)
    store_feature_rows(states, index, f, S, z, plan)


@triton.jit(do_not_specialize=VARYING)
def prefix_kernel(
    sums: StoredStates, states: StoredStates, initial: tl.tensor, final: tl.tensor, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: BasedPlan,
    REVERSE: tl.constexpr,
) -> None:
    """`states[n] = initial + sums[0] + ... + sums[n]`, over the cuts of a sequence.

    The grid is (sequence, head, tile of the features), and a program owns 16 rows of the state at every cut. Lesson 05.

    The coefficients belong to the queries: they multiply `S` as it is read, and `dS` as it is written.
    """
    tile, callers_index = peel(tl.program_id(0), tl.cdiv(plan.F, 16))
    head, sequence = peel(callers_index, H)
    callers_index, sequence = callers_index.to(tl.int64), sequence.to(tl.int64)
    if cu_seqlens is None:
        first = sequence * (segments - 1)
        cuts = segments - 1
    else:
        first = tl.minimum(offset(cu_seqlens, sequence, T) // plan.INTERVAL, segments - 1)
        cuts = tl.minimum(offset(cu_seqlens, sequence + 1, T) // plan.INTERVAL, segments - 1) - first
    edge_index = (cut_count(cu_seqlens, N, segments) + sequence) * H + head
    f = tile * 16 + tl.arange(0, 16)
    row_0 = tl.arange(0, 1)  # every program follows it, for the mean
    coefficients = coefficient(f, scale, plan.K)
    ones = tl.full((16,), 1.0, tl.float32)
    writing, reading = (coefficients, ones) if REVERSE else (ones, coefficients)
    if callers_index == 0:  # one table serves all sequences and heads
        store_picks(states.picks, f, plan)

    # 4. Add the writes up.
    S, z = load_callers_rows(initial, callers_index, f, plan)
    total, count = load_callers_rows(initial, callers_index, row_0, plan)
    if initial is not None:
        store_for_readers(states, edge_index, f, S, z, total, count, reading, plan)
    for n in tl.range(cuts, num_stages=4):
        index = (first + (cuts - 1 - n if REVERSE else n)).to(tl.int64) * H + head
        S_piece, z_piece = load_feature_rows(sums, index, f, plan)
        total_piece, count_piece = load_feature_rows(sums, index, row_0, plan)
        S, z = S + S_piece * writing[:, None], z + z_piece * writing
        total, count = total + total_piece, count + count_piece
        store_for_readers(states, index, f, S, z, total, count, reading, plan)
    if final is not None:
        S_piece, z_piece = load_feature_rows(sums, edge_index, f, plan)
        store_callers_rows(final, callers_index, f, S + S_piece * writing[:, None], z + z_piece * writing, plan)


def _empty_for_readers(call: BasedCall, initial: Tensor | None, centred: bool) -> StoredStates:
    return empty_stored(call, call.like.dtype, at_sequence_edges=initial is not None, centred=centred, with_picks=True)


def prefix(
    call: BasedCall, sums: StoredStates, *, initial: Tensor | None, want_final: bool, centred: bool, reverse: bool
) -> tuple[StoredStates, Tensor | None]:
    states, N = _empty_for_readers(call, initial, centred), call.intervals.N
    final = empty(call.like, (N, call.H, call.F, call.V + 1), torch.float32) if want_final else None
    launch(
        prefix_kernel, N * call.H * cdiv(call.F, 16), call.device, sums, states, initial, final, call.scale,
        *call.intervals.row, call.H, call.plan(call.settings.moments), reverse, num_warps=call.settings.prefix_warps,
    )
    return states, final


def find_states(
    call: BasedCall, k: View, v: View, *, bounds: Bounds, initial: Tensor | None, want_final: bool,
    centred: bool = False, quotient: Tensor | None = None, reverse: bool = False,
) -> tuple[StoredStates, Tensor | None]:
    """The states at the edges of the intervals, and if wanted the one after each sequence, in the caller's layout."""
    if not call.cuts and initial is None and not want_final:  # no program will read a state
        return _empty_for_readers(call, initial, centred), None
    sums = moments(call, k, v, quotient=quotient, bounds=bounds, want_final=want_final, reverse=reverse)
    return prefix(call, sums, initial=initial, want_final=want_final, centred=centred, reverse=reverse)
