"""Products in float16, for states that may be far beyond its range.

A computed tile is divided by its *unit*, a power of two that brings it into range, and the product is multiplied by it.
The digits are those of TF32 tiles, in half the memory. For tiles of any other dtype, all this is the plain product.
"""

import triton
import triton.language as tl

from fla_edu.ops.common import products
from fla_edu.ops.common.products import dot, halves, unit_for
from fla_edu.ops.engine.scan import Job

UNITS = tl.constexpr(8)  # are stored for each chunk and head: four when it is prepared, and two by each scan
OF_READERS, OF_GUESSERS, OF_K, OF_B, OF_STATE, OF_U, OF_DSTATE, OF_DU = map(tl.constexpr, range(UNITS))


@triton.jit
def product(
    x: tl.tensor, y: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr, y_unit: tl.tensor = None
) -> tl.tensor:
    """`total + x @ y`, for a `y` that came from memory. If that is float16, each row of a float32 `x` has a unit."""
    if y.dtype != tl.float16:
        return products.product(x, y, total, PRECISION) if x.dtype == tl.float32 else dot(x, y, total, PRECISION)
    else:
        unit = 1.0 if y_unit is None else y_unit
        if x.dtype != tl.float16:
            x_unit = unit_for(tl.max(tl.abs(x), 1))[:, None]
            x, unit = (x * (1 / x_unit)).to(tl.float16), unit * x_unit
        return unit * tl.dot(x, y) if total is None else total + unit * tl.dot(x, y)


@triton.jit
def in_units(x: tl.tensor, job: Job, index: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """`x` as a scan stores it. The gradients add over its rows, so all have one unit, which is stored too."""
    if job.states is not None and job.inputs.prepared.units is not None:
        unit = unit_for(tl.max(tl.max(tl.abs(x), 1)))
        tl.store(job.inputs.prepared.units + UNITS * index + WHICH, unit)
        x *= 1 / unit
    return x


@triton.jit
def unit_at(units: tl.tensor, index: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return 1.0 if units is None else tl.load(units + UNITS * index + WHICH)


@triton.jit
def narrowed(x: tl.tensor, like: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`products.rounded`, for an `x` that is known to be within the range of `like`."""
    return x.to(tl.float16) if like.dtype == tl.float16 else products.rounded(x, like, PRECISION)


@triton.jit
def dot_of_halves(x: tl.tensor, y: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x @ y` for float32 tiles whose entries are too far apart for any unit, by three bfloat16 products."""
    x_high, x_low = halves(x)
    y_high, y_low = halves(y)
    total = tl.dot(x_high.to(tl.bfloat16), y_high.to(tl.bfloat16), total)
    total = tl.dot(x_low.to(tl.bfloat16), y_high.to(tl.bfloat16), total)
    return tl.dot(x_high.to(tl.bfloat16), y_low.to(tl.bfloat16), total)
