"""PaTH with large scores, which the kernels in `path/fine/` make again with more digits."""

import math

import pytest
import torch
from support import (
    SMALL,
    assert_close,
    backends,
    check,
    draw,
    dtypes,
    got_and_wanted,
    packing,
    path_kernels,
    running_on,
)

from fla_edu.contract import compare, inputs, prefill
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.contract.inputs import Shape
from fla_edu.ops import PathCache, parallel_path_attn, path_attn_step
from fla_edu.ops.path import spans
from fla_edu.ops.path.forward import forward
from fla_edu.ops.path.records import Inputs, Options
from fla_edu.runtime.operator import Mode

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)
wide_range = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


def spread(x, deviation):
    """The scores get that standard deviation."""
    return x | {name: x[name] * deviation**0.5 for name in "qk"}


def sharp(shape, dtype=torch.bfloat16, op=PATH):
    return spread(draw(op, shape, dtype), 64 if dtype == torch.float32 else 1000)


def marks(x, **offsets):
    given = Inputs(**{"g": None, "cu_seqlens": None} | x | offsets)
    options = Options(scale=x["q"].shape[3] ** -0.5, want_cache=False)
    found = forward(given, options, Mode(kernels=True, training=True, precision="tf32x3")).saved.spans
    return found.view(-1, x["q"].shape[2], spans.PLACES.value, 2)[:, :, spans.OF_FINE.value, 0].tolist()


@path_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("deviation", [8, 64, 1000])
def test_sharp_scores(dtype, deviation):
    check(PATH, spread(draw(PATH, ONE._replace(T=200), dtype), deviation), "triton")


@pytest.mark.oldest
@backends
@dtypes
def test_sharp_scores_in_packed_sequences_with_shared_heads(backend, dtype):
    shape = ONE._replace(T=220, K=20, V=24, group=2, offsets=(0, 1, 1, 140, 215))
    check(PATH, sharp(shape, dtype), backend, **packing(PATH, shape))


@pytest.mark.parametrize("T", [40, 64 * 9 + 5])
def test_trees_with_no_level_and_with_both_halves_of_a_sweep(T):
    op = OPERATORS["path_ungated"]
    check(op, sharp(ONE._replace(T=T), op=op), "triton")


@path_kernels
def test_several_sweeps_beside_a_head_with_small_scores(monkeypatch):
    """The rests of one head lie between the other's levels."""
    monkeypatch.setattr("fla_edu.ops.path.call.DEPTH", 2)
    x = draw(PATH, SMALL._replace(T=261))
    x["q"][:, :, 1] *= 256
    got, want = got_and_wanted(PATH, x, compare.weights_for({"o": x["v"]}))
    for head in 0, 1:
        assert_close(*({name: y[name][:, :, head] for name in want} for y in (got, want)), 1e-2)


