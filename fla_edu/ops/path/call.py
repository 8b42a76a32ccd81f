"""The sizes and settings of one call, and the room for its results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common.pieces import divide, new_output
from fla_edu.ops.common.sizes import cdiv
from fla_edu.ops.common.tiles import Constant, View, optional_view, view
from fla_edu.ops.path.records import Inputs
from fla_edu.ops.path.settings import DEPTH, FEW_PROGRAMS, PathTiles, choose, padded
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode
from fla_edu.runtime.replay import empty

# For `do_not_specialize`: a new size must not compile a new kernel.
VARYING = ("T", "N", "segments", "H", "level", "bottom", "top", "keep", "room", "turns")


class PathPlan(NamedTuple):
    """What a kernel has compiled in: the head sizes, and its `Settings` and `PathTiles`."""

    K: Constant
    V: Constant
    BK: Constant  # the powers of two that cover K and V
    BV: Constant
    SLICE: Constant
    CHUNK: Constant
    ROWS: Constant
    COLUMNS: Constant
    STAGES: Constant
    GROUP: Constant  # the heads of `q` that share a head of `k`
    HEADS: Constant  # those that a program owns: one, or the whole group


class InputViews(NamedTuple):
    """`Inputs`, as the kernels take them. They are made once for all launches, as a view may need a copy."""

    q: View
    k: View
    v: View
    w: View
    beta: View
    g: View | None


class PathCall:
    """`H` counts the heads of `q`. A `shared` launch or buffer has only those of `k`."""

    def __init__(self, x: Inputs, mode: Mode) -> None:
        self.like, self.cu_seqlens = x.q, x.cu_seqlens
        self.B, self.T, self.H, self.K = x.q.shape
        self.V, self.group = x.v.shape[3], self.H // max(x.k.shape[2], 1)
        self.BK, self.BV = padded(self.K, x.q.dtype), padded(self.V, x.q.dtype)
        self.settings = choose(hardware.describe(x.q.device), x.q.dtype, self.BK, self.BV)
        self.hopper = None if mode.portable else self.settings.hopper  # None takes the portable kernels
        self.chunks = divide(x.q, x.cu_seqlens, self.settings.chunk)
        # bfloat16 has too few digits for a vector that is rounded several times, and then goes into an exponent.
        self.working_dtype = torch.float32 if x.q.dtype == torch.float32 else torch.float16

    @property
    def levels(self) -> int:
        """Those below the root of a tree over all `T` tokens. The host does not know the lengths of packed ones."""
        return max(cdiv(self.T, self.settings.chunk) - 1, 0).bit_length()

    @property
    def depth(self) -> int:
        """The most levels in a sweep."""
        return min(self.levels, DEPTH)

    @property
    def room(self) -> int:
        """The levels that `Carried` has room for. A sweep fits, and so does a half with its rests."""
        return 2 * min(self.levels, DEPTH // 2)

    @property
    def sweeps(self) -> list[range]:
        """The levels from the leaves up, `DEPTH` at a time."""
        return [range(bottom, min(bottom + DEPTH, self.levels)) for bottom in range(0, self.levels, DEPTH)]

    def halves(self, levels: range) -> list[range]:
        """The same for the kernels in `fine/`, which take half as many."""
        return [levels[first : first + DEPTH // 2] for first in range(0, len(levels), DEPTH // 2)]

    def heads(self, shared: bool) -> int:
        return self.H // self.group if shared else self.H

    def plan(self, tiles: PathTiles, shared: bool) -> PathPlan:
        return PathPlan(
            K=constant(self.K), V=constant(self.V), BK=constant(self.BK), BV=constant(self.BV),
            SLICE=constant(min(self.BK, self.settings.slice)), CHUNK=constant(self.settings.chunk),
            ROWS=constant(tiles.rows or self.settings.chunk), COLUMNS=constant(tiles.columns),
            STAGES=constant(tiles.stages), GROUP=constant(self.group), HEADS=constant(self.group if shared else 1),
        )

    def launch(self, kernel: Any, tiles: PathTiles, *arguments: Any, shared: bool = False) -> None:
        """Every kernel has the grid (head, `ROWS` tokens), and its last arguments are those of `chunks.own_chunk`."""
        programs = divide(self.like, self.cu_seqlens, tiles.rows or self.settings.chunk).slots * self.heads(shared)
        self._launch(kernel, tiles, programs, arguments, shared)

    def launch_few(self, kernel: Any, tiles: PathTiles, *arguments: Any) -> None:
        """For a kernel that usually has no work: a few programs take turns in the grid (head, chunk)."""
        turns = self.chunks.slots * self.H
        few = FEW_PROGRAMS * hardware.describe(self.like.device).multiprocessors - 1  # odd, so each gets all sorts
        self._launch(kernel, tiles, min(turns, few), (*arguments, turns), shared=False)

    def _launch(self, kernel: Any, tiles: PathTiles, programs: int, arguments: tuple[Any, ...], shared: bool) -> None:
        launch(
            kernel, programs, self.like.device, *arguments, *self.chunks.row, self.H, self.plan(tiles, shared),
            num_warps=tiles.warps, num_stages=tiles.stages, maxnreg=tiles.registers,
        )

    def view(self, x: Tensor) -> View:
        return view(x, self.H)

    def views(self, x: Inputs) -> InputViews:
        return InputViews(
            q=self.view(x.q), k=self.view(x.k), v=self.view(x.v), w=self.view(x.w), beta=self.view(x.beta),
            g=optional_view(x.g, self.H),
        )

    def per_chunk(self, size: int, dtype: torch.dtype = torch.float32, *, shared: bool = False) -> Tensor:
        """A buffer with `size` numbers for each chunk and head."""
        return empty(self.like, (self.chunks.slots * self.heads(shared) * size,), dtype)

    def per_row(self, width: int, dtype: torch.dtype = torch.float32, *, shared: bool = False) -> Tensor:
        """A buffer with a `[CHUNK, width]` tile for each chunk and head."""
        return self.per_chunk(self.settings.chunk * width, dtype, shared=shared)

    def per_token(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Room for a `[B, T, *shape]` result."""
        return new_output(self.like, (self.B, self.T, *shape), dtype, self.cu_seqlens)

    def shares(self, x: Tensor) -> Tensor:
        """Room for the gradient of `x`, with a share from each head of `q`. `add_partials` adds them up."""
        return self.per_token(x.dtype if x.shape[2] == self.H else torch.float32, self.H, *x.shape[3:])
