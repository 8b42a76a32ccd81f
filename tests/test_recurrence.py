"""`fla_edu.recurrence`: every step agrees with its own loop, on the kernel that it should get, or says why not."""

import copy
import functools
import operator
import pickle
import random
from unittest import mock

import numpy
import pytest
import rules
import torch
from rules import RULES, drawn, errors
from support import DEVICE, assert_close, assert_same, assert_within, backends, running_on

import fla_edu
from fla_edu import ops, teach
from fla_edu.contract import compare, own
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.ops.common import checks

published = pytest.mark.parametrize("name", RULES)


@published
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_the_kernels(name, dtype, capsys):
    (rule, x), (*_, kernel, parts) = drawn(name, 300 if DEVICE == "cuda" else 35, dtype, 1, 4, 32, 16), RULES[name]
    if DEVICE == "cpu" and dtype == torch.float32:
        pytest.skip("the interpreter takes one dtype")
    with running_on("triton"), mock.patch.object(checks, "call", wraps=checks.call) as call:
        assert_within(errors(rule, x, "triton"), TOLERANCE[dtype])
    variant, _, q, *_ = call.call_args.args
    assert (variant.chunk, q.shape[1]) == (kernel, parts * x["q"].shape[1])
    rule.explain(**{name: t for name, t in x.items() if name != "initial_state"})
    assert f"kernel: {kernel}" + (", on 2 tokens" if parts == 2 else "\n") in capsys.readouterr().out


@published
def test_packed_with_padding(name):
    rule, x = drawn(name, 12, B=1, N=3)
    assert_within(errors(rule, x, cu_seqlens=torch.tensor([0, 4, 4, 10], device=DEVICE)), TOLERANCE[torch.float64])


@published
@torch.no_grad()
def test_decoding_goes_on_from_a_prompt(name):
    rule, x = drawn(name, 4, torch.float32, B=1, H=1)
    want, outputs, state = rule.naive(**x), [], x.pop("initial_state")
    for rows in slice(0, 0), slice(0, 3), slice(3, 4):
        token = {name: t[:, rows] if t.ndim > 2 else t for name, t in x.items()}
        with running_on("triton", empty=True) as launches:
            o, state = rule(**token, initial_state=state, output_final_state=True, backend="triton")
        outputs.append(o)
    assert [kernel.endswith("decode_kernel") for kernel, *_ in launches] == [True]
    assert_close(dict(enumerate([torch.cat(outputs, 1), state])), dict(enumerate(want)), TOLERANCE[torch.float32])


def test_the_loop_is_the_published_rule():
    """Or both could be wrong alike."""
    rule, x = drawn("gated_delta")
    want = ops.chunk_gated_delta_rule(**x, scale=0.25, output_final_state=True, backend="torch")
    assert_close(dict(enumerate(rule.naive(**x))), dict(enumerate(want)), 1e-12)
    del x["initial_state"]
    assert compare.error(rule.naive(**x)[0], ops.chunk_gated_delta_rule(**x, scale=0.25, backend="torch")[0]) < 1e-12


def test_a_delta_rule_gets_the_callers_own_tensors():
    rule, x = drawn("gated_delta", dtype=torch.bfloat16)
    with mock.patch.object(ops, "fused_recurrent_gated_delta_rule", wraps=ops.fused_recurrent_gated_delta_rule) as call:
        rule(**x)
    assert {name: call.call_args.kwargs[name].data_ptr() for name in x} == {name: t.data_ptr() for name, t in x.items()}


KINDS = {"g": "gate", "gk": "key_gate", "beta": "step_size", "c": "step_size", "p": "key", "w": "value"}