@pytest.mark.gpu
@path_kernels
@dtypes
@pytest.mark.parametrize("K", [64, 128])
def test_long_sequences_repeat_and_are_right(dtype, K):
    """Two sweeps, and more chunks than there are programs."""
    x = sharp(Shape(1, 4500, 6, K, K, group=2), dtype)
    if dtype != torch.float32:
        x["beta"] /= 50  # so that distant keys stay long enough to be attended to
    first, second = (compare.with_gradients(lambda x: PATH(x, backend="triton"), x) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    check(PATH, x, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("K", [64, 128])
def test_sharp_scores_after_thousands_of_reflections(dtype, K):
    x = inputs.with_full_reflections(draw(PATH, Shape(1, 8192, 2, K, K), dtype))
    check(PATH, spread(x, 256), "triton")


def test_vectors_that_point_the_same_way():
    """Their rounding errors add up. The rows are too short to be marked for their lengths."""
    x = draw(PATH, ONE._replace(T=200, K=128))
    for name in "qk":
        x[name] *= 0.25
        x[name][..., 0] += 17
    assert marks(x) == [[1]]
    check(PATH, x | {"beta": x["beta"] / 50}, "triton")


def test_queries_that_point_at_the_keys_of_other_tokens():
    x = draw(PATH, ONE._replace(T=200, K=128))
    for first, name in enumerate("qk"):
        x[name] *= 0.25
        x[name][:, first::2, :, 0] += 26
        x[name][:, 1 - first :: 2, :, 1] += 26
    assert marks(x) == [[1]]
    check(PATH, x | {"beta": x["beta"] / 50}, "triton")


@wide_range
def test_sharp_scores_beside_a_large_gradient(dtype):
    """It sets the unit of `ds`. The other rows' `dq` must not take their own `ds` for rounding error."""
    x = spread(draw(PATH, ONE._replace(T=140), dtype), 16)
    do = compare.weights_for({"o": x["v"]})["o"]
    do[:, -1] *= 2.0**18
    got, want = got_and_wanted(PATH, x, {"o": do})
    assert_close(*({"dq": y["dq"][:, :-1]} for y in (got, want)), TOLERANCE[dtype])


@pytest.mark.parametrize(("deviation", "depth"), [(16, 6), (1000, 6), (1000, 2)])
def test_sharp_scores_after_reflections_with_no_forgetting(deviation, depth, monkeypatch):
    """Other factors shorten a distant key, so that the rests of the larger blocks would go unnoticed."""
    monkeypatch.setattr("fla_edu.ops.path.call.DEPTH", depth)
    x = spread(draw(PATH, ONE._replace(T=64 * 9 + 5)), deviation)
    check(PATH, inputs.with_full_reflections(x), "triton")


@backends
@wide_range
@pytest.mark.parametrize(("deviation", "reset"), [(1e7, -1e9), (1e7, -math.inf), (1e33, -math.inf)])
def test_no_score_outweighs_a_reset(backend, dtype, deviation, reset):
    """Each row has one key. So `dv` is a sum of rows of `do`, and the other gradients are 0."""
    x = spread(draw(PATH, ONE._replace(T=200), dtype), deviation)
    x["g"][:, [70, 75]] = reset
    got, want = got_and_wanted(PATH, x, compare.weights_for({"o": x["v"]}), backend)
    want |= {name: 0 * want[name] for name in want.keys() - {"o", "dv"}}  # the definition leaves rounding errors
    assert_close(got, want, TOLERANCE[dtype])


def tied(T, dtype):
    """One key throughout, and no factors. All the scores of a row are exactly equal, and 2^26 or more in size."""
    x = draw(OPERATORS["path_ungated"], ONE._replace(T=T), dtype)
    x["q"][:], x["k"][:] = 2.0**24 * x["q"][..., :1].sign(), 1
    return x | {"beta": 0 * x["beta"]}


@path_kernels
@wide_range
def test_large_scores_that_tie_share_their_weight(dtype, monkeypatch):
    monkeypatch.setattr("fla_edu.ops.path.call.DEPTH", 2)  # so that the softmax is stored in between
    x, op = tied(150, dtype), OPERATORS["path_ungated"]
    for backend in "triton", "torch":
        got, want = got_and_wanted(op, x, compare.weights_for({"o": x["v"]}), backend)
        assert_close(*({name: y[name] for name in ("o", "dk", "dv")} for y in (got, want)), TOLERANCE[dtype])


@backends
def test_large_scores_that_tie_in_a_step(backend):
    """The step's two parts have 64 tokens and 6."""
    x = tied(70, torch.float32)
    with running_on(backend):
        o = prefill.then_steps(x, 1, backend)
    assert compare.error(o[:, -1], x["v"].mean(1)) < 1e-4


@backends
@pytest.mark.parametrize("scale", [0.25, 4])
def test_no_score_outweighs_a_reset_in_a_step(backend, scale):
    x = spread(draw(PATH, ONE._replace(T=72), torch.float32), 1e33)
    x["g"][:, [65, 66, 69]] = -math.inf
    prompt, rest = ({name: t[:, tokens] for name, t in x.items()} for tokens in (slice(68), slice(68, None)))
    with running_on(backend):
        _, keys = parallel_path_attn(**prompt, scale=scale, use_cache=True, backend=backend)
        cache = PathCache.from_prefill(keys, prompt["v"], prompt["g"], 72)
        o = path_attn_step(**rest, cache=cache, scale=scale, backend=backend)
    want = compare.expected(PATH, compare.leaves(x, torch.float64), scale=scale)["o"]
    assert compare.error(o, want[:, 68:]) < 1e-4


def test_sharp_scores_with_a_negative_scale():
    check(PATH, sharp(ONE), "triton", scale=-0.25)


@pytest.mark.parametrize("K", [16, 64, 128])
def test_the_largest_scores_that_the_fast_kernels_take(K):
    x = inputs.with_full_reflections(draw(PATH, ONE._replace(T=200, K=K)))
    longest = math.prod(x[name].float().norm(dim=3).max() for name in "qk")
    x["q"] *= 0.98 * min(6 * K, 32 * K**0.5) / longest
    assert marks(x) == [[0]]
    check(PATH, x, "triton")


def test_only_the_sequence_and_the_heads_that_share_its_keys_are_marked():
    shape = SMALL._replace(T=80, group=2, offsets=(0, 70, 80))
    x = draw(PATH, shape)
    x["q"][:, 75, 3] *= 64
    assert marks(x, **packing(PATH, shape)) == [[0, 0, 0, 0], [0, 0, 1, 1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_keys_that_share_an_offset(dtype):
    """It cancels in `dq`, as nothing turns it. A large one has cost the keys their digits before the call."""
    x = draw(PATH, ONE._replace(T=200), dtype)
    x["beta"] *= 1e-6
    keys = draw(PATH, ONE._replace(T=200), torch.float32)["k"]
    check(PATH, x | {"k": (keys + 8).to(dtype)}, "triton")

    do = compare.weights_for({"o": x["v"]})
    got, want = got_and_wanted(PATH, x | {"k": (keys + 64).to(dtype)}, do)
    _, unrounded = got_and_wanted(PATH, x | {"k": keys + 64}, do, "torch")
    assert compare.error(got["dq"], want["dq"]) < compare.error(unrounded["dq"], want["dq"])
