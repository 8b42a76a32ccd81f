"""Every layer behind the one interface: padding, packing, the cache, the back ends and PyTorch's tools."""

import copy
import itertools

import pytest
import torch
from support import DEVICE, assert_close, assert_within, in_a_new_process, running_on
from support_layers import SIZES, build, hidden, mixers, same

from fla_edu import layers
from fla_edu.contract import compare

OFFSETS = 0, 3, 3, 4, 25


def with_gradients(layer, x, run=None):
    """The output, and the gradients of the input and of all the weights."""
    x = x.detach().requires_grad_()
    y = (run or layer)(x)
    found = torch.autograd.grad(y, [x, *layer.parameters()], hidden(*y.shape[:2]).to(y))
    return {"y": y, "dx": found[0], "dweights": torch.cat([gradient.flatten() for gradient in found[1:]])}


@mixers
def test_causal_and_not_forgetful(name):
    layer, x = build(name), hidden(1, 12).requires_grad_()
    (dx,) = torch.autograd.grad(layer(x)[0, 8].square().sum(), x)
    assert (dx[0].abs().sum(1) > 1e-9).tolist() == [True] * 9 + [False] * 3


@mixers
def test_packing_equals_separate_calls(name):
    layer, x = build(name), hidden(1, 28)
    x[:, OFFSETS[-1] :] = torch.nan

    def separately(x):
        return torch.cat([*(layer(x[:, a:b]) for a, b in itertools.pairwise(OFFSETS)), x.new_zeros(1, 3, 16)], 1)

    packed = with_gradients(layer, x, lambda x: layer(x, cu_seqlens=torch.tensor(OFFSETS)))
    same(packed, with_gradients(layer, x, separately))


@mixers
def test_no_nan_crosses_a_boundary(name):
    layer, x = build(name), hidden(1, 25)
    x[:, 3] = torch.nan
    found = with_gradients(layer, x, lambda x: layer(x, cu_seqlens=torch.tensor(OFFSETS)))
    assert [found[key][0].isnan().any(1).nonzero().flatten().tolist() for key in ("y", "dx")] == [[3], [3]]


@mixers
def test_padding_is_skipped_wherever_it_is(name):
    layer, x = build(name), hidden(4, 6)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 1]])
    x[mask == 0] = torch.nan

    def separately(x):
        outputs = torch.cat([layer(row[real][None])[0] for row, real in zip(x, mask.bool(), strict=True)])
        return torch.zeros_like(x).index_put((mask.bool(),), outputs)

    same(with_gradients(layer, x, lambda x: layer(x, mask)), with_gradients(layer, x, separately))


@mixers
@pytest.mark.parametrize("value", [2, -1])
def test_a_mask_of_document_numbers(name, value):
    with pytest.raises(ValueError, match="attention_mask has values other than 0 and 1"):
        build(name)(hidden(1, 4), torch.tensor([[0, 1, value, value]]))


def test_a_compiled_layer_checks_its_mask():
    torch.compiler.reset()
    layer, x = build("linear").requires_grad_(False), hidden(1, 3)
    compiled, mask = torch.compile(layer, backend="aot_eager", fullgraph=True), torch.tensor([[0, 1, 1]])
    same(compiled(x, mask), layer(x, mask.bool()))
    with pytest.raises(ValueError, match="other than 0 and 1"):
        compiled(x, mask.cumsum(1))


@pytest.mark.gpu
def test_a_gpu_checks_a_mask_without_the_host():
    """In a process of its own, which the assertion ends."""
    source = """
import os, torch
from fla_edu import layers
layer, x = layers.GLA(64, 2).cuda(), torch.randn(1, 4, 64).cuda()
good, bad = torch.tensor([[[0, 1, 1, 1]], [[1, 1, 2, 2]]]).cuda()
layer(x, good)
torch.cuda.set_sync_debug_mode("error")
layer(x, good)
torch.cuda.set_sync_debug_mode("default")
try:
    layer(x, bad).cpu()
except RuntimeError as error:
    print(error, flush=True)
os._exit(0)
"""
    assert "device-side assert" in in_a_new_process(source)


