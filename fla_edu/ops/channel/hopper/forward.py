"""The forward pass as one kernel. The numbered steps are those of `naive.py`.

    mover    | load 0, load 1 |        |     X 0     | load 2 |   o 0   |     X 1     | ...    the gates, and step 2
                      \\ loaded        / paired      \\ solved  / done   / paired
    scanner           |    pairs 0     | decay, read 0 | write 0 | pairs 1 | decay, read 1 |       steps 1, 3 and 4

The pairs of a chunk take several passes over `q` and `k`, which is too much for four warps. So they are the scanner's,
which meanwhile keeps the state in its registers. That leaves no registers for a solver, and the mover does its job too.
The output leaves through the tile that `v` came in.
"""

from functools import partial

import torch
import triton.language as tl
from torch import Tensor

from fla_edu.ops.channel.hopper import settings
from fla_edu.ops.channel.hopper.gates import Gates, bring_gates, expect_gates, note_finest
from fla_edu.ops.channel.hopper.kept import NOTHING, KeptChunks, empty_kept, kept_tile
from fla_edu.ops.channel.hopper.pairs import Decayed
from fla_edu.ops.channel.hopper.previews import AFTER_A_PREVIEW, PLAIN, PREVIEW, WORTH_A_PREVIEW, share
from fla_edu.ops.channel.hopper.rows import normalise
from fla_edu.ops.channel.hopper.scanners import Rings, mirrored_scanner, scanner
from fla_edu.ops.channel.hopper.shapes import WIDTH, wide_tile, wide_tiles
from fla_edu.ops.channel.hopper.units import ChunkUnits, leave_room
from fla_edu.ops.channel.records import Inputs, Options, Saved
from fla_edu.ops.channel.sides import Sides, oriented
from fla_edu.ops.common.pieces import VARYING
from fla_edu.ops.common.tiles import View, optional_view
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper import inverse
from fla_edu.ops.engine.hopper.copies import Owned, deliver, expect, fetch, keys_of, land, whole_rows
from fla_edu.ops.engine.hopper.machine import CHUNK, note, operand, send, signals, stage_of, tiles, vectors, wait_for
from fla_edu.ops.engine.hopper.passes import Teams, call_for, scan, split
from fla_edu.ops.engine.hopper.schedule import Schedule, schedule
from fla_edu.ops.engine.hopper.states import Ends
from fla_edu.ops.engine.split import Cuts, empty_cuts
from fla_edu.runtime.descriptors import crowded
from fla_edu.runtime.gluon import Shared, gl, hopper, jit
from fla_edu.runtime.launch import launch
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import empty, replayed


@jit
def invert(tile: Shared) -> None:
    """2. The inverse, in the place of `-A`."""
    inside = inverse.in_the_diagonal_blocks().to(gl.float16)
    minus_A = tile.load(inverse.SQUARE)
    below = operand(minus_A * (1 - inside), gl.float16, inverse.SQUARE)
    D = inverse.invert_blocks((minus_A * inside).to(gl.float32)).to(gl.float16) * inside
    inverse.complete_inverse(D, below, tile)
    hopper.fence_async_shared()


@jit
def mover(x: Sides, o: View, kept: KeptChunks, rings: Rings, gates: Gates, owned: Owned, how: settings.How) -> None:
    """In each turn it solves chunk `n`, sees it out, and brings the next but one in its place."""
    PAIRED: gl.constexpr = o is not None and x.q is not None
    k, v, asking = keys_of(x.k, owned), keys_of(x.v, owned), keys_of(x.do if x.q is None else x.q, owned)
    for n in tl.range(-2, owned.chunks, disable_licm=True):
        if x.ERASES and n >= 0:
            wait_for(rings.paired, n)
            invert(stage_of(rings.inverses, n))
            send(rings.solved, n)
        land()
        if (n >= -1) & (n + 1 < owned.chunks):
            send(rings.loaded, n + 1)
        if n >= 0:
            wait_for(rings.decayed, n)
        if n + 2 < owned.chunks:
            fetch(stage_of(rings.k, n + 2), k, owned, n + 2, how.ALIGNED)
            if o is not None:
                fetch(stage_of(rings.q, n + 2), asking, owned, n + 2, how.ALIGNED)
            expect(v, owned, n + 2, WIDTH)
            finest = bring_gates(x, gates, kept, owned, n + 2)
            if how.NORMALISE:
                land()
                normalise(stage_of(rings.k, n + 2), CHUNK)
                if o is not None:
                    normalise(stage_of(rings.q, n + 2), CHUNK)
            elif rings.units is not None:
                land()
                units, finest = leave_room(stage_of(rings.q, n + 2), stage_of(rings.k, n + 2), finest, PAIRED)
                note(rings.units.q, n + 2, units.q)
                note(rings.units.k, n + 2, units.k)
                note(rings.units.scores, n + 2, units.scores)
            note_finest(gates, kept, owned, n + 2, finest)
        if n + 3 < owned.chunks:
            expect_gates(x, owned, n + 3)
            if how.NORMALISE or rings.units is not None:
                expect(k, owned, n + 3, WIDTH)
                expect(asking, owned, n + 3, WIDTH)
        if n >= 0:
            wait_for(rings.done, n)
            if o is not None:
                deliver(stage_of(rings.v, n), keys_of(o, owned), owned, n)
            if kept.scores is not None:
                gl.store(kept_tile(kept.scores, owned, n, CHUNK), stage_of(rings.scores, n).load(whole_rows(CHUNK)))
            if kept.inverses is not None:
                X = stage_of(rings.inverses, n).load(whole_rows(CHUNK))
                gl.store(kept_tile(kept.inverses, owned, n, CHUNK), X)
        if n + 2 < owned.chunks:
            fetch(stage_of(rings.v, n + 2), v, owned, n + 2, how.ALIGNED, owned.tile == 0)


