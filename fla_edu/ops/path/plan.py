"""What the kernels of one call share: their constants, their buffers, and which chunk a program owns.

Chunks are counted from the start of their sequence, so only its last can be short. They lie in the slots of
`common/pieces.py`, head after head, and `index` counts both. A buffer holds a whole tile for each index: zeros fill the
rows and columns that the inputs lack, and the loops over buffers need no masks.

The buffers are float16 beside 16-bit inputs, as bfloat16 has too few digits for a score. They get their range from
`units.py`. Every head of `q` has its own, also where several share a head of `k`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import locate
from fla_edu.ops.common.tiles import head_of, load_rows, peel

VARYING = ("T", "N", "segments", "H", "level")  # for `do_not_specialize`


class Plan(NamedTuple):
    K: Any
    V: Any
    BK: Any  # the powers of two that cover K and V
    BV: Any
    SLICE: Any  # see `matrix_slice`
    CHUNK: Any
    ROWS: Any  # in `attention.py`, the tokens that a program owns, and those that it meets at a time
    COLUMNS: Any
    STAGES: Any


class Kept(NamedTuple):
    """What the forward leaves for the backward. Gates and `lse` are in base 2, with `scale` multiplied in."""

    largest: Tensor  # [N, H, 2]: of `q` and `k`; see `units.py`
    inverses: Tensor  # [index, CHUNK, CHUNK]
    queries: Tensor  # [index, CHUNK, BK]: carried to the start of their chunk
    keys: Tensor  # [index, CHUNK, BK]: carried to its end
    from_start: Tensor  # [index, CHUNK]
    to_end: Tensor  # [index, CHUNK]
    products: Tensor  # [2 * index, BK, BK]: the `P` of each block of the tree; see `node`
    totals: Tensor  # [2 * index]: and the sum of its gates
    o: Tensor  # [index, CHUNK, BV]: the softmax over the keys met so far; float32, as `do . o` must cancel `do . v`
    lse: Tensor  # [index, CHUNK]


class Scaled(NamedTuple):
    """A tile for each index, with a unit of its own. Such sums have no useful bound, and products want float16."""

    digits: Tensor
    units: Tensor  # [index]: powers of two


class Sums(NamedTuple):
    """The gradients of a level's blocks, as they grow from the root down. What is not `Scaled` is float32."""

    dq: Scaled  # [index, CHUNK, BK]
    dk: Scaled
    dv: Any  # [index, CHUNK, BV]
    dfrom_start: Tensor  # [index, CHUNK]
    dto_end: Tensor
    dproducts: Scaled  # [index, BK, BK], at a block's first chunk
    dtotals: Tensor  # [index]


class Chunk(NamedTuple):
    exists: Any
    index: Any
    number: Any  # in its sequence, which has `count` chunks
    count: Any
    batch: Any
    head: Any
    stream: Any  # counts sequences and heads
    start: Any  # its first token
    tokens: Any  # from there to the end of the sequence


@triton.jit
def own_chunk(
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: tl.tuple
) -> tl.tuple:
    """Every grid is (head, chunk). Neighbouring programs then meet the same tiles, and find them in the L2 cache."""
    slot, head = peel(tl.program_id(0), tl.num_programs(0) // H)
    piece = locate(slot, cu_seqlens, T, N, segments, plan.CHUNK)
    number = piece.start // plan.CHUNK - piece.sequence_start // plan.CHUNK
    count = tl.cdiv(piece.sequence_end - piece.sequence_start, plan.CHUNK)
    start = piece.sequence_start + number * plan.CHUNK
    return Chunk(
        piece.exists & (number < count), tl.program_id(0).to(tl.int64), number, count, piece.batch, head,
        piece.sequence * H + head, start, piece.sequence_end - start,
    )


@triton.jit
def rows_of(chunk: tl.tuple, plan: tl.tuple) -> tl.tuple:
    return chunk.start, tl.arange(0, plan.CHUNK), chunk.tokens


@triton.jit
def load_chunk(x: tl.tuple, chunk: tl.tuple, WIDTH: tl.constexpr, TILE: tl.constexpr, plan: tl.tuple) -> tl.tensor:
    """A chunk of an input's `View`."""
    return load_rows(head_of(x, chunk.batch, chunk.head), rows_of(chunk, plan), tl.arange(0, TILE), WIDTH)


@triton.jit
def tile(buffer: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to some rows of a buffer."""
    return buffer + first_row * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def chunk_tile(buffer: tl.tensor, chunk: tl.tuple, WIDTH: tl.constexpr, plan: tl.tuple) -> tl.tensor:
    return tile(buffer, chunk.index * plan.CHUNK, plan.CHUNK, WIDTH)


@triton.jit
def chunk_row(buffer: tl.tensor, chunk: tl.tuple, plan: tl.tuple) -> tl.tensor:
    return buffer + chunk.index * plan.CHUNK + tl.arange(0, plan.CHUNK)


@triton.jit
def matrix(buffer: tl.tensor, index: tl.tensor, plan: tl.tuple) -> tl.tensor:
    return tile(buffer, index * plan.BK, plan.BK, plan.BK)


@triton.jit
def matrix_slice(
    buffer: tl.tensor, index: tl.tensor, first: tl.tensor, TRANSPOSED: tl.constexpr, plan: tl.tuple
) -> tl.tensor:
    """Pointers to some rows of a matrix, or of its transpose. Two whole ones in float32 overfill shared memory."""
    some, every = first + tl.arange(0, plan.SLICE)[:, None], tl.arange(0, plan.BK)[None, :]
    return buffer + index * (plan.BK * plan.BK) + (every * plan.BK + some if TRANSPOSED else some * plan.BK + every)


@triton.jit
def node(chunk: tl.tuple, first: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Where the block of `size` chunks from number `first` on is stored: the tree's nodes lie in order, left to right.

    A block whose right half is past the end of the sequence is its left half.
    """
    while (size > 1) & (first + size // 2 >= chunk.count):
        size //= 2
    return 2 * (chunk.index - chunk.number + first) + size - 1


@triton.jit
def outside(chunk: tl.tuple, size: tl.tensor) -> tl.tuple:
    """Whether the sequence has chunks before the chunk's block of `size`, and whether it has some after.

    Without the first, its carried queries have no gradient; without the second, its keys; without both, its `P`.
    """
    return chunk.number >= size, (chunk.number | (size - 1)) + 1 < chunk.count


@triton.jit
def dot(x: tl.tensor, y: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """`total + x @ y`, with `x` rounded to the dtype of `y`."""
    return tl.dot(x.to(y.dtype), y, total, input_precision="tf32x3")


@triton.jit
def fine_dot(x: tl.tensor, y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x @ y` with the digits of float32. A float32 tile goes through float16 tensor cores as two summands."""
    x_high, y_high = x.to(DTYPE), y.to(DTYPE)
    total = tl.zeros((x.shape[0], y.shape[1]), tl.float32)
    if x.dtype != DTYPE:
        total = dot(x - x_high.to(tl.float32), y_high, total)
    if y.dtype != DTYPE:
        total = dot(x_high, (y - y_high.to(tl.float32)).to(DTYPE), total)
    return dot(x_high, y_high, total)
