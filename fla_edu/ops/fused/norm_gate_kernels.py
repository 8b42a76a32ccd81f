"""The gated norm's kernels. They do no matrix products, so their cost is to move three tensors forward, and five back.

A *row* is the last axis of `x`: a head of a token, or a whole token. A tile is one group of a few neighbouring rows,
so that a program finds each norm by itself, and each thread moves 16 bytes at a time. `norm_gate.py` has the equations.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.activation import quick_sigmoid
from fla_edu.ops.common.sizes import cdiv, tile_for
from fla_edu.ops.common.tiles import Constant, View, peel, view
from fla_edu.ops.fused.norm_gate import WIDEST_GROUP, NormInputs, Options
from fla_edu.runtime import hardware
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.replay import contiguous, empty, recorded, replayed

# Timed on an H100. With two stages or one, a forward and backward take 2 to 5% longer.
REGISTERS, RESIDENT_WARPS = 128, 16  # of a thread in the backward, and the warps that a multiprocessor then holds
SCRATCH = 4096  # bytes of shared memory that a program needs besides its buffers


class NormPlan(NamedTuple):
    H: Constant  # rows of a token
    GROUPS: Constant  # of a row
    SIZE: Constant  # of a group
    ROWS: Constant  # of a tile
    COLUMNS: Constant  # the tile that covers a group
    STAGES: Constant
    SILU: Constant
    GATE_FIRST: Constant
    CENTRE: Constant


class NormTile(NamedTuple):
    """Where a tile lies. All but `columns` and the masks are columns, with an entry for each row."""

    batch: tl.tensor
    t: tl.tensor
    head: tl.tensor
    row: tl.tensor  # counted over the whole tensor
    columns: tl.tensor
    exists: tl.tensor  # of the rows
    inside: tl.tensor


@triton.jit
def columns_of(group: tl.tensor, plan: NormPlan) -> tuple[tl.tensor, tl.tensor]:
    """A group's channels as a row, and their mask."""
    c = tl.arange(0, plan.COLUMNS)[None, :]
    return group * plan.SIZE + c, c < plan.SIZE


@triton.jit
def tile_at(number: tl.tensor, group: tl.tensor, tokens: tl.tensor, T: tl.tensor, plan: NormPlan) -> NormTile:
    """Only the first row is divided in 64 bits, which is slow."""
    first, down = number.to(tl.int64) * plan.ROWS, tl.arange(0, plan.ROWS)[:, None]
    first_head, first_token = peel(first, plan.H)
    head, later = peel(first_head.to(tl.int32) + down, plan.H)
    first_token = first_token.to(tokens.dtype)
    t, batch = peel(first_token + later, T)
    columns, in_group = columns_of(group, plan)
    exists = later < tokens - first_token if plan.ROWS > 1 else down == 0  # the second is known when compiling
    return NormTile(
        batch=batch, t=t, head=head, row=first + down, columns=columns, exists=exists, inside=exists & in_group
    )


@triton.jit
def load_tile(x: View, tile: NormTile) -> tl.tensor:
    start = (tile.batch.to(tl.int64) * x.batch + tile.head.to(tl.int64) * x.head) // x.per
    pointers = x.data + start + tile.t.to(tl.int64) * x.time + tile.columns
    return tl.load(pointers, tile.inside, other=0.0).to(tl.float32)


@triton.jit
def store_tile(x: tl.tensor, tile: NormTile, values: tl.tensor, plan: NormPlan) -> None:
    tl.store(x + tile.row * (plan.GROUPS * plan.SIZE) + tile.columns, values.to(x.dtype.element_ty), tile.inside)


@triton.jit
def load_parameter(parameter: tl.tensor, group: tl.tensor, ABSENT: tl.constexpr, plan: NormPlan) -> tl.tensor:
    if parameter is None:
        return ABSENT
    else:
        columns, in_group = columns_of(group, plan)
        return tl.load(parameter + columns, in_group, other=0.0).to(tl.float32)


@triton.jit
def activated(g: tl.tensor, plan: NormPlan) -> tuple[tl.tensor, tl.tensor]:
    """`s(g)`, and its slope."""
    if g is None:
        return 1.0, 0.0
    elif plan.SILU:
        sigmoid = quick_sigmoid(g)
        return g * sigmoid, sigmoid * (1 + g * (1 - sigmoid))
    else:
        sigmoid = quick_sigmoid(g)
        return sigmoid, sigmoid * (1 - sigmoid)


