"""A mover's work along the rows of a chunk: the L2 norm, its backward, and `dbeta`. It takes a band at a time."""

import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import WIDTH
from fla_edu.ops.channel.sides import Sides
from fla_edu.ops.common.activation import load_gate, load_gate_backward
from fla_edu.ops.common.l2norm import EPSILON, squares
from fla_edu.ops.common.tiles import Rows, View
from fla_edu.ops.common.wy import nonzero
from fla_edu.ops.engine.hopper.copies import Owned, band, keys_of, size_of, start_of, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, wide
from fla_edu.ops.engine.hopper.states import kept_index
from fla_edu.runtime.gluon import Shared, gl, jit

BAND = gl.constexpr(16)
LAYOUT = gl.constexpr(whole_rows(WIDTH.value))


@jit
def normalise(tile: Shared, ROWS: gl.constexpr) -> None:
    """So many `ROWS` at a time, as a mover has registers for: each band waits for its shuffles."""
    for first in gl.static_range(0, CHUNK, ROWS):
        x = wide(tile.slice(first, ROWS).load(LAYOUT))
        tile.slice(first, ROWS).store((x * gl.rsqrt(squares(x) + EPSILON)[:, None]).to(gl.bfloat16))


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
        gl.store(pointers, (r * total - raw * (gl.sum(raw * total, 1)[:, None] * r * r * r)).to(gl.bfloat16), inside)


@jit
def deliver_dbeta(
    x: Sides, dv: View, guesses: tl.tensor, dbeta: tl.tensor, owned: Owned, n: tl.tensor, T: tl.tensor
) -> None:
    """7. `dv . (v - guess)` is `beta * dbeta`."""
    batch, t = owned.piece.batch, gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))
    for first in tl.range(0, CHUNK, BAND, disable_licm=True):
        rows = Rows(start=start_of(owned, n) + first, t=t, size=size_of(owned, n) - first)
        beta = nonzero(load_gate(x.beta, batch, owned.head, rows))
        total = gl.load(guesses + kept_index(owned, n, 1) * CHUNK + first + t, cache_modifier=".cg")
        total = (total + gl.sum(band_of(dv, owned, n, first) * band_of(x.v, owned, n, first), 1)) / beta
        if x.beta.RAW:
            total = load_gate_backward(x.beta, total, batch, owned.head, rows, None)
        at = (batch.to(gl.int64) * T + rows.start + t) * owned.H + owned.head
        gl.store(dbeta + at, total.to(dbeta.dtype.element_ty), t < rows.size)
