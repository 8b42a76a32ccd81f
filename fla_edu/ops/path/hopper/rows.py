"""A program's own rows: their layout, and moving them between memory and registers."""

from typing import Any, NamedTuple

import triton.language as tl

from fla_edu.ops.engine.hopper.copies import whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, in_rows
from fla_edu.ops.path.call import PathPlan
from fla_edu.ops.path.chunks import PathChunk
from fla_edu.runtime.gluon import constexpr_function, gl, jit


class Part(NamedTuple):
    """Some of the program's rows."""

    start: tl.tensor
    end: tl.tensor


@constexpr_function
def result(width: int, warps: int) -> Any:
    """The layout of a product. Each warp has whole rows, 16 at a time."""
    return in_rows(16 * warps, width)


@jit
def in_buffers(chunk: PathChunk, plan: PathPlan) -> Part:
    """The last pair of a sequence may lack its second chunk."""
    return Part(start=0, end=gl.minimum(chunk.chunks - chunk.number, plan.ROWS // CHUNK) * CHUNK)


@jit
def taking_part(chunk: PathChunk, level: tl.tensor, RIGHT: gl.constexpr, plan: PathPlan) -> Part:
    """At level 0, only one chunk of a pair is on the wanted side."""
    end = in_buffers(chunk, plan).end
    if RIGHT:
        return Part(start=gl.where(level == 0, plan.ROWS - CHUNK, 0), end=end)
    else:
        return Part(start=0, end=gl.where(level == 0, CHUNK, end))


@jit
def among(part: Part, LAYOUT: gl.constexpr, plan: PathPlan) -> tuple[tl.tensor, tl.tensor]:
    """The rows of a tile in `LAYOUT`, and which are in the `part`."""
    t = gl.arange(0, plan.ROWS, gl.SliceLayout(1, LAYOUT))
    return t, (part.start <= t) & (t < part.end)


@jit
def either(part: Part, x: tl.tensor, otherwise: tl.tensor, LAYOUT: gl.constexpr, plan: PathPlan) -> tl.tensor:
    """`x` in the rows of the `part`."""
    if plan.ROWS == CHUNK:
        return x
    else:
        inside = among(part, LAYOUT, plan)[1]
        return gl.where(inside[:, None] if len(x.shape) == 2 else inside, x, otherwise)


@jit
def by_row(x: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """A number for each row, as `[ROWS, 1]` for a product of any width. No entry leaves its thread."""
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def load_numbers(first: tl.tensor, part: Part, LAYOUT: gl.constexpr, plan: PathPlan) -> tl.tensor:
    t, inside = among(part, LAYOUT, plan)
    return gl.load(first + t, inside, other=0.0)


@jit
def store_numbers(first: tl.tensor, part: Part, x: tl.tensor, LAYOUT: gl.constexpr, plan: PathPlan) -> None:
    t, inside = among(part, LAYOUT, plan)
    gl.store(first + t, x, inside)


@jit
def addresses(
    first: tl.tensor, stride: tl.tensor, part: Part, WIDTH: gl.constexpr, TILE: gl.constexpr, LAYOUT: gl.constexpr,
    plan: PathPlan,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a `[ROWS, TILE]` tile of a tensor that is `WIDTH` wide, and their mask."""
    t, inside = among(part, LAYOUT, plan)
    columns = gl.arange(0, TILE, gl.SliceLayout(0, LAYOUT))[None, :]
    return first + t[:, None] * stride + columns, inside[:, None] & (columns < WIDTH)


@jit
def load_tile(buffer: tl.tensor, row: tl.tensor, part: Part, WIDTH: gl.constexpr, plan: PathPlan) -> tl.tensor:
    """From a buffer, in the layout of a product. In 16 bits that would read half sectors, so the tile is rearranged."""
    RESULT: gl.constexpr = result(WIDTH, gl.num_warps())
    MOVED: gl.constexpr = RESULT if buffer.dtype.element_ty == gl.float32 else whole_rows(WIDTH, gl.num_warps())
    pointers, inside = addresses(buffer + row * WIDTH, WIDTH, part, WIDTH, WIDTH, MOVED, plan)
    return gl.convert_layout(gl.load(pointers, inside, other=0.0), RESULT)


@jit
def store_rows(
    first: tl.tensor, stride: tl.tensor, part: Part, x: tl.tensor, WIDTH: gl.constexpr, plan: PathPlan
) -> None:
    """The reverse, into any tensor that is `WIDTH` wide."""
    RESULT: gl.constexpr = result(x.shape[1], gl.num_warps())
    MOVED: gl.constexpr = RESULT if first.dtype.element_ty == gl.float32 else whole_rows(x.shape[1], gl.num_warps())
    pointers, inside = addresses(first, stride, part, WIDTH, x.shape[1], MOVED, plan)
    gl.store(pointers, gl.convert_layout(x.to(first.dtype.element_ty), MOVED), inside)


@jit
def store_tile(buffer: tl.tensor, row: tl.tensor, part: Part, x: tl.tensor, plan: PathPlan) -> None:
    """The same into a buffer."""
    store_rows(buffer + row * x.shape[1], x.shape[1], part, x, x.shape[1], plan)
