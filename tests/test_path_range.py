"""PaTH's float16 buffers, beside tokens of very different sizes. On both kinds of kernel."""

import pytest
import torch
from support import (
    SMALL,
    assert_close,
    check,
    check_beside_a_huge_token,
    draw,
    got_and_wanted,
    packing,
    path_kernels,
    running_on,
)

from fla_edu.contract import compare
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops import parallel_path_attn

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)


@pytest.mark.parametrize("K", [16, pytest.param(128, marks=pytest.mark.full)])
@pytest.mark.parametrize(("large", "power"), [("q", 19), ("k", 19), ("qkv", 19), ("v", 60), ("o", 60)])
@path_kernels
def test_a_token_beyond_the_range_of_float16(large, power, K):
    check_beside_a_huge_token(PATH, large, ONE._replace(K=K), T=130, times=2.0**power)


@pytest.mark.gpu
@pytest.mark.parametrize("K", [16, 128])
@path_kernels
def test_a_huge_gradient_for_the_first_of_many_tokens(K):
    check_beside_a_huge_token(PATH, "o", ONE._replace(K=K), T=2100, times=2.0**40)


@path_kernels
def test_the_largest_that_a_factor_takes_from_a_key():
    """One reflection turns a key with equal entries into one channel, and the next takes twice all of that."""
    x = draw(PATH, ONE._replace(T=6, K=128))
    x["k"][:], x["w"][:] = 1.99, 0
    x["w"][:, 0::2], x["w"][..., 0] = -(128**-0.5), 1
    x["w"][:, 0::2, :, 0] -= 128**-0.5
    x["beta"] = 2 / x["w"].float().square().sum(3)
    check(PATH, x, "triton")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of the NaN
@pytest.mark.parametrize(("name", "heads"), [("q", [False, False, False, True]), ("k", [False, False, True, True])])
@path_kernels
def test_rows_too_far_apart_give_nan_in_their_own_sequence_and_head(name, heads):
    shape = SMALL._replace(B=1, T=80, H=2, group=2, offsets=(0, 70, 80))
    x, options = draw(PATH, shape), packing(PATH, shape)
    with running_on("triton"):
        usual = compare.with_gradients(lambda x: PATH(x, backend="triton", **options), x)
        x[name][:, 69, -1] *= 2.0**25
        got = compare.with_gradients(lambda x: PATH(x, backend="triton", **options), x)
        with torch.no_grad():
            alone = PATH(x, backend="triton", **options)["o"]
    lost = torch.zeros_like(alone, dtype=torch.bool)
    lost[:, :70, heads] = True
    assert torch.equal(alone.isnan(), lost)
    for result in "o", "dq":
        assert torch.equal(got[result].isnan(), lost[..., :1].expand_as(got[result]))
    for result in got:
        assert torch.equal(got[result][:, 70:], usual[result][:, 70:])
        assert torch.equal(got[result][:, :, 0], usual[result][:, :, 0])


@pytest.mark.parametrize("name", ["q", "k"])
@path_kernels
def test_a_tiny_row_is_harmless_and_so_is_one_of_zeros(name):
    x = draw(PATH, ONE._replace(T=70))
    x[name][:, 5] *= 2.0**-40
    check(PATH, x, "triton")
    x[name][:, 5], x["q"][:, 0] = 0, 2.0**16
    with running_on("triton"), torch.no_grad():
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, compare.leaves(x, torch.float64)), 1e-2)


def assert_right(x, do, tokens=slice(None)):
    got, want = got_and_wanted(PATH, x, {"o": do})
    assert_close(*({name: y[name][:, tokens] for name in want} for y in (got, want)), 1e-2)


