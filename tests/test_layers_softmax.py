"""The options of the two softmax layers, against a definition that shares no code with them."""

import copy
import itertools

import pytest
import torch
from support import DEVICE, assert_close, recording, running_on
from support_layers import build, enlivened, hidden, same
from torch.utils.flop_counter import FlopCounterMode

from fla_edu import layers
from fla_edu.contract import compare, fused
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.layers import softmax
from fla_edu.teach.checker import poisoned

OPTIONS = {
    "grouped": {"num_key_heads": 2},
    "window": {"window": 5, "num_key_heads": 1, "rope_base": 7.5},
    "window of 1": {"window": 1, "rope_size": 0, "key_size": 3},
    "window above a block": {"window": 66, "value_size": 4},
    "wide keys": {"key_size": 256, "rope_size": 64, "num_key_heads": 2, "qk_norm": True, "output_gate": True},
    "wide values": {"value_size": 129},
}
options = pytest.mark.parametrize("name", OPTIONS)
OFFSETS = 0, 3, 3, 4, 143, 150


def layer_with(options, kind=layers.SoftmaxAttention):
    torch.manual_seed(0)
    return enlivened(kind(16, 4, **{"key_size": 4, "value_size": 6} | options)).double()


def definition(layer, x):
    """For one sequence, `[T, 16]`."""
    T, H, G, K, V, R = len(x), 4, layer.num_key_heads, layer.key_size, layer.value_size, layer.rope_size
    q, k, v = (x @ layer.qkv.weight.T).split([H * K, G * K, G * V], 1)
    q, k, v, t = q.view(T, H, K), k.view(T, G, K), v.view(T, G, V), torch.arange(T)
    if layer.q_norm is not None:
        norms = (q, layer.q_norm.weight), (k, layer.k_norm.weight)
        q, k = (y * weight / (y.square().mean(2, keepdim=True) + 1e-6).sqrt() for y, weight in norms)
    turns = torch.exp(1j * t[:, None, None] * layer.rope_base ** (-2 * torch.arange(R // 2).double() / max(R, 1)))

    def turned(y):
        z = torch.complex(y[..., : R // 2], y[..., R // 2 : R]) * turns
        return torch.cat([z.real, z.imag, y[..., R:]], 2)

    shared, back = torch.arange(H) // (H // G), t[:, None] - t
    scores = torch.einsum("ihc,jhc->hij", turned(q), turned(k)[:, shared]) / K**0.5
    weights = scores.masked_fill((back < 0) | (back >= (layer.window or T)), -torch.inf).softmax(2)
    o = torch.einsum("hij,jhd->ihd", weights, v[:, shared]).flatten(1)
    return (o if layer.gate is None else o * (x @ layer.gate.weight.T).sigmoid()) @ layer.out.weight.T


def of_rows(layer, x):
    return torch.stack([definition(layer, row) for row in x])


def of_documents(layer, x):
    found = [definition(layer, x[0, a:b]) for a, b in itertools.pairwise(OFFSETS)]
    return torch.cat([*found, x.new_zeros(x.shape[1] - OFFSETS[-1], 16)])[None]


def with_gradients(layer, x, run):
    x = x.detach().requires_grad_()
    y = run(x)
    dx, *dweights = torch.autograd.grad(y, [x, *layer.parameters()], hidden(*y.shape[:2]).to(y))
    return {"y": y, "dx": dx, "dweights": torch.cat([gradient.flatten() for gradient in dweights])}


@options
def test_plain_packed_and_masked(name):
    layer, x = layer_with(OPTIONS[name]), hidden(2, 153)
    same(with_gradients(layer, x, layer), with_gradients(layer, x, lambda x: of_rows(layer, x)))

    mask = torch.arange(153) % torch.tensor([[7], [2]]) > 0
    x[~mask] = torch.nan

    def without_padding(x):
        found = torch.cat([definition(layer, row[real]) for row, real in zip(x, mask, strict=True)])
        return torch.zeros_like(x).index_put((mask,), found)

    same(with_gradients(layer, x, lambda x: layer(x, mask)), with_gradients(layer, x, without_padding))

    x = hidden(1, 153)
    x[:, OFFSETS[-1] :] = torch.nan
    got = with_gradients(layer, x, lambda x: layer(x, cu_seqlens=torch.tensor(OFFSETS)))
    same(got, with_gradients(layer, x, lambda x: of_documents(layer, x)))


@options
@torch.no_grad()
def test_through_a_cache(name):
    """A packed prompt, steps, long and short continuations, and a token taken back."""
    layer, x = layer_with(OPTIONS[name]), hidden(2, 160)
    want, cache, done = of_rows(layer, x), layer.new_cache(2, 160), torch.tensor([70, 2])
    assert cache["keys"].shape[1] == cache["values"].shape[1] == layer.num_key_heads
    got = layer(torch.cat([x[:1, :70], x[1:, :2]], 1), cu_seqlens=torch.tensor([0, 70, 72]), cache=cache)
    same(got[0], torch.cat([want[0, :70], want[1, :2]]))
    for T, back in (1, 0), (1, 0), (2, 0), (80, 3), (1, 0), (3, 0):
        rows = torch.arange(2)[:, None], done[:, None] + torch.arange(T)
        same(layer(x[rows], cache=cache), want[rows])
        done += T - back
        cache["lengths"] -= back


@pytest.mark.parametrize(("name", "compiled"), [("window", False), ("wide keys", False), ("wide keys", True)])
def test_no_nan_leaves_its_document_in_either_direction(name, compiled):
    torch.compiler.reset()
    layer, x, offsets = layer_with(OPTIONS[name]), hidden(1, 153), torch.tensor(OFFSETS)
    want, dy = with_gradients(layer, x, lambda x: of_documents(layer, x)), hidden(1, 153)
    x[:, 3] = dy[:, 145] = dy[:, 151] = torch.nan
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    y = run(x.requires_grad_(), cu_seqlens=offsets)
    (dx,) = torch.autograd.grad(y, x, dy)
    clean = [*range(3), *range(4, 143), *range(150, 153)]
    same((y[:, clean], dx[:, clean]), (want["y"][:, clean], want["dx"][:, clean]))
    assert y[:, 3].isnan().all()


@pytest.mark.full
def test_a_compiled_window_takes_any_length():
    torch.compiler.reset()
    layer = layer_with(OPTIONS["window"])
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for T in 3, 7, 140:
        with torch.compiler.set_stance("fail_on_recompile" if T > 3 else "default"):
            x = hidden(2, T)
            same(with_gradients(layer, x, compiled), with_gradients(layer, x, lambda x: of_rows(layer, x)))


def test_under_a_dispatch_mode_and_hooks_on_saved_tensors():
    layer, x = layer_with(OPTIONS["window"]), hidden(1, 153)
    with FlopCounterMode(display=False), torch.autograd.graph.save_on_cpu():
        got = with_gradients(layer, x, lambda x: layer(x + 0, cu_seqlens=torch.tensor(OFFSETS)))  # it takes no leaf
    same(got, with_gradients(layer, x, lambda x: of_documents(layer, x)))


def test_no_document_has_a_token():
    layer = layer_with(OPTIONS["window"])
    found = with_gradients(layer, hidden(1, 4), lambda x: layer(x, cu_seqlens=torch.tensor([0, 0, 0])))
    assert not any(x.any() for x in found.values())


@pytest.mark.parametrize("past", [0, 7])
def test_a_windows_work_and_memory_are_linear(past):
    def cost(T):
        q, k, kept = torch.ones(1, T, 1, 2, requires_grad=True), torch.ones(1, past + T, 1, 2), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x)
        with torch.nn.attention.sdpa_kernel(softmax.SDPBackend.MATH), FlopCounterMode(display=False) as counter, hooks:
            softmax.causal(q, k, k, 8)
        return torch.tensor([counter.get_total_flops(), sum(kept)])

    assert ((cost(4096) / cost(1024) - 4).abs() < 0.1).all()


@pytest.mark.parametrize(("name", "on_path"), [("grouped", True), ("window", False), ("wide values", False)])
def test_which_packed_calls_run_on_paths_kernels(name, on_path):
    layer, x = layer_with(OPTIONS[name] | {"backend": "triton"}), hidden(1, 9)
    want = torch.cat([definition(layer, part) for part in x[0].split([2, 7])])
    with recording() as launches, torch.no_grad():
        got = layer.to(DEVICE).float()(x.to(DEVICE).float(), cu_seqlens=torch.tensor([0, 2, 9], device=DEVICE))
    assert any("path" in name for name, *_ in launches) == on_path and compare.error(got[0].cpu(), want) < 1e-4


@torch.no_grad()
def test_a_dropped_token_shows_in_the_last_channel_of_a_wide_head():
    layer = build("softmax", torch.float32, DEVICE, value_size=256, backend="triton")
    x, cache = hidden(1, 3, dtype=torch.float32, device=DEVICE), layer.new_cache(1, 4)
    layer(x[:, :2], cache=cache)
    cache["values"][:, :, 2:, -1] = torch.nan
    with running_on("triton"):
        got = layer(x[:, 2:], cache=cache)
    assert compare.error(got, layer(x)[:, 2:]) < 1e-4


@torch.no_grad()
def test_path_without_factors_normalises_as_softmax_does():
    path = layer_with({"qk_norm": True}, layers.PathAttention)
    plain, x = layer_with({"qk_norm": True, "rope_size": 0}), hidden(1, 30)
    path.step.bias.fill_(-100)
    assert not plain.load_state_dict(path.state_dict(), strict=False).missing_keys
    cache, want = path.new_cache(1, 30), definition(plain, x[0])
    torch.testing.assert_close(path(x)[0], want)
    torch.testing.assert_close(torch.cat([path(part, cache=cache) for part in x.split(29, 1)], 1)[0], want)


@pytest.mark.parametrize("forget_gate", [False, True])
@torch.no_grad()
def test_paths_shared_heads_equal_copies(forget_gate):
    given = {"forget_gate": forget_gate}
    layer, full = (layer_with(given | {"num_key_heads": heads}, layers.PathAttention) for heads in (2, 4))

    def copies(weight):
        return weight.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)

    for (name, ours), theirs in zip(layer.named_parameters(), full.parameters(), strict=True):
        if name == "qkv.weight":
            q, k, v = ours.split(layer.qkv.parts)
            ours = torch.cat([q, copies(k), copies(v)])
        theirs.copy_(ours if ours.shape == theirs.shape else copies(ours))
    x, cache, offsets = hidden(2, 30), layer.new_cache(2, 30), torch.tensor([0, 4, 28])
    same(layer(x[:1], cu_seqlens=offsets), full(x[:1], cu_seqlens=offsets))
    same(torch.cat([layer(part, cache=cache) for part in x.split([5, 1, 3, 20, 1], 1)], 1), full(x))
    assert cache["keys"].shape[1] == 2


def mistral(transformers):
    ours = layer_with({"num_key_heads": 2, "window": 5, "rope_base": 300, "key_size": 8, "value_size": 8})
    config = transformers.MistralConfig(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=2, head_dim=8, sliding_window=5, intermediate_size=1,
        rope_parameters={"rope_type": "default", "rope_theta": 300.0}, num_hidden_layers=1, vocab_size=3,
    )
    return ours, config, {"q_proj.weight": ours.qkv.weight[:32]}


def qwen(transformers):
    sizes = {"num_key_heads": 2, "key_size": 256, "value_size": 256, "rope_size": 64}
    ours = layer_with(sizes | {"rope_base": 1e7, "qk_norm": True, "output_gate": True})
    config = transformers.Qwen3_5TextConfig(
        hidden_size=16, num_attention_heads=4, num_key_value_heads=2, head_dim=256, intermediate_size=1, vocab_size=3,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        num_hidden_layers=1, layer_types=["full_attention"],
    )
    with_gates = torch.cat([ours.qkv.weight[:1024].view(4, 256, 16), ours.gate.weight.view(4, 256, 16)], 1)
    norms = {"q_norm.weight": ours.q_norm.weight - 1, "k_norm.weight": ours.k_norm.weight - 1}  # it adds the 1
    return ours, config, norms | {"q_proj.weight": with_gates.flatten(0, 1)}


@pytest.mark.parametrize("pair", [mistral, qwen])
@torch.no_grad()
def test_beside_transformers(pair):
    """Its model makes the mask and the angles."""
    transformers = pytest.importorskip("transformers")
    ours, config, weights = pair(transformers)
    model, (_, k, v), found = transformers.AutoModel.from_config(config), ours.qkv.weight.split(ours.qkv.parts), {}
    theirs = model.layers[0].self_attn
    theirs.load_state_dict(weights | {"k_proj.weight": k, "v_proj.weight": v, "o_proj.weight": ours.out.weight})
    theirs.register_forward_hook(lambda _, args, kwargs, y: found.update(kwargs, y=y[0]), with_kwargs=True)
    model(inputs_embeds=hidden(2, 20).float(), use_cache=False)
    assert compare.error(ours(found["hidden_states"].double()), found["y"]) < 1e-4


@pytest.mark.parametrize(
    ("option", "error", "text"),
    [
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": (4, 0)}, TypeError, "window is a tuple"),
        ({"rope_base": 0}, ValueError, "rope_base is 0"),
        ({"rope_base": float("nan")}, ValueError, "rope_base is nan"),
        ({"rope_base": None}, TypeError, "rope_base is a NoneType"),
        ({"rope_size": 3}, ValueError, "rope_size is 3; expected an even"),
        ({"rope_size": 6}, ValueError, "rope_size is 6; expected 0 to 4"),
        ({"rope_size": 0.25}, TypeError, "rope_size is a float"),
        ({"num_key_heads": 3}, ValueError, "num_key_heads is 3"),
        ({"key_size": 258}, ValueError, "key_size is 258; expected 1 to 256"),
        ({"qk_norm": 1}, TypeError, "qk_norm is 1"),
        ({"output_gate": None}, TypeError, "output_gate is None"),
    ],
)
def test_mistakes(option, error, text):
    with pytest.raises(error, match=text):
        layer_with(option)


@pytest.mark.parametrize("option", [{"window": 5}, {"rope_base": 5e5}, {"rope_size": 2}], ids=str)
def test_a_checkpoint_knows_the_options_that_have_no_weights(option):
    with pytest.raises(RuntimeError, match=f"saved with {next(iter(option))}="):
        layer_with({}).load_state_dict(layer_with(option).state_dict())


def test_the_longest_options_fit_their_record():
    with torch.device("meta"):
        sizes = {"num_key_heads": 128, "key_size": 256, "value_size": 256, "conv_size": 16}
        layer = layers.SoftmaxAttention(16384, 128, window=2**31 - 1, rope_base=1e17 / 3, **sizes)
    assert layer.get_extra_state().shape == layer_with({}).get_extra_state().shape


REAL = {
    "grouped": {"key_size": 128, "value_size": 128, "num_key_heads": 2},
    "window": {"key_size": 64, "value_size": 64, "num_key_heads": 1, "window": 20},
    "wide": OPTIONS["wide keys"] | {"value_size": 256},
}


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("dtype", [pytest.param(torch.float32, marks=pytest.mark.gpu), torch.bfloat16], ids=str)
def test_real_sizes_on_the_device(name, dtype):
    exact, x, offsets = layer_with(REAL[name]), hidden(1, 153), torch.tensor(OFFSETS, device=DEVICE)
    layer, ours = copy.deepcopy(exact).to(DEVICE, torch.float32), x.to(DEVICE, torch.float32)
    for cu_seqlens, reference in (None, of_rows), (offsets, of_documents):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == torch.bfloat16):
            got = with_gradients(layer, ours, lambda x, cu_seqlens=cu_seqlens: layer(x, cu_seqlens=cu_seqlens))
        want = with_gradients(exact, x, lambda x, reference=reference: reference(exact, x))
        assert got["y"].dtype == dtype
        assert_close({key: y.cpu() for key, y in got.items()}, want, 1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", REAL)
@torch.no_grad()
def test_steps_in_a_cuda_graph(name):
    exact, x = layer_with(REAL[name]), hidden(2, 30)
    layer, ours = copy.deepcopy(exact).to(DEVICE, torch.float32), x.to(DEVICE, torch.float32)
    cache, token, graph = layer.new_cache(2, 30), ours[:, :1].clone(), torch.cuda.CUDAGraph()
    got = [layer(token, cache=cache)]
    with torch.cuda.graph(graph):
        y = layer(token, cache=cache)
    for part in ours[:, 1:].split(1, 1):
        token.copy_(part)
        graph.replay()
        got.append(y.clone())
    assert compare.error(torch.cat(got, 1).cpu(), of_rows(exact, x)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_pytorchs_variable_length_kernels(window, dtype):
    """With NaNs in the padding, with no wait for the GPU, and compiled."""
    x = fused.draw(dtype, DEVICE, q=(1, 153, 4, 64), k=(1, 153, 2, 64), v=(1, 153, 2, 64))
    offsets, weights = torch.tensor(OFFSETS, device=DEVICE), compare.weights_for({"o": x["q"]})

    def run(attend, x):
        return compare.with_gradients(lambda x: {"o": attend(*x.values(), offsets, window)}, x, weights)

    want = run(softmax.attend, compare.leaves(x, torch.float64))
    for t in x.values():
        t[:, OFFSETS[-1] :] = torch.nan
    with recording() as launches, poisoned():
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = run(softmax.attend, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len({name for name, *_ in launches}) == 1  # the one that clears the padding
    assert_close(got, want, TOLERANCE[dtype])
    assert_close(run(torch.compile(softmax.attend, fullgraph=True, backend="aot_eager"), x), want, TOLERANCE[dtype])


@pytest.mark.gpu
def test_a_cuda_graph_refuses_a_packed_window():
    q, offsets = torch.ones(1, 4, 1, 8, device=DEVICE), torch.tensor([0, 1, 4], device=DEVICE)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="a CUDA graph cannot hold"):
        softmax.attend(q + 1, q, q, offsets, window=2)
