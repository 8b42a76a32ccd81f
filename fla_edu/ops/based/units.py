"""Weights, features and states in float16, which ends at 65,504. Lesson 05.

Each such tile is divided by a *unit*, a power of two, before it is rounded, and its product is multiplied by it again.
The unit comes from a *bound* that is known before the loop, as `|q . k| <= |q| |k|` is: a maximum in each turn would
cost about as much as the weights do. A bound may be loose, since float16 keeps all its digits over 29 powers of two.

In other dtypes nothing is measured, and every unit is 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based.call import BasedCall, BasedPlan
from fla_edu.ops.based.intervals import BOUNDS, StoredStates, interval_edge, row_numbers_at
from fla_edu.ops.common.pieces import VARYING, Piece, locate
from fla_edu.ops.common.products import float16_unit, product
from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows, peel
from fla_edu.runtime.launch import launch
from fla_edu.runtime.replay import empty

SMALLEST = tl.constexpr(2.0**-60)  # of bounds. What that leaves out cannot show in a float16 result

# The columns of an interval's `bounds`. Each is the largest, over its tokens, of:
READS = tl.constexpr(0)  # `|q|^n reciprocal`, in the columns n = 0, 1, 2
WEIGHT = tl.constexpr(3)  # `2 weight reciprocal`
DS = tl.constexpr(4)  # `ds / scale`
KEY = tl.constexpr(5)  # `|k|`
VALUE = tl.constexpr(6)  # `|v|`. It and all before `KEY` are only for the backward

# Those of a stored state's. Each begins three, for the rows whose features have the degree 0, 1 and 2.
OF_S = tl.constexpr(0)
OF_Z = tl.constexpr(3)


@triton.jit
def narrow_product(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`product`, for an `x` that has been divided by its unit, and so fits float16."""
    if y.dtype == tl.float16:
        return tl.dot(x.to(tl.float16), y, total)
    else:
        return product(x, y, total, PRECISION)


@triton.jit
def unit_for(bound: tl.tensor) -> tl.tensor:
    return float16_unit(tl.maximum(bound, SMALLEST))


@triton.jit
def inverse(unit: tl.tensor) -> tl.tensor:
    """`1 / unit`, by negating its exponent: one instruction, where a division takes several."""
    return (0x7F000000 - unit.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def next_unit(unit: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """For a sum that goes on in another unit. What it has so far must still fit float32."""
    return tl.maximum(unit_for(bound), unit * 2.0**-40)


@triton.jit
def lengths(x: tl.tensor) -> tl.tensor:
    """Of the rows of an input's tile."""
    return tl.sqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1))


@triton.jit
def absolute_sums(x: tl.tensor) -> tl.tensor:
    """A looser bound on `lengths`. As a product, it lies over the threads as the rows of other products do."""
    return tl.max(tl.dot(tl.abs(x), tl.full((x.shape[1], 16), 1.0, x.dtype)), 1)  # any one of 16 equal columns


