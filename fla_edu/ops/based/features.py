"""`naive.features` and its backward on the tensor cores, a tile of features at a time.

A program cannot index its registers with a tensor. But `x @ pick^T`, for one-hot rows `pick`, is the same gather, and
it is exact. Two such products give the two factors of every feature in the layout that the next product wants.
"""

import triton
import triton.language as tl

from fla_edu.ops.based.call import BasedPlan
from fla_edu.ops.based.units import narrow_product
from fla_edu.ops.common.products import inverse
from fla_edu.ops.common.tiles import Head, Rows, load_rows


@triton.jit
def pair(f: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Feature `f` is `x[left] * x[right]`, where an index of -1 stands for the number 1."""
    n = tl.maximum(f - K - 1, 0)  # counts through the triangle: n = a (a + 1) / 2 + b
    a = (tl.sqrt(2.0 * n + 1) - 0.5).to(tl.int32)
    return tl.where(f > K, a, f - 1), tl.where(f > K, n - a * (a + 1) // 2, -1)


@triton.jit
def coefficient(f: tl.tensor, scale: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """`naive.coefficients`."""
    left, right = pair(f, K)
    of_left = tl.where(left < 0, 1.0, scale)
    of_right = tl.where(right < 0, 1.0, tl.where(left == right, 0.5, 1.0) * scale)
    return of_left * of_right


@triton.jit
def columns_of(f: tl.tensor, plan: BasedPlan) -> tuple[tl.tensor, tl.tensor]:
    """The two factors of `pair`, as columns of `(x, 1)`."""
    left, right = pair(f, plan.K)
    return tl.where(left < 0, plan.K, left), tl.where(right < 0, plan.K, right)


@triton.jit
def one_hot(index: tl.tensor, WIDTH: tl.constexpr, plan: BasedPlan) -> tl.tensor:
    """Rows that select `index` from `(x, 1)`."""
    return tl.where(tl.where(index < 0, plan.K, index)[:, None] == tl.arange(0, WIDTH)[None, :], 1.0, 0.0)


@triton.jit
def store_picks(table: tl.tensor, f: tl.tensor, plan: BasedPlan) -> None:
    """Fill rows `f` of the `[F, 2, BX]` table of picks. Making them in a loop would double its instructions."""
    left, right = pair(f, plan.K)
    rows = table + f[:, None] * (2 * plan.BX) + tl.arange(0, plan.BX)[None, :]
    tl.store(rows, one_hot(left, plan.BX, plan).to(table.dtype.element_ty), f[:, None] < plan.F)
    tl.store(rows + plan.BX, one_hot(right, plan.BX, plan).to(table.dtype.element_ty), f[:, None] < plan.F)


@triton.jit
def load_picks(table: tl.tensor, f: tl.tensor, WIDTH: tl.constexpr, plan: BasedPlan) -> tuple[tl.tensor, tl.tensor]:
    """The one-hot rows that select the left and the right factors of the features `f`."""
    rows = table + f[:, None] * (2 * plan.BX) + tl.arange(0, WIDTH)[None, :]
    inside = f[:, None] < plan.F
    return tl.load(rows, inside, other=0.0), tl.load(rows + plan.BX, inside, other=0.0)


@triton.jit
def load_with_one(x: Head, rows: Rows, plan: BasedPlan) -> tl.tensor:
    """`(x, 1)`, as a `[ROWS, BX]` tile."""
    columns = tl.arange(0, plan.BX)
    tile = load_rows(x, rows, columns, plan.K)
    return tl.where(columns[None, :] == plan.K, 1.0, tile.to(tl.float32)).to(tile.dtype)


@triton.jit
def factors(x_one: tl.tensor, table: tl.tensor, f: tl.tensor, plan: BasedPlan) -> tuple[tl.tensor, tl.tensor]:
    """Two `[tokens, features]` tiles, whose product is the features `f`."""
    left, right = load_picks(table, f, plan.BX, plan)
    first = tl.dot(x_one, tl.trans(left), input_precision=plan.PRECISION)
    second = tl.dot(x_one, tl.trans(right), input_precision=plan.PRECISION)
    return first, second


@triton.jit
def add_gradient(
    dx: tl.tensor, dfeatures: tl.tensor, left: tl.tensor, right: tl.tensor, table: tl.tensor, f: tl.tensor,
    plan: BasedPlan,
) -> tl.tensor:
    """`dx` plus what the features `f` send back. The transpose of a gather is the same one-hot product."""
    to_left, to_right = load_picks(table, f, plan.BK, plan)
    dx = narrow_product(dfeatures * right, to_left, dx, plan.PRECISION)
    return narrow_product(dfeatures * left, to_right, dx, plan.PRECISION)


@triton.jit
def features_transposed(x: tl.tensor, f: tl.tensor, unit: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """`[features, tokens]`, divided by `unit`, for a program that keeps its features while tokens stream by."""
    left, right = pair(f, plan.K)
    firstT = tl.dot(one_hot(left, plan.BK, plan).to(x.dtype), tl.trans(x), input_precision=plan.PRECISION)
    secondT = tl.dot(one_hot(right, plan.BK, plan).to(x.dtype), tl.trans(x), input_precision=plan.PRECISION)
    # `x` has no 1 appended, so an index of -1 has picked 0. Adding the 1 to each factor would be plainer, but Triton
    # would move that sum into the product's accumulator, which makes the tensor cores wait. So it is multiplied out.
    quadratic = tl.where(right >= 0, inverse(unit), 0.0)[:, None]
    linear, constant = tl.where(right < 0, inverse(unit), 0.0)[:, None], tl.where(f == 0, inverse(unit), 0.0)[:, None]
    return firstT * (secondT * quadratic + linear) + constant
