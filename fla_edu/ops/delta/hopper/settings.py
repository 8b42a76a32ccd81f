"""Launch settings, and the arguments that both kernels share."""

from typing import Any, NamedTuple

import torch

from fla_edu.ops.common.activation import gate_of
from fla_edu.ops.common.activation_naive import of_beta, of_g
from fla_edu.ops.common.tiles import Constant, View
from fla_edu.ops.delta.hopper.machine import CHUNK
from fla_edu.ops.delta.hopper.mover import Given
from fla_edu.ops.delta.records import Inputs, Options
from fla_edu.ops.engine.call import Call, Settings, Tiles
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import constant


class Teams(NamedTuple):
    STAGES: Constant  # the chunks for which the ring of `q` and `k` has room
    SOLVER: Constant  # registers for each of its threads
    SCANNER: Constant


class Crew(NamedTuple):
    """The mover gets the registers that are left of the `average`. These follow the compiler's reports of spills."""

    stages: int
    average: int  # 65,536 registers, over the threads of the programs on a multiprocessor
    solver: int
    scanner: int

    @property
    def teams(self) -> Teams:
        return Teams(STAGES=constant(self.stages), SOLVER=constant(self.solver), SCANNER=constant(self.scanner))

    @property
    def options(self) -> dict[str, Any]:
        return {"num_warps": 4, "maxnreg": self.average}


FORWARD = {
    (64, torch.bfloat16): Crew(stages=3, average=168, solver=168, scanner=208),
    (64, torch.float16): Crew(stages=3, average=168, solver=168, scanner=208),
    (128, torch.bfloat16): Crew(stages=3, average=128, solver=96, scanner=176),
    (128, torch.float16): Crew(stages=3, average=128, solver=88, scanner=192),
}
BACKWARD = {
    64: Crew(stages=2, average=168, solver=168, scanner=232),
    128: Crew(stages=2, average=128, solver=88, scanner=184),
}


def call_for(x: Inputs, precision: str) -> Call:
    """A program has a square tile of the state, and a multiprocessor to itself: it counts as eight warps."""
    K, V, chunk = x.k.shape[3], x.v.shape[3], CHUNK.value
    square = Tiles(BK=K, BV=K, warps=8, stages=0)
    settings = Settings(chunk=chunk, interval=chunk, prepare=square, scan=square, gradients=square, scheduled=True)
    card = hardware.describe(x.v.device)
    return Call(like=x.v, K=K, V=V, cu_seqlens=x.cu_seqlens, card=card, settings=settings, precision=precision)


def _is_aligned(x: View) -> bool:
    """`per` is 1 or 2 if every stride is a multiple of eight entries."""
    return x.per.value <= 2 and x.data.data_ptr() % 16 == 0


def given(call: Call, x: Inputs, options: Options, *others: View) -> Given:
    q, k, v = call.view(x.q), call.view(x.k), call.view(x.v)
    return Given(
        q=q, k=k, v=v, g=gate_of(x.g, of_g(x, options), call.H), beta=gate_of(x.beta, of_beta(options), call.H),
        K=constant(call.K), V=constant(call.V), NORMALISE=constant(options.normalise),
        ALIGNED=constant(all(map(_is_aligned, (q, k, v, *others)))),
    )
