"""The forward pass in Triton: one scan, in which `q`, `k` and `v` play themselves. Lesson 02.

It saves nothing for the backward, which needs only the inputs.
"""

from fla_edu.ops.decay.call import DecayCall
from fla_edu.ops.decay.job import ScanRequest
from fla_edu.ops.decay.records import Inputs, Options
from fla_edu.ops.decay.scan import scan
from fla_edu.ops.decay.split import split
from fla_edu.runtime.operator import Mode, Results
from fla_edu.runtime.replay import contiguous, replayed


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    call = DecayCall(x, options, mode, want_dg=False)
    q, k, v = call.view(x.q), call.view(x.k), call.view(x.v)
    S = split(call, q=q, k=k, v=v, initial=contiguous(x.initial))  # where each piece of a long sequence starts from
    request = ScanRequest(q=q, k=k, v=v, entering=S, want_final=options.want_final)
    (found,) = scan(call, request)  # steps 1 to 4
    return Results(o=found.o, final=found.final)
