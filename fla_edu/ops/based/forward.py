"""The forward pass in Triton. The numbered steps are those of `naive.py`, with an interval for its chunk.

    1. numerator, denominator = sum of weight_ij (v_j, 1)          over the j <= i of the same interval
    2. numerator, denominator += (S, z)^T reads_i                  for reads = coefficients * features(q)
    3. o_i = numerator / (denominator + EPSILON)
    4. (S, z) += features(k)^T (v, 1)

Step 4 needs no query, so `states.py` does it first, for all intervals. `output_kernel` does the rest. The quadratic
form has a single interval, and so needs neither step 2 nor step 4.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based import naive, units
from fla_edu.ops.based.bounds import measure
from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.based.features import factors, load_with_one
from fla_edu.ops.based.intervals import StoredStates, interval_edge, load_feature_rows, load_mean
from fla_edu.ops.based.records import Inputs, Options, Saved
from fla_edu.ops.based.states import find_states
from fla_edu.ops.based.units import narrow_product
from fla_edu.ops.common.pieces import VARYING, locate
from fla_edu.ops.common.products import finite, inverse, unit_for
from fla_edu.ops.common.tiles import Head, Rows, View, head_of, load_rows, optional_view, peel, store_rows
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, empty, replayed

EPSILON = tl.constexpr(naive.EPSILON)


@triton.jit
def add_keys(
    q_tile: tl.tensor, k_head: Head, v_head: Head, rows: Rows, causal: tl.tensor, numerator: tl.tensor,
    denominator: tl.tensor, scale: tl.tensor, unit: tl.tensor, plan: BasedPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the terms of one tile of keys to both sums. `causal` is its mask, or None if it needs none."""
    k_tile = load_rows(k_head, rows, tl.arange(0, plan.BK), plan.K)
    v_tile = load_rows(v_head, rows, tl.arange(0, plan.BV), plan.V)
    qk = tl.dot(q_tile, tl.trans(k_tile), input_precision=plan.PRECISION)
    one = inverse(unit)[:, None]  # the unit is 1, but for float16
    weights = one + qk * (one * scale + qk * (one * 0.5 * scale * scale))  # 1 + s + s^2 / 2
    if causal is not None:
        weights = tl.where(causal, weights, 0.0)
    return narrow_product(weights, v_tile, numerator, plan.PRECISION), denominator + tl.sum(weights, 1)


@triton.jit
def attend_inside(
    q_tile: tl.tensor, k_head: Head, v_head: Head, own: Rows, first: tl.tensor, scale: tl.tensor, unit: tl.tensor,
    plan: BasedPlan, STAGES: tl.constexpr = None,
) -> tuple[tl.tensor, tl.tensor]:
    """Both sums in their `unit`, for the `own` queries, over the keys from the `first` of their interval on.

    The tiles on the diagonal have a loop of their own, as the compiler would turn a branch around their mask into work
    for every tile.
    """
    j = tl.arange(0, plan.TOKENS)
    numerator, inside = tl.zeros((plan.ROWS, plan.BV), tl.float32), tl.zeros((plan.ROWS,), tl.float32)
    for offset in tl.static_range(0, plan.ROWS, plan.TOKENS):
        rows = Rows(start=own.start + offset, t=j, size=own.size - offset)
        causal = own.t[:, None] >= offset + j[None, :]
        numerator, inside = add_keys(q_tile, k_head, v_head, rows, causal, numerator, inside, scale, unit, plan)
    for start in tl.range(first, own.start, plan.TOKENS, num_stages=STAGES):
        rows = Rows(start=start, t=j, size=own.start - start)
        numerator, inside = add_keys(q_tile, k_head, v_head, rows, None, numerator, inside, scale, unit, plan)
    return numerator, inside


