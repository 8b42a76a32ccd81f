"""What is particular to Based: its derivation, its state, its calling conventions and its numerical hazards."""

import pytest
import torch
from support import (
    DEVICE,
    SMALL,
    assert_close,
    assert_within,
    backends,
    check,
    draw,
    dtypes,
    got_and_wanted,
    operators,
    running_on,
)

from fla_edu import ops
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.ops.based import naive

BASED = OPERATORS["based"]
every_form = operators(lambda op: op.taylor)
norms = pytest.mark.parametrize("use_norm", [True, False])


@pytest.fixture
def x():
    return list(compare.leaves(inputs.draw(BASED, inputs.Shape(2, 23, 3, 4, 5), torch.float64, "cpu")).values())


def test_the_definition_by_hand():
    q, k, v = (torch.tensor(values).view(1, 2, 1, 1) for values in ([1.0, 2], [4.0, -1], [3.0, 10]))
    # With scale 1/2 the scores are 2; and 4, -1. So the weights are 5; and 13, 1/2.
    assert naive.parallel(q, k, v, 0.5, use_norm=False).flatten().tolist() == [15, 44]
    assert naive.parallel(q, k, v, 0.5).flatten().tolist() == pytest.approx([3, 44 / 13.5])


@pytest.mark.parametrize("scale", [0.3, 0, -2])
def test_both_feature_maps_give_the_weight(x, scale):
    q, k = x[:2]
    s = scale * (q * k).sum(-1)
    torch.testing.assert_close((naive.taylor_features(scale * q) * naive.taylor_features(k)).sum(-1), 1 + s + s * s / 2)
    distinct = naive.coefficients(q, scale) * naive.features(q) * naive.features(k)
    torch.testing.assert_close(distinct.sum(-1), 1 + s + s * s / 2)


@norms
def test_the_recurrence_is_the_quadratic_form(x, use_norm):
    torch.testing.assert_close(naive.recurrent(*x[:3], 0.3, None, use_norm)[0], naive.parallel(*x[:3], 0.3, use_norm))


@norms
@pytest.mark.parametrize("chunk", [1, 8, 64])
def test_chunked_and_its_backward(x, chunk, use_norm):
    *tensors, state = x
    want = naive.recurrent(*tensors, 0.3, state, use_norm)
    torch.testing.assert_close(naive.chunked(*tensors, 0.3, state, use_norm, chunk), want)
    do, dstate = map(torch.randn_like, want)
    got = naive.chunked_backward(*tensors, 0.3, state, do, dstate, use_norm, chunk)
    torch.testing.assert_close(got, torch.autograd.grad(want, x, (do, dstate)))


@backends
@pytest.mark.parametrize("function", [ops.chunk_based, ops.fused_recurrent_based])
def test_the_layout_of_the_state(function, backend):
    """Users store states, so this must never change."""
    k, v = (torch.tensor(values, device=DEVICE).view(1, 1, 1, -1) for values in ([2.0, 3, 5], [7.0, -1]))
    with running_on(backend):
        _, state = function(k, k, v, 0.1, output_final_state=True, backend=backend)
    rows = [1, 2, 3, 5, 2 * 2, 3 * 2, 3 * 3, 5 * 2, 5 * 3, 5 * 5]
    assert state.tolist() == [[[[7 * row, -row, row] for row in rows]]]


@backends
@pytest.mark.parametrize("function", [ops.fused_chunk_based, ops.parallel_based])
def test_scale_and_use_norm_by_position(function, backend):
    q, k, v = draw(BASED, dtype=torch.float32, state=False).values()
    with running_on(backend):
        o = function(q, k, v, 1, False, backend=backend)
    assert compare.error(o, naive.parallel(q.double(), k.double(), v.double(), 1, use_norm=False)) < 1e-4


@every_form
def test_head_first(op):
    x = draw(op)
    got = op(x | {name: x[name].transpose(1, 2) for name in "qkv"}, head_first=True)
    assert_close(got | {"o": got["o"].transpose(1, 2)}, op(x), 0)


@every_form
@pytest.mark.parametrize("flag", [True, False])
def test_use_scale_in_the_place_of_scale_is_refused(op, flag):
    with pytest.raises(TypeError, match="scale is a bool.*use_scale"):
        op.function(*draw(op, state=False).values(), flag)


@every_form
def test_shared_heads_are_refused(op):
    x = draw(op, state=False)
    with pytest.raises(ValueError, match="v has shape.*its 2 heads"):
        op(x | {"v": x["v"].repeat(1, 1, 2, 1)})


@backends
@dtypes
@pytest.mark.parametrize("zeros", [False, True], ids=["no state", "zeros"])
def test_the_first_token_has_almost_no_gradient(backend, dtype, zeros):
    """Its `dq` and `dk` are a millionth of the two terms that the quotient rule subtracts."""
    shape = SMALL._replace(T=3, V=64, offsets=(0, 1, 2, 3))
    x = draw(BASED, shape, dtype, state=zeros)
    x |= {"v": x["v"] + 2} | ({"S": 0 * x["S"]} if zeros else {})
    check(BASED, x, backend, loss_on=("o",), **shape.cu_seqlens(DEVICE))


def test_values_with_a_mean_in_the_first_interval():
    x = draw(BASED, SMALL._replace(T=256, H=1, V=64), state=False)
    check(BASED, x | {"v": x["v"] + 6}, "triton", loss_on=("o",))


