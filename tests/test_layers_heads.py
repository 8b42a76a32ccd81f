"""Heads that share their `q` and `k`. Those of the softmax layers share `k` and `v`, and are tested with them."""

import pytest
import torch
from support import DEVICE, assert_close, running_on
from support_layers import SIZES, enlivened, hidden, same

from fla_edu import layers
from fla_edu.contract import compare

recurrent = pytest.mark.parametrize("name", [name for name in layers.MIXERS if name not in ("path", "softmax")])


def build(name, key_heads, **options):
    torch.manual_seed(0)
    options = {"key_size": 4, "value_size": 6, "conv_size": 3} | options
    return enlivened(layers.MIXERS[name](16, 4, num_key_heads=key_heads, **options)).double()


@recurrent
def test_shared_heads_equal_repeated_weights(name):
    shared, apart, x = build(name, 2), build(name, 4), hidden(2, 9)
    weights = dict(shared.named_parameters())
    for key in {"qkv.weight", "conv.weight", "conv.bias"} & weights.keys():
        q, k, v = weights[key].split(shared.qkv.parts)
        weights[key] = torch.cat([*(t.unflatten(0, (2, 4)).repeat_interleave(2, 0).flatten(0, 1) for t in (q, k)), v])
    apart.load_state_dict(weights)
    if name == "simple_gla":
        apart.norm = shared.norm
    same(shared(x), apart(x))


@recurrent
@torch.no_grad()
def test_packed_and_then_from_a_cache(name):
    layer, x = build(name, 2), hidden(2, 6)
    cache, want = layer.new_cache(2), layer(x)
    prompts = layer(x[:, :5].reshape(1, 10, 16), cu_seqlens=torch.tensor([0, 5, 10]), cache=cache)
    same(torch.cat([prompts.view(2, 5, 16), layer(x[:, 5:], cache=cache)], 1), want)


@pytest.mark.gpu
@recurrent
def test_shared_heads_on_the_kernels(name):
    layer, x, found = build(name, 2, **SIZES).to(DEVICE, torch.float32), hidden(2, 150).to(DEVICE, torch.float32), []
    for backend in "triton", "torch":
        layer.backend, cache = backend, layer.new_cache(2)
        with running_on(backend):
            found.append(compare.with_gradients(lambda x: {"o": layer(x["x"])}, {"x": x}))
            with torch.no_grad():
                found[-1]["cached"] = torch.cat([layer(part, cache=cache) for part in x.split([149, 1], 1)], 1)
    assert_close(*found, 1e-3)


def test_the_sizes_of_released_models():
    """The defaults of transformers' configurations for Qwen3.5 and Kimi Linear."""
    with torch.device("meta"):
        qwen = layers.GatedDeltaNet(4096, 32, num_key_heads=16, key_size=128, value_size=128)
        kimi = layers.KDA(2304, 32, key_size=128, value_size=128)
    assert (qwen.qkv.parts, qwen.new_cache(1)["state"].shape) == ([2048, 2048, 4096], (1, 32, 128, 128))
    assert (kimi.qkv.parts, kimi.out.weight.shape) == ([4096] * 3, (2304, 4096))


@pytest.mark.parametrize(("key_heads", "error"), [(3, ValueError), (8, ValueError), (0, ValueError), (2.0, TypeError)])
def test_key_heads_that_do_not_fit(key_heads, error):
    with pytest.raises(error, match="num_key_heads"):
        build("kda", key_heads)
