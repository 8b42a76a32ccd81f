"""One chunk of the inputs, as the leaves' kernels read it: in their units, and mostly into shared memory."""

import triton.language as tl

from fla_edu.ops.common.tiles import Rows, View, head_of, load_tokens
from fla_edu.ops.engine.hopper.copies import HALVES, whole_rows
from fla_edu.ops.engine.hopper.inverse import SQUARE
from fla_edu.ops.engine.hopper.machine import CHUNK, TOKENS, prefetch, tiles
from fla_edu.ops.engine.hopper.ranges import over
from fla_edu.ops.path.call import PathPlan
from fla_edu.ops.path.chunks import PathChunk
from fla_edu.ops.path.hopper.rows import Part, addresses
from fla_edu.ops.path.leaves import in_base_2
from fla_edu.ops.path.units import Factors, balanced
from fla_edu.runtime.gluon import Shared, gl, jit


@jit
def load_input(x: View, chunk: PathChunk, plan: PathPlan) -> tl.tensor:
    """A chunk of `q`, `k` or `w`."""
    head, tokens = head_of(x, chunk.batch, chunk.head), Part(start=0, end=chunk.tokens)
    first = head.first + chunk.start * head.stride
    pointers, inside = addresses(first, head.stride, tokens, plan.K, plan.BK, whole_rows(plan.BK), plan)
    return gl.load(pointers, inside, other=0.0)


@jit
def expect(x: View, chunk: PathChunk, WIDTH: gl.constexpr) -> None:
    """Have a chunk brought to the L2 cache, long before there is room for it."""
    head = head_of(x, chunk.batch, chunk.head)
    t = gl.minimum(gl.arange(0, CHUNK, gl.SliceLayout(1, HALVES)), chunk.tokens - 1)[:, None]
    halves = gl.arange(0, 2, gl.SliceLayout(0, HALVES))[None, :] * (WIDTH // 2)
    prefetch(head.first + (chunk.start + t) * head.stride + halves)


@jit
def new_tile(WIDTH: gl.constexpr) -> Shared:
    return tiles(1, CHUNK, WIDTH, gl.float16).index(0)


@jit
def in_unit(x: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return (x.to(gl.float32) * over(unit)).to(gl.float16)


@jit
def load_factors(
    w_in: View, betas: View, kept: Shared, chunk: PathChunk, plan: PathPlan
) -> tuple[tl.tensor, tl.tensor]:
    """`w` and `beta * w`, in their units. Two vectors are `kept` for `factors_in`; all four would not fit."""
    t = gl.arange(0, CHUNK, gl.SliceLayout(1, whole_rows(plan.BK)))
    beta = load_tokens(betas, chunk.batch, chunk.head, Rows(start=chunk.start, t=t, size=chunk.tokens))
    w = load_input(w_in, chunk, plan).to(gl.float32)
    largest = gl.max(gl.abs(w), 1)
    kept.index(0).store(largest)
    kept.index(1).store(beta)
    factors = balanced(largest, beta, gl.float16)
    w *= over(factors.unit)[:, None]
    return w, factors.beta[:, None] * w


@jit
def factors_in(kept: Shared, LAYOUT: gl.constexpr) -> Factors:
    return balanced(kept.index(0).load(LAYOUT), kept.index(1).load(LAYOUT), gl.float16)


@jit
def load_gates(g: View, chunk: PathChunk, scale: tl.tensor) -> tl.tensor:
    if g is None:
        return gl.full([CHUNK], 0.0, gl.float32, TOKENS)
    else:
        rows = Rows(start=chunk.start, t=gl.arange(0, CHUNK, TOKENS), size=chunk.tokens)
        return in_base_2(load_tokens(g, chunk.batch, chunk.head, rows), scale)


@jit
def sum_gates(gates: tl.tensor, parts: Shared) -> tl.tensor:
    """Their running sum in float64. It is also left in `parts`, as two float32 parts that subtract without loss."""
    G = tl.cumsum(gates.to(gl.float64), 0)
    high = G.to(gl.float32)
    parts.index(0).store(high)
    parts.index(1).store((G - high.to(gl.float64)).to(gl.float32))
    return G


@jit
def differences(x: Shared) -> tl.tensor:
    return x.load(gl.SliceLayout(1, SQUARE))[:, None] - x.load(gl.SliceLayout(0, SQUARE))[None, :]


@jit
def between(parts: Shared) -> tl.tensor:
    """The gates between each key and each query."""
    return differences(parts.index(0)) + differences(parts.index(1))
