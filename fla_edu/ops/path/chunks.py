"""Which chunk a program owns, and where chunks and blocks lie in the buffers.

Chunks are counted from the start of their sequence, so only its last can be short. They lie in the slots of
`common/pieces.py`, head after head, and `index` counts both. A buffer holds a whole tile for each index: zeros fill the
rows and columns that the inputs lack, and the loops over buffers need no masks.

What depends only on `k`, `w` and `beta` is stored once for each head of `k`, and `shared` is the index there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fla_edu.ops.common.pieces import locate
from fla_edu.ops.common.tiles import Rows, View, head_of, load_rows, peel, store_rows
from fla_edu.ops.path.call import PathPlan


class PathChunk(NamedTuple):
    exists: tl.tensor  # some slots hold no chunk
    index: tl.tensor  # its place in the buffers
    shared: tl.tensor  # and in those that have the heads of `k`
    slots: tl.tensor  # from a head's index to the next head's
    indices: tl.tensor  # of all heads
    number: tl.tensor  # its place in its sequence
    chunks: tl.tensor  # how many that sequence has
    batch: tl.tensor
    head: tl.tensor  # of `q`
    stream: tl.tensor  # counts sequences and heads
    start: tl.tensor  # its first token
    tokens: tl.tensor  # from there to the end of the sequence


@triton.jit
def own_chunk(
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor, plan: PathPlan,
    LAST_FIRST: tl.constexpr = False,
) -> PathChunk:
    """The first chunk of the program's `ROWS` tokens, in the first of its `HEADS`.

    Every grid is (head, tokens). Neighbouring programs then meet the same tiles, and find them in the L2 cache. Where
    later tokens have more work they go `LAST_FIRST`, so that the launch ends with short programs.
    """
    program = tl.num_programs(0) - 1 - tl.program_id(0) if LAST_FIRST else tl.program_id(0)
    return chunk_at(program, tl.num_programs(0), cu_seqlens, T, N, segments, H, plan)


@triton.jit
def chunk_at(
    program: tl.tensor, programs: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    H: tl.tensor, plan: PathPlan,
) -> PathChunk:
    SPAN: tl.constexpr = plan.ROWS // plan.CHUNK
    place, owner = peel(program, programs // (H // plan.HEADS))
    piece = locate(place, cu_seqlens, T, N, tl.cdiv(segments, SPAN), plan.ROWS)
    number = (piece.start // plan.ROWS - piece.sequence_start // plan.ROWS) * SPAN
    chunks = tl.cdiv(piece.sequence_end - piece.sequence_start, plan.CHUNK)
    head, start = owner * plan.HEADS, piece.sequence_start + number * plan.CHUNK
    if cu_seqlens is None:
        slot, slots = piece.sequence * segments + number, N.to(tl.int64) * segments
    else:
        slot, slots = piece.sequence + piece.sequence_start // plan.CHUNK + number, N.to(tl.int64) + segments - 1
    return PathChunk(
        exists=piece.exists & (number < chunks),
        index=head * slots + slot,
        shared=head // plan.GROUP * slots + slot,
        slots=slots,
        indices=slots * H,
        number=number,
        chunks=chunks,
        batch=piece.batch,
        head=head,
        stream=piece.sequence * H + head,
        start=start,
        tokens=piece.sequence_end - start,
    )


@triton.jit
def in_head(chunk: PathChunk, member: tl.tensor) -> PathChunk:
    """The same tokens, in a later head of the same group."""
    return PathChunk(
        exists=chunk.exists, index=chunk.index + member * chunk.slots, shared=chunk.shared, slots=chunk.slots,
        indices=chunk.indices, number=chunk.number, chunks=chunk.chunks, batch=chunk.batch, head=chunk.head + member,
        stream=chunk.stream + member, start=chunk.start, tokens=chunk.tokens,
    )


@triton.jit
def rows_of(chunk: PathChunk, plan: PathPlan) -> Rows:
    return Rows(start=chunk.start, t=tl.arange(0, plan.CHUNK), size=chunk.tokens)


@triton.jit
def load_chunk(x: View, chunk: PathChunk, WIDTH: tl.constexpr, TILE: tl.constexpr, plan: PathPlan) -> tl.tensor:
    """A chunk of an input that is `WIDTH` wide, as `[CHUNK, TILE]`."""
    return load_rows(head_of(x, chunk.batch, chunk.head), rows_of(chunk, plan), tl.arange(0, TILE), WIDTH)


@triton.jit
def store_chunk(x: View, chunk: PathChunk, WIDTH: tl.constexpr, result: tl.tensor, plan: PathPlan) -> None:
    columns = tl.arange(0, result.shape[1])
    store_rows(head_of(x, chunk.batch, chunk.head), rows_of(chunk, plan), columns, WIDTH, result)


@triton.jit
def tile(buffer: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Pointers to some rows of a buffer."""
    return buffer + first_row * WIDTH + (tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])


