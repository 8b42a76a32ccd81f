"""The short convolution's kernels. They do no matrix products, so their cost is to move two tensors, and three back.

PyTorch's convolution cannot stop at packed boundaries, and wants the channels first.

The grid of each is (piece, tile of the channels). A program cuts its piece into *strips* of neighbouring tokens, and
goes along all of them at once. So row `s` of a tile is one token of strip `s`:

    token    0 1 2 3 | 4 5 6 7 | 8 9 10 11
    tile     0 1 2 3   0 1 2 3   0 1  2  3

A token's neighbours are then in the same thread's registers, as the tiles before it: the *window*. Nothing is loaded
twice but the `W - 1` tokens at a strip's ends. With a tile of neighbouring tokens, every tap needs a load of its own.
"""

from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.activation import quick_sigmoid
from fla_edu.ops.common.l2norm import EPSILON
from fla_edu.ops.common.pieces import VARYING, Layout, Piece, divide, locate, new_output
from fla_edu.ops.common.sizes import cdiv, tile_for
from fla_edu.ops.common.tiles import Constant, peel
from fla_edu.ops.fused.conv import Form
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.replay import contiguous, empty, recorded, replayed

# A tuple of tiles, one for each token or tap. It is quoted where Triton 3.6 would evaluate it, and refuse it.
Window: TypeAlias = Any


class ConvSettings(NamedTuple):
    length: int  # of a strip, at most
    entries: int  # of a tile to each thread, for a window of 4
    ahead: int  # tiles that are loaded before the first is used
    channels: int = 128
    warps: int = 4


# Timed on an H200, for 2,048 channels of bfloat16.
FORWARD = ConvSettings(length=32, entries=4, ahead=8)  # with 4 ahead it takes up to a tenth longer
BACKWARD = ConvSettings(length=128, entries=4, ahead=4)  # each strip's end costs extra tokens: 32 take a fifth longer
DECODING = ConvSettings(length=1, entries=4, ahead=1, channels=512)


class ConvPlan(NamedTuple):
    D: Constant
    W: Constant
    STRIPS: Constant
    SIZE: Constant  # the channels of a program
    COLUMNS: Constant  # the tile that covers them
    AHEAD: Constant
    STRIDE: Constant  # from a row of `x` to the next
    SILU: Constant
    UNIT: Constant
    KEPT: Constant  # the rows of a history
    GAP: Constant  # the tile that covers them


class Strips(NamedTuple):
    """What a program owns."""

    piece: Piece
    row: tl.tensor  # where its batch row starts, in tokens
    start: tl.tensor  # these two are columns, with an entry for each strip
    end: tl.tensor
    length: tl.tensor  # of the longest
    c: tl.tensor  # its channels, as a row
    inside: tl.tensor  # their mask


@triton.jit
def my_strips(
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, plan: ConvPlan
) -> Strips:
    tile, slot = peel(tl.program_id(0), tl.cdiv(plan.D, plan.SIZE))
    piece = locate(slot, cu_seqlens, T, N, segments, length)
    longest = tl.cdiv(tl.maximum(piece.end - piece.start, 0), plan.STRIPS)
    start, columns = piece.start + tl.arange(0, plan.STRIPS)[:, None] * longest, tl.arange(0, plan.COLUMNS)[None, :]
    c = tile * plan.SIZE + columns
    return Strips(
        piece=piece, row=piece.batch.to(tl.int64) * T, start=start, end=tl.minimum(start + longest, piece.end),
        length=longest, c=c, inside=piece.exists & (columns < plan.SIZE) & (c < plan.D),
    )


