"""Launch settings, and the arguments that both kernels share."""

from typing import NamedTuple

from torch import Tensor

from fla_edu.ops.channel.records import Inputs, Options
from fla_edu.ops.channel.sides import Sides, sides
from fla_edu.ops.common.tiles import Constant
from fla_edu.ops.engine.call import Call
from fla_edu.ops.engine.hopper.copies import are_aligned
from fla_edu.ops.engine.hopper.passes import Crew
from fla_edu.runtime.launch import constant

FORWARD = Crew(average=168, scanner=208)  # on an H100, 16 registers fewer take the same time to within 2%
BACKWARD = Crew(average=168, scanner=232)  # with 224 it spills, and takes 5% longer, or 9% under Triton 3.9


class How(NamedTuple):
    ALIGNED: Constant  # every row starts at a multiple of 16 bytes
    NORMALISE: Constant  # the mover does so to `q` and `k`


def left_to_the_host(options: Options) -> Options:
    """KDA's norms are the movers' job. Oja's are of other parts, and make copies as for the portable kernels."""
    return options if options.mirrored else options._replace(normalise_q=False, normalise_k=False)


def given(call: Call, x: Inputs, options: Options, do: Tensor | None) -> tuple[Sides, How]:
    parts = sides(call, x, left_to_the_host(options), do, portable=False)
    aligned, normalise = are_aligned(parts.q, parts.k, parts.v, parts.do), options.normalise_k and not options.mirrored
    return parts, How(ALIGNED=constant(aligned), NORMALISE=constant(normalise))
