"""The host's side of the chunk kernels.

    GLA and KDA   forward    prepare -> (split) -> scan of S, for o
                  backward   prepare -> scan of S, for u and the blocks' states -> (split) -> scan of dS -> gradients
    Oja           forward    prepare -> (split) -> scan of S, for u and the blocks' states -> recall, for o
                  backward   KDA's, whose first scan now also finds the output: that is dq

The forward keeps the inverses, and the states and transitions at the cuts. The normalised and decayed copies of `q` and
`k` are as large as the inputs, so the backward makes them again.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.channel import scan, settings, tables
from fla_edu.ops.channel.gradients import channel_gradients_kernel, dbeta_kernel
from fla_edu.ops.channel.normalise import normalised
from fla_edu.ops.channel.plan import Inputs, Prepared, Scanned
from fla_edu.ops.channel.prepare import channel_prepare_kernel
from fla_edu.ops.channel.recall import recall_kernel
from fla_edu.ops.channel.scan import Job
from fla_edu.ops.common.launch import View, cdiv, constant, launch, unit_stride, view
from fla_edu.ops.common.replay import empty, replayed, step
from fla_edu.ops.delta.launches import Scans
from fla_edu.ops.delta.settings import Tiles


@step
def transposed(states: Tensor) -> Tensor:
    return states.mT.clone(memory_format=torch.contiguous_format)


class Launches(Scans):
    """The sizes and settings of one call, and a method for each of its kernels. `K` is the side with the gates."""

    scans = scan.forward_scan, scan.reverse_scan

    def __init__(self, rule: str, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, precision: str) -> None:
        self.mirrored, self.erases = rule == "oja", rule != "gla"
        K, V = (v.shape[3], q.shape[3]) if self.mirrored else (q.shape[3], v.shape[3])
        super().__init__(v, K, V, cu_seqlens, precision, functools.partial(settings.choose, self.erases))
        self.chunks = self.cut(self.settings.chunk)

    def allocate(self, normalise: bool) -> tuple[Any, ...]:
        """What the forward keeps: the states at the cuts, the transitions before them, and the inverses."""
        size = self.chunks.slots * self.H * self.settings.chunk**2
        return *self.at_the_cuts(), self.flat(size, self.inverse_dtype) if self.erases else None

    def per_token(self, width: int, dtype: torch.dtype | None = None) -> View:
        return view(self.output(dtype or self.dtype, self.H, width), self.H)

    def per_chunk(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return empty(self.v, (self.chunks.slots, self.H, *shape), dtype)

    def oriented(self, states: Tensor | None) -> Tensor | None:
        """From the caller's states to the kernels', or back."""
        return transposed(states) if self.mirrored and states is not None else states

    def inputs(self, q: Tensor, k: Tensor, norms: tuple[bool, bool], *others: Tensor | None) -> Inputs:
        """The caller's `q, k, v, g, beta, do`, by the names that the kernels know them by."""
        q, k = (normalised(x, self.dtype) if wanted else x for x, wanted in zip((q, k), norms, strict=True))
        views: list[Any] = [None if x is None else view(x, self.H) for x in (q, k, *others)]
        Q, K, V, G, BETA, DO = views
        if self.mirrored:
            Q, K, V, DO = DO, V, K, Q
        made = tables.make(self.v, torch.float32 if self.precision == "tf32x3" else torch.float16, self.dtype)
        return Inputs(Q, K, V, G, BETA, DO, made, constant(self.erases))

    def over_chunks(self, kernel: Any, tiles: Tiles, programs: int, *arguments: Any) -> None:
        """Launch `programs` programs for each chunk and head."""
        launch(
            kernel, self.chunks.slots * self.H * programs, self.v.device, *arguments, *self.chunks[:4], self.H,
            self.plan(tiles), **tiles.options,
        )

    def prepare(self, x: Inputs, inverses: Tensor | None, scale: float, backward: bool) -> Prepared:
        C, width, reads = self.settings.chunk, self.settings.scan.BK, x.q is not None
        prepared = Prepared(
            readers=self.per_chunk(self.dtype, C, width) if reads else None,
            guessers=self.per_chunk(self.dtype, C, width) if self.erases else None,
            writers=self.per_chunk(self.dtype, C, width),
            across=self.per_chunk(torch.float32, width),
            scores=self.per_chunk(self.dtype, C, C) if reads else None,
            inverses=inverses,
            gates=self.per_chunk(x.tables.spans.dtype, C, width) if backward else None,
            finest=self.per_chunk(torch.int32),
            betas=self.per_chunk(torch.float32, C) if self.erases else None,
        )
        invert = self.erases and not backward
        self.over_chunks(channel_prepare_kernel, self.settings.prepare, 1, x, prepared, scale, width, invert)
        return prepared

    def gradients(self, x: Inputs, scanned: Scanned, scale: float) -> tuple[Any, ...]:
        """`dq`, `dk`, `dg` and `dbeta`, by the kernels' names."""
        tiles, dbeta = self.settings.gradients, None
        shares = cdiv(self.K, tiles.BK)
        dq, dk = None if self.mirrored else self.per_token(self.K), self.per_token(self.K)
        dg = self.per_token(self.K, x.g.data.dtype)
        guesses = self.per_chunk(torch.float32, shares, self.settings.chunk) if self.erases else None
        self.over_chunks(channel_gradients_kernel, tiles, shares, x, scanned, dq, dk, dg, guesses, scale)
        if x.beta is not None:
            dbeta = self.output(x.beta.data.dtype, self.H)
            self.over_chunks(dbeta_kernel, tiles, 1, x, scanned.dv, guesses, dbeta)
        return dq, dk, dg, dbeta


