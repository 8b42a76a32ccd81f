"""PaTH: its derivation, its tree of blocks, and the inputs that are hard for it."""

import itertools
import math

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
)
from torch.nn.functional import scaled_dot_product_attention

from fla_edu import ops
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.contract.inputs import Shape
from fla_edu.ops.path import naive
from fla_edu.ops.path.forward import forward
from fla_edu.ops.path.records import Inputs, Options
from fla_edu.runtime.operator import Mode

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)


def exact(T=11):
    return list(compare.leaves(inputs.draw(PATH, Shape(2, T, 2, 4, 3), torch.float64, "cpu")).values())


def lasting(x):
    """Weak gates and factors near a reflection, so that the farthest keys and the largest blocks still count."""
    return inputs.with_full_reflections(x) | {"g": x["g"] / 16}


def test_the_definition_by_hand():
    """The second token's factor exchanges the two channels and negates them: the first key becomes (0, -1)."""
    q, k, v, w = (
        torch.tensor(x).view(1, 2, 1, -1) for x in ([0.0, 0, 0, 1], [1.0, 0, 0, 2], [10.0, 20], [1.0, 0, 1, 1])
    )
    beta, g = torch.tensor([0.7, 1]).view(1, 2, 1), torch.tensor([-9, -0.5]).view(1, 2, 1)
    first = 1 / (1 + math.exp(2 * 2 - 2 * (-1 - 0.5)))
    want = torch.tensor([10, 10 * first + 20 * (1 - first)])
    torch.testing.assert_close(naive.definition(q, k, v, w, beta, g, 2).flatten(), want)
    torch.testing.assert_close(naive.recurrent(q, k, v, w, beta, g, 2)[1].flatten(), torch.tensor([0.0, -1, 0, 2]))


@pytest.mark.parametrize("form", [naive.chunked, naive.blockwise])
@pytest.mark.parametrize("chunk", [1, 2, 4, 16])
def test_the_forms_agree(form, chunk):
    x = exact()
    o, keys = naive.recurrent(*x, 0.3)
    torch.testing.assert_close(o, naive.definition(*x, 0.3))
    torch.testing.assert_close(form(*x, 0.3, chunk), (o, keys))


@pytest.mark.parametrize("chunk", [1, 2, 4, 16])
def test_the_backward_by_hand(chunk):
    x = exact()
    do = torch.randn_like(x[2])
    want = torch.autograd.grad(naive.recurrent(*x, 0.3)[0], x, do)
    with torch.no_grad():
        torch.testing.assert_close(naive.blockwise_backward(*x, 0.3, do, chunk), want)


def test_the_reference_for_long_inputs(monkeypatch):
    x = inputs.draw(PATH, Shape(1, 1100, 1, 3, 2), torch.float64, "cpu")
    chunked = compare.with_gradients(lambda x: compare.expected(PATH, x), lasting(x))
    monkeypatch.setattr("fla_edu.contract.definitions.LONGEST_LOOP", 1100)
    assert_close(chunked, compare.with_gradients(lambda x: compare.expected(PATH, x), lasting(x)), 1e-10)


@backends
def test_without_factors_it_is_softmax_attention(backend):
    x = draw(PATH, dtype=torch.float32)
    with running_on(backend):
        o, cache = ops.parallel_path_attention(x["q"], x["k"], x["v"], x["w"], 0 * x["beta"], backend=backend)
    want = scaled_dot_product_attention(*(x[name].transpose(1, 2) for name in "qkv"), is_causal=True)
    assert cache is None and compare.error(o, want.transpose(1, 2)) < 1e-5


@backends
@pytest.mark.parametrize("chunks", [4, 5, 7, 11])
def test_trees_of_several_levels(backend, chunks):
    """A whole one, and those in which a right block is short, or missing at one level or two."""
    kernels = check(PATH, lasting(draw(PATH, ONE._replace(T=64 * chunks - 5))), backend)
    assert backend == "torch" or {"path_join_kernel", "path_join_backward_kernel"} <= kernels


@backends
def test_trees_of_different_heights_in_one_row(backend):
    shape = ONE._replace(T=400, group=2, offsets=(0, 70, 70, 270, 271, 390))
    check(PATH, lasting(draw(PATH, shape, torch.float32)), backend, **packing(PATH, shape))


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("spread", [0, 0.05])
def test_one_direction_throughout(backend, dtype, spread):
    x = inputs.with_keys_alike(draw(PATH, ONE._replace(T=200), dtype), spread)
    with running_on(backend):
        errors = compare.errors(PATH, x, backend)
    assert_within(errors, 1e-3 if dtype == torch.float32 else 3e-2)


@pytest.mark.parametrize("K", [1, 4, 15, 16])
def test_reflections_in_small_heads(K):
    """Their directions overlap. In 16 bits, `dbeta` would be off by 3e-2."""
    x = inputs.with_full_reflections(draw(PATH, ONE._replace(T=300, K=K)))
    check(PATH, x, "triton")
    with running_on("triton"):
        results = ops.parallel_path_attn(**x, use_cache=True, backend="triton")
    assert [result.dtype for result in results] == [torch.bfloat16] * 2


@backends
def test_directions_of_any_length(backend):
    """`w` times `c` and `beta` over `c^2` is the same factor. A direction of length 0 is the identity."""
    x = draw(PATH, ONE._replace(T=130))
    for c in 1e-4, 1e4:
        check(PATH, x | {"w": x["w"] * c, "beta": x["beta"] / c**2}, backend)
    x["w"][:, 3::7] = 0
    check(PATH, x, backend)


