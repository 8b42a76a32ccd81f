"""Replayed launches give what the host code would have."""

import collections
import weakref
from unittest import mock

import pytest
import torch
import triton
from support import DEVICE, SMALL, assert_same, draw, everything, in_a_new_process, operators, packing, running_on

from fla_edu import ops
from fla_edu.contract import compare
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.common import checks
from fla_edu.ops.common.tiles import view
from fla_edu.runtime import hardware, launch, replay


def counted(body):
    calls = []

    def function(*arguments):
        calls.append(1)
        return body(*arguments)

    return replay.replayed(function), calls


add = replay.recorded(torch.add)


def test_the_third_call_is_replayed_on_its_own_tensors():
    function, calls = counted(lambda a, b, n: (add(add(a, b), n), None))
    for i in range(5):
        total, nothing = function(torch.full((2,), i), torch.ones(2), 10)
        assert total.tolist() == [i + 11] * 2 and nothing is None
    assert len(calls) == 2


def test_a_compiled_kernel_is_replayed_with_addresses_and_plain_tuples():
    seen = []

    def body(x):
        y = replay.empty(x, x.shape, x.dtype)
        if (recording := replay.current.get()) is not None:
            for _ in range(2):
                recording.add(lambda *args: seen.append(args), (view(x, 1), y, 7), None, bare=True)
        return y

    function, inputs = replay.replayed(body), [torch.ones(1, 2, 1, 16) for _ in range(4)]
    outputs = [function(x) for x in inputs]
    want = [((x.data_ptr(), *view(x, 1)[1:]), y.data_ptr(), 7) for x, y in zip(inputs, outputs, strict=True)]
    assert seen == [want[2], want[2], want[3], want[3]] and type(seen[0][0]) is tuple


@pytest.mark.parametrize("bare", [True, False])
@pytest.mark.parametrize("shape", [(), (0,), torch.Size([2, 3])], ids=str)
def test_a_record_without_tensors_and_an_allocation_of_any_shape(bare, shape):
    seen, record = [], collections.namedtuple("Record", "inner number")
    plan = record(record((), 1), 2)

    def body(x):
        if (recording := replay.current.get()) is not None:
            recording.add(seen.append, (plan,), None, bare)
        return replay.empty(x, shape, torch.int8)

    function = replay.replayed(body)
    *_, y = [function(torch.ones(1)) for _ in range(3)]
    assert (y.shape, y.dtype) == (shape, torch.int8)
    assert seen == [plan] and type(seen[0]) is type(seen[0][0]) is (tuple if bare else record)


@pytest.mark.gpu
def test_a_profilers_hook_sees_replayed_launches():
    op, names = OPERATORS["gated_delta_decode"], []
    x = draw(op)
    unwatched = [op(x, backend="triton") for _ in range(4)]

    def hook(description):
        names.append(description.get()["name"])

    triton.knobs.runtime.launch_enter_hook.add(hook)
    try:
        assert_same(op(x, backend="triton"), unwatched[0])
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(hook)
    assert_same(unwatched[-1], unwatched[0])
    assert names == ["decode_kernel"]


def test_a_new_signature_is_not_replayed():
    function, calls = counted(add)
    base = torch.ones(8)
    for _ in range(3):
        function(base[:2], 1)
    for x, n in [(base[:3], 1), (base[:4:2], 1), (base[:2].double(), 1), (base[1:3], 1), (base[:2], 2)]:
        before = len(calls)
        assert torch.equal(function(x, n), x + n)
        assert len(calls) == before + 1


def test_arguments_that_were_one_tensor_stay_apart():
    function, _ = counted(add)
    one = torch.ones(2)
    function(one, one), function(one, one)
    assert function(one, 5 * one).tolist() == [6, 6]


def test_a_tensor_from_outside_the_steps_stops_the_replay():
    for body in (lambda x: add(x * 2, 1), lambda x: add(x, 0) * 2 + 1):
        function, calls = counted(body)
        assert [function(torch.tensor([i])).item() for i in range(4)] == [1, 3, 5, 7]
        assert len(calls) == 4


