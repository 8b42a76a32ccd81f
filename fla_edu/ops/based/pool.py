"""The token loop of `decode.py`, on states that stay where they are. Each token reads one slot, and writes one."""

import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.based.call import BasedPlan
from fla_edu.ops.based.decode import gathered_features, plan_for
from fla_edu.ops.based.features import coefficient
from fla_edu.ops.based.forward import EPSILON
from fla_edu.ops.based.records import Inputs, Options
from fla_edu.ops.based.settings import DECODE_WARPS
from fla_edu.ops.common.pieces import ASSERTING, new_output, whole_sequence
from fla_edu.ops.common.pool_slots import SlotTable, check_slots, first_slot_of, slot_in, table_for
from fla_edu.ops.common.pools import Slots
from fla_edu.ops.common.sizes import sequences
from fla_edu.ops.common.tiles import View, head_of, load_row, peel, view
from fla_edu.ops.engine.pool import Pool
from fla_edu.runtime.launch import constant, launch
from fla_edu.runtime.replay import replayed


@triton.jit(do_not_specialize=["T", "H", "N", "size"])
def based_pool_kernel(
    q: View, k: View, v: View, o: tl.tensor, pool: Pool, table: SlotTable, cu_seqlens: tl.tensor, scale: tl.tensor,
    T: tl.tensor, H: tl.tensor, N: tl.tensor, size: tl.tensor, plan: BasedPlan, BF: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """`pool[target] = pool[source] + features(k) (v, 1)^T`, and its output, for each token in turn.

    The grid is (sequence, head), and a program owns that head in each of a sequence's slots. Lessons 05 and 12.

    A token whose slot is negative has nowhere to leave its state, so those after it add its write again.
    """
    head, sequence = peel(tl.program_id(0), H)
    batch, start, end = whole_sequence(sequence, cu_seqlens, T)
    q_head, k_head = head_of(q, batch, head), head_of(k, batch, head)
    values, all_f = tl.arange(0, plan.BV), tl.arange(0, BF)
    first = first_slot_of(table, sequence, end - start, size)
    states = pool.data + head.to(tl.int64) * pool.head

    source, unwritten = first, start
    for t in range(start, end):
        target = slot_in(table, sequence, t - start, size) if table.DRAFTS else first
        v_t = load_row(v, batch, head, t, values, values < plan.V)
        all_writes = gathered_features(k_head.first + t * k_head.stride, all_f, plan)
        all_reads = gathered_features(q_head.first + t * q_head.stride, all_f, plan) * coefficient(all_f, scale, plan.K)
        numerators = tl.zeros((plan.FEATURES, plan.BV), tl.float32)
        denominators = tl.zeros((plan.FEATURES,), tl.float32)
        for row in range(0, plan.F, plan.FEATURES):
            f = row + tl.arange(0, plan.FEATURES)
            rows, real = states + f.to(tl.int64) * pool.key, (f < plan.F) & (first >= 0)
            entries, inside = rows[:, None] + values[None, :] * pool.value, real[:, None] & (values < plan.V)[None, :]
            S = tl.load(entries + source * pool.slot, inside, other=0.0).to(tl.float32)
            z = tl.load(rows + plan.V * pool.value + source * pool.slot, real, other=0.0).to(tl.float32)
            if table.DRAFTS:
                for earlier in range(start, t):  # as a bound of this loop, Triton 3.6 would never update `unwritten`
                    if earlier >= unwritten:
                        again = gathered_features(k_head.first + earlier * k_head.stride, f, plan)
                        S += again[:, None] * load_row(v, batch, head, earlier, values, values < plan.V)[None, :]
                        z += again
            writes, reads = tl.gather(all_writes, f, 0), tl.gather(all_reads, f, 0)
            S, z = S + writes[:, None] * v_t[None, :], z + writes
            tl.debug_barrier()  # several threads may hold one entry, and all must read it before one writes it
            tl.store(entries + target * pool.slot, S, inside & (target >= 0))
            tl.store(rows + plan.V * pool.value + target * pool.slot, z, real & (target >= 0))
            numerators += reads[:, None] * S
            denominators += reads * z
        o_t = tl.sum(numerators, 0) / (tl.sum(denominators) + EPSILON if NORMALISE else 1.0)
        o_first = o + ((batch.to(tl.int64) * T + t) * H + head) * plan.V
        tl.store(o_first + values, tl.where(first >= 0, o_t, 0.0).to(o.dtype.element_ty), values < plan.V)
        source, unwritten = tl.where(target >= 0, target, source), tl.where(target >= 0, t + 1, unwritten)
        tl.debug_barrier()  # the next token reads what this one wrote
    if head == 0:
        check_slots(table, sequence, first, end - start, N, size)


@replayed
def on_a_pool(x: Inputs, options: Options, slots: Slots) -> Tensor:
    (B, T, H, V), N, pool = x.v.shape, sequences(x.v, x.cu_seqlens), x.initial
    assert pool is not None
    table, o = table_for(slots, pool, x.v, x.cu_seqlens), new_output(x.v, (B, T, H, V), x.v.dtype, x.cu_seqlens)
    rows = constant(pool.stride(2))  # at run time, each row's address would take two registers
    states = Pool(data=pool, slot=pool.stride(0), head=pool.stride(1), key=rows, value=pool.stride(3))
    launch(
        based_pool_kernel, N * H, x.v.device, view(x.q, H), view(x.k, H), view(x.v, H), o, states, table, x.cu_seqlens,
        options.scale, T, H, N, pool.shape[0], *plan_for(x), options.use_norm, num_warps=DECODE_WARPS, **ASSERTING,
    )
    return o
