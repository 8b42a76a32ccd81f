"""The backward pass in Triton. The numbered steps are those of `naive.one_chunk_backward`.

    3. dweight_ij = (do_i . v_j - delta_i) * reciprocal_i      for delta = do . o, and reciprocal = 1 / denominator
    1. ds_ij = scale (1 + s_ij) dweight_ij                     dq += ds k,  dk += ds^T q,  dv += weight^T reciprocal do
    2. dq reads (S, z), which come from the past               dk and dv read (dS, dz), which come from the future
    4. (dS, dz) += reads^T (do, -delta) * reciprocal           in `states.py`

`dq_kernel` runs first. It finds `delta`, and writes it beside `reciprocal` in the `[B, H, T, 2]` tensor `quotient`.
Without a normaliser they are 0 and 1, and `quotient` is None.

The first token after an empty state is `alone`. There `do_i . v_i - delta_i` is `EPSILON * reciprocal_i * do_i . v_i`,
a millionth of its two terms, so the kernels use that product instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based import units
from fla_edu.ops.based.bounds import DS, WEIGHT, Bounds, interval_index, load_pairs, measure, note_pairs
from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.based.features import add_gradient, factors, load_with_one
from fla_edu.ops.based.forward import EPSILON
from fla_edu.ops.based.intervals import StoredStates, interval_edge, load_feature_rows, load_mean
from fla_edu.ops.based.records import Inputs, Options, Saved
from fla_edu.ops.based.states import find_states, load_quotient
from fla_edu.ops.based.units import OF_S, OF_Z, SMALLEST, narrow_product
from fla_edu.ops.common.pieces import VARYING, Piece, locate
from fla_edu.ops.common.products import inverse, unit_for
from fla_edu.ops.common.tiles import Head, Rows, View, head_of, load_rows, optional_view, peel, store_rows
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Upstream
from fla_edu.runtime.replay import contiguous, empty, replayed


@triton.jit
def is_alone(
    token: tl.tensor, initial: tl.tensor, piece: Piece, head: tl.tensor, H: tl.tensor, plan: BasedPlan
) -> tl.tensor:
    """Whether a token attends to itself alone. The last entry of a state's row 0 counts the tokens in it."""
    alone = token == piece.sequence_start
    if initial is not None:
        alone &= tl.load(initial + (piece.sequence * H + head) * (plan.F * (plan.V + 1)) + plan.V) == 0
    return alone


