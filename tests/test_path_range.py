"""PaTH's float16 buffers, beside tokens of very different sizes. On both kinds of kernel."""

import contextlib

import pytest
import torch
from support import DEVICE, SMALL, assert_close, check, check_beside_a_huge_token, draw, in_teams, packing, running_on

from fla_edu.contract import compare
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.runtime import hardware

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)
no_hopper = pytest.mark.skipif(not hardware.describe(torch.device(DEVICE)).is_hopper, reason="needs Hopper, or no GPU")


@pytest.fixture(params=["portable", pytest.param("hopper", marks=no_hopper)])
def kernels(request, monkeypatch, unreplayed):
    if request.param == "portable":
        monkeypatch.setattr("fla_edu.ops.engine.hopper.choice.untested", lambda device: "not wanted here")
    with in_teams({"path_hopper_leaves_kernel"}) if request.param == "hopper" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("K", [16, pytest.param(128, marks=pytest.mark.full)])
@pytest.mark.parametrize(("large", "power"), [("q", 19), ("k", 19), ("qkv", 19), ("v", 60), ("o", 19)])
def test_a_token_beyond_the_range_of_float16(kernels, large, power, K):
    check_beside_a_huge_token(PATH, large, ONE._replace(K=K), T=130, times=2.0**power)


def test_the_largest_that_a_factor_takes_from_a_key(kernels):
    """One reflection turns a key with equal entries into one channel, and the next takes twice all of that."""
    x = draw(PATH, ONE._replace(T=6, K=128))
    x["k"][:], x["w"][:] = 1.99, 0
    x["w"][:, 0::2], x["w"][..., 0] = -(128**-0.5), 1
    x["w"][:, 0::2, :, 0] -= 128**-0.5
    x["beta"] = 2 / x["w"].float().square().sum(3)
    check(PATH, x, "triton")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of the NaN
@pytest.mark.parametrize(("name", "heads"), [("q", [False, False, False, True]), ("k", [False, False, True, True])])
def test_rows_too_far_apart_give_nan_in_their_own_sequence_and_head(kernels, name, heads):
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
def test_a_tiny_row_is_harmless_and_so_is_one_of_zeros(kernels, name):
    x = draw(PATH, ONE._replace(T=70))
    x[name][:, 5] *= 2.0**-40
    check(PATH, x, "triton")
    x[name][:, 5], x["q"][:, 0] = 0, 2.0**16
    with running_on("triton"), torch.no_grad():
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, compare.leaves(x, torch.float64)), 1e-2)


def test_float32_has_no_such_limit():
    x = draw(PATH, ONE._replace(T=40), torch.float32)
    x["q"][:, 0] *= 2.0**40
    with running_on("triton"):
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, compare.leaves(x, torch.float64)), 1e-4)
