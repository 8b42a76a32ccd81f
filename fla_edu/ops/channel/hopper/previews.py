"""The short cut for a piece that forgets.

Steep gates make a transition underflow to exactly zero. If that of a piece's last two chunks does, nothing before them
reaches its end, and their summary is the piece's. So a launch that summarises long pieces is preceded by a *preview*,
which takes only those two. No history that float32 could hold is dropped.
"""

import triton.language as tl

from fla_edu.ops.common.pieces import Piece
from fla_edu.ops.engine.hopper.copies import Owned
from fla_edu.ops.engine.hopper.states import Ends, own
from fla_edu.runtime.gluon import gl, jit

PREVIEWED = gl.constexpr(2)  # chunks
WORTH_A_PREVIEW = 2048  # tokens in a segment. On an H100 it takes 35 microseconds, and a chunk of a summary 5
PLAIN, PREVIEW, AFTER_A_PREVIEW = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)  # the kinds of launch


@jit
def share(
    ends: Ends, order: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor,
    length: tl.tensor, H: tl.tensor, forgets: tl.tensor, kind: tl.tensor,
) -> tuple[Owned, tl.tensor]:
    """`states.own`, but for a launch that is a preview or follows one."""
    owned, needed = own(1, ends, order, cu_seqlens, T, N, segments, length, H)
    if forgets is not None:
        whole, previews = owned.piece, kind == PREVIEW
        if needed & (kind == AFTER_A_PREVIEW):
            needed = gl.load(forgets + whole.cut * H + owned.head) == 0
        needed |= previews & whole.exists & ~whole.closes
        piece = Piece(  # a preview starts from zeros and from the identity, even in a piece that opens a sequence
            exists=whole.exists, batch=whole.batch, sequence=whole.sequence, start=whole.start, end=whole.end,
            sequence_start=whole.sequence_start, sequence_end=whole.sequence_end, opens=whole.opens & ~previews,
            closes=whole.closes, cut=whole.cut,
        )
        skipped = gl.where(previews, gl.maximum(owned.chunks - PREVIEWED, 0), 0)
        owned = Owned(
            piece=piece, head=owned.head, tile=owned.tile, first=owned.first + skipped, chunks=owned.chunks - skipped,
            index=owned.index + skipped * H, H=H,
        )
    return owned, needed


@jit
def note_whether_it_forgets(forgets: tl.tensor, owned: Owned, stateT: tl.tensor) -> None:
    """For the scanner of a preview. A NaN is not zero."""
    if owned.tile == 1:
        gl.store(forgets + owned.piece.cut * owned.H + owned.head, gl.min((stateT == 0).to(gl.int32)))