@triton.jit
def degree(f: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.where(f > K, 2, tl.minimum(f, 1))


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    """`|x|`, or 0 if it is not finite: a token with an infinity must not spoil the unit of those before it."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def raise_bounds(bounds: tl.tensor, x: tl.tensor) -> None:
    """The bits of positive floats are ordered as they are, and a maximum is the same in any order of atomics."""
    tl.atomic_max(bounds, x.to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def load_bound(bounds: tl.tensor, column: tl.tensor, wanted: tl.tensor = True) -> tl.tensor:
    return tl.load(bounds + column, wanted, other=0).to(tl.float32, bitcast=True)


@triton.jit
def bounds_of(
    bounds: tl.tensor, piece: Piece, head: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor,
    plan: BasedPlan,
) -> tl.tensor:
    """Where those of a piece's interval lie: under the number of the state before it. An empty piece has none."""
    return bounds + (interval_edge(piece, cu_seqlens, T, N, plan.INTERVAL, False)[2] * H + head) * BOUNDS


@triton.jit(do_not_specialize=VARYING)
def lengths_kernel(
    k: View, v: View, bounds: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: BasedPlan,
) -> None:
    """`bounds = max |k|` and, if there is a `v`, `max |v|`, over the tokens that one sequence has in one interval.

    The grid is (piece, head), and a program owns one row of `bounds`, whose other columns start at 0. Lesson 05.
    """
    head, slot = peel(tl.program_id(0), H)
    piece = locate(slot, cu_seqlens, T, N, segments, plan.INTERVAL)
    if piece.exists & (piece.start < piece.end):
        of_keys, of_values = tl.zeros((plan.TOKENS,), tl.float32), tl.zeros((plan.TOKENS,), tl.float32)
        for start in range(piece.start, piece.end, plan.TOKENS):
            rows = Rows(start=start, t=tl.arange(0, plan.TOKENS), size=piece.end - start)
            k_tile = load_rows(head_of(k, piece.batch, head), rows, tl.arange(0, plan.BK), plan.K)
            of_keys = tl.maximum(of_keys, finite(lengths(k_tile)))
            if v is not None:
                v_tile = load_rows(head_of(v, piece.batch, head), rows, tl.arange(0, plan.BV), plan.V)
                of_values = tl.maximum(of_values, finite(lengths(v_tile)))
        column = tl.arange(0, BOUNDS)
        row = tl.where(column == KEY, tl.max(of_keys), tl.where(column == VALUE, tl.max(of_values), 0.0))
        tl.store(bounds_of(bounds, piece, head, cu_seqlens, T, N, H, plan) + column, row.to(tl.int32, bitcast=True))


def measure(call: BasedCall, k: View, v: View | None = None) -> Tensor | None:
    """The `bounds` of all intervals, `[states, H, BOUNDS]`, as the bits of floats."""
    if not call.has_units:
        return None
    bounds = empty(call.like, (call.cuts + call.intervals.N, call.H, BOUNDS.value), torch.int32)
    tiles = call.settings.lengths
    launch(
        lengths_kernel, call.intervals.slots * call.H, call.device, k, v, bounds, *call.intervals.row, call.H,
        call.plan(tiles), **tiles.options,
    )
    return bounds


@triton.jit
def note_queries(
    bounds: tl.tensor, length: tl.tensor, reciprocal: tl.tensor, steepest: tl.tensor, ds: tl.tensor
) -> None:
    """Raise an interval's bounds by some queries, of which each has a `length`, and a `steepest` slope `1 + s`."""
    column, length = tl.arange(0, BOUNDS)[None, :], length[:, None]
    reads = tl.where(column == READS, 1.0, tl.where(column == READS + 1, length, length * length))
    of_weights = tl.where(column == WEIGHT, (steepest * steepest + 1)[:, None], reads) * reciprocal[:, None]
    candidates = tl.where(column <= WEIGHT, of_weights, tl.where(column == DS, ds[:, None], 0.0))
    raise_bounds(bounds + tl.arange(0, BOUNDS), tl.max(finite(candidates), 0))


@triton.jit
def writing_units(
    bounds: tl.tensor, f: tl.tensor, wanted: tl.tensor, DIVIDED: tl.constexpr, REVERSE: tl.constexpr, plan: BasedPlan
) -> tl.tensor:
    """For each of the features `f` of an interval's keys; or in `REVERSE` of its queries, `DIVIDED` by denominators."""
    n = degree(f, plan.K)
    if REVERSE:
        bound = load_bound(bounds, READS + n, wanted)
    else:
        longest = load_bound(bounds, KEY, wanted)
        bound = tl.where(n == 1, longest, longest * longest)
    return unit_for(bound if DIVIDED else tl.where(n == 0, 1.0, bound))


@triton.jit
def in_row_units(
    states: StoredStates, index: tl.tensor, f: tl.tensor, S: tl.tensor, z: tl.tensor, plan: BasedPlan
) -> tl.tensor:
    """The rows `f` of a state, each divided by a unit of its own. Stores those, and raises the state's bounds."""
    largest = tl.maximum(finite(tl.max(tl.abs(S), 1)), SMALLEST)
    unit = float16_unit(largest)
    tl.store(row_numbers_at(states.units, index, f, plan), unit)
    bounds = states.bounds + index * BOUNDS + degree(f, plan.K)
    raise_bounds(bounds + OF_S, largest)
    raise_bounds(bounds + OF_Z, finite(z))
    return S * inverse(unit)[:, None]


@triton.jit
def load_row_units(states: StoredStates, index: tl.tensor, f: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """Those of the rows `f` of a stored state, with a column for each."""
    if states.units is None:
        return 1.0
    else:
        return tl.load(row_numbers_at(states.units, index, f, plan), f < tl.cdiv(plan.F, 16) * 16, other=0.0)[None, :]


@triton.jit
def by_degree(
    states: StoredStates, index: tl.tensor, wanted: tl.tensor, FIRST: tl.constexpr, linear: tl.tensor,
    quadratic: tl.tensor,
) -> tl.tensor:
    """The largest of a stored state's three bounds from `FIRST` on, times 1, `linear` and `quadratic`."""
    bounds = states.bounds + index * BOUNDS + FIRST
    constant = load_bound(bounds, 0, wanted)
    return tl.maximum(constant, tl.maximum(
        load_bound(bounds, 1, wanted) * linear, load_bound(bounds, 2, wanted) * quadratic
    ))


@triton.jit
def reading_bound(states: StoredStates, index: tl.tensor, wanted: tl.tensor, length: tl.tensor) -> tl.tensor:
    """On `features(x)` times the units of a state's rows, for an `x` of that `length`."""
    return by_degree(states, index, wanted, OF_S, length, length * length) * (1 / 16384)


@triton.jit
def gradient_bound(
    states: StoredStates, index: tl.tensor, wanted: tl.tensor, length: tl.tensor, y: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """On `S u + z c` times either factor of a feature of `x`, from the `length` of `x` and the sum `y` of `|u|`."""
    of_S = by_degree(states, index, wanted, OF_S, tl.maximum(length, 1.0), length)
    of_z = by_degree(states, index, wanted, OF_Z, tl.maximum(length, 1.0), length)
    return of_S * y + of_z * c