@backends
def test_one_token_after_a_long_past(backend):
    past = draw(BASED, SMALL._replace(T=4096, V=64), torch.float32, state=False, seed=1)
    x = draw(BASED, SMALL._replace(T=1, V=64), torch.float32)
    x |= {"v": x["v"] + 2, "S": BASED(past | {"v": past["v"] + 2}, backend="torch")["final_S"]}
    with running_on(backend):
        assert compare.errors(BASED, x, backend, loss_on=("o",))["dk"] < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_values_with_a_mean_after_a_long_past(dtype, short_segments):
    """Rounded with the mean still in it, this state would not do for `dq`."""
    past = draw(BASED, SMALL._replace(T=8192), dtype, state=False, seed=1)
    x = draw(BASED, SMALL._replace(T=130), dtype)
    x |= {"v": x["v"] + 2, "S": BASED(past | {"v": past["v"] + 2}, backend="torch")["final_S"]}
    with running_on("triton"):
        errors = compare.errors(BASED, x, "triton", loss_on=("o",))
    assert_within(errors, TOLERANCE[dtype])


@operators(lambda op: op.name in ("based", "based_decode", "based_parallel"))
@backends
@pytest.mark.parametrize(
    "sizes", [(1 / 1024, 512, 256, 2**-10), (24, 24, 1, 1), (1, 1, 128, 64)], ids=["state", "weights", "backward"]
)
def test_beyond_float16(op, backend, sizes, short_segments):
    """The state and the features, the weights, or `do . v` pass 65,504, although every input and result fits."""
    x = draw(op, SMALL._replace(T=130), torch.float16, state=False)
    weights = {"o": draw(op, SMALL._replace(T=130), torch.float16, seed=1)["v"] * sizes[3]}
    x = {name: t * size for (name, t), size in zip(x.items(), sizes, strict=False)}
    got, want = got_and_wanted(op, x, weights, backend)
    assert_close(got, want, TOLERANCE[torch.float16])


def assert_float16s_digits(x, do=1.0, op=BASED, rows=slice(None), **options):
    """Relative to each result's own size, however small, and finer than bfloat16 could be."""
    weights = {"o": draw(op, SMALL._replace(T=x["v"].shape[1], H=1), torch.float16, seed=1)["v"] * do}
    with running_on("triton") as launches:
        got = compare.with_gradients(lambda x: op(x, backend="triton", **options), x, weights)
    assert "bounds_kernel" in {name for name, *_ in launches}
    exact = {name: t.double() for name, t in x.items()}
    for name, want in compare.with_gradients(lambda x: compare.expected(op, x, **options), exact, weights).items():
        own = rows if want.shape[:2] == x["v"].shape[:2] else slice(None)
        found, want = got[name][:, own].double(), want[:, own]
        rounding = (want.to(got[name].dtype) - want).norm()  # of a result too small for float16
        assert (found - want).norm() <= 1.5e-3 * want.norm() + 2 * rounding, name


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 1, 1), (2**12, 2**-12, 2**-6, 2**-6), (2**-12, 2**12, 2**10, 2**-12), (2**10, 2**10, 2**8, 2**4),
     (2**-10, 2**-10, 2**12, 2**6), (1, 1, 2**-12, 2**12), (2**6, 0, 1, 2**-4), (2**12, 1, 0, 1)],
    ids=str,
)
def test_float16_keeps_its_digits_at_any_size(sizes, short_segments):
    """Of `q`, `k`, `v` and `do`."""
    x = draw(BASED, SMALL._replace(T=130, H=1), torch.float16, state=False)
    assert_float16s_digits({name: t * size for (name, t), size in zip(x.items(), sizes, strict=False)}, sizes[3])


@pytest.mark.parametrize("name", "qkv")
def test_float16_keeps_its_digits_before_a_far_longer_token(name, short_segments):
    x = draw(BASED, SMALL._replace(T=100, H=1), torch.float16)
    x[name][:, 90] *= 1000
    assert_float16s_digits(x, rows=slice(90))


@pytest.mark.parametrize("op", [BASED, OPERATORS["based_parallel"]], ids=lambda op: op.name)
def test_float16_keeps_its_digits_beside_weights_beyond_its_range(op, short_segments):
    """That key's weights are about 2^36 times the others, so the forward runs its interval twice."""
    x = draw(op, SMALL._replace(T=100, H=1), torch.float16, state=False)
    x["q"], x["k"] = x["q"] * 16, x["k"] / 16
    x["k"][:, 90] = x["k"][:, 90] / x["k"][:, 90].abs().max() * 2**15
    with running_on("triton"):
        got = op(x, backend="triton")["o"]
    want = compare.expected(op, compare.leaves(x, torch.float64))["o"]
    assert max(compare.error(got[:, rows], want[:, rows]) for rows in (slice(90), slice(90, None))) < 1e-3


@pytest.mark.parametrize("op", [BASED, OPERATORS["based_sums"]], ids=lambda op: op.name)
def test_packed_sequences_have_their_own_float16_units(op, short_segments):
    shape = SMALL._replace(T=150, H=1, offsets=(0, 64, 64, 70, 150))
    x = draw(op, shape, torch.float16)
    x["q"][:, 64:70] *= 2**-12
    x["k"][:, 64:70] *= 2**12
    x["S"][2] = 0
    for rows in slice(64), slice(70, 150):
        assert_float16s_digits(x, 2**-8, op, rows, **shape.cu_seqlens(DEVICE))


@pytest.mark.parametrize("name", ["based", "based_sums", "based_parallel"])
def test_values_wider_than_a_tile_compile_whole(name, short_segments):
    op = OPERATORS[name]
    x = draw(op, SMALL._replace(H=1, K=3, V=70), torch.float32)
    function = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    with running_on("triton"):
        got = compare.with_gradients(lambda x: op(x, function, backend="triton"), x)
    assert_close(got, compare.with_gradients(lambda x: op(x, backend="torch"), x), TOLERANCE[torch.float32])