@triton.jit
def chunk_tile(buffer: tl.tensor, chunk: PathChunk, WIDTH: tl.constexpr, plan: PathPlan) -> tl.tensor:
    """Pointers to a chunk's `[CHUNK, WIDTH]` tile."""
    return tile(buffer, chunk.index * plan.CHUNK, plan.CHUNK, WIDTH)


@triton.jit
def shared_tile(buffer: tl.tensor, chunk: PathChunk, WIDTH: tl.constexpr, plan: PathPlan) -> tl.tensor:
    """The same in a buffer that has the heads of `k`."""
    return tile(buffer, chunk.shared * plan.CHUNK, plan.CHUNK, WIDTH)


@triton.jit
def chunk_row(buffer: tl.tensor, chunk: PathChunk, plan: PathPlan) -> tl.tensor:
    """Pointers to a number for each of a chunk's tokens."""
    return buffer + chunk.index * plan.CHUNK + tl.arange(0, plan.CHUNK)


@triton.jit
def matrix(buffer: tl.tensor, index: tl.tensor, plan: PathPlan) -> tl.tensor:
    """Pointers to a `[BK, BK]` matrix."""
    return tile(buffer, index * plan.BK, plan.BK, plan.BK)


@triton.jit
def matrix_slice(
    buffer: tl.tensor, index: tl.tensor, first: tl.tensor, TRANSPOSED: tl.constexpr, plan: PathPlan
) -> tl.tensor:
    """Pointers to some rows of a matrix, or of its transpose. Two whole ones in float32 overfill shared memory."""
    some, every = first + tl.arange(0, plan.SLICE)[:, None], tl.arange(0, plan.BK)[None, :]
    return buffer + index * (plan.BK * plan.BK) + (every * plan.BK + some if TRANSPOSED else some * plan.BK + every)


class Node(NamedTuple):
    """A block's places in the buffers."""

    product: tl.tensor
    total: tl.tensor  # the gates have the heads of `q`


@triton.jit
def node(chunk: PathChunk, first: tl.tensor, size: tl.tensor) -> Node:
    """Where the block of `size` chunks from number `first` on is stored. The nodes lie in order, left to right:

        size 4            3
        size 2        1       5
        size 1      0   2   4   6

    A block whose right half is past the end of the sequence is its left half.
    """
    while (size > 1) & (first + size // 2 >= chunk.chunks):
        size //= 2
    distance = 2 * (first - chunk.number) + size - 1
    return Node(product=2 * chunk.shared + distance, total=2 * chunk.index + distance)


@triton.jit
def outside(chunk: PathChunk, size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether tokens come before the chunk's block of `size`, and whether some come after it.

    Without the first, its carried queries have no gradient, and without the second, its keys. Its `P` needs both.
    """
    return chunk.number >= size, (chunk.number | (size - 1)) + 1 < chunk.chunks
