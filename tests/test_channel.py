"""GLA, KDA and the gated Oja rule: their derivation, gates that differ by channel, and their own options."""

import math

import pytest
import torch
from support import (
    DEVICE,
    SMALL,
    assert_close,
    assert_same,
    assert_within,
    backends,
    check,
    draw,
    everything,
    got_and_wanted,
    packing,
    running_on,
)

from fla_edu import ops
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.contract.inputs import Shape
from fla_edu.ops.channel import naive
from fla_edu.ops.common.l2norm_naive import normalise
from fla_edu.ops.delta import naive as delta
from fla_edu.runtime.interpreter import watching

rules = pytest.mark.parametrize("rule", ["gla", "kda", "oja"])
erasers = pytest.mark.parametrize("rule", ["kda", "oja"])
two_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
ONE = SMALL._replace(H=1)


def exact(rule, reset=None):
    x = inputs.draw(OPERATORS[rule], Shape(2, 23, 3, 4, 5), torch.float64, "cpu")
    if reset:
        x[OPERATORS[rule].gate][:, 9, :, 1:3] = reset
    if "beta" in x:
        x["beta"][:, 3] = 0
    return list(compare.leaves(x).values())


def test_the_loops_by_hand():
    """The state is [[1, 2], [3, 4]], and the gate halves channel 0. Then one token writes, with `beta = 0.5`."""
    state, beta = torch.tensor([[1.0, 2], [3, 4]])[None, None], torch.full((1, 1, 1), 0.5)
    q, k, v, g = (torch.tensor(x).view(1, 1, 1, 2) for x in ([1.0, 1], [1.0, 0], [0.0, 1], [math.log(0.5), 0]))
    for (o, final), want in [
        (naive.gla_recurrent(q, k, v, g, 2, state), [[0.5, 2], [3, 4]]),
        (naive.kda_recurrent(q, k, v, g, beta, 2, state), [[0.25, 1], [3, 4]]),
        (naive.oja_recurrent(q, k, v, g, beta, 2, state), [[0.5, 1.5], [1.5, 2]]),
    ]:
        torch.testing.assert_close(final[0, 0], torch.tensor(want))
        torch.testing.assert_close(o.flatten(), 2 * torch.tensor(want).sum(0))


def test_kda_with_equal_channels_is_the_gated_delta_rule():
    q, k, v, g, beta, state = exact("kda")
    got = naive.kda_recurrent(q, k, v, g[..., :1].expand_as(g), beta, 0.3, state)
    torch.testing.assert_close(got, delta.recurrent(q, k, v, g[..., 0], beta, 0.3, state))


@pytest.mark.parametrize("reset", [None, -1e9, -math.inf])
def test_the_levels_make_up_the_mask(reset):
    q, k, _, g, _ = exact("gla", reset)
    below = naive.decay_mask(g) * torch.ones(23, 23).tril(-1)[..., None]
    weights = torch.randn(2, 3, 23, 23).double()
    torch.testing.assert_close(naive.pairs(q, k, g), torch.einsum("bihk,bjhk,bhijk->bhij", q, k, below))
    torch.testing.assert_close(naive.mix(weights, k, g), torch.einsum("bhij,bjhk,bhijk->bihk", weights, k, below))
    torch.testing.assert_close(naive.mix(weights, q, g, True), torch.einsum("bhij,bihk,bhijk->bjhk", weights, q, below))


@rules
@pytest.mark.parametrize("reset", [None, -1e9, -math.inf])
@pytest.mark.parametrize("chunk", [1, 8, 23])
def test_the_chunked_form_and_its_backward(rule, reset, chunk):
    *tensors, state = x = exact(rule, reset)
    want = getattr(naive, f"{rule}_recurrent")(*tensors, 0.3, state)
    torch.testing.assert_close(naive.chunked(getattr(naive, f"{rule}_chunk"), tensors, 0.3, state, chunk), want)
    first = [t[:, :chunk].detach().requires_grad_() for t in x[:-1]]
    want = getattr(naive, f"{rule}_recurrent")(*first, 0.3, state)
    do, dstate = map(torch.randn_like, want)
    got = getattr(naive, f"{rule}_chunk_backward")(*first, state, do, dstate, 0.3)
    torch.testing.assert_close(got, torch.autograd.grad(want, [*first, state], (do, dstate)))


def side_by_side(g):
    """Channels that never decay, beside ones that forget at once, and ones that are reset now and then."""
    g[..., 0::4], g[..., 1::4], g[..., 2::8] = 0, -30, -math.inf
    g[:, 3::17, :, 3::4] = -math.inf


