"""What float16 asks of these kernels, beyond `engine/hopper/ranges.py`. In bfloat16 every unit here is 1.

A level's factors must share float16's 30 powers of two with the inputs. So they get a shorter reach, and steep gates
take more levels. The forward brings `q` and `k` to a known size, which leaves the factors room. The backward has them
in registers, where each channel can have a unit of its own.
"""

from typing import Any

import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import TILE, WIDTH
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.common.products import float16_unit, halves
from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, operand, wide
from fla_edu.ops.engine.hopper.ranges import over
from fla_edu.runtime.gluon import Shared, constexpr_function, gl, jit

HALF_REACH = gl.constexpr(11.0)
SHORTENED = gl.constexpr(2.0**-11)  # brings 128 products of an entry below 16 with one below 32,768 back in range
LEAST = gl.constexpr(2.0**-46)  # unit of a level's product. Its total is in that unit, times up to `2 ** REACH`


@constexpr_function
def reach(dtype: Any) -> float:
    return HALF_REACH.value if dtype == gl.float16 else REACH.value


@jit
def in_layout(unit: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """One unit, or a column of them, for a tile that has the same rows in another layout."""
    unit = gl.to_tensor(unit)
    return gl.convert_layout(unit, LAYOUT) if len(unit.shape) else unit


@jit
def leave_room(tile: Shared) -> tl.tensor:
    """For a mover: divide a tile by the unit that leaves its largest entry between 8 and 16, and return that."""
    largest = gl.full([16, WIDTH], 2.0**-24, gl.float32, whole_rows(WIDTH))
    for first in gl.static_range(0, CHUNK, 16):
        largest = gl.maximum(largest, gl.abs(wide(tile.slice(first, 16).load(whole_rows(WIDTH)))))
    unit = float16_unit(gl.max(gl.max(largest, 1), 0)) * 2.0**HALF_REACH
    for first in gl.static_range(0, CHUNK, 16):
        band = tile.slice(first, 16)
        band.store((wide(band.load(whole_rows(WIDTH))) * over(unit)).to(tile.dtype))
    return unit


@jit
def in_two(xT: tl.tensor, DTYPE: gl.constexpr, right_unit: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Two left operands that add up to `xT`, and each row's unit in their product with a tile in `right_unit`."""
    if DTYPE == gl.float16:
        unit = gl.maximum(float16_unit(gl.max(gl.abs(xT), 1)) * right_unit, LEAST)[:, None]
        xT *= right_unit * over(unit)
        high = xT.to(DTYPE)
        return operand(high, DTYPE, TILE), operand(xT - wide(high), DTYPE, TILE), unit
    else:
        high, low = halves(xT)
        return operand(high, DTYPE, TILE), operand(low, DTYPE, TILE), 1.0


@jit
def of_the_sources(
    factor: tl.tensor, level: tl.tensor, finest: tl.tensor, DTYPE: gl.constexpr, LATER: gl.constexpr
) -> tl.tensor:
    """The factors of a level's earlier tokens, or its `LATER` ones. The others' are huge, and would set the unit."""
    if DTYPE == gl.float16:
        t = gl.arange(0, CHUNK, gl.SliceLayout(0, TILE))[None, :]
        counts = ((t >> level & 1) == LATER) | ((level == finest) & (level > 0))
        return gl.where(counts, factor, 0.0)
    else:
        return factor
