"""Steps 1 and 2, as the forward's scanner does them: the pairs, level by level, and the decayed copies of `q` and `k`.

A level's factors go into tiles in shared memory, from which the tensor cores take both sides of the pairs.
"""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.channel.hopper.shapes import SQUARE, WIDE
from fla_edu.ops.channel.hopper.spans import TOP, between, minus, span, taken, tokens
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
def of_minus_A(kk: tl.tensor, betas: Shared, k_unit: tl.tensor) -> tl.tensor:
    return (minus(k_unit * k_unit * betas.load(gl.SliceLayout(1, SQUARE)))[:, None] * kk).to(gl.float16)


@jit
def in_16_bits(x: tl.tensor, DTYPE: gl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded, and what that took from it."""
    rounded = x.to(DTYPE)
    return rounded, (x - wide(rounded)).to(DTYPE)


@jit
def pairs(
    q: Shared, k: Shared, g: Shared, betas: Shared, k_unit: tl.tensor, shorter: tl.tensor, finest: tl.tensor,
    decayed: Decayed, READS: gl.constexpr, ERASES: gl.constexpr, REST: gl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """`shorter` times the unscaled scores if it `READS`, the `REST` that rounding takes from them, and `-A` if it
    `ERASES`, all in 16 bits; and the gates' sums from the chunk's start.

    A factor that overflows meets only pairs that its level does not take, so none is clamped.
    """
    scores, rest = gl.full([CHUNK, CHUNK], 0.0, k.dtype, SQUARE), gl.full([CHUNK, CHUNK], 0.0, k.dtype, SQUARE)
    minus_A = gl.full([CHUNK, CHUNK], 0.0, gl.float16, SQUARE)
    if READS:
        own = start(q, transposed(k), SQUARE)
    d = sums(TOP, g)
    if READS:  # each query's own key has not decayed
        high, low = in_16_bits(shorter * finish(own), k.dtype)
        scores = between(high, tokens(SQUARE), tokens(SQUARE) + 1, SQUARE)
        if REST:
            rest = between(low, tokens(SQUARE), tokens(SQUARE) + 1, SQUARE)

    # On a coarse level a token is only the later of its pairs, or only the earlier. So it needs only one factor.
    for level in tl.range(TOP, finest, -1, disable_licm=True):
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
            high, low = in_16_bits(shorter * finish(qk), k.dtype)
            scores += taken(high, level, False, SQUARE)
            if REST:
                rest += taken(low, level, False, SQUARE)
        if ERASES:
            minus_A += taken(of_minus_A(finish(kk), betas, k_unit), level, False, SQUARE)

    barrier()
    decayed.writers.store(weighed(k, gl.exp2(minus(d))))
    if READS:
        decayed.readers.store(weighed(q, gl.exp2(d)))
    if ERASES:
        decayed.guessers.store(weighed(k, gl.exp2(d)))
    publish()
    if READS:
        qk = start(decayed.readers, transposed(decayed.writers), SQUARE)
    if ERASES:
        kk = start(decayed.guessers, transposed(decayed.writers), SQUARE)
    d = sums(FROM_START, g)
    if READS:
        high, low = in_16_bits(shorter * finish(qk), k.dtype)
        scores += taken(high, finest, True, SQUARE)
        if REST:
            rest += taken(low, finest, True, SQUARE)
    if ERASES:
        minus_A += taken(of_minus_A(finish(kk), betas, k_unit), finest, True, SQUARE)
    return scores, rest, minus_A, d


@jit
def decay(
    q: Shared, k: Shared, g: Shared, from_start: tl.tensor, decayed: Decayed, READS: gl.constexpr, ERASES: gl.constexpr
) -> None:
    """Fill `decayed` for the scan. All warps must have finished the products that read it."""
    left = span(TO_END, SPAN)
    to_end = start(left, g, WIDE)
    if READS:
        decayed.readers.store(weighed(q, from_start))
    if ERASES:
        decayed.guessers.store(weighed(k, minus(from_start)))
    decayed.writers.store(weighed(k, gl.exp2(finish_with(to_end, left))))
    publish()
