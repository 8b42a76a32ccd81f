"""Functions that change no result. Each steers Triton's prefetching, which has no option for it."""

import triton
import triton.language as tl


@triton.jit
def spare_a_buffer(x: tl.tensor) -> None:
    """Does nothing to `x`, and saves a tile of shared memory.

    On Hopper, Triton gives a tile that only the tensor cores read one more buffer than its prefetching fills. An empty
    instruction counts as another reader. Then two programs fit on a multiprocessor, each with a chunk in flight.
    """
    if x.dtype != tl.float32:
        tl.inline_asm_elementwise("", "=r,r", [x], x.dtype, is_pure=False, pack=2)


@triton.jit
def finish_products(total: tl.tensor) -> None:
    """Does nothing to the float32 `total`, and makes a loop's turn wait for the products up to that one.

    On Hopper, Triton leaves a sum's product in flight until the next turn. If one of its tiles has another reader too,
    that tile has no spare buffer, and the prefetching overwrites it meanwhile. `tests/rings.py` looks for that.
    """
    tl.inline_asm_elementwise("", "=r,r", [total], tl.float32, is_pure=False, pack=1)


@triton.jit
def plus(v: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`v + x`, computed as `v @ I + x`.

    Triton prefetches into shared memory only what the tensor cores read. It would prefetch `v` into registers, and a
    forward scan would take a tenth to a fifth longer.
    """
    if v.dtype == tl.bfloat16:
        t = tl.arange(0, v.shape[1])
        return tl.dot(v, tl.where(t[:, None] == t[None, :], 1.0, 0.0).to(v.dtype), x)
    else:
        return v + x