@triton.jit
def at(x: tl.tensor, my: Strips, t: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return x + ((my.row + t) * STRIDE + my.c)


@triton.jit
def in_history(history: tl.tensor, my: Strips, t: tl.tensor, end: tl.tensor, plan: ConvPlan) -> tl.tensor:
    """Where rows `t` are in a history of the tokens before `end`."""
    return history + ((my.piece.sequence + 1) * plan.KEPT + t - end) * plan.D + my.c


@triton.jit
def look_back(
    x: tl.tensor, history: tl.tensor, my: Strips, t: tl.tensor, wanted: tl.tensor, plan: ConvPlan
) -> tl.tensor:
    """Rows `t` of `x`. Those before the sequence come from its history, or are zeros."""
    first = my.piece.sequence_start
    tile = tl.load(at(x, my, t, plan.STRIDE), my.inside & wanted & (t >= first), other=0.0).to(tl.float32)
    if history is not None:
        before = tl.load(in_history(history, my, t, first, plan), my.inside & wanted & (t < first), other=0.0)
        tile += before.to(tl.float32)
    return tile


@triton.jit
def first_window(x: tl.tensor, history: tl.tensor, my: Strips, plan: ConvPlan) -> Window:
    """The `W - 1` tokens before each strip."""
    window = ()  # type: Window
    for back in tl.static_range(plan.W - 1, 0, -1):
        window += (look_back(x, history, my, my.start - back, my.start < my.end, plan),)
    return window


@triton.jit
def next_tiles(
    x: tl.tensor, my: Strips, t: tl.tensor, end: tl.tensor, STRIDE: tl.constexpr, plan: ConvPlan
) -> Window:
    """A load cannot pass an earlier store, so several are issued together: the copy rate needs many under way."""
    tiles, pointers = (), at(x, my, t, STRIDE)
    for n in tl.static_range(plan.AHEAD):
        tiles += (tl.load(pointers + n * STRIDE, my.inside & (t + n < end), other=0.0),)  # type: ignore[assignment]
    return tiles


@triton.jit
def load_parameters(weight: tl.tensor, bias: tl.tensor, my: Strips, plan: ConvPlan) -> tuple[Window, tl.tensor]:
    """A row of weights for each tap, and the bias."""
    taps = ()  # type: Window
    for tap in tl.static_range(plan.W):
        taps += (tl.load(weight + my.c * plan.W + tap, my.inside, other=0.0).to(tl.float32),)
    return taps, 0.0 if bias is None else tl.load(bias + my.c, my.inside, other=0.0).to(tl.float32)


@triton.jit
def weighted_sum(taps: "Window", window: "Window", total: tl.tensor, plan: ConvPlan) -> tl.tensor:
    for tap in tl.static_range(plan.W):
        total += taps[tap] * window[tap]
    return total


@triton.jit
def activated(z: tl.tensor, plan: ConvPlan) -> tl.tensor:
    s = z * quick_sigmoid(z) if plan.SILU else z
    return s * tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) + EPSILON) if plan.UNIT else s


@triton.jit
def activated_backward(z: tl.tensor, dy: tl.tensor, plan: ConvPlan) -> tl.tensor:
    sigmoid = quick_sigmoid(z)
    s = z * sigmoid if plan.SILU else z
    if plan.UNIT:  # take out what only stretches the row
        r = tl.rsqrt(tl.sum(s * s, 1, keep_dims=True) + EPSILON)
        dy = r * (dy - s * (r * r * tl.sum(s * dy, 1, keep_dims=True)))
    return dy * (sigmoid + s * (1 - sigmoid)) if plan.SILU else dy


@triton.jit(do_not_specialize=VARYING)
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, y: tl.tensor, final: tl.tensor,
    cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, length: tl.tensor, plan: ConvPlan,
) -> None:
    """`y` is the weighted sum `z`, activated. The piece that closes a sequence also writes its new history."""
    my = my_strips(cu_seqlens, T, N, segments, length, plan)
    taps, offset = load_parameters(weight, bias, my, plan)
    window = first_window(x, history, my, plan)
    for done in range(0, my.length, plan.AHEAD):
        t = my.start + done
        tiles, out = next_tiles(x, my, t, my.end, plan.STRIDE, plan), at(y, my, t, plan.D)
        for n in tl.static_range(plan.AHEAD):
            seen = window + (tiles[n].to(tl.float32),)
            result = activated(weighted_sum(taps, seen, offset, plan), plan)
            tl.store(out + n * plan.D, result.to(y.dtype.element_ty), my.inside & (t + n < my.end))
            window = seen[1:]
    if final is not None:
        if my.piece.closes:
            end = my.piece.sequence_end
            last = end - plan.KEPT + tl.arange(0, plan.GAP)[:, None]
            rows = look_back(x, history, my, last, last < end, plan)
            tl.store(in_history(final, my, last, end, plan), rows, my.inside & (last < end))


