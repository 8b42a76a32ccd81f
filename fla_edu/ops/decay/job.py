"""How a scan is described, on the host and to a kernel, and the helpers that `scan.py` and `split.py` both use."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Buffer, Constant, Rows, View, peel
from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.settings import Settings, for_scan
from fla_edu.ops.engine.states import load_state
from fla_edu.runtime.launch import constant


class Entering(NamedTuple):
    """The states with which a scan enters its pieces."""

    initial: Tensor | None  # [N, H, K, V]: at the edge of each sequence, or None for zeros
    carries: Tensor  # [cuts, H, K, V]: at each cut between segments


class ScanRequest(NamedTuple):
    """What the host asks of one scan. `q`, `k` and `v` are roles, which a backward gives to other tensors."""

    q: View
    k: View
    v: View
    entering: Entering
    reverse: bool = False  # run from the last token to the first
    transposed: bool = False  # carry the transposes of the `entering` states, which are read in place
    want_final: bool = False
    partner: View | None = None  # the tensor that the output is the gradient of. With it, the scan records flows
    opposite: Entering | None = None  # the forward scan's states, for the starting values of a reverse scan's flows

    @property
    def K(self) -> int:
        return self.k.data.shape[3]

    @property
    def V(self) -> int:
        return self.v.data.shape[3]

    def settings(self, call: DecayCall) -> Settings:
        return for_scan(call.card, call.dtype, self.K, self.V, flows=self.partner is not None)

    def tiles(self, settings: Settings) -> int:
        """The programs for one head of one piece: each owns a tile of the state."""
        return cdiv(self.K, settings.BK) * cdiv(self.V, settings.BV)


class DecayJob(NamedTuple):
    """A `ScanRequest` and the room for its results, as one kernel argument. It writes those that are not None."""

    q: View
    k: View
    v: View
    o: View | None  # one head for each head and key tile
    initial: Buffer
    carries: Buffer
    final: Buffer
    # For the gates' gradient, and None without it:
    partner: View | None
    flows: Buffer  # [B, H, TILES, T]
    forward_initial: Buffer  # the request's `opposite`
    forward_carries: Buffer
    K: Constant
    V: Constant
    BK: Constant  # a program owns a [BK, BV] tile of the state
    BV: Constant
    TILES: Constant
    CHUNK: Constant
    REVERSE: Constant
    TRANSPOSED: Constant  # the states lie in memory as [V, K]
    PER_TOKEN: Constant  # the gates are a `View`, not one number per head
    PRECISION: Constant


def job_for(
    call: DecayCall, request: ScanRequest, settings: Settings, *, o: View | None = None, final: Tensor | None = None,
    flows: Tensor | None = None,
) -> DecayJob:
    return DecayJob(
        q=request.q, k=request.k, v=request.v, o=o,
        initial=request.entering.initial, carries=request.entering.carries, final=final,
        partner=request.partner, flows=flows,
        forward_initial=None if request.opposite is None else request.opposite.initial,
        forward_carries=None if request.opposite is None else request.opposite.carries,
        K=constant(request.K), V=constant(request.V), BK=constant(settings.BK), BV=constant(settings.BV),
        TILES=constant(request.tiles(settings)), CHUNK=constant(settings.rows),
        REVERSE=constant(request.reverse), TRANSPOSED=constant(request.transposed),
        PER_TOKEN=constant(call.per_token), PRECISION=constant(call.precision),
    )


@triton.jit
def tile_of(job: DecayJob, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows and columns of the state that a program owns, and which tile of rows that is."""
    value_tile, key_tile = peel(tile, tl.cdiv(job.V, job.BV))
    keys = key_tile * job.BK + tl.arange(0, job.BK)
    values = value_tile * job.BV + tl.arange(0, job.BV)
    return keys, values, key_tile


@triton.jit
def nth_chunk(job: DecayJob, piece: Piece, n: tl.tensor, chunks: tl.tensor) -> Rows:
    """The n-th chunk that the scan visits. The short chunk lies at the end of a piece in both directions."""
    start = piece.start + (chunks - 1 - n if job.REVERSE else n) * job.CHUNK
    return Rows(start=start, t=tl.arange(0, job.CHUNK), size=tl.minimum(piece.end - start, job.CHUNK))


@triton.jit
def entering_state(
    job: DecayJob, initial: tl.tensor, carries: tl.tensor, piece: Piece, head: tl.tensor, H: tl.tensor,
    keys: tl.tensor, values: tl.tensor, REVERSE: tl.constexpr,
) -> tl.tensor:
    """The state as a scan enters a piece: the caller's at the edge of a sequence, a carried one inside it."""
    at_edge = piece.closes if REVERSE else piece.opens
    cut = piece.cut if REVERSE else piece.cut - 1
    given = load_state(initial, piece.sequence * H + head, keys, values, job.K, job.V, job.TRANSPOSED, at_edge)
    return given + load_state(carries, cut * H + head, keys, values, job.K, job.V, job.TRANSPOSED, ~at_edge)
