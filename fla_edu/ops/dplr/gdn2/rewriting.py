"""GDN-2's rewriting as DPLR in Triton, with the norms and a raw gate's activation. DPLR gets

    q, k        normalised, if that is asked for        v = w * v
    g           activated, if it is raw                 a = -exp(g) * b * k, and k again as its own b

The backward rewrites again, so that only the caller's tensors are kept for it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fla_edu.ops.channel.chunks import find_chunk, load_tile, store_tile, tile_at
from fla_edu.ops.common.activation import (
    Gate,
    activated,
    activated_backward,
    gate_of,
    new_dparameters,
    parameter_gradients,
)
from fla_edu.ops.common.activation_naive import of_g
from fla_edu.ops.common.l2norm import EPSILON, squares
from fla_edu.ops.common.pieces import VARYING, Layout
from fla_edu.ops.common.sizes import tile_for
from fla_edu.ops.common.tiles import Constant, View
from fla_edu.ops.dplr import records as dplr
from fla_edu.ops.dplr.backward import backward as dplr_backward
from fla_edu.ops.dplr.forward import forward as dplr_forward
from fla_edu.ops.dplr.gdn2.records import Inputs, Options
from fla_edu.ops.dplr.settings import call_for
from fla_edu.ops.engine.call import Call, Plan, Tiles
from fla_edu.ops.engine.gather import gather
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Mode, Results, Upstream
from fla_edu.runtime.replay import replayed

ENTRIES = 1024  # of each tensor, for one program: the backward holds a dozen tiles


class OwnInputs(NamedTuple):
    """GDN-2's own inputs, as one kernel argument."""

    q: View
    k: View
    v: View
    g: Gate
    b: View
    w: View
    NORMALISE: Constant


class AsDplr(NamedTuple):
    """DPLR's inputs, or their gradients. All have the heads of `v`."""

    q: View
    k: View
    v: View
    a: View
    b: View
    g: View