@triton.jit
def mean(u: tl.tensor, plan: NormPlan) -> tl.tensor:
    return tl.sum(u, 1, keep_dims=True) * (1 / plan.SIZE)


@triton.jit
def centred(u: tl.tensor, tile: NormTile, plan: NormPlan) -> tl.tensor:
    return tl.where(tile.inside, u - mean(tl.where(tile.inside, u, 0.0), plan), 0.0) if plan.CENTRE else u


@triton.jit(do_not_specialize=["tokens", "T"])
def norm_gate_kernel(
    x: View, g: View, weight: tl.tensor, bias: tl.tensor, y: tl.tensor, tokens: tl.tensor, T: tl.tensor,
    eps: tl.tensor, plan: NormPlan,
) -> None:
    """`y = (unit(x) * weight + bias) * s(g)`, or with the gate first. The grid is (tile, group)."""
    group, number = peel(tl.program_id(0), plan.GROUPS)
    tile = tile_at(number, group, tokens, T, plan)
    u, gate = load_tile(x, tile), None if g is None else load_tile(g, tile)
    w, b = load_parameter(weight, group, 1.0, plan), load_parameter(bias, group, 0.0, plan)
    s, _ = activated(gate, plan)
    u = centred(u * s if plan.GATE_FIRST else u, tile, plan)
    scaled = u * tl.rsqrt(mean(u * u, plan) + eps) * w + b
    store_tile(y, tile, scaled if plan.GATE_FIRST else scaled * s, plan)