@replayed
def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None,
    rule: str, scale: float, normalise_q: bool, normalise_k: bool, want_final: bool, precision: str,
) -> tuple[Any, ...]:
    """The output, the final states if wanted, and then the tensors that `backward` ends with."""
    q, k, v, g = map(unit_stride, (q, k, v, g))
    run = Launches(rule, q, v, cu_seqlens, precision)
    kept = carries, transitions, inverses = run.allocate(normalise_k)
    x = run.inputs(q, k, (normalise_q, normalise_k), v, g, beta, None)
    job = Job(x.v, run.prepare(x, inverses, scale, backward=False), run.oriented(initial), carries)
    run.split(job, transitions)
    o, final = run.per_token(v.shape[3], v.dtype), run.states(run.pieces.N) if want_final else None
    if run.mirrored:
        scanned = Scanned(job.prepared.finest, run.per_token(run.V), run.block_states())
        run.scan(job._replace(u=scanned.u, states=scanned.states, final=final))
        tiles = run.settings.gradients
        run.over_chunks(recall_kernel, tiles, cdiv(run.K, tiles.BK), x, scanned, o, scale)
    else:
        run.scan(job._replace(o=o, final=final))
    return o.data, run.oriented(final), *kept


@replayed
def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, initial: Tensor | None, cu_seqlens: Tensor | None,
    do: Tensor, dfinal: Tensor | None, rule: str, scale: float, normalise_q: bool, normalise_k: bool, precision: str,
    carries: Tensor, transitions: Tensor, inverses: Tensor | None, *unused: None,
) -> tuple[Tensor | None, ...]:
    """The gradients of `q`, `k`, `v`, `g`, `beta` and `initial`."""
    q, k, v, g, do = map(unit_stride, (q, k, v, g, do))
    run = Launches(rule, q, v, cu_seqlens, precision)
    x = run.inputs(q, k, (normalise_q, normalise_k), v, g, beta, do)
    prepared = run.prepare(x, inverses, scale, backward=True)
    u = run.per_token(run.V) if run.erases else None
    read: Any = run.per_token(run.V) if run.mirrored else None
    scanned = Scanned(
        prepared.finest, u or x.v, run.block_states(), run.per_token(run.V), run.block_states(), prepared.gates,
        prepared.across, constant(run.settings.scan.BK),
    )
    run.scan(Job(x.v, prepared, run.oriented(initial), carries, o=read, u=u, states=scanned.states))

    job = Job(x.do, prepared, run.oriented(dfinal), run.states(run.cuts), REVERSE=constant(True))
    run.split(job, transitions)
    dinitial = None if initial is None else run.states(run.pieces.N)
    run.scan(job._replace(u=scanned.dv, states=scanned.dstates, final=dinitial))
    del job, prepared  # the gradients take their memory

    dq, dk, dg, dbeta = run.gradients(x, scanned, scale)
    dq, dk, dv = (read, scanned.dv, dk) if run.mirrored else (dq, dk, scanned.dv)
    dq, dk = run.gather(q, dq.data, normalise_q, divide=True), run.gather(k, dk.data, normalise_k, divide=True)
    return dq, dk, run.gather(v, dv.data, False), dg.data, dbeta, run.oriented(dinitial)