@triton.jit(do_not_specialize=[*VARYING, "slots"])
def output_kernel(
    q: View, k: View, v: View, o: View, centred: View, reciprocals: tl.tensor, states: StoredStates, scale: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, slots: tl.tensor, H: tl.tensor,
    plan: BasedPlan, INITIAL: tl.constexpr,
) -> None:
    """`o_i = (sum of weight_ij v_j + S^T reads_i) / (sum of weight_ij + z . reads_i + EPSILON)`.

    The grid is (piece, head), and a program owns at most `ROWS` queries, which stay in registers. Lesson 05.

    The states are centred exactly when there is a normaliser. `centred` and `reciprocals` are those of `Saved`.
    """
    head, slot = peel(tl.program_id(0), H)
    piece = locate(slots - 1 - slot, cu_seqlens, T, N, segments, plan.ROWS)  # the longest loops first
    if piece.exists & (piece.start < piece.end):
        i, keys, values = tl.arange(0, plan.ROWS), tl.arange(0, plan.BK), tl.arange(0, plan.BV)
        own = Rows(start=piece.start, t=i, size=piece.end - piece.start)
        k_head, v_head = head_of(k, piece.batch, head), head_of(v, piece.batch, head)
        first, opens, number = interval_edge(piece, cu_seqlens, T, N, plan.INTERVAL, False)
        index = number * H + head
        has_state = ~opens | INITIAL
        q_tile = load_rows(head_of(q, piece.batch, head), own, keys, plan.K)  # [ROWS, BK]
        q_one = load_with_one(head_of(q, piece.batch, head), own, plan)  # [ROWS, BX]
        ones = tl.full((plan.ROWS,), 1.0, tl.float32)
        unit, state_unit = ones, ones  # of each query's terms, in steps 1 and 2
        if states.units is not None:
            unit *= units.WEIGHTS_UNIT

        # 1. Attend inside the interval. `inside` is the sum of these weights, so it shows if one has overflowed.
        numerator, inside = attend_inside(q_tile, k_head, v_head, own, first, scale, unit, plan)
        if states.units is not None:
            if tl.max(inside) > 32768:  # so rare that it gets no shared memory for prefetching
                unit *= tl.maximum(unit_for(finite(inside)), 1.0)
                numerator, inside = attend_inside(q_tile, k_head, v_head, own, first, scale, unit, plan, STAGES=1)
            of_S = units.reach(q_one, states, index, has_state, units.OF_S, plan)
            state_unit = units.next_unit(unit, units.reading_bound(q_one, of_S))
        numerator, inside = numerator * (unit * inverse(state_unit))[:, None], inside * unit
        # The keys that a short last tile lacked were zeros, and so had a weight of 1 each.
        inside -= tl.cdiv(piece.start - first, plan.TOKENS) * plan.TOKENS - (piece.start - first)

        # 2. Read the earlier intervals from the state, with features for weights and its rows for values.
        outside = tl.zeros((plan.ROWS,), tl.float32)  # the sum of their weights
        for start in range(0, tl.where(has_state, plan.F, 0), plan.FEATURES):
            f = start + tl.arange(0, plan.FEATURES)
            S, z = load_feature_rows(states, index, f, plan)
            left, right = factors(q_one, states.picks, f, plan)
            outside += tl.sum(left * right * z[None, :], 1)
            in_units = units.load_row_units(states, index, f, plan) * inverse(state_unit)[:, None]
            numerator = narrow_product(left * right * in_units, S, numerator, plan.PRECISION)
        numerator *= state_unit[:, None]

        # 3. Normalise. The state's values came with their mean taken out, so take it out of the others too.
        if states.mean is not None:
            mean = load_mean(states, index, has_state, plan)
            reciprocal = 1 / (inside + outside + EPSILON)
            numerator = (numerator - (inside + EPSILON)[:, None] * mean) * reciprocal[:, None]  # o - mean
            if reciprocals is not None:
                store_rows(head_of(centred, piece.batch, head), own, values, plan.V, numerator)
                at = reciprocals + (piece.batch.to(tl.int64) * H + head) * T + piece.start + i
                tl.store(at, reciprocal, i < own.size)
            numerator += mean
        store_rows(head_of(o, piece.batch, head), own, values, plan.V, numerator)


def empty_saved(like: Tensor, wanted: bool) -> Saved:
    """For an output shaped `like`."""
    if not wanted:
        return Saved(centred=None, reciprocals=None)
    B, T, H, V = like.shape
    return Saved(centred=empty(like, (B, T, H, V), torch.float32), reciprocals=empty(like, (B, H, T), torch.float32))


def output(
    call: BasedCall, *, q: View, k: View, v: View, states: StoredStates, has_initial: bool, want_saved: bool
) -> tuple[Tensor, Saved]:
    o, saved = call.output(call.V), empty_saved(call.like, want_saved)
    tiles = call.settings.output
    pieces = call.pieces(tiles)
    launch(
        output_kernel, pieces.slots * call.H, call.device, q, k, v, call.view(o), optional_view(saved.centred, call.H),
        saved.reciprocals, states, call.scale, *pieces.row, pieces.slots, call.H, call.plan(tiles), has_initial,
        **tiles.options,
    )
    return o, saved


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call, initial = BasedCall(x, options, mode.precision), contiguous(x.initial)
    q, k, v = call.view(x.q), call.view(x.k), call.view(x.v)
    bounds = measure(call, k=k)
    states, final = find_states(  # step 4
        call, k, v, bounds=bounds, initial=initial, want_final=options.want_final, centred=options.use_norm
    )
    o, saved = output(  # steps 1 to 3
        call, q=q, k=k, v=v, states=states, has_initial=initial is not None,
        want_saved=mode.training and options.use_norm,
    )
    return Results(o=o, final=final, saved=saved)
