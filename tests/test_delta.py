"""The delta rules: their derivation, the contract's row on keys, and what only their kernels can get wrong."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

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
    packing,
    running_on,
    segments_of,
)

from fla_edu import ops
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.contract.inputs import Shape
from fla_edu.ops.delta import naive

PLAIN, GATED, NORMALISING = (OPERATORS[name] for name in ("delta", "gated_delta", "gated_delta_l2"))


@pytest.fixture(params=[None, -1e9, -math.inf], ids=["smooth", "huge reset", "infinite reset"])
def x(request):
    x = inputs.draw(GATED, Shape(2, 23, 3, 4, 5), torch.float64, "cpu")
    x["beta"][:, 3] = 0
    if request.param:
        x["g"][:, 9] = request.param
    return list(compare.leaves(x).values())


def test_the_loop_by_hand():
    """Store 4 under a key; move half way to 2; halve the state, and store 7 under an orthogonal key."""
    k = torch.tensor([[1.0, 0], [1, 0], [0, 1]]).view(1, 3, 1, 2)
    v, g, beta = (torch.tensor(values).view(1, 3, 1) for values in ([4.0, 2, 7], [0, 0, math.log(0.5)], [1, 0.5, 1]))
    o, state = naive.recurrent(torch.ones_like(k), k, v[..., None], g, beta, scale=2)
    torch.testing.assert_close(state.flatten(), torch.tensor([1.5, 7]))
    torch.testing.assert_close(o.flatten(), 2 * torch.tensor([4, 3, 8.5]))


def test_the_wy_form_is_the_product_that_acts_on_the_state(x):
    q, k, v, g, beta, state = x
    product = naive.householder_product(k, beta)
    torch.testing.assert_close(naive.wy_product(k, beta), product)
    torch.testing.assert_close(product @ state, naive.recurrent(q, k, 0 * v, torch.zeros_like(g), beta, 1, state)[1])


@pytest.mark.parametrize("invert", [naive.inverse, naive.inverse_by_substitution])
@pytest.mark.parametrize("size", [1, 2, 13, 64])
def test_inverses(invert, size):
    A = torch.randn(2, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).tril(-1) / 4
    torch.testing.assert_close(invert(A), torch.linalg.inv(torch.eye(size) + A))


@pytest.mark.parametrize("chunk", [1, 8, 23, 64])
def test_chunked_and_its_backward(x, chunk):
    *tensors, state = x
    want = naive.recurrent(*tensors, 0.3, state)
    torch.testing.assert_close(naive.chunked(*tensors, 0.3, state, chunk), want)
    do, dstate = map(torch.randn_like, want)
    got = naive.chunked_backward(*tensors, 0.3, state, do, dstate, chunk)
    torch.testing.assert_close(got, torch.autograd.grad(want, x, (do, dstate)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("delta", Shape(2, 400, 1, 32, 32)),
        ("gated_delta_l2", Shape(1, 640, 1, 16, 16, offsets=(0, 100, 520, 600))),
    ],
)
def test_states_pass_through_whole_segments(name, shape, short_segments):
    """Small steps and weak gates, so that what a segment's transition lets through matters."""
    op = OPERATORS[name]
    x = draw(op, shape)
    check(op, x | {name: x[name] / 32 for name in op.extras}, "triton", **packing(op, shape))


@backends
@pytest.mark.parametrize("name", ["gated_delta_l2", "gated_delta_l2_decode"])
def test_normalising_rows_of_any_length_in_shared_heads(name, backend):
    """Left padding gives rows of zeros, whose gradients are a thousand times the others'."""
    op = OPERATORS[name]
    x = draw(op, SMALL._replace(H=1, group=2), torch.float32)
    x["q"][:, 3] *= 1e-3
    x["k"][:, 4] *= 1e4
    check(op, x, backend)
    x["q"][:, :2] = x["k"][:, :2] = 0
    check(op, x, backend)


@dtypes
@pytest.mark.parametrize("beta", [0, 1e-6, 1e-20])
def test_a_vanishing_step_still_has_its_gradient(dtype, beta):
    x = draw(GATED, SMALL._replace(H=1), dtype)
    x["beta"][:, ::2] = beta
    check(GATED, x, "triton")


def test_the_paths_through_a_short_sequence_are_not_rounded():
    """With no writes and no queries, `dg` is `<S, dS>` alone, which may be near 0 beside its terms."""
    shape = SMALL._replace(T=9, offsets=(0, 1, 9))
    x = draw(GATED, shape)
    with running_on("triton"):
        errors = compare.errors(GATED, x | {"beta": 0 * x["beta"]}, "triton", ("final_S",), **packing(GATED, shape))
    assert errors["dg"] < 1e-5


def test_a_very_long_key_that_is_switched_off():
    x = draw(GATED, SMALL._replace(H=1), torch.float32)
    x["k"][:, 5] *= 1e5
    x["beta"][:, 5] = 0
    check(GATED, x, "triton")


