"""A token step as a layer: in a model, and in a sweep."""

from unittest import mock

import pytest
import rules
import torch
from rules import RULES
from support import DEVICE, assert_close, assert_same

from fla_edu import cli, experiments, layers
from fla_edu.experiments import sweep


@pytest.mark.parametrize("name", ["linear", "kda", "delta_product", "gdn2"])
def test_a_layer(name):
    torch.manual_seed(0)
    layer = layers.Recurrent(16, 2, *RULES[name][:2], num_key_heads=1, value_size=4).to(DEVICE, torch.float64)
    x = torch.randn(2, 9, 16, dtype=torch.float64, device=DEVICE)
    whole, cache = layer(x), layer.new_cache(2)
    whole.sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in layer.parameters())
    packed = layer(x.view(1, 18, 16), cu_seqlens=torch.tensor([0, 9, 18], device=DEVICE)).view(2, 9, 16)
    with torch.no_grad():
        stepped = torch.cat([layer(part, cache=cache) for part in x.split([7, 1, 1], 1)], 1)
    assert_close({"packed": packed, "stepped": stepped}, {"packed": whole, "stepped": whole}, 1e-10)


def test_a_layers_mistakes():
    for arguments, error, words in [
        ((lambda S, q, k, v: (S, q), {}), TypeError, "@fla_edu.recurrence"),
        ((rules.delta, {}), ValueError, "a kind for each"),
        ((rules.linear, {"g": "gate"}), ValueError, "a kind for each"),
        ((rules.delta, {"beta": "sigmoid"}), ValueError, "the kind 'sigmoid'"),
    ]:
        with pytest.raises(error, match=words):
            layers.Recurrent(16, 2, *arguments)
    weights = layers.Recurrent(16, 2, rules.gated_delta, rules.GATED).state_dict()
    with pytest.raises(RuntimeError, match="rule=gated_delta"):
        layers.Recurrent(16, 2, rules.decay_last, rules.GATED).load_state_dict(weights)


def test_a_model_trains_saves_and_generates(tmp_path):
    torch.manual_seed(0)
    task, model = experiments.Parity(length=4), layers.LanguageModel(3, 16, 2, [rules.Comba(16, 2)]).to(DEVICE)
    losses = experiments.train(model, task, steps=20, learning_rate=3e-2, batch_size=8)
    assert losses[-5:].mean() < losses[:5].mean()
    model.save(tmp_path / "model.safetensors")
    loaded = layers.LanguageModel.load(tmp_path / "model.safetensors", modules={0: rules.Comba(16, 2)}).to(DEVICE)
    prompt = torch.ones(1, 3, dtype=torch.long, device=DEVICE)
    assert_same({"tokens": loaded.generate(prompt, 4)}, {"tokens": model.generate(prompt, 4)})


def test_a_sweep_imports_a_layer(capsys):
    model = sweep.build("parity", "rules:Comba", 0)
    assert [module.rule for module in model.modules() if isinstance(module, layers.Recurrent)] == [rules.comba] * 2
    usual = ["sweep", "--task", "parity", "--steps", "1", "--seeds", "1", "--rate", "0.01", "--jobs", "1", "--layer"]
    with mock.patch.dict(sweep.TASKS, parity=sweep.Trial(experiments.Parity(4), (4,), 2, 1)):
        assert cli.main([*usual, "rules:Comba"]) == 0 and "rules:Comba  0.01" in capsys.readouterr().out
    for name, words in ("rules:Comb", "cannot be imported"), ("rules", "MODULE:NAME"), ("rules:RULES", "MODULE:NAME"):
        assert cli.main([*usual, name]) == 2 and words in capsys.readouterr().err
