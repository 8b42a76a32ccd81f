"""A mover's work along the rows of a chunk: the L2 norm, its backward, and a scaled copy. It takes a band at a time."""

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
def normalise(tile: Shared, ROWS: gl.constexpr) -> None:
    """So many `ROWS` at a time, as a mover has registers for: each band waits for its shuffles."""
    for first in gl.static_range(0, CHUNK, ROWS):
        x = wide(tile.slice(first, ROWS).load(LAYOUT))
        tile.slice(first, ROWS).store((x * gl.rsqrt(squares(x) + EPSILON)[:, None]).to(tile.dtype))


@jit
def band_of(x: View, owned: Owned, n: tl.tensor, first: tl.tensor) -> tl.tensor:
    pointers, inside = band(keys_of(x, owned), owned, n, first, BAND, WIDTH)
    return wide(gl.load(pointers, inside, other=0.0, cache_modifier=".cg"))


@jit
def through_the_norm(x: View, dx: View, owned: Owned, n: tl.tensor) -> None:
    """As `engine/gather.py`, in place. Both tensors' rows should be in the L2 cache."""
    for first in tl.range(0, CHUNK, BAND, disable_licm=True):
        raw, total = band_of(x, owned, n, first), band_of(dx, owned, n, first)
        r = gl.rsqrt(squares(raw) + EPSILON)[:, None]
        pointers, inside = band(keys_of(dx, owned), owned, n, first, BAND, WIDTH)
        total = r * total - raw * (gl.sum(raw * total, 1)[:, None] * r * r * r)
        gl.store(pointers, total.to(pointers.dtype.element_ty), inside)


@jit
def deliver_times(tile: Shared, unit: tl.tensor, roots: Shared, x: View, owned: Owned, n: tl.tensor) -> None:
    for first in gl.static_range(0, CHUNK, BAND):
        pointers, inside = band(keys_of(x, owned), owned, n, first, BAND, WIDTH)
        factors = unit * roots.slice(first, BAND).load(gl.SliceLayout(1, LAYOUT))[:, None]
        gl.store(pointers, (factors * wide(tile.slice(first, BAND).load(LAYOUT))).to(tile.dtype), inside)
