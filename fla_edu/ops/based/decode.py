"""`naive.recurrent` in Triton. Its cost is to read the state and write it back.

A state is too large for the registers, so it passes through them a few rows at a time, once for each token. Rows of
`V + 1` numbers are not aligned, so each is written together with its last entry. Writing that column separately leaves
partial memory transactions, and is far slower.
"""

import torch
import triton
import triton.language as tl

from fla_edu.ops.based.call import BasedPlan
from fla_edu.ops.based.features import coefficient, pair
from fla_edu.ops.based.forward import EPSILON
from fla_edu.ops.based.intervals import load_callers_rows, store_callers_rows
from fla_edu.ops.based.naive import feature_count
from fla_edu.ops.based.records import Inputs, Options
from fla_edu.ops.based.settings import DECODE_ENTRIES, DECODE_WARPS
from fla_edu.ops.common.pieces import new_output, whole_sequence
from fla_edu.ops.common.sizes import sequences, tile_for
from fla_edu.ops.common.tiles import View, head_of, peel, view
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.operator import Results
from fla_edu.runtime.replay import contiguous, empty, replayed


@triton.jit
def gathered_features(x: tl.tensor, f: tl.tensor, plan: BasedPlan) -> tl.tensor:
    """The features `f` of the one token at `x`, read straight from memory."""
    left, right = pair(tl.minimum(f, plan.F - 1), plan.K)
    first, second = tl.load(x + left, left >= 0, other=1.0), tl.load(x + right, right >= 0, other=1.0)
    return tl.where(f < plan.F, first.to(tl.float32) * second.to(tl.float32), 0.0)


@triton.jit(do_not_specialize=["T", "H"])
def based_decode_kernel(
    q: View, k: View, v: View, o: tl.tensor, initial: tl.tensor, final: tl.tensor, cu_seqlens: tl.tensor,
    scale: tl.tensor, T: tl.tensor, H: tl.tensor, plan: BasedPlan, BF: tl.constexpr, NORMALISE: tl.constexpr,
) -> None:
    """`(S, z) += features(k) (v, 1)^T`, then `o = S^T reads / (z . reads + EPSILON)`, for each token in turn.

    The grid is (sequence, head), and a program owns one state. Lessons 05 and 12.

    The first token reads `initial`, and the others update `final` in place. `BF` is a tile that covers the features.
    """
    index = tl.program_id(0).to(tl.int64)
    head, sequence = peel(tl.program_id(0), H)
    batch, start, end = whole_sequence(sequence, cu_seqlens, T)
    q_head, k_head, v_head = head_of(q, batch, head), head_of(k, batch, head), head_of(v, batch, head)
    values, all_f = tl.arange(0, plan.BV), tl.arange(0, BF)

    if end <= start:  # an empty sequence only hands its state on
        for row in range(0, plan.F, plan.FEATURES):
            rows = row + tl.arange(0, plan.FEATURES)
            S_kept, z_kept = load_callers_rows(initial, index, rows, plan)
            store_callers_rows(final, index, rows, S_kept, z_kept, plan)
    for t in range(start, end):
        v_t = tl.load(v_head.first + t * v_head.stride + values, values < plan.V, other=0.0).to(tl.float32)
        all_writes = gathered_features(k_head.first + t * k_head.stride, all_f, plan)
        all_reads = gathered_features(q_head.first + t * q_head.stride, all_f, plan) * coefficient(all_f, scale, plan.K)
        numerators = tl.zeros((plan.FEATURES, plan.BV), tl.float32)
        denominators = tl.zeros((plan.FEATURES,), tl.float32)
        for row in range(0, plan.F, plan.FEATURES):
            f = row + tl.arange(0, plan.FEATURES)
            if t == start:
                S, z = load_callers_rows(initial, index, f, plan)
            else:
                S, z = load_callers_rows(final, index, f, plan)
                tl.debug_barrier()  # several threads may hold one entry, and all must read it before one writes it
            writes, reads = tl.gather(all_writes, f, 0), tl.gather(all_reads, f, 0)
            S, z = S + writes[:, None] * v_t[None, :], z + writes
            store_callers_rows(final, index, f, S, z, plan)
            numerators += reads[:, None] * S
            denominators += reads * z
        o_t = tl.sum(numerators, 0) / (tl.sum(denominators) + EPSILON if NORMALISE else 1.0)
        o_first = o + ((batch.to(tl.int64) * T + t) * H + head) * plan.V
        tl.store(o_first + values, o_t.to(o.dtype.element_ty), values < plan.V)
        tl.debug_barrier()  # the next token reads what this one wrote


def plan_for(x: Inputs) -> tuple[BasedPlan, int]:
    """And `BF`."""
    K, V = x.q.shape[3], x.v.shape[3]
    F, BV = feature_count(K), tile_for(V, 16, 256)
    features = DECODE_ENTRIES // BV
    plan = BasedPlan(K=constant(K), V=constant(V), F=constant(F), BV=constant(BV), FEATURES=constant(features))
    return plan, tile_for(F, features, 1024)


@replayed
def decode(x: Inputs, options: Options) -> Results:
    """The final states are made even if nobody wants them: they are the kernel's working memory."""
    (B, T, H, V), N = x.v.shape, sequences(x.v, x.cu_seqlens)
    o = new_output(x.v, (B, T, H, V), x.v.dtype, x.cu_seqlens)
    final = empty(x.v, (N, H, feature_count(x.q.shape[3]), V + 1), torch.float32)
    launch(
        based_decode_kernel, N * H, x.v.device, view(x.q, H), view(x.k, H), view(x.v, H), o, contiguous(x.initial),
        final, x.cu_seqlens, options.scale, T, H, *plan_for(x), options.use_norm, num_warps=DECODE_WARPS,
    )
    return Results(o=o, final=final if options.want_final else None)