@crowded
@jit(do_not_specialize=[*VARYING, "kind"])
def channel_forward_kernel(
    x: Sides, ends: Ends, o: View, kept: KeptChunks, forgets: tl.tensor, kind: tl.tensor, scale: tl.tensor,
    order: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor,
    H: tl.tensor, teams: Teams, how: settings.How,
) -> None:
    """`o`, and the state that leaves a piece. The grid is (piece, head). Lessons 09 and 20."""
    owned, needed = share(ends, order, cu_seqlens, T, N, segments, length, H, forgets, kind)
    DTYPE: gl.constexpr = x.k.data.dtype.element_ty
    SCALED: gl.constexpr = DTYPE == gl.float16 and not how.NORMALISE  # rows of length 1 leave room as they are
    if needed:
        rings = Rings(
            q=wide_tiles(2, DTYPE), k=wide_tiles(2, DTYPE), v=wide_tiles(2, DTYPE), loaded=signals(2),
            scores=tiles(2, CHUNK, CHUNK, DTYPE), inverses=tiles(2, CHUNK, CHUNK, gl.float16 if x.ERASES else DTYPE),
            paired=signals(2), solved=signals(2), decayed=signals(2), done=signals(2),
            units=ChunkUnits(q=vectors(4, 1), k=vectors(4, 1), scores=vectors(4, 1)) if SCALED else None,
            maxima=vectors(1, WIDTH).index(0),
        )
        gates = Gates(  # the scanner needs the vectors for longer than the tile
            g=tiles(2, CHUNK, WIDTH, gl.float16), betas=vectors(4, CHUNK), roots=None, across=vectors(4, WIDTH),
            finest=vectors(4, 1),
        )
        both = tiles(1, WIDTH, WIDTH, DTYPE).index(0)
        guessers, writers = both.slice(0, CHUNK), both.slice(CHUNK, CHUNK)
        decayed = Decayed(readers=wide_tile(DTYPE), guessers=guessers, writers=writers, both=both)
        if x.q is None and o is not None:
            diagonal = vectors(1, CHUNK).index(0)
            gl.warp_specialize(
                [
                    (mover, (x, o, kept, rings, gates, owned, how)),
                    (mirrored_scanner, (rings, gates, decayed, diagonal, ends, owned, scale)),
                ],
                [8],
                [teams.SCANNER],
            )
        else:
            gl.warp_specialize(
                [
                    (mover, (x, o, kept, rings, gates, owned, how)),
                    (scanner, (rings, gates, decayed, ends, kept, forgets, kind, owned, scale, x.ERASES)),
                ],
                [8],
                [teams.SCANNER],
            )


def forward_pass(
    call: Call, plan: Schedule, x: Sides, how: settings.How, scale: float, *, initial: Tensor | None, keeps: bool,
    want_final: bool, cuts: Cuts | None = None,
) -> Results:
    """By the kernels' names. Oja's backward begins with this too, and has its `cuts` already."""

    def run(
        programs: int, ends: Ends, o: Tensor | None = None, kept: KeptChunks = NOTHING, forgets: Tensor | None = None,
        kind: int = PLAIN.value,
    ) -> None:
        launch(
            channel_forward_kernel, programs, call.device, x, ends, optional_view(o, call.H), kept, forgets, kind,
            scale, plan.order, *call.pieces, call.H, settings.FORWARD.teams, how, **settings.FORWARD.options,
        )

    def summarise(programs: int, ends: Ends) -> None:
        forgets = empty(call.like, (call.cuts, call.H), torch.int32)
        for kind in (PREVIEW, AFTER_A_PREVIEW) if call.pieces.length >= WORTH_A_PREVIEW else (PLAIN,):
            run(programs, ends, forgets=forgets, kind=kind.value)

    cuts = cuts or split(call, plan, summarise, initial=initial)  # where each piece of a long sequence starts from
    o = call.per_token(call.like.dtype, call.H, call.V)
    kept = empty_kept(call, x.ERASES.value) if keeps else NOTHING
    final = scan(call, plan, partial(run, o=o, kept=kept), initial=initial, carries=cuts.carries, want_final=want_final)
    return Results(o=o, final=final, saved=Saved(**cuts._asdict(), **kept._asdict()))


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    """Oja's rule keeps no `KeptChunks`. Its backward's scores are of `do`, so that scans again."""
    call = call_for(x.k, x.v, x.cu_seqlens, mode.precision)
    parts, how = settings.given(call, x, options, do=None)
    o, final, saved = forward_pass(
        call, schedule(call), parts, how, options.scale, initial=oriented(x.initial, options),
        keeps=mode.training and not options.mirrored, want_final=options.want_final,
    )
    return Results(o=o, final=oriented(final, options), saved=saved)


def empty_saved(x: Inputs, options: Options, mode: Mode) -> Saved:
    call = call_for(x.k, x.v, x.cu_seqlens, mode.precision)
    kept = NOTHING if options.mirrored else empty_kept(call, x.beta is not None)
    return Saved(**empty_cuts(call)._asdict(), **kept._asdict())