def random_step(seed):
    def step(S, q, k, v, g, gk, beta, c, p, w):
        choose, keys, reads = random.Random(seed), [k, k, k, q / 3, p / 3], []

        def sum_of(terms):
            total = terms[0]
            for term in terms[1:]:
                total = choose.choice([total + term, total - term, term - c * total, beta * (total - term) / 2])
            return total

        for _ in range(choose.randint(1, 4)):
            if choose.random() < 0.6:
                S = S.decay(choose.choice([g, g, gk]))
            reads.append(S.read(choose.choice(keys)))
            if choose.random() < 0.2:
                reads.append(S.decay(gk).write(p, w).read(q))  # of a state that is not kept
            key = choose.choice(keys)
            value = choose.choice([beta * (v - S.read(key)), sum_of([w, *reads[-choose.randint(1, 2) :]]), v, w * c])
            S = S.write(key, value)
        if choose.random() < 0.3:
            S = S.decay(choose.choice([g, gk]))
        outputs = [S.read(q), S.read(p), w, value, *reads]
        return S, sum_of([S.read(q)] if choose.random() < 0.4 else choose.sample(outputs, 3))

    return fla_edu.recurrence(step)


def test_random_steps():
    x, kernels, refused = rules.draw(KINDS, 1, 3, 2, 4, 3, torch.float64, DEVICE), set(), 0
    for seed in range(150):
        with mock.patch.object(checks, "call", wraps=checks.call) as call:
            try:
                found = errors(random_step(seed), x)
            except fla_edu.StepError as error:
                assert "rank above 1" in str(error), seed
                refused += 1
                continue
        assert max(found.values()) < TOLERANCE[torch.float64], seed
        kernels.add(call.call_args.args[0].chunk)
    assert len(kernels) == 6 and 0 < refused < 40


def not_linear(S, q, k, v):
    S = S.write(k, v - torch.tanh(S.read(k)))
    return S, S.read(q)


def test_an_error_points_at_its_line():
    rule, x = fla_edu.recurrence(not_linear), drawn("linear")[1]
    line = not_linear.__code__.co_firstlineno + 1
    with pytest.raises(fla_edu.StepError, match=rf"^not_linear, line {line}: `S = S.write\(k, v - torch.tanh.*`: tanh"):
        rule(**x)
    assert rule.naive(**x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (lambda S, q, k, v: (S.write(k, S.read(k) * S.read(q)), v), "not linear"),
        (lambda S, q, k, v: (S.write(k, v / S.read(q)), v), "reciprocal"),
        (lambda S, q, k, v: (S.write(k, S.read(k) ** 2), v), "a power"),
        (lambda S, q, k, v: (S.write(k, S.read(k).relu()), v), r"\.relu of a read"),
        (lambda S, q, k, v: (S.write(k, v if S.read(k) > 0 else -v), v), "a test"),
        (lambda S, q, k, v: (S.write(k, (S.read(q) == 0) * v), v), "a test"),
        (lambda S, q, k, v: (S.write(k, (v != S.read(q)) * v), v), "of a read is not allowed"),
        (lambda S, q, k, v: ((0.9 * S).write(k, v), v), "the state is no tensor"),
        (lambda S, q, k, v: (S.write(k, v), q @ S), "the state is no tensor"),
        (lambda S, q, k, v: (S.decay(-k[:, 0].abs()).write(k, v), v), r"g\[:, None\] for heads"),
        (lambda S, q, k, v: (S.write(k, S.read(k)[..., :1]), v), "indexing"),
        (lambda S, q, k, v: (S.write(k, torch.cat([S.read(k), v])), v), "cat of a read"),
        (lambda S, q, k, v: (S.write(k, torch.add(v, S.read(k), alpha=2)), v), "add of a read"),
        (lambda S, q, k, v: (S.write(k, S.read(k) + 1), v), "is a int"),
        (lambda S, q, k, v: (S.write(S.read(k), v), v), "the key depends on a read"),
        (lambda S, q, k, v: (S.decay(S.read(k)).write(k, v), v), "the gate depends on a read"),
        (lambda S, q, k, v: (S.write(k, v), S.read(q) * v), "multiply it after the call"),
        (lambda S, q, k, v: (S.write(k, S.read(q)).write(q, S.read(k)), v), "rank above 1"),
        (lambda S, q, k, v: (S.decay(-k.abs()), S.write(k, v), v)[1:], "is lost"),
        (lambda S, q, k, v: (S, S.read(q)), "writes nothing"),
        (lambda S, q, k, v: S.write(k, v), "must return"),
        (lambda S, q, k, v: (S.decay(-v.abs()).write(k, v), v), r"keys and gates have the sizes \[3, 5\]"),
        (lambda S, q, k, v: (S.write(k, v), k), r"values have the sizes \[3, 5\]"),
        (lambda S, q, k, v: (S.write(k[..., None] * v[..., None, :], v), v), "the key has shape"),
    ],
)
def test_a_step_that_cannot_run(step, words):
    with pytest.raises(fla_edu.StepError, match=words):
        fla_edu.recurrence(step)(**drawn("linear")[1])


