"""The decode kernel of the delta rules, GLA, KDA and Oja's rule: their token loops, with the state in registers.

Its cost is to read the state and write it back. The names are KDA's, as in `channel/plan.py`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.backend import sequences
from fla_edu.ops.common.launch import cdiv, launch, tile_for, unit_stride, view
from fla_edu.ops.common.pieces import add_partials, new_output, whole_sequence
from fla_edu.ops.common.replay import empty, replayed
from fla_edu.ops.common.tiles import fetch_row, load_row, peel, state_tile
from fla_edu.ops.delta.prepare import EPSILON

ENTRIES = 4096  # of the state, for one program
MIRRORED_ENTRIES = 16384  # so that a state of 128 x 128 needs no shares


@triton.jit
def widened(
    part: tl.tensor, x: tl.tuple, batch: tl.tensor, head: tl.tensor, t: tl.tensor, WIDTH: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> tl.tensor:
    """Some columns of a row of `x` in float32, divided by the length of the whole row if `NORMALISE`."""
    part = part.to(tl.float32)
    if NORMALISE:
        every = tl.arange(0, 256)
        whole = part if WIDTH <= part.shape[0] else load_row(x, batch, head, t, every, every < WIDTH)
        part *= tl.rsqrt(tl.sum(whole * whole) + EPSILON)
    return part


@triton.jit(do_not_specialize=["T", "H"])
def rule_recurrent_kernel(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, g: tl.tuple, beta: tl.tuple, o: tl.tensor, initial: tl.tensor,
    final: tl.tensor, cu_seqlens: tl.tensor, scale: tl.tensor, T: tl.tensor, H: tl.tensor, K: tl.constexpr,
    V: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr, NORMALISE_Q: tl.constexpr, NORMALISE_K: tl.constexpr,
    PER_CHANNEL: tl.constexpr, MIRRORED: tl.constexpr,
) -> None:
    """The grid is (sequence, head, value tile). A program owns all `K` rows of `BV` columns of the state.

    If `MIRRORED`, the state lies transposed and `q` reads it from the values' side: each tile has a share of `o`.
    """
    tile, index = peel(tl.program_id(0), tl.cdiv(V, BV))
    head, sequence = peel(index, H)
    batch, start, end = whole_sequence(sequence, cu_seqlens, T)
    keys, values = tl.arange(0, BK), tile * BV + tl.arange(0, BV)

    entries, inside = state_tile(keys, values, K, V, MIRRORED)
    state = tl.zeros((BK, BV), tl.float32)
    if initial is not None:
        state = tl.load(initial + index.to(tl.int64) * K * V + entries, inside, other=0.0)
    for t in range(start, end):
        if not MIRRORED:  # whose larger tile leaves no registers to hold `q` for so long
            q_t = fetch_row(q, batch, head, t, keys, keys < K)
        k_t = fetch_row(k, batch, head, t, keys, keys < K)
        u_t = fetch_row(v, batch, head, t, values, values < V)
        if PER_CHANNEL:
            g_t = fetch_row(g, batch, head, t, keys, keys < K)
        elif g is not None:
            g_t = fetch_row(g, batch, head, t, 0, True)
        if beta is not None:
            beta_t = load_row(beta, batch, head, t, 0, True)

        k_t = widened(k_t, k, batch, head, t, K, NORMALISE_K and not MIRRORED)[:, None]
        u_t = widened(u_t, v, batch, head, t, V, NORMALISE_K and MIRRORED)
        if g is not None:
            decay = tl.exp(g_t.to(tl.float32))
            state *= decay[:, None] if PER_CHANNEL else decay
        if beta is not None:
            u_t = beta_t * (u_t - tl.sum(k_t * state, 0))
        state += k_t * u_t[None, :]
        row = (batch.to(tl.int64) * T + t) * H + head
        if MIRRORED:
            q_t = fetch_row(q, batch, head, t, values, values < V)
            o_t = scale * tl.sum(widened(q_t, q, batch, head, t, V, NORMALISE_Q)[None, :] * state, 1)
            tl.store(o + (row * tl.cdiv(V, BV) + tile) * K + keys, o_t.to(o.dtype.element_ty), keys < K)
        else:
            o_t = scale * tl.sum(widened(q_t, q, batch, head, t, K, NORMALISE_Q)[:, None] * state, 0)
            tl.store(o + row * V + values, o_t.to(o.dtype.element_ty), values < V)
    if final is not None:
        tl.store(final + index.to(tl.int64) * K * V + entries, state, inside)


@replayed
def forward(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, initial: Tensor | None,
    cu_seqlens: Tensor | None, rule: str, scale: float, normalise_q: bool, normalise_k: bool, want_final: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final states if wanted."""
    (B, T, H, width), N, mirrored = v.shape, sequences(q, cu_seqlens), rule == "oja"
    gated, plain = (v, k) if mirrored else (k, v)
    K, V = gated.shape[3], plain.shape[3]
    BK = tile_for(K, 16, 256)
    BV = tile_for(V, 16, (MIRRORED_ENTRIES if mirrored else ENTRIES) // BK)
    shares = cdiv(V, BV) if mirrored else 1
    o = new_output(v, (B, T, H * shares, width), v.dtype if shares == 1 else torch.float32, cu_seqlens)
    final = empty(v, (N, H, q.shape[3], width), torch.float32) if want_final else None
    views = (x if x is None else view(unit_stride(x) if x.ndim == 4 else x, H) for x in (q, gated, plain, g, beta))
    options = {"num_warps": 8, "maxnreg": 128} if BK * BV == MIRRORED_ENTRIES else {}  # two fit on a multiprocessor
    launch(
        rule_recurrent_kernel, N * H * cdiv(V, BV), v.device, *views, o, initial, final, cu_seqlens, scale, T, H, K, V,
        BK, BV, normalise_q, normalise_k, rule != "delta", mirrored, **options,
    )
    return o if shares == 1 else add_partials(o, H, v.dtype), final
