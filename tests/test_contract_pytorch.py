"""The contract's row on PyTorch: compilation, CUDA graphs, autocast, checkpointing and devices."""

import pytest
import torch
from offline import names_binaries, needed
from support import (
    DEVICE,
    SMALL,
    assert_close,
    assert_same,
    backends,
    draw,
    everything,
    fit,
    has_own_kernels,
    in_pytorch,
    operators,
    packing,
    running_on,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled_agrees(op, backend, compiler, shapes):
    function = torch.compile(op.function, fullgraph=True, backend=compiler)
    for shape in shapes:
        x, offsets = draw(op, shape), packing(op, shape)
        with running_on(backend):
            got = compare.with_gradients(lambda x, offsets=offsets: op(x, function, backend=backend, **offsets), x)
        assert_close(got, compare.with_gradients(lambda x, o=offsets: op(x, backend=backend, **o), x), 1e-3)


@operators()
def test_compile_with_changing_lengths(op, backend="triton"):
    compiler = CompileCounterWithBackend("aot_eager")
    compiled_agrees(op, backend, compiler, [SMALL._replace(T=T) for T in (5, 7, 70)])
    assert compiler.frame_count == 2  # one for the first length, one for any


@operators(lambda op: (has_own_kernels(op) or op.normalised) and not op.decodes)
def test_compile_the_pytorch_back_end(op):
    """It has no forms of its own for decoding, or for fixed gates."""
    test_compile_with_changing_lengths(op, "torch")


@operators(lambda op: op.packs and (has_own_kernels(op) or op.normalised) and not op.decodes)
def test_compile_packed(op):
    shapes = [SMALL._replace(T=9, offsets=(0, 4, 9)), SMALL._replace(T=12, offsets=(0, 3, 3, 10))]
    compiled_agrees(op, "triton", "aot_eager", shapes)


@pytest.mark.parametrize("name", ["simple_gla", "retention", "based", "linear_normalised", "gated_delta_l2"])
@pytest.mark.full
def test_inductor(name):
    compiled_agrees(OPERATORS[name], "triton", "inductor", [SMALL._replace(T=T) for T in (20, 30)])


@operators()
def test_compile_without_gradients(op):
    x = draw(op)
    function = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    assert_close(op(x, function, backend="triton"), op(x, backend="triton"), 1e-3)


@operators(lambda op: not op.decodes)
@in_pytorch
def test_compile_with_one_tensor_for_q_k_and_v(op, backend):
    def run(x, function=None):
        return op(x | {"k": x["q"], "v": x["q"]}, function, backend=backend)

    x = {name: t for name, t in draw(op, SMALL._replace(K=8, V=8), torch.float32).items() if name not in "kv"}
    function = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    assert_close(compare.with_gradients(lambda x: run(x, function), x), compare.with_gradients(run, x), 1e-5)


@operators()
@backends
def test_autocast(op, backend):
    """As after a norm that autocast keeps in float32: q and k are wider than v."""
    x = draw(op)
    want = everything(op, x, backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = everything(op, x | {"q": x["q"].float(), "k": x["k"].float()}, backend)
    assert got["o"].dtype == torch.bfloat16
    assert_same({name: y.to(want[name].dtype) for name, y in got.items()}, want)


@operators(lambda op: not op.decodes)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, reentrant):
    x = compare.leaves(draw(op))

    def run(*tensors):
        return op(dict(zip(x, tensors, strict=True)), backend="triton")["o"]

    o, plain = checkpoint(run, *x.values(), use_reentrant=reentrant), run(*x.values())
    with torch.set_grad_enabled(not reentrant):  # as in the first pass: PaTH has another kernel for `no_grad`
        assert torch.equal(o, run(*x.values()))
    o.backward(do := 2 * plain.detach())
    want = torch.autograd.grad(plain, list(x.values()), do)
    assert_same({name: t.grad for name, t in x.items()}, dict(zip(x, want, strict=True)))


@operators()
def test_inference_mode_and_then_training(op):
    x = draw(op, SMALL._replace(H=3))
    for _ in range(3):
        with torch.inference_mode():
            first = op(x)["o"].cpu()
    assert compare.error(compare.with_gradients(op, x)["o"].cpu(), first) < 1e-2


@operators()
def test_shapes_on_the_meta_device(op):
    x = draw(op)
    got = op({name: t.to("meta") for name, t in x.items()})
    assert {name: y.shape for name, y in got.items()} == {name: y.shape for name, y in op(x).items()}


@pytest.mark.gpu
@operators()
@pytest.mark.parametrize("packed", [False, True])
def test_cuda_graphs(op, packed, short_segments):
    """The replay sees new inputs and new offsets."""
    first, second = (SMALL._replace(T=200, offsets=o if packed else None) for o in [(0, 30, 200), (0, 150, 170)])
    x, offsets = draw(op, first), packing(op, first)
    weights = compare.weights_for(op(x, **offsets))
    everything(op, x, "triton", weights, **offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = everything(op, x, "triton", weights, **offsets)
    for name, t in (draw(op, second, seed=7) | packing(op, second)).items():
        (x | offsets)[name].copy_(t)
    graph.replay()
    assert_same(got, everything(op, x, "triton", weights, **offsets))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@operators()
def test_a_gpu_that_is_not_the_current_one(op):
    x = inputs.draw(op, fit(op, SMALL), torch.bfloat16, "cuda:1")
    assert max(compare.errors(op, x, "triton").values()) < 1e-2
    assert torch.cuda.current_device() == 0


@pytest.mark.full
@names_binaries
@operators(has_own_kernels)
@pytest.mark.parametrize("packed", [False, True])
def test_new_sizes_compile_nothing(op, packed, unreplayed):
    """On an H100 that need not be there. The head size 24 makes strides that are multiples of 16 for some T only."""

    def binaries(B, T):
        B, offsets = (1, (*range(B), T)) if packed and op.packs else (B, None)
        shape = inputs.Shape(B, T, 1, 24, 24, offsets=offsets)
        with needed(90) as names:
            everything(op, inputs.draw(op, shape, torch.bfloat16, "cpu"), "triton", **shape.cu_seqlens("cpu"))
        return names

    known = binaries(2, 3) | binaries(30 if packed else 300, 1024)
    assert known
    for B, T in [(1, 1), (1, 16), (16, 33), (3, 1500), (1, 4096), (17, 640)]:
        assert binaries(B, T) <= known, (B, T)
