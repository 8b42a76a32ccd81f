"""What float16 asks of these kernels, beyond `engine/hopper/ranges.py`. In bfloat16 every unit here is 1.

A level's factors must share float16's 30 powers of two with the inputs. So they get a shorter reach, and steep gates
take more levels. The forward brings `q` and `k` to a known size, which leaves the factors room. The backward has them
in registers, where each channel can have a unit of its own.

A chunk whose rows or channels differ much in size needs all those powers of two for itself. It takes every level, as a
reset does: then no factor is above 1, and none needs room.
"""

from typing import Any, NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import ROWS, TILE, WIDTH
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.common.products import float16_unit, halves
from fla_edu.ops.common.wy import SMALLEST_BETA
from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, HALF_ROWS, operand, wide
from fla_edu.ops.engine.hopper.ranges import over
from fla_edu.runtime.gluon import Shared, constexpr_function, gl, jit

HALF_REACH = gl.constexpr(11.0)
LIFT = gl.constexpr(10.0)  # the powers of two that the inputs gain in a chunk that takes every level
UNEVEN = gl.constexpr(2.0**-8)  # a row or a channel below this much of the largest would lose digits to a factor
FAINTEST = gl.constexpr(2.0**-28)  # of the largest `q` times the largest `k`: no bound on the scores counts as smaller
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
def most_of(finest: tl.tensor, DTYPE: gl.constexpr) -> tl.tensor:
    """The largest exponent of a factor that the inputs have room for."""
    return gl.where(finest == 0, HALF_REACH - LIFT, HALF_REACH) if DTYPE == gl.float16 else REACH


@jit
def unless_zero(x: tl.tensor) -> tl.tensor:
    """For a minimum. Zeros have no digits to lose."""
    return gl.where(x > 0, x, float("inf"))


@jit
def sizes(tile: Shared) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest entry of each channel, and of all; and flags, of which one is set if the tile is uneven.

    It reads the tile twice, so that each maximum stays almost within a thread.
    """
    entries = gl.full([CHUNK, 64], 0.0, gl.float32, HALF_ROWS)
    for first in gl.static_range(0, WIDTH, 64):
        entries = gl.maximum(entries, gl.abs(wide(tile.slice(first, 64, dim=1).load(HALF_ROWS))))
    rows = unless_zero(gl.max(entries, 1))
    channels = gl.max(gl.abs(wide(tile.load(ROWS))), 0)
    largest = gl.maximum(gl.max(channels.to(gl.int32, bitcast=True), 0).to(gl.float32, bitcast=True), 2.0**-24)
    least = gl.min(unless_zero(channels).to(gl.int32, bitcast=True), 0).to(gl.float32, bitcast=True)
    return channels, largest, gl.minimum(rows, least) < UNEVEN * largest


@jit
def divide(tile: Shared, unit: tl.tensor) -> None:
    for first in gl.static_range(0, CHUNK, 16):
        band = tile.slice(first, 16)
        band.store((wide(band.load(whole_rows(WIDTH))) * over(unit)).to(tile.dtype))


class ChunkUnits(NamedTuple):
    """What `leave_room` finds; or in shared memory, a ring for each."""

    q: Any
    k: Any
    scores: Any  # for the products of the two tiles, as they are left


@jit
def leave_room(q: Shared, k: Shared, finest: tl.tensor, PAIRED: gl.constexpr) -> tuple[ChunkUnits, tl.tensor]:
    """For a mover: divide each tile by the unit that leaves its largest entry between 8 and 16, times any `LIFT`.

    Returns the finest level too. A `q` that is not `PAIRED` with `k` meets no factor, and stays as it is. The scores'
    bound goes by channel, since a model is free to make one larger in `q` and as much smaller in `k`.
    """
    channels_k, largest_k, uneven = sizes(k)
    if PAIRED:
        channels_q, largest_q, uneven_q = sizes(q)
        uneven |= uneven_q
    finest = gl.where(gl.max(uneven.to(gl.int32), 0) > 0, 0, finest)
    room = gl.where(finest == 0, 2.0 ** (HALF_REACH - LIFT), 2.0**HALF_REACH)
    q_unit, k_unit, scores_unit = 1.0, float16_unit(largest_k) * room, 1.0
    divide(k, k_unit)
    if PAIRED:
        q_unit = float16_unit(largest_q) * room
        divide(q, q_unit)
        bound = gl.maximum(gl.sum(channels_q * channels_k, 0), FAINTEST * largest_q * largest_k)
        scores_unit = float16_unit(bound) * over(q_unit * k_unit)
    return ChunkUnits(q=q_unit, k=k_unit, scores=scores_unit), finest


@jit
def with_roots(beta: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The backward's steps, and a power of two near the root of each, which goes from its row of `dv` to its key.

    `dv` grows with `beta`, and `dbeta` comes from it, so no row of it may vanish in the tile's unit. A root halves
    the range that they need, and a key can afford it, as `beta k . k` is at most 2. Only steps that are far too small
    to change a result are raised.
    """
    largest = gl.maximum(gl.max(gl.abs(beta), 0), SMALLEST_BETA)
    least = gl.maximum(largest * 2.0**-44, SMALLEST_BETA)
    beta = gl.where(gl.abs(beta) < least, least, beta)
    return beta, 16384 * float16_unit(gl.sqrt(gl.abs(beta) / gl.minimum(largest, 1.0)))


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
