"""What Triton decides for a kernel, and Gluon leaves to it: layouts, when a product is ready, and who waits for whom.

A *team* is the warps that share a job. Teams meet only at *signals*, which are `mbarrier`s in shared memory.
"""

from typing import Any

import triton.language as tl

from fla_edu.runtime.gluon import Product, Shared, Tile, barrier, constexpr_function, gl, hopper, jit, mbarrier

CHUNK = gl.constexpr(64)  # the rows of one product
TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))  # every warp has the whole chunk, and needs no other
HALF_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1]))  # two threads go through a row


@constexpr_function
def in_rows(height: int, width: int) -> Any:
    """The layout of a product's result in which each warp has 16 whole rows."""
    return gl.NVMMADistributedLayout([3, 0], [height // 16, 1], [16, width, 16])


@constexpr_function
def in_columns(warps: int, width: int) -> Any:
    """For a result with only 64 rows: each group of four warps has some of its columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, width * 4 // warps, 16])


@jit
def places(LAYOUT: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A square's rows and columns, both less the part of the column that differs between threads.

    They compare as the rows and columns do, and the second takes no registers: the compiler knows it.
    """
    i = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT))[:, None]
    j = gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :]
    return i - (j & 6), j & ~6


@jit
def tiles(STAGES: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, DTYPE: gl.constexpr) -> Shared:
    """Room in shared memory, swizzled as the tensor cores read it."""
    return gl.allocate_shared_memory(DTYPE, [STAGES, HEIGHT, WIDTH], gl.NVMMASharedLayout(128, 16))


@constexpr_function
def in_lines(size: int) -> Any:
    """A square in shared memory as `[size / 8, size, 8]`, which the tensor cores read without a swizzle."""
    steps = [1 << bit for bit in range(size.bit_length() - 1)]
    columns, rows = [[0, step] for step in steps], [[step, 0] for step in steps]
    return gl.SharedLinearLayout(columns[:3] + rows + columns[3:], alignment=1024)


@jit
def vectors(COUNT: gl.constexpr, LENGTH: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(gl.float32, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def signals(STAGES: gl.constexpr) -> Shared:
    found = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(found.index(stage), count=1)
    return found


@jit
def stage_of(ring: Shared, n: tl.tensor) -> Shared:
    """The place of the `n`th chunk in a ring of tiles or signals."""
    return ring.index(n % ring.shape[0])


@jit
def note(ring: Shared, n: tl.tensor, number: tl.tensor) -> None:
    """Leave a number for another team, in a ring of vectors of one."""
    stage_of(ring, n).store(gl.full([1], 0.0, gl.float32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) + number)


@jit
def noted(ring: Shared, n: tl.tensor) -> tl.tensor:
    return gl.sum(stage_of(ring, n).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@jit
def send(signal: Shared, n: tl.tensor) -> None:
    """One thread gives the signal for chunk `n`, once the whole team has come this far."""
    barrier()
    mbarrier.arrive(stage_of(signal, n))


@jit
def wait_for(signal: Shared, n: tl.tensor) -> None:
    """A signal holds one bit, which flips each time that it is sent. So no sender may get a whole lap ahead."""
    mbarrier.wait(stage_of(signal, n), n // signal.shape[0] & 1)


@jit
def publish() -> None:
    """Let the tensor cores, which read shared memory by a path of their own, see what this team has stored."""
    hopper.fence_async_shared()
    barrier()


@jit
def transposed(tile: Shared) -> Shared:
    return tile.permute((1, 0))


@jit
def operand(x: tl.tensor, DTYPE: gl.constexpr, RESULT: gl.constexpr) -> tl.tensor:
    """A result, rounded, as the left operand of a product with the layout `RESULT`. No entry leaves its thread."""
    return gl.convert_layout(x.to(DTYPE), gl.DotOperandLayout(0, RESULT, 2))


@jit
def wide(x: tl.tensor) -> tl.tensor:
    """A 16-bit tile in float32. For a pair of bfloat16 this takes two instructions, and `x.to` three."""
    if x.dtype == gl.bfloat16:
        return gl.inline_asm_elementwise(
            "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }", "=r,=r,r", [x],
            gl.float32, is_pure=True, pack=2,
        )
    else:
        return x.to(gl.float32)


@jit
def prefetch(pointers: tl.tensor) -> None:
    """Ask the L2 cache for the lines at some addresses. Nothing waits for them, and a wrong address does no harm."""
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], gl.int32, is_pure=False, pack=1)


@jit
def start(a: Tile, b: Shared, LAYOUT: gl.constexpr) -> Product:
    """Begin `a @ b`. Until it is finished, its result must not be read, nor its operands changed."""
    unused = gl.full([a.shape[0], b.shape[1]], 0.0, gl.float32, LAYOUT)
    return hopper.warpgroup_mma(a, b, unused, use_acc=False, is_async=True)


@jit
def start_adding(a: Tile, b: Shared, total: Tile) -> Product:
    """Begin `total + a @ b`. `total` may itself be under way."""
    return hopper.warpgroup_mma(a, b, total, is_async=True)


@jit
def finish(product: Product, LATER: gl.constexpr = 0) -> tl.tensor:
    """Wait for a product. They finish in order, and so many `LATER` ones may go on."""
    return hopper.warpgroup_mma_wait(LATER, deps=[product])


@jit
def finish_with(product: Product, left: tl.tensor, LATER: gl.constexpr = 0) -> tl.tensor:
    """The same where the `left` operand is in registers, which must not be given to anything else until then."""
    return hopper.warpgroup_mma_wait(LATER, deps=[product, left])[0]