def test_the_units_of_w_do_not_depend_on_the_order_of_a_sum():
    """Four kernels find them, each in its own layout. A length of 1, rounded either way, lies on a power of two."""
    x = draw(PATH, ONE._replace(T=64, K=64))
    found = []
    for w in x["w"], x["w"][..., torch.randperm(64, generator=torch.Generator().manual_seed(0))]:
        given = Inputs(q=x["q"], k=x["k"], v=x["v"], w=w, beta=x["beta"], g=None, cu_seqlens=None)
        mode = Mode(kernels=True, training=True, precision="tf32")
        found.append(forward(given, Options(scale=1.0, want_cache=False), mode).saved.inverses)
    assert compare.error(*found) < 1e-3


@backends
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 2**9), (torch.bfloat16, 2**30), (torch.bfloat16, 2**-30)], ids=str
)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_inputs_of_any_size(backend, dtype, size, name):
    """The kernels' buffers are float16 whatever the inputs' range. The scores stay as they were."""
    x = draw(PATH, ONE._replace(T=130), dtype)
    weights = compare.weights_for({"o": x["v"]})
    factors = {"q": {"q": size, "k": 1 / size}, "k": {"k": size, "q": 1 / size}, "v": {"v": size, "o": size}}[name]
    sized = {n: t * factors.get(n, 1) for n, t in x.items()}
    sized_weights = {"o": weights["o"] / factors.get("o", 1)}
    with running_on(backend):
        got = compare.with_gradients(lambda x: PATH(x, backend=backend), sized, sized_weights)
    want = compare.with_gradients(lambda x: compare.expected(PATH, x), {n: t.double() for n, t in x.items()}, weights)
    restored = {n: y.double() / factors.get(n, 1) * factors.get(n[1:], 1) for n, y in got.items()}
    assert_close(restored, want, TOLERANCE[dtype])


@backends
def test_sharp_scores(backend):
    """With a spread of 8, most rows put nearly all their weight on one key."""
    x = lasting(draw(PATH, ONE._replace(T=200, K=64)))
    check(PATH, x | {"q": 8 * x["q"]}, backend)


@backends
@pytest.mark.parametrize("margin", [10, 16])
def test_an_attention_sink(backend, margin):
    """The first key outscores all others, so `do . o` must cancel `do . v` for a key in another chunk."""
    x = draw(PATH, ONE._replace(T=200, K=64))
    x["w"][..., 0], x["q"][..., 0], x["k"][..., 0] = 0, 8, 0
    x["k"][:, 0, :, 0] = margin
    check(PATH, x | {"g": x["g"] / 16}, backend)


@backends
def test_values_with_a_mean(backend):
    x = lasting(draw(PATH, ONE._replace(T=200, K=64)))
    check(PATH, x | {"v": x["v"] + 32}, backend)


@backends
@pytest.mark.parametrize(("name", "size"), [("w", 1e-3), ("beta", 1e-6)])
def test_factors_near_the_identity(backend, name, size):
    """`beta * w` is then below the range of float16. A large loss keeps the small gradients above the error's floor."""
    x = draw(PATH, ONE._replace(T=130, K=64))
    x, weights = x | {name: x[name] * size}, {"o": 1024 * compare.weights_for({"o": x["v"]})["o"]}
    got, want = got_and_wanted(PATH, x, weights, backend)
    assert_close(got, want, 1e-2)


@backends
@pytest.mark.parametrize("offsets", [None, (0, 140, 140, 150)], ids=["whole", "packed"])
def test_the_key_cache(backend, offsets):
    shape = SMALL._replace(T=160, group=2, offsets=offsets)
    x = compare.leaves(lasting(draw(PATH, shape, torch.float32)))
    with running_on(backend):
        o, cache = ops.parallel_path_attn(**x, **packing(PATH, shape), use_cache=True, backend=backend)
    assert o.requires_grad and not cache.requires_grad and cache.dtype == x["k"].dtype
    want = torch.zeros_like(x["k"])
    for start, end in itertools.pairwise(offsets or (0, 160)):
        k, v, w, beta = (x[name][:, start:end].detach() for name in ("k", "v", "w", "beta"))
        want[:, start:end] = naive.recurrent(k, k, v, w, beta, 0 * beta, 1)[1]
    assert compare.error(cache, want) < 1e-4


@pytest.mark.gpu
@dtypes
@pytest.mark.parametrize("K", [64, 128])
def test_thousands_of_reflections(dtype, K):
    x = inputs.with_full_reflections(draw(PATH, Shape(1, 8192, 2, K, K), dtype))
    with running_on("triton"):
        errors = compare.errors(PATH, x, "triton")
    assert errors["o"] <= TOLERANCE[dtype]
    assert_within(errors, 3e-4 if dtype == torch.float32 else 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_thousands_of_values_with_a_mean(dtype):
    """Nothing is forgotten, so the least bias in `o` outweighs the differences that make `dg`."""
    x = inputs.with_full_reflections(draw(PATH, Shape(1, 8192, 2, 64, 64), dtype))
    check(PATH, x | {"v": x["v"] + 8}, "triton")


@pytest.mark.gpu
def test_memory_is_linear():
    peaks = []
    for T in 8192, 65536:
        x = draw(PATH, Shape(1, T, 4, 64, 64))
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        found = compare.with_gradients(lambda x: PATH(x, backend="triton"), x)
        peaks.append((torch.cuda.max_memory_allocated() - before) / T)
        assert all(y.isfinite().all() and y.device.type == DEVICE for y in found.values())
        del found
    assert peaks[1] <= 1.05 * peaks[0]