@rules
@two_dtypes
@pytest.mark.parametrize(("T", "K"), [(70, 32), pytest.param(8192, 128, marks=pytest.mark.gpu)])
def test_channels_that_never_decay_beside_ones_that_are_reset(rule, dtype, T, K):
    op = OPERATORS[rule]
    x = draw(op, Shape(1, T, 1, K, K), dtype)
    side_by_side(x[op.gate])
    check(op, x, "triton")


@pytest.mark.parametrize(("finest", "rule"), list(enumerate(["oja", "kda", "gla"] * 2)))
def test_a_chunk_takes_only_the_levels_that_it_needs(rule, finest):
    """One channel, in the second tile, whose factors reach 2 ** 59 on that level. The next chunk stays gentle."""
    op = OPERATORS[rule]
    x = draw(op, ONE._replace(**{"V" if op.mirrored else "K": 72}))
    x[op.gate][:, :64, :, 70] = -59 * math.log(2) / 2**finest
    with running_on("triton") as launches:
        assert_within(compare.errors(op, x, "triton"), 1e-2)
    prepared = next(arguments[1] for name, _, arguments in launches if name == "channel_prepare_kernel")
    assert prepared.finest.flatten().tolist() == [finest, 5]


@rules
@pytest.mark.parametrize(("size", "dtype"), [(7, torch.float16), (17, torch.bfloat16), (40, torch.bfloat16)], ids=str)
def test_tiles_wider_than_the_head_stay_in_bounds(rule, size, dtype):
    """In the interpreter, which shows every address."""
    x = inputs.draw(OPERATORS[rule], Shape(1, 5, 1, size, size), dtype, "cpu")
    accesses = []
    with watching(accesses.append):
        everything(OPERATORS[rule], x, "triton")
    assert accesses and {access.kernel for access in accesses if not access.in_bounds} == set()


@pytest.mark.parametrize("gate", [-0.8, -1.25])
def test_dg_where_its_paths_must_cancel(gate):
    """With plain bfloat16 products this error is above the bound."""
    x = draw(OPERATORS["gla"], Shape(1, 64, 1, 64, 64), state=False)
    with running_on("triton"):
        assert compare.errors(OPERATORS["gla"], x | {"g": torch.full_like(x["g"], gate)}, "triton")["dg"] < 3e-3


def test_tiny_gates_keep_their_digits():
    """They are below the normal range of float16, in which the tensor cores add them."""
    x = draw(OPERATORS["gla"], Shape(1, 256, 1, 32, 16))
    x |= {"k": 0 * x["k"], "g": torch.full_like(x["g"], -1.5e-8), "S": torch.ones_like(x["S"])}
    with running_on("triton"):
        lost = 1 - OPERATORS["gla"](x, backend="triton")["final_S"]
    torch.testing.assert_close(lost, torch.full_like(lost, 256 * 1.5e-8), rtol=0.2, atol=0)


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_factors_leave_range_for_the_inputs(factor):
    op = OPERATORS["gla"]
    x = draw(op, ONE, state=False)
    x["g"][:] = -59 * math.log(2) / 32

    def run(factor):
        return compare.with_gradients(lambda x: op(x, backend="triton"), x | {"k": x["k"] * factor})

    with running_on("triton"):
        got, want = run(factor), run(1)
    assert_close({name: y if name == "dk" else y / factor for name, y in got.items()}, want, 1e-6)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("gla", Shape(2, 270, 1, 32, 16)), ("oja", Shape(1, 400, 1, 24, 32, offsets=(0, 50, 330, 390)))],
)
def test_states_pass_through_whole_segments(name, shape, short_segments):
    op = OPERATORS[name]
    x = draw(op, shape)
    check(op, x | {name: x[name] / 32 for name in op.extras}, "triton", **packing(op, shape))


@erasers
@pytest.mark.parametrize("beta", [0, 1e-20])
def test_a_vanishing_step_still_has_its_gradient(rule, beta):
    x = draw(OPERATORS[rule], ONE)
    x["beta"][:, ::2] = beta
    check(OPERATORS[rule], x, "triton")


@erasers
@backends
def test_a_state_beyond_float16(rule, backend):
    op = OPERATORS[rule]
    short, long = ("v", "k") if op.mirrored else ("k", "v")
    x = draw(op, ONE, torch.float16)
    x |= {"q": x["q"] / 256, short: x[short] / 256, long: x[long] * 512, "beta": x["beta"] * 65536, "S": x["S"] * 1e5}
    weights = {"o": draw(op, ONE, torch.float16, seed=1)["v"] / 256}
    got, want = got_and_wanted(op, x, weights, backend)
    assert want["final_S"].abs().max() > 65504
    assert_close(got, want, TOLERANCE[torch.float16])


