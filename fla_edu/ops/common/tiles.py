"""Triton helpers that move tiles between memory and registers."""

import triton
import triton.language as tl


@triton.jit
def peel(index: tl.tensor, count: tl.tensor) -> tl.tuple:
    """One coordinate of a flat program id, and what is left of the id."""
    return index % count, index // count


@triton.jit
def head_of(x: tl.tuple, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """One head of a `View`, as a matrix with a row per token: its first address and its row stride."""
    offset = batch.to(tl.int64) * x.batch + (head // x.group).to(tl.int64) * x.head
    return x.data + offset // x.per, tl.cast(x.time, tl.int64)


@triton.jit
def addresses(x: tl.tuple, rows: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Pointers to a tile of a `head_of`, and their mask. `rows` is (first row, `arange`, how many of them exist)."""
    first, stride = x
    start, t, count = rows
    inside = (t < count)[:, None] & (columns < WIDTH)[None, :]
    return first + (start + t)[:, None] * stride + columns[None, :], inside


@triton.jit
def load_rows(x: tl.tuple, rows: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`x[rows, columns]`, with zeros where the tile overhangs."""
    pointers, inside = addresses(x, rows, columns, WIDTH)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def fetch_row(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, t: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """One token of a `View`, in its own dtype.

    Where a row is widened, Triton also moves it to the layout of its use, behind a barrier that later loads wait for.
    Rows that are all fetched before any is widened wait for memory only once.
    """
    first, stride = head_of(x, batch, head)
    return tl.load(first + t * stride + columns, inside, other=0.0)


@triton.jit
def load_row(
    x: tl.tuple, batch: tl.tensor, head: tl.tensor, t: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """One token of a `View`, in float32."""
    return fetch_row(x, batch, head, t, columns, inside).to(tl.float32)


@triton.jit
def store_rows(x: tl.tuple, rows: tl.tuple, columns: tl.tensor, WIDTH: tl.constexpr, tile: tl.tensor) -> None:
    """`x[rows, columns] = tile`, rounded to the dtype of `x`."""
    pointers, inside = addresses(x, rows, columns, WIDTH)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), inside)


@triton.jit
def state_tile(
    keys: tl.tensor, values: tl.tensor, K: tl.constexpr, V: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tuple:
    """Offsets and mask of a tile of a `[K, V]` state, which lies in memory as `[V, K]` if `TRANSPOSED`."""
    if TRANSPOSED:
        offsets = keys[:, None] + values[None, :] * K
    else:
        offsets = keys[:, None] * V + values[None, :]
    return offsets, (keys < K)[:, None] & (values < V)[None, :]


@triton.jit
def float16_unit(largest: tl.tensor) -> tl.tensor:
    """A power of two that, divided out, leaves `largest` between 16,384 and 32,768. float16 ends at 65,504."""
    return (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 16384)


@triton.jit
def attend(scores: tl.tensor, v: tl.tensor, o: tl.tensor, PRECISION: tl.constexpr, TWICE: tl.constexpr) -> tl.tensor:
    """`o + scores @ v`, for float32 scores, which as products of two inputs may be out of their range.

    `TWICE` is as in `read_state`, for bfloat16.
    """
    if TWICE:
        o = tl.dot((scores - scores.to(v.dtype).to(tl.float32)).to(v.dtype), v, o)
    if v.dtype == tl.float16:
        unit = float16_unit(tl.maximum(tl.max(tl.abs(scores), 1), 1e-3))[:, None]
        return unit * tl.dot((scores * (1 / unit)).to(v.dtype), v, o * (1 / unit))
    else:
        return tl.dot(scores.to(v.dtype), v, o, input_precision=PRECISION)


@triton.jit
def read_state(x: tl.tensor, state: tl.tensor, PRECISION: tl.constexpr, TWICE: tl.constexpr) -> tl.tensor:
    """`x @ state`, for an input tile `x` and a float32 state. The tensor cores want the state in the dtype of `x`.

    With `TWICE`, what that rounding lost goes through a second product, which doubles the digits.
    """
    if x.dtype == tl.float16:
        unit = float16_unit(tl.maximum(tl.max(tl.abs(state)), 1e-30))
        state *= 1 / unit
    rounded = state.to(x.dtype)
    product = tl.dot(x, rounded, input_precision=PRECISION)
    if TWICE and x.dtype != tl.float32:
        product = tl.dot(x, (state - rounded.to(tl.float32)).to(x.dtype), product)
    if x.dtype == tl.float16:
        product *= unit
    return product


@triton.jit
def spare_a_buffer(x: tl.tensor) -> None:
    """Does nothing to `x`, and saves a tile of shared memory.

    On Hopper, Triton gives a tile that only the tensor cores read one more buffer than its prefetching fills. An empty
    instruction counts as another reader. Then two programs fit on a multiprocessor, each with a chunk in flight.
    """
    if x.dtype != tl.float32:
        tl.inline_asm_elementwise("", "=r,r", [x], x.dtype, is_pure=False, pack=2)


@triton.jit
def weigh(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """Each row of `x` times its weight, rounded back to the dtype of `x` for the tensor cores."""
    return (x.to(tl.float32) * weights[:, None]).to(x.dtype)
