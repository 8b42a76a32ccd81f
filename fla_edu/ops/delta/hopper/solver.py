"""The solver: the scores and the inverse of each chunk. They need no state, so it works a chunk ahead of the scanner.

It has one long chain of small products, and so is what the forward waits for.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.delta.hopper.weights import BETA, K_NORM, MAXIMA, Q_NORM, by_row, decays, vector
from fla_edu.ops.engine.hopper.inverse import SQUARE, complete_inverse, in_the_diagonal_blocks, invert_blocks
from fla_edu.ops.engine.hopper.machine import finish, operand, places, send, stage_of, start, transposed, wait_for
from fla_edu.ops.engine.hopper.ranges import store_in_range
from fla_edu.runtime.gluon import Shared, gl, hopper, jit


class Keys(NamedTuple):
    """The part of shared memory that the forward and the backward have in common. Each member is a ring."""

    q: Shared
    k: Shared
    weights: Shared
    loaded: Shared  # the mover's signal that these three are there
    inverses: Shared
    scores: Shared
    solved: Shared  # the solver's, for these two


@jit
def solver(keys: Keys, used: Shared, chunks: tl.tensor, scale: tl.tensor, SCORES: gl.constexpr) -> None:
    """`used` is the scanner's signal that it has no more need of a chunk's inverse."""
    for n in tl.range(chunks, disable_licm=True):  # hoisted masks would spill
        wait_for(keys.loaded, n)
        q, k = stage_of(keys.q, n), stage_of(keys.k, n)

        # 2, 4. The products of the keys with each other, and with the queries.
        pairs = start(q if SCORES else k, transposed(k), SQUARE)
        i, j = places(SQUARE)
        mask = gl.where(i >= j, decays(keys.weights, n, SQUARE), 0.0)
        if SCORES:
            scores = finish(pairs) * mask * (scale * by_row(keys.weights, n, Q_NORM, SQUARE))
            store_in_range(stage_of(keys.scores, n), scores, vector(keys.weights, n, MAXIMA))
            pairs = start(k, transposed(k), SQUARE)
        factor = -by_row(keys.weights, n, BETA, SQUARE) * by_row(keys.weights, n, K_NORM, SQUARE)
        kk, inside = finish(pairs) * mask, in_the_diagonal_blocks()

        # 2. The inverse. `-A` is `factor * kk`, below the diagonal.
        below = operand(gl.where(inside, 0.0, factor) * kk, gl.float16, SQUARE)
        D = invert_blocks(gl.where(inside, factor, 0.0) * kk).to(gl.float16) * inside.to(gl.float16)
        if n >= keys.inverses.shape[0]:
            wait_for(used, n - keys.inverses.shape[0])
        complete_inverse(D, below, stage_of(keys.inverses, n))
        hopper.fence_async_shared()
        send(keys.solved, n)
