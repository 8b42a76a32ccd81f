"""Launch settings, and the arguments that both kernels share."""


import torch

from fla_edu.ops.common.activation import gate_of
from fla_edu.ops.common.activation_naive import of_beta, of_g
from fla_edu.ops.common.tiles import View
from fla_edu.ops.delta.hopper.mover import Given
from fla_edu.ops.delta.records import Inputs, Options
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import are_aligned
from fla_edu.ops.engine.hopper.passes import Crew
from fla_edu.runtime.launch import constant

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


def given(call: Call, x: Inputs, options: Options, *others: View) -> Given:
    q, k, v = call.view(x.q), call.view(x.k), call.view(x.v)
    return Given(
        q=q, k=k, v=v, g=gate_of(x.g, of_g(x, options), call.H), beta=gate_of(x.beta, of_beta(options), call.H),
        K=constant(call.K), V=constant(call.V), NORMALISE=constant(options.normalise),
        ALIGNED=constant(are_aligned(q, k, v, *others)),
    )
