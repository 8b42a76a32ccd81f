"""The layers' short cuts give what their modules would, and give way to whatever a user has put on a module."""

import copy

import pytest
import torch
from support import DEVICE, recording, running_on
from support_layers import SIZES, build, hidden, mixers, prompts, same
from torch import nn

from fla_edu import layers
from fla_edu.contract import compare
from fla_edu.layers import caches, projecting
from fla_edu.layers.parts import Projection, low_rank


def modules():
    """With a bias, narrow and wide, and one of low rank."""
    torch.manual_seed(0)
    others = Projection(16, 2, bias=True), Projection(16, 9), low_rank(16, 1, 5, bias=True)
    found = nn.ModuleList([Projection(16, 8, bias=True), *others])
    for parameter in found.parameters():
        nn.init.normal_(parameter)
    return found


def together(found, x):
    return projecting.project(x, [1, 2, 5], found[0], list(found[1:]))


def apart(found, x):
    return [*found[0](x).split([1, 2, 5], 2), *(module(x) for module in found[1:])]


def with_gradients(run, found, x, used=slice(None), **options):
    parts = run(found, x)
    loss = sum(part.sin().sum() for part in parts[used])
    leaves = [t for t in (x, *found.parameters()) if t.requires_grad]
    return [*parts, *torch.autograd.grad(loss, leaves, allow_unused=True, materialize_grads=True, **options)]


@pytest.mark.parametrize("frozen", ["nothing", "input", "weights", "one"])
@pytest.mark.parametrize("used", [slice(None), slice(1, 4)], ids=["all", "some"])
def test_the_joint_projections(frozen, used):
    found, x = modules().double(), hidden(2, 3).requires_grad_(frozen != "input")
    found.requires_grad_(frozen != "weights")[1].requires_grad_(frozen not in ("weights", "one"))
    assert "Products" in together(found, x)[4].grad_fn.name()
    same(with_gradients(together, found, x, used), with_gradients(apart, found, x, used))


def test_under_autocast():
    found, x = modules(), hidden(2, 3, dtype=torch.float32).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        got, want = (with_gradients(run, found, x * 0.01) for run in (together, apart))
    assert [t.dtype for t in got] == [t.dtype for t in want]
    assert max(map(compare.error, got, want)) < 2e-2


def test_their_second_derivatives():
    found, x = modules().double(), hidden(2, 3).requires_grad_()
    firsts = (with_gradients(run, found, x, create_graph=True) for run in (together, apart))
    sums = (sum(t.square().sum() for t in first) for first in firsts)
    same(*(torch.autograd.grad(total, [x, *found.parameters()]) for total in sums))


@mixers
def test_a_hook_on_any_part_runs(name):
    """Each changes its module's result, which a path that went around the module would not show."""
    layer, x = build(name), hidden(1, 5)
    plain = layer(x)

    def changed(result):
        return result.sin() if torch.is_tensor(result) else type(result)(map(changed, result))

    for part in [*layer.modules()][1:]:
        with part.register_forward_hook(lambda module, args, result: changed(result)):
            y = layer(x)
            with torch.no_grad():
                same(y, layer(x))
        assert not torch.equal(y, plain), part


@pytest.mark.parametrize("name", [name for name, kind in layers.MIXERS.items() if kind._STEPS_IN_PLACE])
@torch.no_grad()
def test_a_step_that_nothing_guards_writes_the_state_where_it_was(name):
    layer = build(name, torch.float32, DEVICE, backend="triton", **SIZES)
    x, cache = hidden(2, 2, dtype=torch.float32, device=DEVICE), layer.new_cache(2)
    layer(x[:, :1], cache=cache)
    guarded = copy.deepcopy(cache)
    want = layer(x[:, 1:], cache=guarded)
    with recording() as launches:
        got = layer(x[:, 1:], cache=caches.Loan(cache, None, deferred=False, guarded=False))
    torch.testing.assert_close((got, cache), (want, guarded), rtol=1e-5, atol=1e-6)

    def tensors(x):
        return [x] if torch.is_tensor(x) else [t for part in x for t in tensors(part)] if isinstance(x, tuple) else []

    states = [t for *_, args in launches for t in tensors(args) if t.shape == cache["state"].shape]
    assert {t.data_ptr() for t in states} == {cache["state"].data_ptr()}


def test_generation_takes_that_step(monkeypatch):
    model, drafts, run = layers.LanguageModel(23, 16, 2, ["gated_delta"]), [], layers.Mixer._run
    monkeypatch.setattr(layers.Mixer, "_run", lambda *args: drafts.append(type(args[-1])) or run(*args))
    model.generate(prompts(1, 80), 3)
    assert drafts == [dict, caches.Unguarded, caches.Unguarded]


@mixers
def test_the_kernel_clears_the_padding_in_a_copy(name):
    layer, offsets = build(name, torch.float32, DEVICE, backend="triton", **SIZES), torch.tensor([0, 1, 3]).to(DEVICE)
    x = hidden(1, 5, dtype=torch.float32, device=DEVICE)
    x[:, 3:] = torch.nan
    with running_on("triton"):
        y = layer(x.requires_grad_(), cu_seqlens=offsets)
        y.sum().backward()
    assert x[:, 3:].isnan().all() and not y[:, 3:].any() and not x.grad[:, 3:].any() and x.grad[:, :3].any()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())
