"""The sizes and settings that the launches of one call share."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.based import settings
from fla_edu.ops.based.naive import feature_count
from fla_edu.ops.based.records import Inputs, Options
from fla_edu.ops.based.settings import BasedTiles
from fla_edu.ops.common.pieces import Layout, divide, new_output
from fla_edu.ops.common.sizes import tile_for
from fla_edu.ops.common.tiles import Constant, View, view
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import constant


class BasedPlan(NamedTuple):
    """What a kernel has compiled in."""

    K: Constant
    V: Constant
    F: Constant  # distinct features
    BV: Constant  # a tile that covers V
    FEATURES: Constant  # that one turn of a loop takes
    # The decode kernel needs none of the rest.
    BK: Constant = None  # a tile that covers K
    BX: Constant = None  # and one that covers K + 1
    INTERVAL: Constant = None  # the tokens between two stored states
    ROWS: Constant = None  # the tokens, or in `moments_kernel` the features, that a program owns
    TOKENS: Constant = None  # that one turn of a loop takes
    PRECISION: Constant = None


class BasedCall:
    """A call of the chunked form, or of the quadratic one, which is the same with a single interval."""

    def __init__(self, x: Inputs, options: Options, precision: str) -> None:
        self.B, self.T, self.H, self.V = x.v.shape
        self.K = x.q.shape[3]
        self.F = feature_count(self.K)
        self.BV = tile_for(self.V, 64, 128)
        self.BX = tile_for(self.K + 1, 16, 64)
        self.like, self.device, self.cu_seqlens = x.v, x.v.device, x.cu_seqlens
        self.scale, self.precision = options.scale, precision
        self.has_units = x.v.dtype == torch.float16  # see `units.py`

        card = hardware.describe(self.device)
        self.settings = settings.choose(card, x.v.dtype, self.K, self.V)
        self.intervals = divide(x.v, x.cu_seqlens, settings.interval(card, options.algorithm == "quadratic"))
        self.cuts = self.B * (self.intervals.segments - 1)

    def plan(self, tiles: BasedTiles) -> BasedPlan:
        return BasedPlan(
            K=constant(self.K), V=constant(self.V), F=constant(self.F), BV=constant(self.BV),
            FEATURES=constant(tiles.features), BK=constant(tile_for(self.K, 16, 32)), BX=constant(self.BX),
            INTERVAL=constant(self.intervals.length), ROWS=constant(tiles.rows), TOKENS=constant(tiles.tokens),
            PRECISION=constant(self.precision),
        )

    def pieces(self, tiles: BasedTiles) -> Layout:
        """For a kernel whose programs each own `tiles.rows` tokens. No such piece crosses the edge of an interval."""
        return divide(self.like, self.cu_seqlens, tiles.rows)

    def view(self, x: Tensor) -> View:
        return view(x, self.H)

    def output(self, width: int) -> Tensor:
        """Room for a `[B, T, H, width]` result."""
        return new_output(self.like, (self.B, self.T, self.H, width), self.like.dtype, self.cu_seqlens)