@pytest.mark.parametrize("K", [1, 8, 32])
def test_short_keys_that_never_decay(K):
    """Their updates overlap the most, and the paths in `dg` must cancel. Each size is the least for its precision."""
    x = inputs.draw(GATED, Shape(1, 1100 if DEVICE == "cuda" else 130, 2, K, 16), torch.bfloat16, DEVICE, state=False)
    check(GATED, x | {"g": 0 * x["g"]}, "triton")


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_bfloat16_keeps_its_range_through_the_float16_inverse(factor):
    x = draw(GATED, SMALL._replace(H=1), state=False)
    weights = compare.weights_for({"o": x["v"]})

    def run(factor):
        scaled = x | {"v": x["v"] * factor}, {"o": weights["o"] / factor}
        return compare.with_gradients(lambda x: GATED(x, backend="triton"), *scaled)

    with running_on("triton"):
        got, want = run(factor), run(1)
    undone = {"o": got["o"] / factor, "final_S": got["final_S"] / factor, "dv": got["dv"] * factor}
    assert_close(got | undone, want, 1e-6)


@backends
def test_a_state_beyond_float16(backend):
    """Short keys and long steps: the state and the updates are beyond 65,504, and every result fits."""
    x = draw(GATED, dtype=torch.float16)
    x |= {"q": x["q"] / 256, "k": x["k"] / 256, "v": x["v"] * 512, "beta": x["beta"] * 65536, "S": x["S"] * 1e5}
    weights = {"o": draw(GATED, dtype=torch.float16, seed=1)["v"] / 256}
    got, want = got_and_wanted(GATED, x, weights, backend)
    assert want["final_S"].abs().max() > 65504
    assert_close(got, want, TOLERANCE[torch.float16])


def alike(op, shape, dtype, spread):
    x = inputs.draw(op, shape, dtype, DEVICE, state=False)
    return inputs.with_keys_alike(x, spread)


LENGTHS = [(200, 1, 16), pytest.param(16384, 4, 128, marks=pytest.mark.gpu)]


@backends
@pytest.mark.parametrize("spread", [0, 0.05], ids=["repeated", "nearly parallel"])
@pytest.mark.parametrize(("T", "H", "K"), LENGTHS)
def test_keys_alike_in_float32(backend, spread, T, H, K):
    with running_on(backend):
        assert_within(compare.errors(PLAIN, alike(PLAIN, Shape(1, T, H, K, K), torch.float32, spread), backend), 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(("T", "H", "K"), [(512, 1, 32), LENGTHS[1]])
def test_a_repeated_key_does_not_diverge_in_16_bits(dtype, split, T, H, K):
    """The input is ill-conditioned, so the bound is loose. `tests/test_bench.py` holds the errors beside the peer's."""
    if DEVICE == "cpu" and (split or dtype == torch.float16):
        pytest.skip("the interpreter takes the hardest case alone")
    with segments_of(512 if split else 10**9), running_on("triton"):
        errors = compare.errors(PLAIN, alike(PLAIN, Shape(1, T, H, K, K), dtype, 0), "triton")
    assert_within(errors, 0.25)


def test_the_peers_options_are_refused_by_name_unless_they_ask_for_nothing():
    x = draw(GATED, state=False)
    options = {"gk": x["k"], "cp_context": object(), "head_first": True}
    for name, value in options.items():
        with pytest.raises(TypeError, match=f"does not support '{name}'"):
            ops.chunk_gated_delta_rule(**x, **{name: value})
    spelt_out = ops.chunk_gated_delta_rule(**x, use_gate_in_kernel=False, A_log=None, chunk_size=64)
    assert torch.equal(spelt_out[0], ops.chunk_gated_delta_rule(**x)[0])
    with pytest.raises(TypeError, match="g is a NoneType; expected a tensor"):
        ops.fused_recurrent_gated_delta_rule(**x | {"g": None})


@pytest.mark.full
def test_a_compiled_graph_on_disk_outlives_a_change_of_settings(tmp_path):
    package = shutil.copytree(Path(ops.__file__).parents[1], tmp_path / "fla_edu", ignore=lambda *_: ["__pycache__"])
    program = """
import torch
from fla_edu.ops import chunk_delta_rule
x = torch.ones(1, 3, 1, 1, requires_grad=True)
print(torch.compile(chunk_delta_rule, fullgraph=True)(x, x, x, x[..., 0], backend="triton")[0].sum().item())
"""
    settings = package / "ops/delta/settings.py"
    sources = settings.read_text(), settings.read_text().replace("chunk=32", "chunk=16")
    assert sources[0] != sources[1]
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    for source in sources:
        settings.write_text(source)
        done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
        assert done.stdout.split() == [b"3.0"], done.stderr.decode()