@pytest.mark.parametrize(
    "change",
    [lambda y: y.mul_(2), lambda y: torch.add(y, y, out=y), lambda y: y.__setitem__(..., 7), lambda y: y.data.neg_(),
     lambda y: y[:1].zero_(), lambda y: add(y, y.item()), lambda y: y.tolist()[0] % 2 and add(y, y)],
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_change_or_a_reading_outside_the_recorded_functions_stops_the_replay(change, inference):
    def body(x):
        y = add(x, 1)
        result = change(y)
        return result if isinstance(result, torch.Tensor) and result.shape == y.shape else y

    function, _ = counted(body)
    with torch.inference_mode(inference):
        for i in range(5):
            assert function(torch.tensor([i])) == body(torch.tensor([i]))


@operators()
def test_no_operators_recording_is_dropped(op):
    """It would still be right, but slow."""
    shape = SMALL._replace(T=130, H=1, group=2, K=17, offsets=(0, 100, 120))
    x, complete, finish = draw(op, shape), [], replay.Recording.finish

    def watched(recording, result):
        play = finish(recording, result)
        complete.append(play is not None)
        return play

    card = hardware.H100._replace(multiprocessors=200 + list(OPERATORS).index(op.name), shortest_segment=64)
    with mock.patch.object(replay.Recording, "finish", watched), mock.patch.object(launch, "run"):
        with hardware.posing_as(card):  # which makes the signatures new
            for _ in range(2):
                compare.with_gradients(lambda x: op(x, backend="triton", **packing(op, shape)), x)
    assert complete and all(complete)


def test_the_off_switch():
    source = """
import torch
from fla_edu import ops
from fla_edu.runtime import replay

replay.Recording = None
for _ in range(3):
    o, _ = ops.fused_recurrent_retention(*torch.ones(3, 1, 1, 1, 1), backend="triton")
print(o.item())
"""
    assert in_a_new_process(source, FLA_EDU_REPLAY="0") == "1.0\n"


def test_no_tensor_outlives_its_use():
    made = []

    @replay.recorded
    def successor(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(y := x + 1))
        return y

    function, _ = counted(lambda x: successor(successor(successor(x))))
    for _ in range(3):
        alive = []
        made.append(weakref.ref(x := torch.ones(2)))
        function(x)
        del x
        assert all(reference() is None for reference in made)
        assert alive == [1, 2, 2]  # the argument, and the one temporary that is being read


def test_signatures_are_bounded(monkeypatch):
    monkeypatch.setattr(replay, "MOST", 4)
    function, calls = counted(add)
    for n in [0, 0, 0, 1, 2, 3, 4, 0]:
        assert function(torch.zeros(1), n).item() == n
    assert len(calls) == 7


@operators()
def test_operators_replay_on_new_data(op, short_segments):
    shape = SMALL._replace(T=130, H=1, group=2, K=17, offsets=(0, 100, 120))
    other = shape._replace(offsets=(0, 20, 130))
    x = draw(op, shape)
    first = everything(op, x, "triton", **packing(op, shape))
    everything(op, draw(op, other, seed=1), "triton", **packing(op, other))
    assert_same(everything(op, x, "triton", **packing(op, shape)), first)


def decode_rows(op):
    return op.decodes and not op.normalised


@operators(decode_rows)
def test_a_repeated_decode_step_skips_its_checks(op):
    x = draw(op, SMALL._replace(T=1))
    first = op(x, backend="triton")
    op(draw(op, SMALL._replace(T=1), seed=1), backend="triton")
    with running_on("triton"), mock.patch.object(checks, "call", side_effect=AssertionError("checked again")):
        assert_same(op(x, backend="triton"), first)


@pytest.fixture
def remembered_step():
    """The arguments of a call that has its shortcut."""
    x = draw(OPERATORS["gated_delta_decode"], SMALL._replace(T=2), torch.float32, state=False)
    arguments = x | {"scale": 1, "backend": "triton"}
    for _ in range(3):
        ops.fused_recurrent_gated_delta_rule(**arguments)
    return arguments


def test_a_shortcut_hides_no_mistake(remembered_step):
    g, beta = remembered_step["g"], remembered_step["beta"]
    for change in {"scale": True}, {"g": g[:, :1]}, {"beta": beta.int()}, {"g": g.to("meta")}, {"g": [g]}:
        for _ in range(3):
            with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} "):
                ops.fused_recurrent_gated_delta_rule(**remembered_step | change)


def test_a_shortcut_follows_names_autocast_and_autograd(remembered_step):
    x, step = remembered_step, ops.fused_recurrent_gated_delta_rule
    exchanged = {{"q": "k", "k": "q"}.get(name, name): value for name, value in x.items()}
    assert compare.error(step(**exchanged)[0], step(**exchanged | {"backend": "torch"})[0]) < 1e-4
    for _ in range(3):
        with torch.autocast(DEVICE, torch.bfloat16):
            assert step(**x)[0].dtype == torch.bfloat16
    x["v"].requires_grad_()
    assert step(**x)[0].requires_grad


def test_offsets_on_the_host_are_checked_at_every_step(remembered_step):
    def step(*offsets):
        packing = {"cu_seqlens": torch.tensor(offsets, device=DEVICE), "cu_seqlens_cpu": torch.tensor(offsets)}
        return ops.fused_recurrent_gated_delta_rule(**remembered_step, **packing)

    for _ in range(3):
        step(0, 1, 2)
    with pytest.raises(ValueError, match="never fall"):
        step(0, 2, 1)