@mixers
@torch.no_grad()
def test_pieces_through_a_cache_equal_one_call(name):
    layer, x = build(name), hidden(2, 45)
    cache = layer.new_cache(2, 45)
    addresses = [t.data_ptr() for t in cache.values()]
    pieces = [layer(x[:, a:b], cache=cache) for a, b in itertools.pairwise([0, 2, 2, 3, 8, 30, 43, 44, 45])]
    same(torch.cat(pieces, 1), layer(x))
    assert addresses == [t.data_ptr() for t in cache.values()]


@mixers
@torch.no_grad()
def test_ragged_sequences_in_a_cache(name):
    """A packed prompt, a step that one sequence sits out, a plain step, and a long continuation."""
    layer, x = build(name), hidden(3, 30)
    want, cache, done = layer(x), layer.new_cache(3, 30), torch.tensor([5, 0, 2])
    prompt = torch.cat([row[:n] for row, n in zip(x, done, strict=True)])[None]
    same(layer(prompt, cu_seqlens=torch.tensor([0, 5, 5, 7]), cache=cache)[0, 5:], want[2, :2])
    for T, mask in (1, torch.tensor([[1], [1], [0]])), (1, None), (20, None):
        rows, real = (torch.arange(3)[:, None], done[:, None] + torch.arange(T)), 1 if mask is None else mask[..., None]
        same(layer(x[rows], mask, cache=cache), want[rows] * real)
        done += T if mask is None else mask[:, 0]
    for tensor in cache.values():  # sequence 1 gives its place to a new one
        tensor[1] = 0
    same(layer(x[:, :1], cache=cache)[1], want[1, :1])


@pytest.mark.parametrize("name", ["retention", "linear", "kda"])
@pytest.mark.parametrize("compiled", [False, True])
def test_training_from_a_cache_stops_the_gradient_there(name, compiled):
    layer, x = build(name), hidden(2, 12)
    cache = layer.new_cache(2)
    layer(x[:, :5], cache=cache)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    got = with_gradients(layer, x[:, 5:], lambda rest: run(rest, cache=cache))
    want = with_gradients(layer, x[:, 5:], lambda rest: layer(torch.cat([x[:, :5], rest], 1))[:, 5:])
    same((got["y"], got["dx"]), (want["y"], want["dx"]))
    assert not any(tensor.requires_grad for tensor in cache.values())


@mixers
def test_the_kernels_under_autocast(name):
    """Packed, then from a cache. Most of the error is the projections', so the PyTorch back end is the yardstick."""
    layer, x = build(name, torch.float32, DEVICE, **SIZES), hidden(1, 28, dtype=torch.float32, device=DEVICE)
    exact, offsets = copy.deepcopy(layer).double(), torch.tensor([0, 3, 25], device=DEVICE)

    def everything(layer, x):
        found = with_gradients(layer, x, lambda x: layer(x, cu_seqlens=offsets))
        cache = layer.new_cache(1, 28)
        with torch.no_grad():
            return found | {"cached": torch.cat([layer(part, cache=cache) for part in x.split([27, 1], 1)], 1)}

    want, errors = everything(exact, x.double()), {}
    for backend in "torch", "triton":
        layer.backend = backend
        with running_on(backend), torch.autocast(DEVICE, torch.bfloat16):
            got = everything(layer, x)
        assert got["y"].dtype == torch.bfloat16
        errors[backend] = {key: compare.error(got[key], want[key]) for key in want}
    assert max(errors["torch"].values()) < 0.1
    assert_within({key: error / errors["torch"][key] for key, error in errors["triton"].items()}, 1.5)


@mixers
@pytest.mark.full
def test_compiled_whole(name):
    """Changing lengths, a mask and a cache, with no break in the graph."""
    torch.compiler.reset()
    layer = build(name, torch.float32)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for T in 5, 9:
        x, mask = hidden(2, T, dtype=torch.float32), torch.arange(T) >= torch.tensor([[0], [3]])
        runs = [lambda x, run=run, mask=mask: run(x, mask) for run in (compiled, layer)]
        assert_close(*(with_gradients(layer, x, run) for run in runs), 1e-4)
    with torch.no_grad():
        cache = layer.new_cache(2, 9)
        assert compare.error(torch.cat([compiled(x[:, t : t + 1], cache=cache) for t in range(9)], 1), layer(x)) < 1e-4


