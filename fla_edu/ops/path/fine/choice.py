"""Which sequences and heads take fine scores, and how a few programs share out their chunks."""

import triton
import triton.language as tl

from fla_edu.ops.path.chunks import PathChunk
from fla_edu.ops.path.records import Saved
from fla_edu.ops.path.spans import OF_FINE, OF_K_SQUARES, OF_OWN_SCORES, OF_Q_SQUARES, load_span, place

# The limits of float16. Rounding errors of unrelated vectors partly cancel, so they follow the scores' standard
# deviation, `scale |q| |k| / sqrt(K)`. Those of vectors that point the same way add up, and follow the score itself.
MOST_SPREAD, MOST_SCORE = tl.constexpr(6.0), tl.constexpr(32.0)
MOST_OWN_SCORE = tl.constexpr(24.0)  # a token's for itself, which is large if most of the vectors point one way


@triton.jit
def keep_largest(spans: tl.tensor, stream: tl.tensor, OF: tl.constexpr, x: tl.tensor) -> None:
    tl.atomic_max(place(spans, stream, OF), tl.max(x, 0).to(tl.int32, bitcast=True), sem="relaxed")


@triton.jit
def gauge(spans: tl.tensor, leader: tl.tensor, q: tl.tensor, k: tl.tensor) -> None:
    """Takes in a chunk's lengths. Heads that share their keys are judged together, under the `leader`."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    keep_largest(spans, leader, OF_Q_SQUARES, tl.sum(q * q, 1))
    keep_largest(spans, leader, OF_K_SQUARES, tl.sum(k * k, 1))
    keep_largest(spans, leader, OF_OWN_SCORES, tl.abs(tl.sum(q * k, 1)))


@triton.jit
def mark(spans: tl.tensor, streams: tl.tensor, leaders: tl.tensor, scale: tl.tensor, K: tl.constexpr) -> None:
    """A square beyond float32 marks its head, whatever the other is."""
    q, k = load_span(spans, leaders, OF_Q_SQUARES).largest, load_span(spans, leaders, OF_K_SQUARES).largest
    fine = ~(tl.sqrt(q) * tl.sqrt(k) * tl.abs(scale) <= min(MOST_SPREAD * K**0.5, MOST_SCORE))
    fine |= load_span(spans, leaders, OF_OWN_SCORES).largest * tl.abs(scale) > MOST_OWN_SCORE
    tl.store(place(spans, streams, OF_FINE), 1, fine)
    tl.store(any_mark(spans), 1, tl.max(fine.to(tl.int32), 0) != 0)


@triton.jit
def any_mark(spans: tl.tensor) -> tl.tensor:
    """The pointer to the whole call's mark, which follows that of its first sequence and head."""
    return place(spans, 0, OF_FINE) + 1


@triton.jit
def is_marked(saved: Saved, chunk: PathChunk) -> tl.tensor:
    return tl.load(place(saved.spans, chunk.stream, OF_FINE), chunk.exists, 0) != 0


@triton.jit
def to_visit(saved: Saved, turns: tl.tensor) -> tl.tensor:
    """All the `turns`, one for each head and chunk, or none if no head is marked."""
    return tl.where(tl.load(any_mark(saved.spans)) != 0, turns, 0)
