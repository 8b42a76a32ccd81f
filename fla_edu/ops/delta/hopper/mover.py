"""Step 1, as both movers do it: fetch a chunk's gates, weigh its tokens, and hand it on."""

from typing import NamedTuple

import triton.language as tl

from fla_edu.ops.common.activation import Gate, activated
from fla_edu.ops.common.tiles import Constant, View, fetch_tokens
from fla_edu.ops.delta.hopper.solver import Keys
from fla_edu.ops.delta.hopper.weights import inverse_lengths, weigh
from fla_edu.ops.engine.hopper.copies import Owned, land, rows_of
from fla_edu.ops.engine.hopper.machine import CHUNK, TOKENS, send, stage_of
from fla_edu.runtime.gluon import gl, jit


class Given(NamedTuple):
    """The inputs of a call, as one kernel argument."""

    q: View
    k: View
    v: View
    g: Gate
    beta: Gate
    K: Constant
    V: Constant
    NORMALISE: Constant
    ALIGNED: Constant  # every row starts at a multiple of 16 bytes


@jit
def fetch_gates(x: Given, owned: Owned, n: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`g` and `beta` as they are given. Nothing waits for them until `weigh_keys`."""
    rows = rows_of(owned, n, TOKENS)
    beta = fetch_tokens(x.beta.given, owned.piece.batch, owned.head, rows)
    return beta if x.g.given is None else fetch_tokens(x.g.given, owned.piece.batch, owned.head, rows), beta


@jit
def weigh_keys(
    x: Given, keys: Keys, owned: Owned, n: tl.tensor, turn: tl.tensor, g: tl.tensor, beta: tl.tensor, scale: tl.tensor,
    QUERIES: gl.constexpr,
) -> None:
    """1. Weigh the piece's chunk `n`, which is the teams' chunk `turn`, and hand it on when all copies have landed."""
    rows, ones = rows_of(owned, n, TOKENS), gl.full([CHUNK], 1.0, gl.float32, TOKENS)
    g = 0 * ones if x.g.given is None else activated(x.g, g, rows.t < rows.size, owned.head, 0, 1)
    beta = activated(x.beta, beta, rows.t < rows.size, owned.head, 0, 1).to(gl.float32)
    if x.NORMALISE:
        land()
        q_norm = inverse_lengths(stage_of(keys.q, turn)) if QUERIES else ones
        weigh(keys.weights, turn, g, beta, q_norm, inverse_lengths(stage_of(keys.k, turn)), scale)
    else:
        weigh(keys.weights, turn, g, beta, ones, ones, scale)
        land()
    send(keys.loaded, turn)
