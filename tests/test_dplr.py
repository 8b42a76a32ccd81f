"""What is particular to DPLR and to the rules that are rewritten as other operators' calls."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, SMALL, assert_close, assert_within, backends, check, draw, running_on

from fla_edu import ops
from fla_edu.contract import compare, definitions, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.ops.channel.naive import chunked
from fla_edu.ops.dplr import naive
from fla_edu.runtime import hardware

DPLR = OPERATORS["dplr"]


@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_the_chunked_form_is_the_loop(chunk):
    *x, state = draw(DPLR, SMALL._replace(T=11), torch.float64).values()
    got, want = chunked(naive.one_chunk, x, 0.5, state, chunk), naive.recurrent(*x, 0.5, state)
    assert_close(dict(enumerate(got)), dict(enumerate(want)), 1e-12)


@backends
def test_a_reads_the_whole_state_before_a_reset(backend):
    """Dividing `a` by the decay would give NaN here. Resets lie on both sides of a chunk's edge."""
    x = draw(DPLR, SMALL._replace(H=1), torch.float32)
    x["gk"][:, [0, 31, 32, 33, 50]] = -torch.inf
    check(DPLR, x, backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_and_b_may_share_their_size_in_any_way(dtype):
    """In float32 beside 16 bits, and far beyond the range of float16."""
    x = draw(DPLR, SMALL._replace(H=1), dtype)
    check(DPLR, x | {"a": x["a"].float() * 2**20, "b": x["b"].float() * 2**-20}, "triton")


@pytest.mark.parametrize(("state", "upstream", "first_gate"), [(2e6, 1e-3, 0), (1e7, 1, -14), (1e-3, 1e3, 0)])
def test_float16_tiles_have_units(state, upstream, first_gate, unreplayed):
    """States far out of range, and one that is read only after a steep decay, which is itself rounded to float16."""
    x = draw(DPLR, SMALL._replace(T=35, H=1), torch.float16)
    x["S"] *= state
    x["gk"][:, 0] += first_gate
    x["q"] /= 1 if first_gate else 1024
    x["a"][:, 0] *= not first_gate
    weights = {"o": (upstream * compare.weights_for({"o": x["v"]})["o"]).half()}
    with running_on("triton") as launches:
        got = compare.with_gradients(lambda x: DPLR(x, backend="triton"), x, weights)
    want = compare.with_gradients(lambda x: compare.expected(DPLR, x), compare.leaves(x, torch.float64), weights)
    assert {given[1].readers.dtype for name, _, given in launches if name == "dplr_prepare_kernel"} == {torch.float16}
    in_range = [name for name in want if want[name].abs().max() < torch.finfo(got[name].dtype).max]
    assert len(in_range) >= len(want) - 1
    assert_within({name: compare.error(got[name], want[name]) for name in in_range}, 8e-3 if first_gate else 2e-3)


@pytest.mark.parametrize(
    "factors",
    [{}, {"q": 2**-8, "k": 2**-8, "p": 2**-8, "v": 512, "beta": 65536, "S": 1e5, "o": 2**-8}, {"v": 2**11, "o": 2**-9}],
    ids=["usual", "states and updates", "values"],
)
def test_comba_has_a_unit_for_each_token_in_float16(factors, unreplayed):
    """`dbeta` comes from `dv`, which must keep its digits where `beta` is 0. The second interval has two chunks."""
    op = OPERATORS["comba"]
    x = draw(op, inputs.Shape(1, 105, 1, 72, 80), torch.float16)
    x = {name: t * factors.get(name, 1) for name, t in x.items()}
    x["beta"][:, ::3] = 0
    weights = {"o": (factors.get("o", 1) * compare.weights_for({"o": x["v"]})["o"]).half()}
    with running_on("triton") as launches:
        got = compare.with_gradients(lambda x: op(x, backend="triton"), x, weights)
    want = compare.with_gradients(lambda x: compare.expected(op, x), compare.leaves(x, torch.float64), weights)
    known = next(given[0] for name, _, given in launches if name == "comba_gradients_kernel")
    assert (known.u.data.dtype == torch.float16) == hardware.describe(torch.device(DEVICE)).is_hopper
    assert_close(got, want, 2e-3)


@pytest.mark.parametrize("name", ["gdn2", "comba"])
def test_own_kernels_with_resets_shared_heads_and_padding(name):
    op, shape = OPERATORS[name], SMALL._replace(T=72, H=1, group=2, offsets=(0, 3, 70))
    x = draw(op, shape, torch.float32)
    x["g"][:, [3, 31, 32, 63, 64]], x["g"][:, 40:50] = -torch.inf, -30
    assert op.kernel in check(op, x, "triton", **shape.cu_seqlens(DEVICE))


@pytest.mark.parametrize("name", ["gdn2", "comba"])
def test_own_kernels_leave_other_options_to_dplr(name):
    op = OPERATORS[name]
    x = draw(op, SMALL._replace(T=5, H=1, V=8), torch.float32)
    want = op(x, backend="torch")
    for option, kernel in ("state_v_first", op.kernel), ("batch_invariant", DPLR.kernel):
        as_asked = (lambda state: state.mT) if option == "state_v_first" else (lambda state: state)
        with running_on("triton") as launches:
            got = op(x | {"S": as_asked(x["S"])}, backend="triton", **{option: True})
        assert {op.kernel, kernel} & {ran for ran, *_ in launches} == {kernel}
        assert_close(got | {"final_S": as_asked(got["final_S"])}, want, 1e-4)


@pytest.mark.parametrize(("name", "normalised"), [("comba", True), ("gdn2", False)])
def test_own_kernels_with_the_other_choice_of_norms(name, normalised):
    op = replace(OPERATORS[name], fixed={"use_qk_l2norm_in_kernel": normalised})
    x = draw(op, SMALL._replace(T=9, H=1, group=2), torch.float32)
    x["k"] /= 1 if normalised else 8
    with running_on("triton") as launches:
        got = compare.with_gradients(lambda x: op(x, backend="triton"), x)
    assert op.kernel in {ran for ran, *_ in launches}
    assert_close(got, compare.with_gradients(lambda x: op(x, backend="torch"), x), 1e-4)


def test_rwkv7_is_dplr_by_other_names():
    x = draw(DPLR, SMALL._replace(T=3), state=False)
    want, renamed = ops.chunk_dplr_delta_rule(**x, scale=1.0)[0], [x[name] for name in ("q", "gk", "k", "v", "a", "b")]
    assert torch.equal(ops.chunk_rwkv7(*renamed, safe_gate=True, lower_bound=-0.6, chunk_size=64)[0], want)
    assert compare.error(ops.fused_recurrent_rwkv7(*renamed, 1.0)[0], want) < 1e-2
    with pytest.raises(TypeError, match="scale"):
        ops.fused_recurrent_rwkv7(*renamed)
    with pytest.raises(ValueError, match="^w has shape"):
        ops.chunk_rwkv7(renamed[0], x["gk"][..., 0], *renamed[2:])


def test_comba_decodes_only_by_keyword():
    with pytest.raises(TypeError, match="positional"):
        ops.fused_recurrent_comba(*draw(OPERATORS["comba_decode"], state=False).values())


@pytest.mark.parametrize(
    ("backend", "dtype", "bound"),
    [("torch", torch.float64, None), ("triton", torch.float32, None), ("triton", torch.bfloat16, -5.0)], ids=str,
)
def test_gdn2_takes_a_raw_gate(backend, dtype, bound):
    op = OPERATORS["gdn2"]
    shape = SMALL._replace(T=9, H=4)  # the gradient of `A_log` is one sum for each head
    x = draw(op, shape, dtype)
    x |= {"A_log": x["g"][0, 0, :, 0], "dt_bias": x["g"][0, 1].flatten() - 3}
    x["g"] = draw(op, shape, x["g"].dtype, seed=1)["k"]
    rule, options = definitions.raw(op.definition, bound), {"use_gate_in_kernel": True, "lower_bound": bound}
    weights = compare.weights_for({"o": x["v"], "final_S": x["S"]})
    want = compare.with_gradients(lambda x: rule(x | {"beta": x["g"]}, 0.5), compare.leaves(x, torch.float64), weights)
    with running_on(backend):
        got = compare.with_gradients(lambda x: op(x, scale=0.5, backend=backend, **options), x, weights)
    assert_close(got, want, TOLERANCE[dtype])


def product_inputs(n, dtype, offsets=None):
    x = inputs.draw(OPERATORS["gated_delta_l2"], inputs.Shape(1, 20 * n, 1, 32, 16, 2, offsets), dtype, DEVICE)
    return x | {"q": x["q"][:, :20], "g": x["g"][:, :20]}


def product_loop(x, n):
    """The delta rule's own loop, a token's steps at a time."""
    state, outputs = x["S"], []
    for t in range(x["q"].shape[1]):
        steps = {name: x[name][:, n * t : n * t + n] for name in ("k", "v", "beta")}
        steps |= {"q": x["q"][:, [t] * n], "S": x["g"][:, t, :, None, None].exp() * state}
        o, state = compare.expected(OPERATORS["gated_delta_l2"], steps | {"g": 0 * steps["beta"]}).values()
        outputs.append(o[:, -1])
    return {"o": torch.stack(outputs, 1), "final_S": state}


def product(x, n, function=ops.chunk_gated_delta_product, **options):
    return OPERATORS["gated_delta_l2"](x, function, num_householder=n, **options)


@backends
@pytest.mark.parametrize(("n", "dtype"), [(1, torch.float32), (3, torch.bfloat16)], ids=str)
def test_delta_product(backend, n, dtype):
    x = product_inputs(n, dtype)
    weights = compare.weights_for(product(x, n, backend="torch"))
    with running_on(backend):
        got = compare.with_gradients(lambda x: product(x, n, backend=backend), x, weights)
    want = compare.with_gradients(lambda x: product_loop(x, n), compare.leaves(x, torch.float64), weights)
    assert_close(got, want, TOLERANCE[dtype])


def test_delta_product_packed_and_without_gates():
    x = product_inputs(2, torch.float64, offsets=(0, 1, 2))
    offsets = torch.tensor([0, 6, 19], device=DEVICE)
    got = product(x | {"g": None}, 2, ops.fused_recurrent_gated_delta_product, cu_seqlens=offsets)
    second = {name: x[name][:, 12:38] for name in ("k", "v", "beta")} | {"q": x["q"][:, 6:19], "S": x["S"][1:]}
    want = product_loop(second | {"g": 0 * x["g"]}, 2)
    assert_close({"o": got["o"][:, 6:19], "final_S": got["final_S"][1:]}, want, 1e-10)
    assert not got["o"][:, 19:].any()


def test_delta_products_mistakes():
    x = product_inputs(2, torch.float32)
    for n, words in (0, "num_householder is 0"), (2.0, "is 2.0"), (3, "k has 40 rows"), (1, "q has shape"):
        with pytest.raises(ValueError, match=words):
            product(x, n)
