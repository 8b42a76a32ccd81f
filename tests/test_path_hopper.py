"""PaTH's kernels for Hopper. Without such a GPU they are interpreted, and `test_path.py` takes the portable ones."""

import functools

import pytest
import torch
from descriptors import disassemble, suspects
from lifetimes import given_away_too_soon
from offline import compiling
from support import SMALL, admitted, assert_close, check, draw, in_teams, needs_hopper, packing, recording

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.runtime import hardware

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)
OURS = {"path_hopper_leaves_kernel", "path_hopper_queries_kernel", "path_hopper_keys_kernel"}
FORWARD, GRADIENTS = "path_hopper_attention_kernel", "path_hopper_gradients_kernel"

pytestmark = needs_hopper
on_hopper = functools.partial(in_teams, OURS | {FORWARD})


def lasting(x):
    return inputs.with_full_reflections(x) | {"g": x["g"] / 16}


def with_gradients(x, backend="triton"):
    return compare.with_gradients(lambda x: PATH(x, backend=backend), x)


@pytest.mark.parametrize(
    "shape",
    [
        ONE._replace(T=200),
        pytest.param(ONE._replace(T=270, K=80, V=128, offsets=(0, 1, 1, 265)), marks=pytest.mark.full),
        ONE._replace(T=70, V=20, group=2, offsets=(0, 3, 69)),  # rows that are not aligned
        ONE._replace(T=130, K=72),  # pairs of chunks
    ],
    ids=str,
)
def test_outputs_and_gradients(shape):
    with on_hopper():
        kernels = check(PATH, lasting(draw(PATH, shape)), "triton", **packing(PATH, shape))
    assert (GRADIENTS in kernels) == (max(shape.K, shape.V) <= 64)


@pytest.mark.parametrize("K", [16, pytest.param(128, marks=pytest.mark.full)])
def test_several_sweeps(monkeypatch, K):
    monkeypatch.setattr("fla_edu.ops.path.call.DEPTH", 2)
    with on_hopper() as launches:
        check(PATH, lasting(draw(PATH, ONE._replace(T=261, K=K))), "triton")
    assert [name for name, *_ in launches].count("path_hopper_keys_kernel") == 2


@pytest.mark.parametrize(("margin", "seed"), [(7, 3), (7, 8), (10, 9)])
def test_the_gradients_under_an_attention_sink(margin, seed):
    """Without the online softmax, these miss by 2 to 5 percent."""
    x = draw(PATH, ONE._replace(T=200, K=64), seed=seed)
    x["w"][..., 0], x["q"][..., 0], x["k"][..., 0] = 0, 8, 0
    x["k"][:, 0, :, 0] = margin
    with on_hopper():
        check(PATH, x | {"g": x["g"] / 16}, "triton")


def test_float16_keeps_the_online_softmax():
    with in_teams(OURS):
        assert FORWARD not in check(PATH, draw(PATH, ONE, torch.float16), "triton")


@pytest.mark.parametrize(("size", "left_over"), [(2.0**60, False), (2.0**100, True)])
def test_a_score_far_above_those_of_a_query_s_own_chunk(size, left_over, unreplayed):
    """Only a sum that overflows is left over for the online softmax, and only by the chunks that see it."""
    x = draw(PATH, ONE._replace(K=64))
    x["q"] /= 4
    x["w"][..., 0], x["q"][..., 0], x["k"][..., 0] = 0, 8, 0
    x["k"][:, 0, :, 0] = 22  # not enough for the fine kernels
    x["g"] /= 16
    x["v"] *= size
    with in_teams({FORWARD}) as launches, torch.no_grad():
        o = PATH(x, backend="triton")
    assert_close(o, compare.expected(PATH, {name: t.double() for name, t in x.items()}), 1e-2)
    assert next(args[4] for name, _, args in launches if name == FORWARD).tolist() == [0, left_over]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("K", [64, 128])
def test_they_agree_with_the_portable_kernels_and_repeat(dtype, K):
    """With two sweeps, shared heads, and enough programs to fill the card."""
    x = lasting(draw(PATH, Shape(2, 4500, 4, K, K, group=2), dtype))
    with in_teams(OURS):
        ours, again = with_gradients(x), with_gradients(x)
    assert all(torch.equal(ours[name], again[name]) for name in ours)
    assert_close(ours, with_gradients(x, "portable"), 1e-2)


def test_the_portable_back_end_takes_none_of_them():
    with admitted(), recording() as launches:
        with_gradients(draw(PATH, ONE._replace(T=5)), "portable")
    assert launches and not any("hopper" in name for name, *_ in launches)


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(("K", "programs"), [(64, 2), (128, 1)])
def test_they_compile_and_their_products_overlap(K, programs):
    """ptxas makes each product wait for the last, in the whole kernel, as soon as it is short of registers."""
    x = inputs.draw(PATH, Shape(1, 70, 2, K, K), torch.bfloat16, "cpu")
    with admitted(), compiling(90) as binaries:
        with_gradients(x)
        PATH(x, backend="triton")
    ours = {binary.name: binary for binary in binaries if "hopper" in binary.name}
    assert ours.keys() >= OURS | {FORWARD}
    for binary in ours.values():
        code = disassemble(binary)
        assert programs * binary.metadata.shared <= hardware.H100.shared_memory
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") and "LDGSTS.E.BYPASS.128" in code
        assert not suspects(code) and not given_away_too_soon(binary)


@pytest.mark.full
def test_a_stride_whose_alignment_the_compiler_cannot_see():
    """Time-major values have their stride at run time. This one is a multiple of 16 bytes, but not of 16 entries."""
    x = inputs.draw(PATH, Shape(3, 70, 1, 16, 24), torch.bfloat16, "cpu")
    with admitted(), compiling(90) as binaries:
        PATH(x | {"v": x["v"].transpose(0, 1).contiguous().transpose(0, 1)}, backend="triton")
    assert FORWARD in {binary.name for binary in binaries}
