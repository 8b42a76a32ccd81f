"""`../tables.py` without the tables. In registers, such a square takes three instructions for two entries."""

import triton.language as tl

from fla_edu.ops.channel.tables import FROM_START, TO_END, UNIT
from fla_edu.ops.engine.hopper.machine import CHUNK
from fla_edu.runtime.gluon import gl, jit

TOP = gl.constexpr(5)  # the level whose one block is the chunk


@jit
def tokens(LAYOUT: gl.constexpr) -> tl.tensor:
    """That of each row of a square."""
    return gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def between(x: tl.tensor, first: tl.tensor, last: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """A 16-bit square, with zeros but in the columns from `first` up to `last`, which each row has its own of."""
    j = gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :]
    own = j & 6  # as in `machine.places`
    return gl.inline_asm_elementwise(
        "{ .reg .b32 a, b; set.le.u32.f16x2 a, $2, $3; set.lt.u32.f16x2 b, $3, $4; lop3.b32 $0, $1, a, b, 128; }",
        "=r,r,r,r,r", [x, (first - own).to(gl.float16), (j & ~6).to(gl.float16), (last - own).to(gl.float16)], x.dtype,
        is_pure=False, pack=2,  # or the compiler would make whole squares before a loop, and spill them
    )


@jit
def span(which: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """A row adds up the gates between its token and an anchor."""
    i = tokens(LAYOUT)
    anchor = gl.where(which == FROM_START, 0, gl.where(which == TO_END, CHUNK, (i >> which | 1) << which))
    sign = gl.where((i + 1 < anchor) & (which != TO_END), -1 / UNIT, 1 / UNIT).to(gl.float16)
    return between(sign, gl.minimum(i + 1, anchor), gl.maximum(i + 1, anchor), LAYOUT)


@jit
def taken(x: tl.tensor, level: tl.tensor, is_finest: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """The entries of `x` that are a level's pairs, and zeros."""
    i = tokens(LAYOUT)
    return between(x, i >> (level + 1) << (level + 1), gl.where(is_finest, i, i >> level << level), LAYOUT)


@jit
def minus(x: tl.tensor) -> tl.tensor:
    """It costs nothing, where Triton's `-x` is a subtraction from 0."""
    return -1.0 * x
