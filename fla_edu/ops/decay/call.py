"""What the scans of one call have in common: the sizes, the gates, and the pieces."""

import torch
from torch import Tensor

from fla_edu.ops.common import segments
from fla_edu.ops.common.pieces import divide
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import View, view
from fla_edu.ops.decay.gates import gates_argument
from fla_edu.ops.decay.records import Inputs, Options
from fla_edu.ops.decay.settings import for_scan, longest_piece
from fla_edu.runtime import hardware
from fla_edu.runtime.operator import Mode


class DecayCall:
    """It has no `K` or `V`, as the scans of a backward exchange them."""

    def __init__(self, x: Inputs, options: Options, mode: Mode, *, want_dg: bool) -> None:
        (self.B, self.T, self.H, V), K = x.v.shape, x.q.shape[3]
        self.like, self.device, self.dtype = x.v, x.v.device, x.v.dtype
        self.card = hardware.describe(self.device)
        self.scale = options.scale
        self.g, self.per_token = gates_argument(x.g, self.H), x.g.ndim == 3

        # Roundings pile up in the gates' gradient. So it takes three TF32 products, even if the user has allowed one.
        self.precision = "tf32x3" if want_dg and self.dtype == torch.float32 else mode.precision

        settings = for_scan(self.card, self.dtype, K, V)
        programs = self.B * self.H * cdiv(K, settings.BK) * cdiv(V, settings.BV)
        segment = segments.length(self.T, programs, x.cu_seqlens is not None, settings.rows, self.card)
        if want_dg:  # and it restarts more often than filling the GPU would ask for
            segment = min(segment, longest_piece(self.dtype, self.per_token))
        self.pieces = divide(x.v, x.cu_seqlens, segment)
        self.cuts = self.B * (self.pieces.segments - 1)

    def view(self, x: Tensor) -> View:
        return view(x, self.H)