@pytest.mark.parametrize(
    "change",
    [
        lambda S, k: operator.imul(k, 0.5),
        lambda S, k: operator.isub(k.clone(), 1),
        lambda S, k: operator.imul(S.read(k), 0.5),
        lambda S, k: operator.setitem(k, 0, 0),
        lambda S, k: k.clamp_(min=0),
        lambda S, k: torch.relu_(k),
        lambda S, k: torch.nn.ReLU(inplace=True)(k),
        lambda S, k: torch.exp(k, out=k),
    ],
)
def test_nothing_changes_in_place(change):
    """The state would use the key as it is afterwards, and the caller would lose theirs."""

    @fla_edu.recurrence
    def rule(S, q, k, v):
        S = S.write(k, v)
        change(S, k)
        return S, S.read(q)

    x = drawn("linear")[1]
    for run in rule, rule.naive, rule.explain:
        with pytest.raises(fla_edu.StepError, match="in place"):
            run(x["q"], x["k"], x["v"])
    assert_same(x, drawn("linear")[1])


def test_constants_and_captured_weights():
    mix, rates = torch.nn.Linear(5, 5, device=DEVICE), torch.rand(2, 1, device=DEVICE, requires_grad=True)

    @fla_edu.recurrence
    def rule(S, q, k, v):
        S = S.decay(-0.1).decay(-rates).decay(-rates.sum())
        S = S.write(k, v - numpy.float32(0.5) * S.read(mix(k).tanh()))
        return S, S.read(q)

    x, weights = drawn("linear", dtype=torch.float32)[1], {"mix": mix.weight, "rates": rates}
    got, want = ({"o": run(**x)[0]} for run in (rule, rule.naive))
    got, want = (y | compare.gradients(weights, y, compare.weights_for(got)) for y in (got, want))
    assert_close(got, want, TOLERANCE[torch.float32])
    with pytest.raises(TypeError, match="needs its inputs' sizes"):
        rule.explain()


def test_a_step_cannot_mix_tokens():
    @fla_edu.recurrence
    def rule(S, q, k, v):
        S = S.write(k - k.mean(), v.softmax(0).cumsum(1))
        return S, S.read(q / q.abs().max())

    assert_within(errors(rule, drawn("linear")[1]), TOLERANCE[torch.float64])


def test_mistakes_in_a_call():
    rule, x = drawn("gated_delta")
    for changes, error, words in [
        ({"bta": x["beta"]}, TypeError, "expected q, k, v, g, beta"),
        ({"scale": 1.0}, TypeError, "scale"),
        ({"g": x["g"][:, :3]}, ValueError, "^g has shape"),
        ({"g": x["g"].to("meta")}, ValueError, "^g is on meta"),
        ({"g": x["g"].exp().cpu(), **{name: t.cpu() for name, t in x.items() if name != "g"}}, ValueError, "positive"),
        ({"initial_state": x["initial_state"][:1]}, ValueError, "^initial_state has shape"),
        ({"output_final_state": 1}, TypeError, "output_final_state"),
    ]:
        with pytest.raises(error, match=words):
            rule(**x | changes)
    for step in lambda S: S, lambda S, *inputs: S, lambda S, q, backend: S:
        with pytest.raises(TypeError, match="step"):
            fla_edu.recurrence(step)
    rule, x = drawn("delta_product", B=1)
    with pytest.raises(ValueError, match=r"cu_seqlens_cpu is \[0, 9\].* T = 7"):
        rule(**x, cu_seqlens=torch.tensor([0, 9], device=DEVICE), cu_seqlens_cpu=torch.tensor([0, 9]))


