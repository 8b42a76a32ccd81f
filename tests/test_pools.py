"""Decoding on a pool of states: slots, drafts and their mistakes, for the operators and the convolution."""

import pytest
import torch
from offline import compiling
from support import DEVICE, SMALL, assert_close, assert_same, backends, fit, in_pytorch, operators, running_on
from test_contract_mistakes import fails_on_the_device

from fla_edu import ops
from fla_edu.contract import fused, pooled
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.ops.common import pools
from fla_edu.runtime import interpreter

DELTA = OPERATORS["gated_delta_decode"]
FAMILIES = "simple_gla", "gamma_gla", "linear_normalised", "based", "gated_delta", "kda_raw", "oja_l2", "dplr"
families = pytest.mark.parametrize("name", [f"{name}_decode" for name in FAMILIES])

# The tokens, the slots in a pool of 7, and the accepted tokens.
CALLS = {
    "one token": (SMALL._replace(B=3, T=1), [5, -1, 0], None),
    "packed": (SMALL._replace(T=7, offsets=(0, 2, 2, 3, 6)), [6, 1, -3, 2], None),
    "drafts": (SMALL._replace(B=3, T=2), [[4, 1], [-1, -1], [0, 5]], [2, 1, 1]),
    "packed drafts": (SMALL._replace(T=6, offsets=(0, 3, 3, 5)), [[4, -1, 6], [1, -1, -1], [0, 5, 2]], [1, 1, 3]),
}
calls = pytest.mark.parametrize("call", CALLS)


def integers(values, dtype=torch.int32):
    return None if values is None else torch.tensor(values, dtype=dtype, device=DEVICE)


def prepared(op, call, dtype=torch.float32, **sizes):
    shape, slots, accepted = CALLS[call]
    x = pooled.draw(op, fit(op, shape._replace(**sizes)), 7, dtype, DEVICE)
    return x, integers(slots), integers(accepted), shape.cu_seqlens(DEVICE)


def wanted(op, x, slots, accepted, offsets):
    return pooled.expected(pooled.definition_of(op), x, x["v"], slots, accepted, offsets.get("cu_seqlens"))


def assert_the_rest_is_untouched(got, before, want):
    for name in got.keys() - {"o"}:
        same = (want[name] == before[name]).flatten(1).all(1)
        assert same.any() and torch.equal(got[name][same], before[name][same])


@families
@calls
@backends
def test_a_step(name, call, backend):
    op = OPERATORS[name]
    x, slots, accepted, offsets = prepared(op, call, H=1, group=2)
    with running_on(backend) as launches:
        got = pooled.step(op, x, slots, accepted, backend=backend, **offsets)
    want = wanted(op, x, slots, accepted, offsets)
    assert_close(got, want, TOLERANCE[torch.float32])
    assert_the_rest_is_untouched(got, x, want)
    if backend == "triton":
        ran = {kernel for kernel, *_ in launches} - {"zero_padding_kernel"}
        assert ran == {"based_pool_kernel" if op.taylor else "pool_kernel"}


@operators(lambda op: op.stateful)
@in_pytorch
def test_every_operator_takes_slots(op, backend):
    x, slots, accepted, offsets = prepared(op, "drafts", torch.float64)
    got = pooled.step(op, x, slots, accepted, backend=backend)
    assert_close(got, wanted(op, x, slots, accepted, offsets), TOLERANCE[torch.float64])