@erasers
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.bfloat16, 0.25)], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("T", "H", "K"), [(130, 1, 32), pytest.param(16384, 4, 128, marks=pytest.mark.gpu)])
def test_one_vector_erases_again_and_again(rule, dtype, bound, T, H, K):
    """With no decay to damp it. `tests/test_bench.py` holds the 16-bit errors beside the peer's."""
    op = OPERATORS[rule]
    x = inputs.with_keys_alike(draw(op, Shape(1, T, H, K, K), dtype, state=False), 0)
    with running_on("triton"):
        assert_within(compare.errors(op, x | {op.gate: 0 * x[op.gate]}, "triton"), bound)


@backends
@pytest.mark.parametrize("name", ["kda_l2", "oja_l2", "oja_l2_decode"])
def test_normalising_rows_of_any_length_in_shared_heads(name, backend):
    op = OPERATORS[name]
    x = draw(op, SMALL._replace(T=20, H=1, group=2), torch.float32)
    x["q"][:, 3] *= 1e-3
    x["k"][:, 4] *= 1e4
    check(op, x, backend)
    x["q"][:, :2] = x["k"][:, :2] = 0
    check(op, x, backend)


@backends
@pytest.mark.parametrize("name", ["oja", "oja_decode"])
@pytest.mark.parametrize(
    ("flags", "normalised"),
    [
        ({"use_q_l2norm": True}, "q"),
        ({"use_k_l2norm": True, "use_qk_l2norm_in_kernel": False}, "k"),
        ({"use_q_l2norm": True, "use_qk_l2norm_in_kernel": True}, "qk"),
        ({"use_qk_l2norm_in_kernel": False}, ""),
    ],
    ids=["q", "k", "both", "neither"],
)
def test_ojas_norm_flags(name, flags, normalised, backend):
    op = OPERATORS[name]
    x = draw(op, ONE._replace(T=5), torch.float32)

    def by_hand(x):
        return compare.expected(op, x | {name: normalise(x[name]) for name in normalised})

    with running_on(backend):
        got = compare.with_gradients(lambda x: op(x, backend=backend, **flags), x)
        got["no grad"] = op(x, backend=backend, **flags)["o"]
    want = compare.with_gradients(by_hand, compare.leaves(x, torch.float64))
    assert_close(got, want | {"no grad": want["o"]}, 1e-4)


@pytest.mark.parametrize("name", ["oja_l2_decode", "kda_l2_decode"])
def test_decoding_a_state_that_takes_several_programs(name):
    op, shape = OPERATORS[name], Shape(1, 4, 1, 200, 256, offsets=(0, 1, 3))
    x = draw(op, shape, torch.float32)
    with running_on("triton") as launches:
        got = op(x, backend="triton", **packing(op, shape))
    assert [programs > 2 for kernel, programs, _ in launches if kernel == op.kernel] == [True]
    assert_close(got, compare.expected(op, compare.leaves(x, torch.float64), **packing(op, shape)), 1e-4)


@pytest.mark.parametrize("function", [ops.chunk_gated_oja_rule, ops.fused_recurrent_gated_oja_rule])
def test_ojas_arguments_by_position(function):
    op = OPERATORS["oja"]
    x, offsets = draw(op, ONE._replace(T=5, offsets=(0, 2, 5))), torch.tensor([0, 2, 5])
    *tensors, state = x.values()
    o, final = function(*tensors, 0.5, state, True, False, True, offsets.to(DEVICE), offsets)
    want = op(x, function, scale=0.5, use_k_l2norm=True, cu_seqlens=offsets.to(DEVICE))
    assert_same({"o": o, "final_S": final}, want)


def test_glas_gate_has_two_names():
    q, k, v, g = draw(OPERATORS["gla_decode"], state=False).values()
    assert torch.equal(ops.fused_recurrent_gla(q, k, v, gk=g)[0], ops.fused_recurrent_gla(q, k, v, g)[0])
    for arguments, error, words in [
        ({"g": g, "gk": g}, TypeError, "both g and gk"),
        ({}, TypeError, "g is a NoneType"),
        ({"gk": g[..., 0]}, ValueError, r"gk has shape .* expected \[B, T, H, K\]"),
        ({"gk": g, "gv": v}, TypeError, "does not support 'gv'"),
    ]:
        with pytest.raises(error, match=words):
            ops.fused_recurrent_gla(q, k, v, **arguments)
