"""Weights, features and states in float16, which ends at 65,504. Lesson 05.

Each such tile is divided by a *unit*, a power of two, before it is rounded, and its product is multiplied by it again.
The unit comes from a *bound* that is known before the loop: a maximum in each turn would cost about as much as the
weights do. A bound may be loose, since float16 keeps all its digits over 29 powers of two. But it goes channel by
channel, as a model is free to make one larger in `q` and as much smaller in `k`.

In other dtypes nothing is measured, and every unit is 1.
"""

import triton
import triton.language as tl

from fla_edu.ops.based.call import BasedPlan
from fla_edu.ops.based.intervals import StoredStates, row_numbers_at
from fla_edu.ops.common.products import finite, inverse, product, unit_for

SMALLEST = tl.constexpr(2.0**-60)  # of bounds. What that leaves out cannot show in a float16 result
WEIGHTS_UNIT = tl.constexpr(2.0**13)  # no weight is below 1 / 2, so this is the largest that costs none a digit
OF_S, OF_Z = tl.constexpr(0), tl.constexpr(1)  # the two squares of a stored state's `sizes`


@triton.jit
def narrow_product(x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`product`, for an `x` that has been divided by its unit, and so fits float16."""
    if y.dtype == tl.float16:
        return tl.dot(x.to(tl.float16), y, total)
    else:
        return product(x, y, total, PRECISION)


@triton.jit
def next_unit(unit: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """For a sum that goes on in another unit. What it has so far must still fit float32."""
    return tl.maximum(unit_for(bound, SMALLEST), unit * 2.0**-40)


@triton.jit
def absolute_sums(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`|x| @ weights`, for one vector. As a product, it lies over the threads as the rows of other products do."""
    square = tl.broadcast_to(weights[:, None], (x.shape[1], 16)).to(x.dtype)
    return tl.max(tl.dot(tl.abs(x), square), 1)  # any one of 16 equal columns


@triton.jit
def sizes_at(
    states: StoredStates, index: tl.tensor, PART: tl.constexpr, a: tl.tensor, b: tl.tensor, plan: BasedPlan
) -> tl.tensor:
    return states.sizes + (2 * index + PART) * (plan.BX * plan.BX) + (a * plan.BX + b)


@triton.jit
def in_row_units(
    states: StoredStates, index: tl.tensor, f: tl.tensor, a: tl.tensor, b: tl.tensor, S: tl.tensor, z: tl.tensor,
    plan: BasedPlan,
) -> tl.tensor:
    """The rows `f` of a state, each divided by a unit of its own. Stores those, and the rows' `sizes`.

    Feature `f` is the product of the entries `a` and `b` of `(x, 1)`.
    """
    largest = tl.maximum(finite(tl.max(tl.abs(S), 1)), SMALLEST)
    unit = unit_for(largest, SMALLEST)
    tl.store(row_numbers_at(states.units, index, f, plan), unit)
    both_ways = tl.join(a, b), tl.join(b, a)
    tl.store(sizes_at(states, index, OF_S, *both_ways, plan), largest[:, None], f[:, None] < plan.F)
    tl.store(sizes_at(states, index, OF_Z, *both_ways, plan), finite(z)[:, None], f[:, None] < plan.F)
    return S * inverse(unit)[:, None]


@triton.jit
def load_row_units(states: StoredStates, index: tl.tensor, f: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """Those of the rows `f` of a stored state, with a column for each."""
    if states.units is None:
        return 1.0
    else:
        return tl.load(row_numbers_at(states.units, index, f, plan), f < tl.cdiv(plan.F, 16) * 16, other=0.0)[None, :]


@triton.jit
def reach(
    x_one: tl.tensor, states: StoredStates, index: tl.tensor, wanted: tl.tensor, PART: tl.constexpr, plan: BasedPlan
) -> tl.tensor:
    """For each entry of `(x, 1)`: over the features that have it as a factor, the other factor times the row's size."""
    columns = tl.arange(0, plan.BX)
    sizes = tl.load(sizes_at(states, index, PART, columns[:, None], columns[None, :], plan), wanted, other=0.0)
    return tl.dot(tl.abs(x_one).to(tl.bfloat16), sizes)


@triton.jit
def reading_bound(x_one: tl.tensor, reach_of_S: tl.tensor) -> tl.tensor:
    """On `features(x)` times the units of a state's rows."""
    return tl.max(reach_of_S * tl.abs(x_one), 1) * (1 / 16384)


@triton.jit
def gradient_bound(y: tl.tensor, c: tl.tensor, reach_of_S: tl.tensor, reach_of_z: tl.tensor) -> tl.tensor:
    """On `S u + z c` times either factor of a feature of `x`, for a `y` that bounds the sum of `|u|`."""
    return tl.max(reach_of_S, 1) * y + tl.max(reach_of_z, 1) * tl.abs(c)