@triton.jit
def with_norm(x: tl.tensor, NORMALISE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows as the rule uses them, in float32, and the factor that made them so."""
    factor = tl.rsqrt(squares(x) + EPSILON)[:, None] if NORMALISE else tl.full((1, 1), 1.0, tl.float32)
    return x * factor, factor


@triton.jit
def norm_backward(y: tl.tensor, factor: tl.tensor, dy: tl.tensor, NORMALISE: tl.constexpr) -> tl.tensor:
    """`l2norm_naive.normalise_backward`, from the results of `with_norm`."""
    return factor * (dy - y * tl.sum(y * dy, 1)[:, None]) if NORMALISE else dy


@triton.jit(do_not_specialize=VARYING)
def gdn2_rewrite_kernel(
    x: OwnInputs, out: AsDplr, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: Plan,
) -> None:
    """`a = -exp(g) b k`, and the rest. The grid is (piece, head), and a program owns a few whole rows. Lesson 21."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    keys, values = tl.arange(0, plan.BK), tl.arange(0, plan.BV)
    q, k, b = load_tile(x.q, at, keys, plan.K), load_tile(x.k, at, keys, plan.K), load_tile(x.b, at, keys, plan.K)
    v, w = load_tile(x.v, at, values, plan.V), load_tile(x.w, at, values, plan.V)
    pointers, inside = tile_at(x.g.given, at, keys, plan.K)
    g = activated(x.g, tl.load(pointers, inside, other=0.0), inside, at.head, keys, plan.K).to(tl.float32)

    q, k = with_norm(q, x.NORMALISE)[0], with_norm(k, x.NORMALISE)[0]
    store_tile(out.q, at, keys, plan.K, q)
    store_tile(out.k, at, keys, plan.K, k)
    store_tile(out.v, at, values, plan.V, w.to(tl.float32) * v)
    store_tile(out.a, at, keys, plan.K, -tl.exp(g) * b * k)
    if x.g.RAW:
        store_tile(out.g, at, keys, plan.K, g)


@triton.jit(do_not_specialize=VARYING)
def gdn2_rewrite_backward_kernel(
    x: OwnInputs, d: AsDplr, dq_out: View, dk_out: View, dv_out: View, dg_out: View, db_out: View, dw_out: View,
    dparameters: tl.tensor, cu_seqlens: tl.tensor, T: tl.tensor, N: tl.tensor, segments: tl.tensor, H: tl.tensor,
    plan: Plan,
) -> None:
    """The chain rule, from DPLR's gradients `d`. The grid is (piece, head), as for the rewriting. Lesson 21."""
    at = find_chunk(tl.program_id(0), cu_seqlens, T, N, segments, H, plan)
    keys, values = tl.arange(0, plan.BK), tl.arange(0, plan.BV)
    q, k, b = load_tile(x.q, at, keys, plan.K), load_tile(x.k, at, keys, plan.K), load_tile(x.b, at, keys, plan.K)
    v, w = load_tile(x.v, at, values, plan.V), load_tile(x.w, at, values, plan.V)
    dq, dk, dv = load_tile(d.q, at, keys, plan.K), load_tile(d.k, at, keys, plan.K), load_tile(d.v, at, values, plan.V)
    da, db, dg = load_tile(d.a, at, keys, plan.K), load_tile(d.b, at, keys, plan.K), load_tile(d.g, at, keys, plan.K)
    pointers, inside = tile_at(x.g.given, at, keys, plan.K)
    given = tl.load(pointers, inside, other=0.0)

    q, q_factor = with_norm(q, x.NORMALISE)
    k, k_factor = with_norm(k, x.NORMALISE)
    dbk = -tl.exp(activated(x.g, given, inside, at.head, keys, plan.K).to(tl.float32)) * da  # of the product `b * k`
    dg = dg.to(tl.float32) + dbk * b * k
    if x.g.RAW:
        dg = activated_backward(x.g, given, dg, inside, at.head, keys, plan.K, dparameters, at.number)
    store_tile(dq_out, at, keys, plan.K, norm_backward(q, q_factor, dq, x.NORMALISE))
    store_tile(dk_out, at, keys, plan.K, norm_backward(k, k_factor, dbk * b + dk + db, x.NORMALISE))
    store_tile(dv_out, at, values, plan.V, dv.to(tl.float32) * w)
    store_tile(dg_out, at, keys, plan.K, dg)
    store_tile(db_out, at, keys, plan.K, dbk * k)
    store_tile(dw_out, at, values, plan.V, dv.to(tl.float32) * v)


def _division(call: Call) -> tuple[Layout, Plan]:
    """To these kernels, a chunk is the few rows that a program owns."""
    tiles = Tiles(BK=tile_for(call.K, 16, 256), BV=tile_for(call.V, 16, 256), warps=4, stages=1)
    rows = ENTRIES // max(tiles.BK, tiles.BV)
    return call.divide(rows), call.plan(tiles)._replace(CHUNK=constant(rows))


def _own_inputs(call: Call, x: Inputs, options: Options) -> OwnInputs:
    views = {name: call.view(getattr(x, name)) for name in "qkvbw"}
    return OwnInputs(**views, g=gate_of(x.g, of_g(x, options), call.H), NORMALISE=constant(options.normalise))


def _as_dplr(call: Call, x: dplr.Inputs) -> AsDplr:
    return AsDplr(**{name: call.view(getattr(x, name)) for name in AsDplr._fields})


def rewrite(call: Call, x: Inputs, options: Options) -> tuple[dplr.Inputs, dplr.Options]:
    """`a` has the dtype of the tiles. Where a steep gate takes its digits in float16, it erases next to nothing."""
    (pieces, plan), H, K = _division(call), call.H, call.K
    k = call.per_token(x.k.dtype, H, K)
    found = dplr.Inputs(
        q=call.per_token(x.q.dtype, H, K), k=k, v=call.per_token(x.v.dtype, H, call.V),
        a=call.per_token(call.working_dtype, H, K), b=k,
        g=x.g if options.g_form == "given" else call.per_token(torch.float32, H, K), initial=x.initial,
        cu_seqlens=x.cu_seqlens,
    )
    own, out = _own_inputs(call, x, options), _as_dplr(call, found)
    launch(gdn2_rewrite_kernel, pieces.slots * H, call.device, own, out, *pieces.row, H, plan)
    return found, dplr.Options(scale=options.scale, want_final=options.want_final, decoding=False, gates_name="g")


@replayed
def forward(x: Inputs, options: Options, mode: Mode) -> Results:
    return dplr_forward(*rewrite(call_for(x, mode.precision), x, options), mode)


@replayed
def backward(x: Inputs, options: Options, saved: dplr.Saved, upstream: Upstream, mode: Mode) -> Inputs:
    call = call_for(x, mode.precision)
    d = dplr_backward(*rewrite(call, x, options), saved, upstream, mode, True)
    (pieces, plan), own = _division(call), _own_inputs(call, x, options)
    dq, dk = (call.per_token(x.q.dtype if own.q.group == 1 else d.q.dtype, call.H, call.K) for _ in range(2))
    dv, dg, db, dw = (call.per_token(like.dtype, *like.shape[2:]) for like in (x.v, x.g, x.b, x.w))
    dparameters = new_dparameters(own.g, pieces.slots, call.H, call.K)
    launch(
        gdn2_rewrite_backward_kernel, pieces.slots * call.H, call.device, own, _as_dplr(call, d),
        *map(call.view, (dq, dk, dv, dg, db, dw)), dparameters, *pieces.row, call.H, plan,
    )
    dA_log, ddt_bias = parameter_gradients(dparameters, x.A_log, x.dt_bias)
    return Inputs(
        q=gather(call, x.q, dq), k=gather(call, x.k, dk), v=dv, g=dg, b=db, w=dw, A_log=dA_log, dt_bias=ddt_bias,
        initial=d.initial, cu_seqlens=None,
    )