@triton.jit
def look_back(
    q_tile: tl.tensor, do_tile: tl.tensor, delta: tl.tensor, k_head: Head, v_head: Head, rows: Rows, causal: tl.tensor,
    dq_tile: tl.tensor, steepest: tl.tensor, scale: tl.tensor, unit: tl.tensor, plan: BasedPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """Add to `dq / (scale reciprocal unit)` what comes from one tile of keys. The weight's slope is `1 + s`.

    Only float16 has a use for each query's `steepest` slope. Otherwise the compiler leaves it out.
    """
    k_tile = load_rows(k_head, rows, tl.arange(0, plan.BK), plan.K)
    v_tile = load_rows(v_head, rows, tl.arange(0, plan.BV), plan.V)
    slope = 1 + scale * tl.dot(q_tile, tl.trans(k_tile), input_precision=plan.PRECISION)
    dweights = tl.dot(do_tile, tl.trans(v_tile), input_precision=plan.PRECISION)
    ds = (dweights * inverse(unit)[:, None] - (delta * inverse(unit))[:, None]) * slope
    if causal is not None:
        ds, slope = tl.where(causal, ds, 0.0), tl.where(causal, slope, 0.0)
    return narrow_product(ds, k_tile, dq_tile, plan.PRECISION), tl.maximum(steepest, tl.max(tl.abs(slope), 1))


@triton.jit(do_not_specialize=[*VARYING, "slots"])
def dq_kernel(
    q: View, k: View, v: View, do: View, dq: View, centred: View, reciprocals: tl.tensor, quotient: tl.tensor,
    states: StoredStates, bounds: Bounds, initial: tl.tensor, scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor,
    N: tl.tensor, segments: tl.tensor, slots: tl.tensor, H: tl.tensor, plan: BasedPlan,
) -> None:
    """`dq_i = sum of ds_ij k_j + features_backward(q_i, reciprocal_i (S do_i - z delta_i))`.

    The grid is (piece, head), and a program owns at most `ROWS` queries, which look back as in the forward. Lesson 05.
    """
    head, slot = peel(tl.program_id(0), H)
    piece = locate(slots - 1 - slot, cu_seqlens, T, N, segments, plan.ROWS)  # the longest loops first
    if piece.exists & (piece.start < piece.end):
        i, j = tl.arange(0, plan.ROWS), tl.arange(0, plan.TOKENS)
        keys, values = tl.arange(0, plan.BK), tl.arange(0, plan.BV)
        own = Rows(start=piece.start, t=i, size=piece.end - piece.start)
        k_head, v_head = head_of(k, piece.batch, head), head_of(v, piece.batch, head)
        first, opens, number = interval_edge(piece, cu_seqlens, T, N, plan.INTERVAL, False)
        index = number * H + head
        has_state = ~opens | (initial is not None)
        q_tile = load_rows(head_of(q, piece.batch, head), own, keys, plan.K)  # [ROWS, BK]
        q_one = load_with_one(head_of(q, piece.batch, head), own, plan)  # [ROWS, BX]
        do_tile = load_rows(head_of(do, piece.batch, head), own, values, plan.V)  # [ROWS, BV]
        dq_tile = tl.zeros((plan.ROWS, plan.BK), tl.float32)
        zeros, ones = tl.zeros((plan.ROWS,), tl.float32), tl.full((plan.ROWS,), 1.0, tl.float32)

        # 3. The quotient rule. The state holds centred values, and goes with the delta of the centred output.
        delta, centred_delta, reciprocal, factor = zeros, zeros, ones, ones
        if quotient is not None:
            tokens = (piece.batch.to(tl.int64) * H + head) * T + piece.start + i
            centred_tile = load_rows(head_of(centred, piece.batch, head), own, values, plan.V).to(tl.float32)
            centred_delta = tl.sum(do_tile.to(tl.float32) * centred_tile, 1)
            mean_delta = tl.sum(do_tile.to(tl.float32) * load_mean(states, index, has_state, plan), 1)
            reciprocal = tl.load(reciprocals + tokens, i < own.size, other=0.0)
            tl.store(quotient + 2 * tokens, reciprocal, i < own.size)
            tl.store(quotient + 2 * tokens + 1, centred_delta + mean_delta, i < own.size)
            alone = is_alone(piece.start + i, initial, piece, head, H, plan)
            delta = tl.where(alone, 0.0, centred_delta + mean_delta)
            factor = reciprocal * tl.where(alone, EPSILON * reciprocal, 1.0)

        unit, state_unit, steepest = ones, ones, ones  # the units are as in the forward
        if bounds.k is not None:
            largest_v = tl.load(bounds.v + index * plan.BV + values)
            dweight_bound = units.absolute_sums(do_tile, largest_v) + tl.abs(delta)
            s = tl.abs(scale) * units.absolute_sums(q_tile, tl.load(bounds.k + index * plan.BX + keys))
            unit = unit_for(dweight_bound * (1 + s), SMALLEST)

        # 1. Attend inside the interval: the tiles on the diagonal, and then those before them.
        for offset in tl.static_range(0, plan.ROWS, plan.TOKENS):
            rows = Rows(start=piece.start + offset, t=j, size=own.size - offset)
            causal = i[:, None] >= offset + j[None, :]
            dq_tile, steepest = look_back(
                q_tile, do_tile, delta, k_head, v_head, rows, causal, dq_tile, steepest, scale, unit, plan
            )
        for start in range(first, piece.start, plan.TOKENS):
            rows = Rows(start=start, t=j, size=piece.start - start)
            dq_tile, steepest = look_back(
                q_tile, do_tile, delta, k_head, v_head, rows, None, dq_tile, steepest, scale, unit, plan
            )
        if bounds.k is not None:
            note_pairs(bounds, index, (steepest * steepest + 1) * reciprocal, dweight_bound * steepest * factor)
            of_S = units.reach(q_one, states, index, has_state, OF_S, plan)
            of_z = units.reach(q_one, states, index, has_state, OF_Z, plan)
            do_sum = units.absolute_sums(do_tile, tl.full((plan.BV,), 1.0, tl.float32))
            state_unit = units.next_unit(unit, units.gradient_bound(do_sum, centred_delta, of_S, of_z))
        dq_tile *= (scale * unit * inverse(state_unit))[:, None]

        # 2. Read S.
        for start in range(0, tl.where(has_state, plan.F, 0), plan.FEATURES):
            f = start + tl.arange(0, plan.FEATURES)
            S, z = load_feature_rows(states, index, f, plan)
            dreads = tl.dot(do_tile, tl.trans(S), input_precision=plan.PRECISION)
            dreads *= units.load_row_units(states, index, f, plan)
            if quotient is not None:
                dreads -= centred_delta[:, None] * z[None, :]
            left, right = factors(q_one, states.picks, f, plan)
            dq_tile = add_gradient(dq_tile, dreads * inverse(state_unit)[:, None], left, right, states.picks, f, plan)

        # 3. The reciprocal is a factor of the whole row, so it can wait until now.
        dq_tile *= (factor * state_unit)[:, None]
        store_rows(head_of(dq, piece.batch, head), own, keys, plan.K, dq_tile)


def query_gradient(
    call: BasedCall, *, q: View, k: View, v: View, do: View, saved: Saved, states: StoredStates, bounds: Bounds,
    initial: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    dq = call.output(call.K)
    quotient = None if saved.reciprocals is None else empty(call.like, (call.B, call.H, call.T, 2), torch.float32)
    tiles = call.settings.dq
    pieces = call.pieces(tiles)
    launch(
        dq_kernel, pieces.slots * call.H, call.device, q, k, v, do, call.view(dq), optional_view(saved.centred, call.H),
        saved.reciprocals, quotient, states, bounds, initial, call.scale, *pieces.row, pieces.slots, call.H,
        call.plan(tiles), **tiles.options,
    )
    return dq, quotient


class Readers(NamedTuple):
    """Where one head's queries lie, with what belongs to them."""

    q: Head
    do: Head
    first_token: tl.tensor  # in `quotient`
    weight_unit: tl.tensor  # see `units.py`
    ds_unit: tl.tensor


@triton.jit
def look_ahead(
    k_tile: tl.tensor, v_tile: tl.tensor, readers: Readers, quotient: tl.tensor, rows: Rows, causalT: tl.tensor,
    alone: tl.tensor, dk_tile: tl.tensor, dv_tile: tl.tensor, scale: tl.tensor, plan: BasedPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """Add to `dk / scale` and `2 dv`, in their units, what one tile of queries sends.

    A name that ends in T is `[j, i]`.
    """
    q_tile = load_rows(readers.q, rows, tl.arange(0, plan.BK), plan.K)
    do_tile = load_rows(readers.do, rows, tl.arange(0, plan.BV), plan.V)
    reciprocal, delta = 1.0, 0.0
    if quotient is not None:
        reciprocal, delta = load_quotient(quotient, readers.first_token, rows)
    slopeT = 1 + scale * tl.dot(k_tile, tl.trans(q_tile), input_precision=plan.PRECISION)  # 1 + s
    factor, ratio = reciprocal * inverse(readers.weight_unit), readers.weight_unit * inverse(readers.ds_unit)
    weightsT = slopeT * (slopeT * factor) + factor  # twice the weight is (1 + s)^2 + 1
    dweightsT = tl.dot(v_tile, tl.trans(do_tile), input_precision=plan.PRECISION)
    if quotient is not None and alone is not None:
        dweightsT = tl.where(alone, EPSILON * reciprocal * ratio * dweightsT, dweightsT * ratio - delta * ratio)
    else:
        dweightsT = dweightsT * ratio - delta * ratio
    dsT = dweightsT * (slopeT * factor)
    if causalT is not None:
        weightsT, dsT = tl.where(causalT, weightsT, 0.0), tl.where(causalT, dsT, 0.0)
    dk_tile = narrow_product(dsT, q_tile, dk_tile, plan.PRECISION)
    return dk_tile, narrow_product(weightsT, do_tile, dv_tile, plan.PRECISION)


@triton.jit(do_not_specialize=[*VARYING, "slots"])
def dkv_kernel(
    q: View, k: View, v: View, do: View, dk: View, dv: View, quotient: tl.tensor, dstates: StoredStates,
    bounds: Bounds, initial: tl.tensor, scale: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, slots: tl.tensor, H: tl.tensor, plan: BasedPlan, DFINAL: tl.constexpr,
) -> None:
    """`dk_j = sum of ds_ij q_i + features_backward(k_j, dS v_j + dz)`, and
    `dv_j = sum of weight_ij reciprocal_i do_i + dS^T features(k_j)`.

    The grid is (piece, head), and a program owns at most `ROWS` keys, which look ahead to their readers. Lesson 05.
    """
    head, slot = peel(tl.program_id(0), H)
    piece = locate(slot, cu_seqlens, T, N, segments, plan.ROWS)
    if piece.exists & (piece.start < piece.end):
        j, i = tl.arange(0, plan.ROWS), tl.arange(0, plan.TOKENS)
        keys, values = tl.arange(0, plan.BK), tl.arange(0, plan.BV)
        own = Rows(start=piece.start, t=j, size=piece.end - piece.start)
        end, closes, number = interval_edge(piece, cu_seqlens, T, N, plan.INTERVAL, True)
        index = number * H + head
        has_state = ~closes | DFINAL  # at the end of a sequence, only if the final state has a gradient
        k_tile = load_rows(head_of(k, piece.batch, head), own, keys, plan.K)  # [ROWS, BK]
        k_one = load_with_one(head_of(k, piece.batch, head), own, plan)  # [ROWS, BX]
        v_tile = load_rows(head_of(v, piece.batch, head), own, values, plan.V)  # [ROWS, BV]
        dk_tile, dv_tile = tl.zeros((plan.ROWS, plan.BK), tl.float32), tl.zeros((plan.ROWS, plan.BV), tl.float32)
        one, ones = tl.full((), 1.0, tl.float32), tl.full((plan.ROWS,), 1.0, tl.float32)
        weight_unit, ds_unit = one, one  # of the terms of dv and of dk, in step 1
        dv_unit, dk_unit = ones, ones  # and of each key's in step 2
        if bounds.k is not None:
            interval = interval_index(piece, head, cu_seqlens, T, N, H, plan)
            weight_unit = unit_for(load_pairs(bounds, interval, WEIGHT), SMALLEST)
            ds_unit = unit_for(load_pairs(bounds, interval, DS), SMALLEST)
        readers = Readers(
            q=head_of(q, piece.batch, head), do=head_of(do, piece.batch, head),
            first_token=(piece.batch.to(tl.int64) * H + head) * T, weight_unit=weight_unit, ds_unit=ds_unit,
        )

        # 1, 3. Attend inside the interval: the tiles on the diagonal, and then those after them.
        for offset in tl.static_range(0, plan.ROWS, plan.TOKENS):
            rows = Rows(start=piece.start + offset, t=i, size=own.size - offset)
            causalT = offset + i[None, :] >= j[:, None]
            alone = is_alone(piece.start + offset + i[None, :], initial, piece, head, H, plan)
            dk_tile, dv_tile = look_ahead(
                k_tile, v_tile, readers, quotient, rows, causalT, alone, dk_tile, dv_tile, scale, plan
            )
        for start in range(piece.end, end, plan.TOKENS):
            rows = Rows(start=start, t=i, size=end - start)
            dk_tile, dv_tile = look_ahead(
                k_tile, v_tile, readers, quotient, rows, None, None, dk_tile, dv_tile, scale, plan
            )
        if bounds.k is not None:
            of_S = units.reach(k_one, dstates, index, has_state, OF_S, plan)
            of_z = units.reach(k_one, dstates, index, has_state, OF_Z, plan)
            dv_unit = units.next_unit(weight_unit, units.reading_bound(k_one, of_S))
            v_sum = tl.sum(tl.load(bounds.v + interval * plan.BV + values))
            dk_unit = units.next_unit(ds_unit, units.gradient_bound(v_sum, one, of_S, of_z))
        dk_tile *= (scale * ds_unit * inverse(dk_unit))[:, None]  # with the factors that `look_ahead` left out
        dv_tile *= (0.5 * weight_unit * inverse(dv_unit))[:, None]

        # 2. Read dS.
        for start in range(0, tl.where(has_state, plan.F, 0), plan.FEATURES):
            f = start + tl.arange(0, plan.FEATURES)
            dS, dz = load_feature_rows(dstates, index, f, plan)
            row_units = units.load_row_units(dstates, index, f, plan)
            left, right = factors(k_one, dstates.picks, f, plan)
            dwrites = tl.dot(v_tile, tl.trans(dS), input_precision=plan.PRECISION) * row_units + dz[None, :]
            in_units = row_units * inverse(dv_unit)[:, None]
            dv_tile = narrow_product(left * right * in_units, dS, dv_tile, plan.PRECISION)
            dk_tile = add_gradient(dk_tile, dwrites * inverse(dk_unit)[:, None], left, right, dstates.picks, f, plan)

        store_rows(head_of(dk, piece.batch, head), own, keys, plan.K, dk_tile * dk_unit[:, None])
        store_rows(head_of(dv, piece.batch, head), own, values, plan.V, dv_tile * dv_unit[:, None])


def key_and_value_gradients(
    call: BasedCall, *, q: View, k: View, v: View, do: View, quotient: Tensor | None, dstates: StoredStates,
    bounds: Bounds, initial: Tensor | None, has_dfinal: bool,
) -> tuple[Tensor, Tensor]:
    dk, dv = call.output(call.K), call.output(call.V)
    tiles = call.settings.dkv
    pieces = call.pieces(tiles)
    launch(
        dkv_kernel, pieces.slots * call.H, call.device, q, k, v, do, call.view(dk), call.view(dv), quotient, dstates,
        bounds, initial, call.scale, *pieces.row, pieces.slots, call.H, call.plan(tiles), has_dfinal, **tiles.options,
    )
    return dk, dv


@replayed
def backward(x: Inputs, options: Options, saved: Saved, upstream: Upstream, mode: Mode) -> Inputs:
    """The states are found again. Saving them would take a tenth off the time, but hold more memory in every layer."""
    call = BasedCall(x, options, mode.precision)
    initial, dfinal = contiguous(x.initial), contiguous(upstream.dfinal)
    q, k, v, do = call.view(x.q), call.view(x.k), call.view(x.v), call.view(upstream.do)

    bounds = measure(call, q=q, k=k, v=v, reciprocals=saved.reciprocals)
    states, _ = find_states(call, k, v, bounds=bounds, initial=initial, want_final=False, centred=options.use_norm)
    dq, quotient = query_gradient(
        call, q=q, k=k, v=v, do=do, saved=saved, states=states, bounds=bounds, initial=initial
    )
    del states  # makes room for their gradients

    dstates, dinitial = find_states(
        call, q, do, bounds=bounds, initial=dfinal, want_final=initial is not None, quotient=quotient, reverse=True
    )
    dk, dv = key_and_value_gradients(
        call, q=q, k=k, v=v, do=do, quotient=quotient, dstates=dstates, bounds=bounds, initial=initial,
        has_dfinal=dfinal is not None,
    )
    return Inputs(q=dq, k=dk, v=dv, initial=dinitial, cu_seqlens=None)
