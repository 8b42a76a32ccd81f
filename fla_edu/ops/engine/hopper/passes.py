"""The host's side of a pass: the teams' registers, the call's sizes, and the launches of a family's one kernel.

A family hands in `run(programs, ends)`, which launches it. A long sequence is split as in `engine/split.py`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common.tiles import Constant
from fla_edu.ops.engine.call import Call, Settings, Tiles
from fla_edu.ops.engine.hopper.machine import CHUNK
from fla_edu.ops.engine.hopper.schedule import Schedule
from fla_edu.ops.engine.hopper.states import Ends
from fla_edu.ops.engine.split import Cuts, combine, empty_cuts, heads_to_split
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import constant
from fla_edu.runtime.replay import empty

Run = Callable[[int, Ends], None]


class Teams(NamedTuple):
    STAGES: Constant  # the chunks for which the ring of `q` and `k` has room
    SOLVER: Constant  # registers for each of its threads
    SCANNER: Constant


class Crew(NamedTuple):
    """The mover gets the registers that are left of the `average`. These follow the compiler's reports of spills."""

    average: int  # 65,536 registers, over the threads of the programs on a multiprocessor
    scanner: int
    solver: int = 0  # these two are for a kernel that has a solver, and a choice of rings
    stages: int = 0

    @property
    def teams(self) -> Teams:
        return Teams(STAGES=constant(self.stages), SOLVER=constant(self.solver), SCANNER=constant(self.scanner))

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": self.average}


def call_for(k: Tensor, v: Tensor, cu_seqlens: Tensor | None, precision: str) -> Call:
    """A program has a square tile of the state, and a multiprocessor to itself: it counts as eight warps."""
    K, V, chunk = k.shape[3], v.shape[3], CHUNK.value
    square = Tiles(BK=K, BV=K, warps=8, stages=0)
    settings = Settings(chunk=chunk, interval=chunk, prepare=square, scan=square, gradients=square, scheduled=True)
    card = hardware.describe(v.device)
    return Call(like=v, K=K, V=V, cu_seqlens=cu_seqlens, card=card, settings=settings, precision=precision)


def split(call: Call, plan: Schedule, run: Run, *, initial: Tensor | None) -> Cuts:
    """`S` at every cut, and the transitions that led there."""
    cuts = empty_cuts(call)
    if (heads := heads_to_split(call)) is not None:
        ends = Ends(
            initial=initial, carries=cuts.carries, final=None, transitions=cuts.transitions, SUMMARISE=constant(True),
            REVERSE=constant(False),
        )
        run(plan.summaries * heads * (call.value_tiles + 1), ends)
        combine(call, heads, cuts, reverse=False)
    return cuts


def split_back(call: Call, plan: Schedule, run: Run, *, dfinal: Tensor | None, transitions: Tensor) -> Tensor:
    """`dS` at every cut."""
    carries = empty(call.like, (call.cuts, call.H, call.K, call.V), torch.float32)
    if (heads := heads_to_split(call)) is not None:
        ends = Ends(
            initial=dfinal, carries=carries, final=None, transitions=None, SUMMARISE=constant(True),
            REVERSE=constant(True),
        )
        run(plan.summaries * heads * call.value_tiles, ends)
        combine(call, heads, Cuts(carries=carries, transitions=transitions), reverse=True)
    return carries


def scan(
    call: Call, plan: Schedule, run: Run, *, initial: Tensor | None, carries: Tensor, want_final: bool,
    reverse: bool = False,
) -> Tensor | None:
    """Every piece at once. Returns the states that leave the sequences, if they are wanted."""
    final = empty(call.like, (call.pieces.N, call.H, call.K, call.V), torch.float32) if want_final else None
    ends = Ends(
        initial=initial, carries=carries, final=final, transitions=None, SUMMARISE=constant(False),
        REVERSE=constant(reverse),
    )
    run(plan.pieces * call.H * call.value_tiles, ends)
    return final
