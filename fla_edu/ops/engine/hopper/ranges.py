"""Keeping operands within float16's range, which ends at 65,504.

Both operands of a product have one dtype. So whatever meets the inverse is float16, and with float16 inputs every
operand is. Such a tile is divided by its *unit*, a power of two, and the result is multiplied by it. A product that
adds to a total needs that total in the same unit. In bfloat16 the units are 1, and the compiler drops them.
"""

import triton.language as tl

from fla_edu.ops.common.products import float16_unit, inverse
from fla_edu.ops.engine.hopper.machine import operand
from fla_edu.runtime.gluon import Shared, barrier, gl, jit

SMALLEST = gl.constexpr(2.0**-40)  # no tile counts as smaller, so that a total of up to 2^74 stays finite in its unit


@jit
def over(unit: tl.tensor) -> tl.tensor:
    """`1 / unit`, for a unit that may be a plain 1."""
    return inverse(gl.to_tensor(unit))


@jit
def in_range(xT: tl.tensor, LAYOUT: gl.constexpr, LEAST: gl.constexpr = 1e-30) -> tuple[tl.tensor, tl.tensor]:
    """As in `wy.solve`: a float16 left operand for a result in `LAYOUT`, and the unit of each of its rows."""
    unit = float16_unit(gl.maximum(gl.max(gl.abs(xT), 1), LEAST))
    left = operand(xT * over(unit)[:, None], gl.float16, LAYOUT)
    return left, gl.convert_layout(unit, gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def narrowed(xT: tl.tensor, DTYPE: gl.constexpr, LAYOUT: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same in the inputs' dtype."""
    if DTYPE == gl.float16:
        return in_range(xT, LAYOUT, SMALLEST)
    else:
        return operand(xT, DTYPE, LAYOUT), 1.0


@jit
def unit_from(maxima: Shared, DTYPE: gl.constexpr) -> tl.tensor:
    """The unit that `measure` found. Any team can work it out."""
    if DTYPE == gl.float16:
        in_every_warp: gl.constexpr = gl.BlockedLayout([maxima.shape[0] // 32], [32], [gl.num_warps()], [0])
        largest = gl.max(maxima.load(in_every_warp).to(gl.int32, bitcast=True), 0)  # one instruction, for integers
        return float16_unit(gl.maximum(largest.to(gl.float32, bitcast=True), SMALLEST))
    else:
        return 1.0


@jit
def measure(x: tl.tensor, maxima: Shared, DTYPE: gl.constexpr) -> tl.tensor:
    """One unit for a whole tile, as a product that sums over its rows needs. The warps meet in `maxima`."""
    if DTYPE == gl.float16:
        PARTS: gl.constexpr = maxima.shape[0] // x.shape[0]
        parts = gl.abs(x).reshape([x.shape[0], PARTS, x.shape[1] // PARTS])
        maxima.store(gl.max(parts, 2).reshape(maxima.shape))
        barrier()
    return unit_from(maxima, DTYPE)


@jit
def store_in_range(tile: Shared, x: tl.tensor, maxima: Shared) -> tl.tensor:
    """Returns its unit."""
    unit = measure(x, maxima, tile.dtype)
    tile.store((x * over(unit)).to(tile.dtype))
    return unit
