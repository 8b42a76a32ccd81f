"""A step that only hands on its inputs is lowered once, and still sees whatever has changed."""

import itertools
import weakref
from unittest import mock

import pytest
import rules
import torch
from rules import RULES, drawn, errors
from support import DEVICE, assert_within

import fla_edu
from fla_edu import ops
from fla_edu.contract import compare
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.runtime import transforms
from fla_edu.steps import lowering


def twice(rule, x):
    """Check a call, and a second, which may take the shortcut. Returns how many of the two were lowered."""
    with mock.patch.object(lowering, "lower", wraps=lowering.lower) as lower:
        for _ in range(2):
            assert_within(errors(rule, x), TOLERANCE[x["q"].dtype])
    return lower.call_count


@pytest.mark.parametrize(("name", "lowerings"), [("gated_delta", 1), ("kda", 1), ("gla", 1), ("decay_last", 2)])
def test_a_step_that_only_hands_on_its_inputs_is_lowered_once(name, lowerings):
    rule = fla_edu.recurrence(RULES[name][0].step)
    assert twice(rule, drawn(name)[1]) == lowerings
    assert twice(rule, drawn(name, T=3, B=1)[1]) == 2 * (lowerings - 1)


def test_the_shortcut_sees_what_a_step_reads_from_elsewhere():
    now = {"scale": 1.0, "key": "k", "decays": True, "weight": None}

    @fla_edu.recurrence
    def rule(S, q, k, v, g, beta):
        key = {"k": k, "q": q}[now["key"]]
        S = S.decay(g) if now["decays"] else S
        S = S.write(key, (beta if now["weight"] is None else now["weight"]) * (v - S.read(key)))
        return S, S.read(q) * now["scale"]

    x, weight = drawn("gated_delta", T=3)[1], torch.full((2, 1), 0.3, dtype=torch.float64, device=DEVICE)
    assert twice(rule, x) == 1
    for change in {"scale": 0.5}, {"key": "q"}, {"key": "k"}:
        now |= change
        assert twice(rule, x) == 1
    now["weight"] = weight
    assert twice(rule, x) == 2
    weight += 0.2
    assert twice(rule, x) == 2
    now |= {"weight": None, "decays": False}
    assert twice(rule, x) == 1


def test_the_shortcut_sees_other_inputs():
    rule, x = fla_edu.recurrence(rules.gated_delta.step), drawn("gated_delta", H=4)[1]
    assert twice(rule, x | {"q": x["k"]}) == 1 and twice(rule, x) == 0  # one tensor may be two inputs, or not
    assert twice(rule, drawn("kda", H=4)[1]) == 1
    for change in {"k": x["k"][:, :, :2]}, {"g": x["g"][..., None]}, {"g": x["g"][0, 0]}, {"v": x["v"].float()}:
        twice(rule, x)
        got, want = (run(**x | change)[0] for run in (rule, rule.naive))
        assert compare.error(got, want) < 1e-12 and got.dtype == torch.float64


def test_a_step_runs_once_in_a_call_and_draws_new_numbers():
    scales = itertools.count(1)
    counting = fla_edu.recurrence(lambda S, q, k, v: (S := S.write(k, v), S.read(q) * next(scales)))
    noisy = fla_edu.recurrence(lambda S, q, k, v: (S.write(k, v), S.read(q) * 0 + torch.rand_like(v)))
    x = drawn("linear")[1]
    for n in 1, 2, 3:
        assert compare.error(counting(**x)[0], n * rules.linear.naive(**x)[0]) < 1e-12
    noise = torch.stack([noisy(**x)[0] for _ in range(3)])
    assert noise.unique().numel() == noise.numel()


def test_a_repeated_call_adds_no_operation_and_keeps_no_tensor():
    rule, x = drawn("gated_delta", dtype=torch.bfloat16)
    rule(**x)
    with mock.patch.object(ops, "fused_recurrent_gated_delta_rule", return_value=(x["v"], None)) as call:
        assert rule(**x)[0] is x["v"]
    assert all(call.call_args.kwargs[name] is t for name, t in x.items())
    with mock.patch.object(ops, "fused_recurrent_gated_delta_rule", lambda v, **_: (v, None)):
        q = x["q"].clone()
        rule(**x | {"q": q})
    q = weakref.ref(q)
    assert q() is None


def test_an_error_leaves_no_vmap_behind():
    rule = fla_edu.recurrence(lambda S, q, k, v: (S.write(k, v) if k.sum() > 0 else S, v))
    with pytest.raises(RuntimeError, match="control flow"):
        rule(**drawn("linear")[1])
    assert not transforms.active()