@backends
@pytest.mark.parametrize("call", ["one token", "drafts"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_pool_in_16_bits(backend, call, dtype):
    x, slots, accepted, offsets = prepared(DELTA, call, dtype)
    x["S"] = x["S"].to(dtype)
    got, want = pooled.step(DELTA, x, slots, accepted, backend=backend), wanted(DELTA, x, slots, accepted, offsets)
    assert got["S"].dtype == got["o"].dtype == dtype
    assert_close(got, want, TOLERANCE[dtype])


@backends
@pytest.mark.parametrize("name", ["gated_delta_decode", "oja_decode"])
def test_transposed_states_inside_larger_pages(backend, name):
    op = OPERATORS[name]
    x, slots, accepted, offsets = prepared(op, "drafts", K=24, V=40)
    pages = torch.full((7, 2 * 24 * 40 + 9), 3.0, device=DEVICE)
    pool = pages[:, 9:].unflatten(1, (2, 40, 24)).copy_(x["S"].mT)
    options = {"ssm_state_indices": slots, "num_accepted_tokens": accepted, "inplace_final_state": True}
    got = op(x | {"S": pool}, state_v_first=True, backend=backend, **options)
    assert got["final_S"].data_ptr() == pool.data_ptr() and got["final_S"].stride() == pool.stride()
    assert_close({"o": got["o"], "S": pool.mT}, wanted(op, x, slots, accepted, offsets), TOLERANCE[torch.float32])
    assert (pages[:, :9] == 3).all()


@backends
def test_a_prompt_goes_into_its_slot(backend):
    op, shape = OPERATORS["gated_delta"], SMALL._replace(H=1, offsets=(0, 4, 9, 70))
    x, slots, offsets = pooled.draw(op, shape, 4, torch.float32, DEVICE), integers([3, -1, 1]), shape.cu_seqlens(DEVICE)
    with running_on(backend) as launches:
        got = pooled.step(op, x, slots, backend=backend, **offsets)
    assert_close(got, wanted(op, x, slots, None, offsets), TOLERANCE[torch.float32])
    assert "pool_kernel" not in {kernel for kernel, *_ in launches}


@backends
def test_in_place_without_slots(backend):
    x = pooled.draw(DELTA, SMALL._replace(B=2, T=2), 2, torch.float32, DEVICE)
    want = DELTA(x, backend=backend)
    got = DELTA(x, backend=backend, inplace_final_state=True, output_final_state=False)
    assert got["final_S"] is x["S"]
    assert_close(got, want, 1e-6)


@backends
def test_a_skipped_row_may_hold_anything(backend):
    x, slots, accepted, _ = prepared(DELTA, "drafts")
    want = pooled.step(DELTA, x, slots, accepted, backend=backend)
    for name in x.keys() - {"S"}:
        x[name][1] = torch.nan
    assert_same(pooled.step(DELTA, x, slots, integers([2, 0, 1]), backend=backend), want)
    nothing = pooled.step(DELTA, x, slots * 0 - 1, accepted, backend=backend)
    assert torch.equal(nothing["S"], x["S"]) and not nothing["o"].any()


@backends
def test_a_rejected_draft_leaves_no_trace(backend):
    """Also in a pool that rounds: the tokens that count give the bits that they give one at a time."""
    x = pooled.draw(DELTA, SMALL._replace(T=5), 3, torch.bfloat16, DEVICE)
    pool = x.pop("S").bfloat16()
    slots, alone = integers([[0, 1, 2]]), pool.clone()

    def step(pool, tokens, slots, **options):
        given = {name: t[:, tokens] for name, t in x.items()} | {"S": pool}
        return DELTA(given, backend=backend, inplace_final_state=True, ssm_state_indices=slots, **options)["o"]

    got = [step(pool, [0, 1, 4], slots)[:, :2], step(pool, [2, 3], slots, num_accepted_tokens=integers([2]))]
    want = [step(alone, [t], slots[:, :1]) for t in range(4)]
    assert torch.equal(torch.cat(got, 1), torch.cat(want, 1)) and torch.equal(pool[1], alone[0])


def test_later_calls_see_new_slots_and_check_them():
    """From the third call on, a step is replayed."""
    x, slots, accepted, offsets = prepared(DELTA, "drafts")
    for _ in range(4):
        slots = slots.roll(1, 0)
        got = pooled.step(DELTA, x, slots, accepted, backend="triton")
        assert_close(got, wanted(DELTA, x, slots, accepted, offsets), TOLERANCE[torch.float32])
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="beyond the pool"):
            pooled.step(DELTA, x, slots + 7, accepted, backend="triton")


@backends
def test_a_backward_that_saved_the_pool_notices(backend):
    x, slots, *_ = prepared(DELTA, "one token")
    weight = torch.ones((), device=DEVICE, requires_grad=True)
    for _ in range(3):
        loss = (weight * x["S"]).sum()
        DELTA(x, backend=backend, inplace_final_state=True, ssm_state_indices=slots)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@backends
def test_under_inference_mode(backend):
    with torch.inference_mode():
        x, slots, accepted, offsets = prepared(DELTA, "one token")
        for _ in range(3):
            got = pooled.step(DELTA, x, slots, backend=backend)
            assert_close(got, wanted(DELTA, x, slots, accepted, offsets), TOLERANCE[torch.float32])


@backends
@pytest.mark.parametrize("name", ["gated_delta_decode", "linear_normalised_decode"])
def test_compiled(backend, name):
    torch.compiler.reset()
    op = OPERATORS[name]
    x, slots, accepted, offsets = prepared(op, "packed drafts")
    function = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    with running_on(backend):
        got = pooled.step(op, x, slots, accepted, function=function, backend=backend, **offsets)
    assert_same(got, pooled.step(op, x, slots, accepted, backend=backend, **offsets))


@pytest.mark.gpu
@families
def test_a_cuda_graph_sees_new_slots(name):
    op = OPERATORS[name]
    x, slots, accepted, offsets = prepared(op, "packed drafts")
    pooled.step(op, x, slots, accepted, **offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = pooled.step(op, x, slots, accepted, **offsets)
    slots.copy_(slots.roll(1, 0))
    accepted.fill_(1)
    graph.replay()
    assert_close(got, wanted(op, x, slots, accepted, offsets), TOLERANCE[torch.float32])


BAD_VALUES = {
    "a slot is beyond the pool": ([[4, 1], [-1, -1], [0, 7]], [1, 1, 1]),
    "two sequences have the same slot": ([[4, 1], [-1, -1], [0, 4]], [1, 1, 1]),
    "num_accepted_tokens is out of range": ([[4, 1], [-1, -1], [0, 5]], [1, 1, 3]),
    "a sequence has more tokens": ([[4], [-1], [0]], [1, 1, 1]),
}


@backends
@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_change_nothing(backend, message):
    x = {name: t.cpu() for name, t in prepared(DELTA, "drafts")[0].items()}
    before, (slots, accepted) = x["S"].clone(), map(torch.tensor, BAD_VALUES[message])
    with pytest.raises(ValueError, match=message):
        DELTA(x, backend=backend, inplace_final_state=True, ssm_state_indices=slots, num_accepted_tokens=accepted)
    assert torch.equal(x["S"], before)


@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_that_the_host_cannot_see_stay_in_bounds(message, monkeypatch):
    monkeypatch.setattr(pools, "check", lambda *_: None)
    x, accesses = {name: t.cpu() for name, t in prepared(DELTA, "drafts")[0].items()}, []
    with interpreter.watching(accesses.append):
        pooled.step(DELTA, x, *map(torch.tensor, BAD_VALUES[message]), backend="triton")
    assert accesses and all(access.in_bounds for access in accesses)


@pytest.mark.gpu
@backends
@pytest.mark.parametrize("message", BAD_VALUES)
def test_bad_values_on_a_gpu(backend, message):
    mistake = f"""
from fla_edu.contract import pooled
row, pool = op, pooled.draw(op, SMALL._replace(B=3, T=2), 7, torch.float32, "cuda")
bad = [torch.tensor(values).cuda() for values in {BAD_VALUES[message]}]
op = lambda x, backend, cu_seqlens: pooled.step(row, pool, *bad, backend=backend)"""
    fails_on_the_device(message, name="gated_delta_decode", backend=backend, good_calls=0, mistake=mistake)


def test_mistakes():
    x, slots, accepted, _ = prepared(DELTA, "drafts")
    right = {"inplace_final_state": True, "ssm_state_indices": slots, "num_accepted_tokens": accepted}
    for inputs, options, error, words in [
        ({}, {"inplace_final_state": False}, ValueError, "without inplace_final_state"),
        ({}, {"inplace_final_state": 1}, TypeError, "inplace_final_state"),
        ({}, {"ssm_state_indices": slots.tolist()}, TypeError, "ssm_state_indices is a list"),
        ({}, {"ssm_state_indices": slots.float()}, TypeError, "ssm_state_indices has dtype"),
        ({}, {"ssm_state_indices": slots[:2]}, ValueError, "ssm_state_indices has shape"),
        ({}, {"ssm_state_indices": slots.to("meta")}, ValueError, "ssm_state_indices is on meta"),
        ({}, {"ssm_state_indices": slots[:, 0]}, ValueError, "num_accepted_tokens came without drafts"),
        ({}, {"num_accepted_tokens": accepted[:2]}, ValueError, "num_accepted_tokens has shape"),
        ({}, {"return_intermediate_states": True}, ValueError, "expected one of them"),
        ({"S": None}, {}, ValueError, "without initial_state"),
        ({"S": x["S"][:, :1]}, {}, ValueError, "a pool of one state or more"),
        ({"S": x["S"][:1].expand_as(x["S"])}, {}, ValueError, "share memory"),
        ({"v": x["v"].clone().requires_grad_()}, {}, ValueError, "requires a gradient"),
    ]:
        with pytest.raises(error, match=words):
            DELTA(x | inputs, **right | options)


@backends
@pytest.mark.parametrize("call", [*CALLS, "prompts"])
@pytest.mark.parametrize(("W", "dtype"), [(4, torch.float32), (3, torch.bfloat16), (1, torch.float16)], ids=str)
def test_the_convolution_takes_the_same_slots(backend, call, W, dtype):
    shape, slots, accepted = CALLS.get(call, (SMALL._replace(B=2, T=20), [4, 2], None))
    slots, accepted, offsets = integers(slots), integers(accepted), shape.cu_seqlens(DEVICE)
    size = shape.B, shape.T, 20
    x = fused.draw(dtype, DEVICE, x=size, residual=size, weight=(20, W), bias=(20,), initial_state=(7, 20, W))
    with running_on(backend):
        got = fused.on_a_pool(x, slots, accepted, backend=backend, **offsets)
    want = pooled.expected(fused.of_one_sequence, x, x["x"], slots, accepted, offsets.get("cu_seqlens"))
    assert got["o"].dtype == dtype and torch.equal(got["initial_state"], want["initial_state"])
    assert_close(got, want, TOLERANCE[dtype])


def test_the_convolutions_mistakes():
    x, pool, weight = torch.ones(2, 8, device=DEVICE), *torch.ones(6, 8, 4, device=DEVICE).split([5, 1])
    for options, error, words in [
        ({"conv_state_indices": integers([0, 1, 2])}, ValueError, "conv_state_indices has shape"),
        ({"conv_state_indices": [0, 1]}, TypeError, "conv_state_indices is a list"),
        ({}, ValueError, "one state per sequence"),
        ({"conv_state_indices": integers([0, 1]), "bias": x[0].clone().requires_grad_()}, ValueError, "a gradient"),
    ]:
        with pytest.raises(error, match=words):
            ops.causal_conv1d_update(x, pool, weight=weight[0], **options)


@pytest.mark.oldest
def test_baseds_loop_carries_its_last_written_token():
    """Triton 3.6 drops a carried value whose only use is as a bound of an inner loop, which no interpreter shows."""
    op = OPERATORS["based_decode"]
    x, slots, accepted, _ = prepared(op, "drafts")
    with compiling(90) as binaries:
        pooled.step(op, x, slots, accepted, backend="triton")
    outer = next(line for line in binaries[0].asm["ttgir"].splitlines() if "scf.for" in line)
    assert "-> (i64, i32)" in outer
