"""PaTH's kernels for Hopper. Without such a GPU they are interpreted, and `test_path.py` takes the portable ones."""

import functools

import pytest
import torch
from offline import compiling
from support import DEVICE, SMALL, assert_close, check, draw, in_teams, packing, recording

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.ops.engine.hopper import choice
from fla_edu.runtime import hardware, offline, replay

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)
OURS = {"path_hopper_leaves_kernel", "path_hopper_queries_kernel", "path_hopper_keys_kernel"}
FORWARD = "path_hopper_attention_kernel"

pytestmark = pytest.mark.skipif(not hardware.describe(torch.device(DEVICE)).is_hopper, reason="needs Hopper, or no GPU")
on_hopper = functools.partial(in_teams, OURS | {FORWARD})


def lasting(x):
    return inputs.with_full_reflections(x) | {"g": x["g"] / 16}


def with_gradients(x):
    return compare.with_gradients(lambda x: PATH(x, backend="triton"), x)


@pytest.mark.parametrize(
    "shape",
    [
        ONE._replace(T=260),
        pytest.param(ONE._replace(T=270, K=80, V=128, offsets=(0, 1, 1, 265)), marks=pytest.mark.full),
        ONE._replace(T=140, K=72, V=20, group=2, offsets=(0, 3, 135)),  # pairs of chunks, and rows that are not aligned
    ],
    ids=str,
)
def test_outputs_and_gradients(shape):
    with on_hopper():
        check(PATH, lasting(draw(PATH, shape)), "triton", **packing(PATH, shape))


@pytest.mark.parametrize("K", [16, pytest.param(128, marks=pytest.mark.full)])
def test_several_sweeps(monkeypatch, K):
    monkeypatch.setattr("fla_edu.ops.path.call.DEPTH", 1)
    with on_hopper() as launches:
        check(PATH, lasting(draw(PATH, ONE._replace(T=197, K=K))), "triton")
    assert [name for name, *_ in launches].count("path_hopper_keys_kernel") == 2


def test_float16_keeps_the_online_softmax():
    with in_teams(OURS):
        assert FORWARD not in check(PATH, draw(PATH, ONE, torch.float16), "triton")


@pytest.mark.parametrize(("margin", "left_over"), [(60, False), (100, True)])
def test_a_score_far_above_those_of_a_query_s_own_chunk(margin, left_over):
    """Only one that overflows is left over for the online softmax, and only by the chunks that see it."""
    x = draw(PATH, ONE._replace(K=64))
    x["w"][..., 0], x["q"][..., 0], x["k"][..., 0] = 0, 8, 0
    x["k"][:, 0, :, 0] = margin
    with in_teams({FORWARD}) as launches, torch.no_grad():
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, {name: t.double() for name, t in x.items()}), 1e-2)
    assert next(args[4] for name, _, args in launches if name == FORWARD).tolist() == [0, left_over]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("K", [64, 128])
def test_they_agree_with_the_portable_kernels_and_repeat(monkeypatch, dtype, K):
    """With two sweeps, shared heads, and enough programs to fill the card."""
    x = lasting(draw(PATH, Shape(2, 4500, 4, K, K, group=2), dtype))
    with in_teams(OURS):
        ours, again = with_gradients(x), with_gradients(x)
    assert all(torch.equal(ours[name], again[name]) for name in ours)
    monkeypatch.setattr(choice, "PASSED", frozenset())
    with recording() as launches:
        assert_close(ours, with_gradients(x), 1e-2)
    assert not OURS & {name for name, *_ in launches}
