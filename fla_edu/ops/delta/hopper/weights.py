"""Step 1: each token's weights. The mover works them out, and leaves them in shared memory for the other teams."""


import triton.language as tl

from fla_edu.ops.common import gates
from fla_edu.ops.common.l2norm import EPSILON, squares
from fla_edu.ops.engine.hopper.machine import CHUNK, HALF_ROWS, TOKENS, vectors, wide
from fla_edu.runtime.gluon import Shared, gl, jit

G = gl.constexpr(0)  # the running sum of the gates, in base 2
G_OF_KEY = gl.constexpr(1)  # `G - log2(k_norm)`, which takes that factor into the exponent
BETA = gl.constexpr(2)
Q_NORM = gl.constexpr(3)  # one over the length of the query, or 1 if it is not to be normalised
K_NORM = gl.constexpr(4)
GUESSING = gl.constexpr(5)  # the weight with which a key reads the entering state
READING = gl.constexpr(6)  # that of the query
WRITING = gl.constexpr(7)  # that of a write into the leaving state
MAXIMA = gl.constexpr(8)  # the solver's: its largest score, for `ranges.py`
KINDS = gl.constexpr(9)


@jit
def new_weights(STAGES: gl.constexpr) -> Shared:
    return vectors(STAGES * KINDS, CHUNK)


@jit
def vector(weights: Shared, n: tl.tensor, KIND: gl.constexpr) -> Shared:
    return weights.index(n % (weights.shape[0] // KINDS) * KINDS + KIND)


@jit
def by_row(weights: Shared, n: tl.tensor, KIND: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tensor:
    """For a tile whose rows are the tokens of chunk `n`."""
    return vector(weights, n, KIND).load(gl.SliceLayout(1, LAYOUT))[:, None]


@jit
def by_column(weights: Shared, n: tl.tensor, KIND: gl.constexpr, LAYOUT: gl.constexpr) -> tl.tensor:
    """For a transposed tile."""
    return vector(weights, n, KIND).load(gl.SliceLayout(0, LAYOUT))[None, :]


@jit
def across(weights: Shared, n: tl.tensor) -> tl.tensor:
    """The decay over the whole chunk."""
    every_thread: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.exp2(gl.sum(vector(weights, n, G).slice(CHUNK - 1, 1).load(every_thread), 0))


@jit
def decays(weights: Shared, n: tl.tensor, LAYOUT: gl.constexpr) -> tl.tensor:
    """`exp(G[i] - G[j]) * k_norm[j]` at `[i, j]`. Above the diagonal it may be infinite: select there, not multiply."""
    return gl.exp2(by_row(weights, n, G, LAYOUT) - by_column(weights, n, G_OF_KEY, LAYOUT))


@jit
def inverse_lengths(tile: Shared) -> tl.tensor:
    total = gl.full([CHUNK], EPSILON, gl.float32, gl.SliceLayout(1, HALF_ROWS))
    WIDTH: gl.constexpr = tile.shape[1]
    for first in gl.static_range(0, WIDTH, 64):
        total += squares(wide(tile.slice(first, 64, dim=1).load(HALF_ROWS)))
    return gl.convert_layout(gl.rsqrt(total), TOKENS)


@jit
def weigh(
    weights: Shared, n: tl.tensor, g: tl.tensor, beta: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor, scale: tl.tensor
) -> None:
    g = gates.in_base_two(g, "tf32")
    summed, last = tl.cumsum(g, 0), gl.sum(g, 0)
    from_start, to_end = gates.weights(summed, last, 1.0, False)
    vector(weights, n, G).store(summed)
    vector(weights, n, G_OF_KEY).store(summed - gl.log2(k_norm))
    vector(weights, n, BETA).store(beta)
    vector(weights, n, Q_NORM).store(q_norm)
    vector(weights, n, K_NORM).store(k_norm)
    vector(weights, n, GUESSING).store(from_start * k_norm)
    vector(weights, n, READING).store(scale * from_start * q_norm)
    vector(weights, n, WRITING).store(to_end * k_norm)