def test_shared_heads_and_defaults():
    @fla_edu.recurrence
    def rule(S, q, k, v, g, beta, strength=0.5):
        return rules.gated_delta.step(S, q, k, v, g, strength * beta)

    x = drawn("gated_delta", H=4)[1]
    x |= {name: x[name][:, :, :2] for name in "qk"}
    want = ops.chunk_gated_delta_rule(**x | {"beta": x["beta"] / 2}, scale=0.25, backend="torch")[0]
    assert compare.error(rule(**x, backend="torch")[0], want) < 1e-12


@pytest.mark.quick
@pytest.mark.parametrize(("name", "lengths"), [("gated_delta", [5]), ("rwkv6", [5, 7])])
def test_compiled(name, lengths):
    torch.compiler.reset()
    rule, compiled = RULES[name][0], torch.compile(RULES[name][0], fullgraph=True, backend="aot_eager")
    for T in lengths:
        x = drawn(name, T)[1]
        got, want = (
            compare.with_gradients(functools.partial(own.call, functools.partial(f, output_final_state=True)), x)
            for f in (compiled, rule)
        )
        assert_close(got, want, 1e-12)


@backends
@torch.no_grad()
def test_several_writes_on_a_pool_with_drafts(backend):
    rule, x = drawn("delta_product", 2, torch.float32, H=1, N=4)
    pool, slots = x.pop("initial_state"), torch.tensor([[3, 1], [0, 2]], device=DEVICE)
    for accepted in None, torch.tensor([2, 1], device=DEVICE):
        state = pool[[3, 0] if accepted is None else [1, 0]]
        first = rule.naive(**{name: t[:, :1] for name, t in x.items()}, initial_state=state)[1]
        want, second = rule.naive(**x, initial_state=state)
        options = {"inplace_final_state": True, "ssm_state_indices": slots, "num_accepted_tokens": accepted}
        got = {"o": rule(**x, initial_state=pool, backend=backend, **options)[0], "pool": pool[slots]}
        assert_close(got, {"o": want, "pool": torch.stack([first, second], 1)}, TOLERANCE[torch.float32])


@torch.no_grad()
def test_the_other_options_for_states():
    rule, x = drawn("delta_product")
    first = rule.naive(**{name: t[:, :4] if name != "initial_state" else t for name, t in x.items()})[1]
    options = {"state_v_first": True, "return_intermediate_states": True, "chunk_size": 4, "batch_invariant": True}
    o, _, states = rule(**x | {"initial_state": x["initial_state"].mT}, backend="torch", **options)
    want = {"o": rule.naive(**x)[0], "states": torch.stack([x["initial_state"], first], 1).mT}
    assert_close({"o": o, "states": states}, want, TOLERANCE[torch.float64])


SURE = "(if each gate and factor is a head's scalar; give explain() your inputs to be sure)"


def test_the_explanation(capsys):
    rules.gated_delta.explain()
    rules.comba.explain()
    assert capsys.readouterr().out.splitlines() == [
        "S <- diag(exp(g)) S + k (beta v - beta S^T (exp(g) k))^T",
        "o += 0.25 S^T q",
        "kernel: chunk_gated_delta_rule",
        SURE,
        "S <- diag(exp(g)) S + k (-beta S^T x1)^T + k (beta v)^T",
        "o += S^T q",
        "kernel: chunk_dplr_delta_rule",
        "not a delta rule, which is cheaper: the key that reads is not the key that writes",
        SURE,
    ]


def test_it_pickles_by_name_and_keeps_its_docstring():
    assert pickle.loads(pickle.dumps(rules.comba)) is copy.deepcopy(rules.comba) is rules.comba
    assert rules.comba.__doc__ == "The guess is read before the decay."


def test_the_contract_takes_it_as_it_is():
    def extras(*shape):
        return {name: t for name, t in rules.draw(RULES["comba"][1], *shape).items() if name not in "qv"}

    verdict = teach.contract(rules.comba, extras=extras, T=5)
    assert verdict.passed, verdict
