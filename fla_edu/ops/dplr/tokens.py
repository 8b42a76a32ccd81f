"""A call's tokens as one kernel argument."""

from typing import NamedTuple

import torch

from fla_edu.ops.channel import tables
from fla_edu.ops.channel.tables import Tables
from fla_edu.ops.common.activation import Gate, gate_of
from fla_edu.ops.common.raw_options import GIVEN
from fla_edu.ops.common.tiles import Constant, View
from fla_edu.ops.dplr.records import Inputs
from fla_edu.ops.engine.call import Call
from fla_edu.runtime.launch import constant


class Tokens(NamedTuple):
    q: View
    k: View
    v: View
    a: View
    b: View
    g: Gate
    tables: Tables
    WIDTH: Constant  # of the prepared tiles: the scans' `BK`


def tokens(call: Call, x: Inputs) -> Tokens:
    gates_dtype = torch.float32 if call.precision == "tf32x3" else torch.float16
    pairs_dtype = torch.bfloat16 if call.working_dtype == torch.float16 else call.working_dtype
    return Tokens(
        q=call.view(x.q), k=call.view(x.k), v=call.view(x.v), a=call.view(x.a), b=call.view(x.b),
        g=gate_of(x.g, GIVEN, call.H), tables=tables.make(x.v, gates_dtype, pairs_dtype),
        WIDTH=constant(call.settings.scan.BK),
    )
