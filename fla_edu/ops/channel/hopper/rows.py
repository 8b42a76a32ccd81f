"""A mover's work along the rows of a tile: the L2 norm, its backward, and a product. It takes a band at a time."""


import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import WIDTH
from fla_edu.ops.common.l2norm import EPSILON, squares
from fla_edu.ops.common.tiles import View
from fla_edu.ops.engine.hopper.copies import Owned, band, keys_of, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, wide
from fla_edu.runtime.gluon import Shared, gl, jit

BAND = gl.constexpr(16)
LAYOUT = gl.constexpr(whole_rows(WIDTH.value))


@jit
def band_of(tile: Shared, FIRST: gl.constexpr) -> tl.tensor:
    """A tile that is borrowed for a while holds the bits of bfloat16, whatever its own dtype."""
    return tile.slice(FIRST, BAND).load(LAYOUT).to(gl.bfloat16, bitcast=True)


@jit
def band_from(x: View, owned: Owned, n: tl.tensor, FIRST: gl.constexpr) -> tl.tensor:
    pointers, inside = band(keys_of(x, owned), owned, n, FIRST, BAND, WIDTH)
    return gl.load(pointers, inside, other=0.0)


@jit
def normalise(tile: Shared) -> None:
    for first in gl.static_range(0, CHUNK, BAND):
        x = wide(band_of(tile, first))
        tile.slice(first, BAND).store((x * gl.rsqrt(squares(x) + EPSILON)[:, None]).to(gl.bfloat16))


@jit
def deliver_gradient(tile: Shared, x: View, dx: View, owned: Owned, n: tl.tensor, NORMALISED: gl.constexpr) -> None:
    """As `copies.deliver`, and back through the norm of `x` as in `engine/gather.py`."""
    for first in gl.static_range(0, CHUNK, BAND):
        gradient = band_of(tile, first)
        if NORMALISED:
            raw, total = wide(band_from(x, owned, n, first)), wide(gradient)
            r = gl.rsqrt(squares(raw) + EPSILON)[:, None]
            gradient = (r * total - raw * (gl.sum(raw * total, 1)[:, None] * r * r * r)).to(gl.bfloat16)
        pointers, inside = band(keys_of(dx, owned), owned, n, first, BAND, WIDTH)
        gl.store(pointers, gradient, inside)


@jit
def dot_rows(tile: Shared, x: View, owned: Owned, n: tl.tensor, sums: Shared) -> None:
    """Leave in `sums` the product of each row of a tile with that of chunk `n` of `x`."""
    for first in gl.static_range(0, CHUNK, BAND):
        sums.slice(first, BAND).store(gl.sum(wide(band_of(tile, first)) * wide(band_from(x, owned, n, first)), 1))
