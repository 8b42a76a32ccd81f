"""The host's side of the chunk kernels.

    forward    prepare -> (split) -> scan of S, for o
    backward   scan of S again, for u and the blocks' states -> (split) -> scan of dS, for dv -> gradients

The forward keeps `Prepared`, and the states and transitions at the cuts. The blocks' states exist only in the backward.
"""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common.launch import View, cdiv, constant, launch, unit_stride, view
from fla_edu.ops.common.pieces import add_partials
from fla_edu.ops.common.replay import cast_to, replayed
from fla_edu.ops.delta import settings
from fla_edu.ops.delta.gradients import Known, delta_gradients_kernel
from fla_edu.ops.delta.launches import Scans
from fla_edu.ops.delta.plan import Prepared
from fla_edu.ops.delta.prepare import prepare_kernel
from fla_edu.ops.delta.scan import Job, forward_scan, reverse_scan


class Launches(Scans):
    """The sizes and settings of one call, and a method for each of its kernels."""

    scans = forward_scan, reverse_scan

    def __init__(self, rule: str, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, precision: str) -> None:
        super().__init__(v, q.shape[3], v.shape[3], cu_seqlens, precision, settings.choose)

    def views(self, *tensors: Tensor) -> list[View]:
        return [view(unit_stride(x), self.H) for x in tensors]

    def allocate(self, normalise: bool) -> tuple[Any, ...]:
        """What the forward keeps: the states at the cuts, the transitions before them, and the parts of `Prepared`."""
        C, chunks = self.settings.chunk, self.cut(self.settings.chunk).slots * self.H
        return (
            *self.at_the_cuts(),
            self.flat(chunks * C * C, self.inverse_dtype),
            self.flat(chunks * C * C, self.dtype),
            self.flat(chunks * C * 4),
            self.flat(chunks),
            self.flat(self.B * self.T * self.H * 2) if normalise else None,
        )

    def prepare(self, job: Job, g: Tensor | None, beta: Tensor, scale: float) -> None:
        chunks, tiles = self.cut(self.settings.chunk), self.settings.prepare
        launch(
            prepare_kernel, chunks.slots * self.H, self.v.device, job.q, job.k, None if g is None else view(g, self.H),
            view(beta, self.H), job.prepared, scale, *chunks[:4], self.H, self.plan(tiles), **tiles.options,
        )

    def gradients(self, known: Known, scale: float) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """`dq`, `dk`, `dg` and `dbeta`."""
        blocks, tiles = self.cut(self.settings.block), self.settings.gradients
        shares = self.H * cdiv(self.V, tiles.BV)
        # If one program reads a row of `u` and then writes that row of `dq`, the two can share their memory.
        dq = known.u.data if (shares, self.K) == (self.H, self.V) else self.output(self.dtype, shares, self.K)
        dk = self.output(self.dtype, shares, self.K)

        def per_token(x: View) -> Tensor:
            return self.output(x.data.dtype if shares == self.H else torch.float32, shares)

        dg, dbeta = None if known.g is None else per_token(known.g), per_token(known.beta)
        launch(
            delta_gradients_kernel, blocks.slots * shares, self.v.device, known, view(dq, shares), view(dk, shares),
            dg, dbeta, scale, *blocks[:4], self.H, self.plan(tiles), **tiles.options,
        )
        if dg is not None and known.g is not None:
            dg = add_partials(dg, self.H, known.g.data.dtype)
        dq, dk = (self.gather(x.data, parts, known.norms is not None) for x, parts in ((known.q, dq), (known.k, dk)))
        return dq, dk, dg, add_partials(dbeta, self.H, known.beta.data.dtype)


@replayed
def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None,
    rule: str, scale: float, normalise_q: bool, normalise_k: bool, want_final: bool, precision: str,
) -> tuple[Any, ...]:
    """The output, the final states if wanted, and then the tensors that `backward` ends with."""
    run = Launches(rule, q, v, cu_seqlens, precision)
    carries, transitions, *prepared = run.allocate(normalise_k)  # the delta rules normalise both, or neither
    Q, K, V = run.views(q, k, v)
    job = Job(Q, K, V, Prepared(*prepared), initial, carries)
    run.prepare(job, g, beta, scale)
    run.split(job, transitions)
    o, final = run.output(v.dtype, run.H, run.V), run.states(run.pieces.N) if want_final else None
    run.scan(job._replace(o=view(o, run.H), final=final))
    return o, final, carries, transitions, *prepared


@replayed
def backward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, initial: Tensor | None, cu_seqlens: Tensor | None,
    do: Tensor, dfinal: Tensor | None, rule: str, scale: float, normalise_q: bool, normalise_k: bool, precision: str,
    carries: Tensor, transitions: Tensor, *kept: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor, Tensor | None]:
    """The gradients of `q`, `k`, `v`, `g`, `beta` and `initial`."""
    run, prepared = Launches(rule, q, v, cu_seqlens, precision), Prepared(*kept)
    u, dv = run.output(run.dtype, run.H, run.V), run.output(run.dtype, run.H, run.V)
    Q, K, V, DO, U, DV = run.views(q, k, v, do, u, dv)
    states, dstates = run.block_states(), run.block_states()
    run.scan(Job(Q, K, V, prepared, initial, carries, u=U, states=states))

    job = Job(Q, K, DO, prepared, dfinal, run.states(run.cuts), REVERSE=constant(True))
    run.split(job, transitions)
    dinitial = None if initial is None else run.states(run.pieces.N)
    run.scan(job._replace(u=DV, states=dstates, final=dinitial))

    G, BETA = None if g is None else view(g, run.H), view(beta, run.H)
    known = Known(Q, K, V, G, BETA, DO, U, DV, states, dstates, initial, dfinal, prepared.norms, constant(normalise_k))
    dq, dk, dg, dbeta = run.gradients(known, scale)
    return dq, dk, dv if dv.dtype == v.dtype else cast_to(dv, v.dtype), dg, dbeta, dinitial
