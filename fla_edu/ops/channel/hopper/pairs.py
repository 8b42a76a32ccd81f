"""Steps 1 and 2, as the forward's scanner does them: the pairs, level by level, and the decayed copies of `q` and `k`.

A level's factors go into tiles in shared memory, from which the tensor cores take both sides of the pairs.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import (
    SQUARE,
    WIDE,
)
from fla_edu.ops.channel.hopper.spans import TOP, between, minus, span, taken, tokens
from fla_edu.ops.channel.levels import REACH
from fla_edu.ops.channel.tables import FROM_START, TO_END
from fla_edu.ops.engine.hopper.machine import CHUNK, finish, finish_with, publish, start, transposed, wide
from fla_edu.runtime.gluon import Shared, barrier, gl, jit

SPAN = gl.constexpr(gl.DotOperandLayout(0, WIDE.value, 2))


class Decayed(NamedTuple):
    """The scanner's own tiles. They hold each level's factors in turn, and then those of `Prepared`."""

    readers: Shared
    guessers: Shared
    writers: Shared
    both: Shared  # the last two, as one tile


@jit
def sums(which: tl.tensor, g: Shared) -> tl.tensor:
    left = span(which, SPAN)
    return finish_with(start(left, g, WIDE), left)


@jit
def weighed(x: Shared, factor: tl.tensor) -> tl.tensor:
    return (wide(x.load(WIDE)) * factor).to(x.dtype)


@jit
def pairs(
    q: Shared, k: Shared, g: Shared, betas: Shared, decayed: Decayed, scale: tl.tensor, READS: gl.constexpr,
    ERASES: gl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores if it `READS` and `-A` if it `ERASES`, in 16 bits; and the finest level that they needed."""
    scores = gl.full([CHUNK, CHUNK], 0.0, gl.bfloat16, SQUARE)
    minus_A = gl.full([CHUNK, CHUNK], 0.0, gl.float16, SQUARE)
    if READS:
        own = start(q, transposed(k), SQUARE)
    level, d = tl.cast(TOP, gl.int32), sums(TOP, g)
    if READS:  # each query's own key has not decayed
        scores = between((scale * finish(own)).to(gl.bfloat16), tokens(SQUARE), tokens(SQUARE) + 1, SQUARE)
    if ERASES:
        minus_beta = minus(betas.load(gl.SliceLayout(1, SQUARE)))[:, None]

    # On a coarse level a token is only the later of its pairs, or only the earlier. So it needs only one factor.
    while (gl.max(gl.abs(d)) > REACH) & (level > 0):
        factor = gl.exp2(minus(gl.abs(d)))
        barrier()
        decayed.writers.store(weighed(k, factor))
        if READS:
            decayed.readers.store(weighed(q, factor))
        publish()
        if READS:
            qk = start(decayed.readers, transposed(decayed.writers), SQUARE)
        if ERASES:
            kk = start(decayed.writers, transposed(decayed.writers), SQUARE)
        d = sums(level - 1, g)
        if READS:
            scores += taken((scale * finish(qk)).to(gl.bfloat16), level, False, SQUARE)
        if ERASES:
            minus_A += taken((minus_beta * finish(kk)).to(gl.float16), level, False, SQUARE)
        level -= 1

    later, earlier = gl.exp2(gl.minimum(d, REACH)), gl.exp2(gl.minimum(minus(d), REACH))  # as `levels.factors`
    barrier()
    decayed.writers.store(weighed(k, earlier))
    if READS:
        decayed.readers.store(weighed(q, later))
    if ERASES:
        decayed.guessers.store(weighed(k, later))
    publish()
    if READS:
        qk = start(decayed.readers, transposed(decayed.writers), SQUARE)
    if ERASES:
        kk = start(decayed.guessers, transposed(decayed.writers), SQUARE)
        minus_A += taken((minus_beta * finish(kk)).to(gl.float16), level, True, SQUARE)
    if READS:
        scores += taken((scale * finish(qk)).to(gl.bfloat16), level, True, SQUARE)
    return scores, minus_A, level


@jit
def decay(
    q: Shared, k: Shared, g: Shared, decayed: Decayed, scale: tl.tensor, READS: gl.constexpr, ERASES: gl.constexpr
) -> None:
    """Fill `decayed` for the scan. All warps must have finished the products of `pairs`."""
    if READS or ERASES:
        from_start = gl.exp2(sums(FROM_START, g))
    if READS:
        decayed.readers.store(weighed(q, scale * from_start))
    if ERASES:
        decayed.guessers.store(weighed(k, minus(from_start)))
    decayed.writers.store(weighed(k, gl.exp2(sums(TO_END, g))))
    publish()
