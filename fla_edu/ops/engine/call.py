"""The sizes and settings of one call, and the room for its results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common import segments
from fla_edu.ops.common.pieces import Layout, divide, new_output
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Constant, View, view
from fla_edu.runtime.hardware import Card
from fla_edu.runtime.launch import constant
from fla_edu.runtime.replay import empty


class Tiles(NamedTuple):
    """The settings of one kernel."""

    BK: int  # it takes this many keys' channels at a time
    BV: int  # and values' channels
    warps: int
    stages: int  # of prefetching

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


class Settings(NamedTuple):
    chunk: int  # the tokens that a scan takes at a time
    interval: int  # the tokens between two states that the backward stores
    prepare: Tiles
    scan: Tiles
    gradients: Tiles
    scheduled: bool = False  # the longest pieces of a packed row go first, so it needs no finer cuts


class Plan(NamedTuple):
    """What a kernel has compiled in: the head sizes, and its `Settings` and `Tiles`."""

    K: Constant
    V: Constant
    BK: Constant
    BV: Constant
    CHUNK: Constant
    INTERVAL: Constant
    PRECISION: Constant


def working_dtype(dtype: torch.dtype, K: int) -> torch.dtype:
    """Of the tiles that the kernels multiply, and leave for each other.

    float16 lacks the range. bfloat16 lacks the digits for short keys, whose many overlapping updates must cancel.
    """
    return torch.bfloat16 if dtype == torch.bfloat16 and K >= 32 else torch.float32


class Call:
    """`like` is `[B, T, H, ...]`, with the heads, dtype and device of the output. A head's state is `[K, V]`."""

    def __init__(
        self, *, like: Tensor, K: int, V: int, cu_seqlens: Tensor | None, card: Card, settings: Settings, precision: str
    ) -> None:
        self.B, self.T, self.H = like.shape[:3]
        self.K, self.V = K, V
        self.like, self.device, self.cu_seqlens = like, like.device, cu_seqlens
        self.card, self.settings = card, settings

        nearly_parallel = K < 8  # as such short keys all are: their products need float32's digits
        self.precision = "tf32x3" if nearly_parallel else precision
        self.working_dtype = working_dtype(like.dtype, K)
        self.inverse_dtype = torch.float32 if nearly_parallel or like.dtype == torch.float32 else torch.float16

        self.value_tiles = cdiv(V, settings.scan.BV)
        programs = self.B * self.H * self.value_tiles * settings.scan.warps // 4  # `segments` counts those of 4 warps
        uneven = cu_seqlens is not None and not settings.scheduled
        segment = segments.length(self.T, programs, uneven, settings.interval, card)
        self.pieces = divide(like, cu_seqlens, segment)  # a scan's program owns one
        self.cuts = self.B * (self.pieces.segments - 1)
        self.chunks = divide(like, cu_seqlens, settings.chunk)
        self.intervals = divide(like, cu_seqlens, settings.interval)

    def divide(self, length: int) -> Layout:
        return divide(self.like, self.cu_seqlens, length)

    def plan(self, tiles: Tiles) -> Plan:
        return Plan(
            K=constant(self.K), V=constant(self.V), BK=constant(tiles.BK), BV=constant(tiles.BV),
            CHUNK=constant(self.settings.chunk), INTERVAL=constant(self.settings.interval),
            PRECISION=constant(self.precision),
        )

    def view(self, x: Tensor) -> View:
        return view(x, self.H)

    def per_token(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room for a `[B, T, *shape]` result."""
        return new_output(self.like, (self.B, self.T, *shape), dtype, self.cu_seqlens)

    def per_chunk(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room for `[chunks, H, *shape]`."""
        return empty(self.like, (self.chunks.slots, self.H, *shape), dtype)

    def to_save(self, size: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Flat room for something that the forward saves. `torch.compile` would start again for a size of 0 or 1."""
        return empty(self.like, (size + 2,), dtype)