@triton.jit(do_not_specialize=["tokens", "T", "tiles"])
def norm_gate_backward_kernel(
    x: View, g: View, weight: tl.tensor, bias: tl.tensor, dy: View, dx: tl.tensor, dg: tl.tensor,
    weight_shares: tl.tensor, bias_shares: tl.tensor, tokens: tl.tensor, T: tl.tensor, tiles: tl.tensor,
    eps: tl.tensor, plan: NormPlan,
) -> None:
    """`dx` and `dg`, and this program's share of the parameters' gradients. The grid is (share, group).

    The programs take the tiles in turns. A sum down a tile's rows crosses warps, so it waits until after the last.
    """
    group, share = peel(tl.program_id(0), plan.GROUPS)
    # Loaded as one row, the parameters would get a layout of their own, and each turn would convert to it.
    in_each_row = group + tl.zeros((plan.ROWS, 1), tl.int32)
    w, b = load_parameter(weight, in_each_row, 1.0, plan), load_parameter(bias, in_each_row, 0.0, plan)
    dweight, dbias = tl.zeros((plan.ROWS, plan.COLUMNS), tl.float32), tl.zeros((plan.ROWS, plan.COLUMNS), tl.float32)
    for number in tl.range(share, tiles, tl.num_programs(0) // plan.GROUPS, num_stages=plan.STAGES):
        tile = tile_at(tl.cast(number, tl.int64), group, tokens, T, plan)
        values, gate, upstream = load_tile(x, tile), None if g is None else load_tile(g, tile), load_tile(dy, tile)
        s, slope = activated(gate, plan)
        if plan.GATE_FIRST:
            u, dscaled, to_gate = values * s, upstream, values * slope
        else:
            u, dscaled, to_gate = values, upstream * s, upstream * slope
        u = centred(u, tile, plan)
        # Both sums are over `u`, not `n`, so that the second does not wait for the first.
        squares, along = mean(u * u, plan), mean(dscaled * u * w, plan)
        r = tl.where(tile.exists, tl.rsqrt(squares + eps), 0.0)  # with `eps = 0`, a row of zeros has none
        n = u * r
        du = centred(r * (dscaled * w - n * (along * r)), tile, plan)
        store_tile(dx, tile, du * s if plan.GATE_FIRST else du, plan)
        if g is not None:
            store_tile(dg, tile, to_gate * (du if plan.GATE_FIRST else n * w + b), plan)
        dweight += dscaled * n
        dbias += dscaled
    columns, in_group = columns_of(group, plan)
    mine = share.to(tl.int64) * (plan.GROUPS * plan.SIZE) + columns
    if weight_shares is not None:
        tl.store(weight_shares + mine, tl.sum(dweight, 0, keep_dims=True), in_group)
    if bias_shares is not None:
        tl.store(bias_shares + mine, tl.sum(dbias, 0, keep_dims=True), in_group)


@recorded
def _with_four_axes(x: Tensor) -> Tensor:
    if x.ndim > 4:
        return x.flatten(0, -4)
    return x.unsqueeze(2) if x.ndim == 3 else x.reshape(1, -1, 1, x.shape[-1])


def _view(x: Tensor | None) -> Any:
    if x is None:
        return None
    x = x if x.ndim == 4 else _with_four_axes(x)
    return view(x, x.shape[2])


class Settings(NamedTuple):
    warps: int
    rows: int  # of a tile
    stages: int = 1


def _settings(options: Options, least_warps: int) -> Settings:
    """A thread has eight entries of a tile, which in 16 bits are one load. With 32, the forward takes 1% longer."""
    columns = max(16, tile_for(options.size, 1, WIDEST_GROUP))
    warps = tile_for(cdiv(columns, 32 * 8), least_warps, RESIDENT_WARPS)
    return Settings(warps=warps, rows=max(1, 32 * 8 * warps // columns))


def _for_backward(inputs: NormInputs, options: Options, card: hardware.Card) -> Settings:
    """One program to a multiprocessor, which leaves few shares to add. The copy rate needs many loads under way.

    A thread has registers for only one from each tensor: with two, heads of 128 spill. So the next two tiles are
    fetched into shared memory meanwhile, or as many as fit.
    """
    chosen = _settings(options, RESIDENT_WARPS)
    entries = chosen.rows * tile_for(options.size, 1, WIDEST_GROUP)
    each = entries * sum(t.dtype.itemsize for t in (inputs.x, inputs.x, inputs.g) if t is not None)
    return chosen._replace(stages=1 + min((card.shared_memory - SCRATCH) // each, 2))


class NormGrid(NamedTuple):
    tokens: int  # of all batch rows
    T: int
    tiles: int  # of one group
    groups: int
    plan: NormPlan


def _grid(x: View, options: Options, settings: Settings) -> NormGrid:
    B, T, H, D = x.data.shape
    plan = NormPlan(
        H=constant(H), GROUPS=constant(D // options.size), SIZE=constant(options.size), ROWS=constant(settings.rows),
        COLUMNS=constant(tile_for(options.size, 1, WIDEST_GROUP)), STAGES=constant(settings.stages),
        SILU=constant(options.silu), GATE_FIRST=constant(options.gate_first), CENTRE=constant(options.centre),
    )
    return NormGrid(tokens=B * T, T=T, tiles=cdiv(B * T * H, settings.rows), groups=D // options.size, plan=plan)


@replayed
def forward(inputs: NormInputs, options: Options) -> Tensor:
    y = empty(inputs.x, tuple(inputs.x.shape), inputs.x.dtype)
    if y.numel():
        x, g, weight, bias = _view(inputs.x), _view(inputs.g), contiguous(inputs.weight), contiguous(inputs.bias)
        settings = _settings(options, 4)
        grid = _grid(x, options, settings)
        launch(
            norm_gate_kernel, grid.tiles * grid.groups, y.device, x, g, weight, bias, y, grid.tokens, grid.T,
            options.eps, grid.plan, num_warps=settings.warps,
        )
    return y


@recorded
def _added(shares: Tensor, dtype: torch.dtype) -> Tensor:
    return shares.sum(0).to(dtype)


@recorded
def _zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape)


@replayed
def backward(inputs: NormInputs, options: Options, do: Tensor, wanted: frozenset[str]) -> NormInputs:
    if not do.numel():
        return NormInputs._make(None if t is None else _zeros(t) for t in inputs)
    x, g, weight, bias = _view(inputs.x), _view(inputs.g), contiguous(inputs.weight), contiguous(inputs.bias)
    card, D = hardware.describe(do.device), do.shape[-1]
    settings = _for_backward(inputs, options, card)
    grid = _grid(x, options, settings)
    shares = min(grid.tiles, max(1, card.multiprocessors // grid.groups))
    dx = empty(do, tuple(do.shape), inputs.x.dtype)
    dg = None if inputs.g is None else empty(do, tuple(do.shape), inputs.g.dtype)
    weight_shares = empty(do, (shares, D), torch.float32) if "weight" in wanted else None
    bias_shares = empty(do, (shares, D), torch.float32) if "bias" in wanted else None
    launch(
        norm_gate_backward_kernel, shares * grid.groups, do.device, x, g, weight, bias, _view(do), dx, dg,
        weight_shares, bias_shares, grid.tokens, grid.T, grid.tiles, options.eps, grid.plan, num_warps=settings.warps,
        maxnreg=REGISTERS,
    )
    return NormInputs(
        x=dx, g=dg, weight=None if weight_shares is None else _added(weight_shares, weight.dtype),
        bias=None if bias_shares is None else _added(bias_shares, bias.dtype),
    )