@triton.jit
def store_gradient(
    dx: tl.tensor, dhistory: tl.tensor, dfinal: tl.tensor, my: Strips, t: tl.tensor, total: tl.tensor, plan: ConvPlan
) -> None:
    """That of rows `t`. Those before the sequence are in its history, and the last ones were also kept."""
    first, end = my.piece.sequence_start, my.piece.sequence_end
    if dfinal is not None:
        kept = my.inside & (end - plan.KEPT <= t) & (t < end)
        total += tl.load(in_history(dfinal, my, t, end, plan), kept, other=0.0).to(tl.float32)
    tl.store(at(dx, my, t, plan.D), total.to(dx.dtype.element_ty), my.inside & (my.start <= t) & (t < my.end))
    if dhistory is not None:
        opens = my.piece.opens & (tl.arange(0, plan.STRIPS)[:, None] == 0)
        tl.store(in_history(dhistory, my, t, first, plan), total, my.inside & opens & (t < first))


@triton.jit(do_not_specialize=VARYING)
def conv_backward_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, history: tl.tensor, dy: tl.tensor, dfinal: tl.tensor,
    dx: tl.tensor, dhistory: tl.tensor, shares: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor,
    segments: tl.tensor, length: tl.tensor, plan: ConvPlan,
) -> None:
    """`dx`, and this piece's share of the gradient of each tap, and then of the bias.

    A token was seen by the next `W - 1`, so its `dx` is complete only when their `dz` are known. The stores run that
    many tokens behind the loads, which go as far beyond the strip's end. `dz` has a window too, with the newest first,
    and never reaches memory.
    """
    my = my_strips(cu_seqlens, T, N, segments, length, plan)
    taps, offset = load_parameters(weight, bias, my, plan)
    zeros = tl.zeros((plan.STRIPS, plan.COLUMNS), tl.float32)
    window, dwindow, totals = first_window(x, history, my, plan), (zeros,) * (plan.W - 1), (zeros,) * (plan.W + 1)
    reach = tl.where(my.start < my.end, tl.minimum(my.end + (plan.W - 1), my.piece.sequence_end), 0)
    if dhistory is not None and plan.KEPT == plan.W:  # no token sees its first row
        store_gradient(dx, dhistory, dfinal, my, my.start - plan.W, zeros, plan)
    for done in range(0, my.length + (plan.W - 1), plan.AHEAD):
        t = my.start + done
        tiles, upstream = next_tiles(x, my, t, reach, plan.STRIDE, plan), next_tiles(dy, my, t, reach, plan.D, plan)
        for n in tl.static_range(plan.AHEAD):
            seen = window + (tiles[n].to(tl.float32),)
            dz = activated_backward(weighted_sum(taps, seen, offset, plan), upstream[n].to(tl.float32), plan)
            dseen = (dz,) + dwindow
            store_gradient(dx, dhistory, dfinal, my, t + (n + 1 - plan.W), weighted_sum(taps, dseen, 0.0, plan), plan)
            own, added = tl.where(t + n < my.end, dz, 0.0), ()
            for tap in tl.static_range(plan.W):
                added += (totals[tap] + own * seen[tap],)  # type: ignore[assignment]
            window, dwindow, totals = seen[1:], dseen[: plan.W - 1], added + (totals[plan.W] + own,)
    # A sum down a tile's rows crosses warps, so it has waited until now. An empty slot stores zeros.
    shares += (tl.program_id(0) // tl.cdiv(plan.D, plan.SIZE)).to(tl.int64) * (plan.W + 1) * plan.D + my.c
    mine = (tl.arange(0, plan.COLUMNS)[None, :] < plan.SIZE) & (my.c < plan.D)
    for tap in tl.static_range(plan.W + 1):
        total = 0.0 if tap == plan.W and bias is None else tl.sum(totals[tap], 0, keep_dims=True)
        tl.store(shares + tap * plan.D, total, mine)


class Grid(NamedTuple):
    programs: int
    layout: Layout
    plan: ConvPlan
    warps: int


def _evenly_spaced(x: Tensor) -> Tensor:
    """`x` itself if one stride leads from each row to the next, as in a slice of a wider projection, or else a copy."""
    (B, T, _), (batch, time, channel) = x.shape, x.stride()
    return x if channel == 1 and (B == 1 or batch == T * time) else contiguous(x)


def _grid(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, form: Form, settings: ConvSettings) -> Grid:
    (D, W), decoding = weight.shape, x.shape[1] <= (1 if cu_seqlens is None else len(cu_seqlens) - 1)
    settings = DECODING if decoding else settings
    size = form.unit or settings.channels
    columns = tile_for(size, 16, 512)
    entries = max(1, settings.entries * 4 // tile_for(W, 4, 16))  # each has several windows in registers
    strips = 1 if decoding else max(1, 32 * settings.warps * entries // columns)
    layout = divide(x, cu_seqlens, settings.length * strips)
    plan = ConvPlan(
        D=constant(D), W=constant(W), STRIPS=constant(strips), SIZE=constant(size), COLUMNS=constant(columns),
        AHEAD=constant(settings.ahead), STRIDE=constant(D if x.is_contiguous() else x.stride(1)),
        SILU=constant(form.silu), UNIT=constant(form.unit > 0), KEPT=constant(form.kept),
        GAP=constant(tile_for(max(form.kept, 1), 1, 16)),
    )
    return Grid(programs=layout.slots * cdiv(D, size), layout=layout, plan=plan, warps=settings.warps)


@replayed
def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, cu_seqlens: Tensor | None, form: Form,
    final_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and a new history if there is a dtype for one."""
    x, (weight, bias, history, cu_seqlens) = _evenly_spaced(x), map(contiguous, (weight, bias, history, cu_seqlens))
    grid = _grid(x, weight, cu_seqlens, form, FORWARD)
    y = new_output(x, tuple(x.shape), x.dtype, cu_seqlens)
    final = None if final_dtype is None else empty(x, (grid.layout.N, form.kept, x.shape[2]), final_dtype)
    launch(
        conv_kernel, grid.programs, x.device, x, weight, bias, history, y, final, *grid.layout, grid.plan,
        num_warps=grid.warps, num_stages=1,
    )
    return y, final


@recorded
def _of_the_weight(sums: Tensor, dtype: torch.dtype) -> Tensor:
    return sums[:-1].T.to(dtype, copy=True, memory_format=torch.contiguous_format)


@recorded
def _of_the_bias(sums: Tensor, dtype: torch.dtype) -> Tensor:
    return sums[-1].to(dtype, copy=True)


@replayed
def backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor | None, cu_seqlens: Tensor | None, form: Form,
    dy: Tensor, dfinal: Tensor | None, to_history: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of `x`, `weight` and `bias`, and if it is to go `to_history`, that one's too."""
    x, (D, W) = _evenly_spaced(x), weight.shape
    weight, bias, history, cu_seqlens, dy, dfinal = map(contiguous, (weight, bias, history, cu_seqlens, dy, dfinal))
    grid = _grid(x, weight, cu_seqlens, form, BACKWARD)
    dx = new_output(x, tuple(x.shape), x.dtype, cu_seqlens)
    dhistory = empty(x, tuple(history.shape), history.dtype) if to_history and history is not None else None
    shares = empty(x, (grid.layout.slots, W + 1, D), torch.float32)
    launch(
        conv_backward_kernel, grid.programs, x.device, x, weight, bias, history, dy, dfinal, dx, dhistory, shares,
        *grid.layout, grid.plan, num_warps=grid.warps, num_stages=1,
    )
    sums = recorded(torch.sum)(shares, 0)
    return dx, _of_the_weight(sums, weight.dtype), None if bias is None else _of_the_bias(sums, bias.dtype), dhistory