@mixers
def test_no_tokens(name):
    layer = build(name)
    for shape in (2, 0), (0, 3):
        assert layer(hidden(*shape)).shape == layer(hidden(*shape), torch.ones(shape) > 0).shape == (*shape, 16)


@mixers
def test_built_on_the_meta_device(name):
    with torch.device("meta"):
        layer = build(name, device="meta")
    layer.to_empty(device="cpu")
    for parameter in layer.parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    layer.apply(lambda module: getattr(module, "reset_parameters", int)())
    assert layer(hidden(1, 3)).isfinite().all()


@pytest.mark.parametrize(
    ("kind", "options", "error", "text"),
    [
        (layers.GLA, {"num_heads": 3}, ValueError, "num_heads is 3"),
        (layers.GLA, {"num_heads": 2.0}, TypeError, "num_heads is a float"),
        (layers.Based, {"key_size": 33}, ValueError, "key_size is 33; expected 1 to 32"),
        (layers.PathAttention, {"value_size": 129}, ValueError, "value_size is 129"),
        (layers.Retention, {"key_size": 3}, ValueError, "even"),
        (layers.SoftmaxAttention, {"key_size": 3}, ValueError, "even"),
        (layers.KDA, {"conv_size": -1}, ValueError, "conv_size"),
        (layers.KDA, {"backend": "cuda"}, ValueError, "backend"),
        (layers.LightningAttention, {"layer_idx": 2}, ValueError, "layer_idx is 2"),
        (layers.PathAttention, {"qk_norm": 1}, TypeError, "qk_norm is 1; expected True or False"),
        (layers.PathAttention, {"forget_gate": 1}, TypeError, "forget_gate is 1; expected True or False"),
        *(
            (kind, {"negative_eigenvalues": "no"}, TypeError, "negative_eigenvalues is 'no'")
            for kind in (layers.DeltaNet, layers.GatedDeltaNet, layers.KDA, layers.GatedOja)
        ),
    ],
)
def test_mistakes_in_building(kind, options, error, text):
    with pytest.raises(error, match=text):
        kind(**{"hidden_size": 16, "num_heads": 2} | options)


@torch.no_grad()
def test_mistakes_in_calling_leave_the_cache_as_it_was():
    layer, x, mask = build("softmax_conv"), hidden(2, 3), torch.ones(2, 3, dtype=torch.bool)
    cache = layer.new_cache(2, 5)
    layer(x, cache=cache)
    before = copy.deepcopy(cache)
    for change, error, text in [
        ({"hidden_states": x[..., :8]}, ValueError, "hidden_states has shape"),
        ({"attention_mask": mask.float()}, TypeError, "attention_mask is torch.float32"),
        ({"attention_mask": mask[:, :2]}, ValueError, "this call's tokens alone"),
        ({"attention_mask": mask, "cu_seqlens": torch.tensor([0, 3])}, ValueError, "at most one"),
        ({"cu_seqlens": torch.tensor([0, 3])}, ValueError, "batch size 2"),
        ({"hidden_states": x[:1, :1]}, ValueError, "for N = 1"),
        ({"cache": build("kda").new_cache(2)}, ValueError, "cache holds"),
        ({"cache": cache | {"values": cache["values"].float()}}, TypeError, "cache's values has dtype"),
        ({"cache": [cache]}, TypeError, "cache is a list"),
        ({}, ValueError, "capacity of 5; expected room for a sequence of 6"),
    ]:
        with pytest.raises(error, match=text):
            layer(**{"hidden_states": x, "cache": cache} | change)
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        layer(x[:, :1], cache=cache)
    with pytest.raises(ValueError, match="capacity is None"):
        layer.new_cache(2)
    same(cache, before)