def usual_do(x):
    return compare.weights_for({"o": x["v"].repeat_interleave(x["q"].shape[2] // x["v"].shape[2], 2)})["o"]


@pytest.mark.parametrize(("token", "gate"), [(64, -float("inf")), (70, -1e9), (70, -400.0)])
@path_kernels
def test_a_huge_gradient_for_a_token_that_sees_only_itself(token, gate):
    x = draw(PATH, ONE._replace(T=140))
    do, x["g"][:, token] = usual_do(x), gate
    do[:, token] *= 2.0**40
    assert_right(x, do, torch.arange(140) != token)


@path_kernels
def test_a_huge_gradient_that_reaches_no_direction():
    """The second token's own factor is the only one between it and a key, and is switched off."""
    x = draw(PATH, ONE._replace(T=70))
    do, x["beta"][:, 1] = usual_do(x), 0
    do[:, 1] *= 2.0**28
    assert_right(x, do)


@pytest.mark.parametrize("power", [12, 20, 24, 60])
@pytest.mark.parametrize("every", [1, 3])
@path_kernels
def test_weak_factors_have_a_gradient_as_exact_as_any(power, every):
    x = draw(PATH, ONE._replace(T=130))
    x["beta"] = x["beta"].float()
    x["beta"][:, ::every] *= 2.0**-power
    got, want = got_and_wanted(PATH, x, {"o": usual_do(x)})
    assert_close(got, want, 1e-2)
    assert_close(*({"dw": y["dw"][:, ::every] * 2.0**power} for y in (got, want)), 1e-2)


@pytest.mark.parametrize("name", ["q", "k"])
@path_kernels
def test_weak_factors_beside_a_huge_row(name):
    x = draw(PATH, ONE._replace(T=130))
    do, token = usual_do(x), 0 if name == "q" else -1
    x["beta"] *= 2.0**-16
    x[name][:, token] *= 2.0**19
    do[:, token] = 0
    assert_right(x, do, slice(1, -1))


@path_kernels
def test_weak_factors_do_not_add_up():
    """All of them lie along the keys. Were each as strong as the kernels raise it to, the first key would lose 0.5%."""
    x = draw(PATH, ONE._replace(T=640, K=64), torch.float16)
    x["k"][:], x["w"][:], x["beta"] = 1, 0.249, torch.full_like(x["beta"], 1e-20, dtype=torch.float32)
    tokens = [x[name] for name in ("q", "k", "v", "w", "beta")]
    with running_on("triton"):
        _, keys = parallel_path_attn(*tokens, use_cache=True, backend="triton")
    assert (keys - 1).abs().max() < 1e-3


def a_large_query_without_a_gradient(x, do):
    x["k"] *= 2.0**-30
    x["q"][:, 69, -1] *= 2.0**30
    do[:, 69, -1] = 0


def a_large_key_that_nothing_sees(x, do):
    x["q"] *= 2.0**-30
    x["k"][:, 69, -1] *= 2.0**30
    do[:, 69, -1] = 0


def a_large_key_that_meets_no_factor(x, do):
    x["q"] *= 2.0**-30
    x["k"][:, 69, -1] *= 2.0**30


def a_large_gradient_for_a_query_of_zeros(x, do):
    x["q"][:, 69, -1] = 0
    do[:, 69, -1] *= 2.0**30


@pytest.mark.parametrize(
    "spoil",
    [
        a_large_query_without_a_gradient, a_large_key_that_nothing_sees, a_large_key_that_meets_no_factor,
        a_large_gradient_for_a_query_of_zeros,
    ],
)
@path_kernels
def test_a_gradient_made_of_lost_rows_is_nan_in_its_own_sequence_and_head(spoil):
    shape = SMALL._replace(B=1, T=80, H=2, offsets=(0, 70, 80))
    x = draw(PATH, shape)
    spoil(x, do := usual_do(x))
    got, want = got_and_wanted(PATH, x, {"o": do}, **packing(PATH, shape))
    for name in "dq", "dk", "dw", "dbeta":
        assert got[name][:, :70, -1].isnan().all()
        got[name][:, :70, -1] = want[name][:, :70, -1] = 0
    assert_close(got, want, 1e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("reason", ["equal values", "no queries", "steep gates", "tiny keys", "last token"])
@path_kernels
def test_a_gradient_that_is_rightly_near_zero_is_not_refused(reason, dtype):
    x = draw(PATH, ONE._replace(T=70), dtype)
    do = usual_do(x)
    do[:, 5] *= 2.0**-20
    match reason:
        case "equal values":
            x["v"][:] = x["v"][:, :1].clone()
        case "no queries":
            x["q"][:] = 0
        case "steep gates":
            x["g"][:] = -300
        case "tiny keys":
            x["k"] *= 2.0**-22
            x["v"] *= 2.0**-12
        case "last token":
            do[:, :-1] *= 2.0**-20
    assert_right(x, do)


def test_float32_has_no_such_limit():
    x = draw(PATH, ONE._replace(T=40), torch.float32)
    x["q"][:, 0] *= 2.0**40
    with running_on("triton"):
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, compare.leaves(x, torch.float64)), 1e-4)
