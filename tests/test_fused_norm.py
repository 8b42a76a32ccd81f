"""`rms_norm_gated`: its values on both back ends, its mistakes, and what its kernels compile to."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_close, assert_within, backends, dtypes, recording, running_on

from fla_edu import ops
from fla_edu.contract import compare, fused
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.ops.fused import norm_gate
from fla_edu.runtime import hardware
from fla_edu.teach import resources

orders = pytest.mark.parametrize("norm_before_gate", [True, False], ids=["norm_first", "gate_first"])


def draw(shape, dtype=torch.float32, parameters=("weight",)):
    return fused.draw(dtype, DEVICE, x=shape, g=shape, **dict.fromkeys(parameters, shape[-1:]))


def check(x, backend, **options):
    with running_on(backend, empty=x["x"].numel() == 0) as launches:
        errors = fused.errors(fused.normed, fused.gated_norm, x, backend, **options)
    assert_within(errors, TOLERANCE[x["x"].dtype])
    return launches


@pytest.mark.oldest
@backends
@dtypes
@orders
def test_outputs_and_gradients(backend, dtype, norm_before_gate):
    check(draw((2, 5, 3, 100), dtype), backend, norm_before_gate=norm_before_gate)


@backends
@orders
@pytest.mark.parametrize("parameters", [(), ("bias",), ("weight", "bias")], ids=str)
def test_groups_the_sigmoid_and_the_parameters(backend, norm_before_gate, parameters):
    options = {"activation": "sigmoid", "group_size": 5, "eps": 0.5, "norm_before_gate": norm_before_gate}
    check(draw((2, 3, 15), parameters=parameters), backend, **options)


@backends
@pytest.mark.parametrize("shape", [(7,), (3, 1), (3, 5120), (2, 2, 3, 2, 4), (0, 4), (2, 3, 0, 4)], ids=str)
def test_shapes(backend, shape):
    check(draw(shape), backend, eps=0.1)


@backends
@dtypes
@pytest.mark.parametrize(("gated", "centre"), [(False, False), (True, True), (False, True)])
def test_the_forms_that_only_the_layers_use(backend, dtype, gated, centre):
    x = {name: t for name, t in draw((2, 5, 3, 100), dtype).items() if gated or name != "g"}
    x["x"], weights = x["x"] + 2, compare.weights_for({"o": x["x"]})

    def ours(x):
        inputs = norm_gate.NormInputs(x=x["x"], g=x.get("g"), weight=x["weight"], bias=None)
        return {"o": norm_gate.norm_and_gate(inputs, norm_gate.Options(True, False, 100, 0.1, centre), backend)}

    def definition(x):
        o = (F.layer_norm if centre else F.rms_norm)(x["x"], [100], x["weight"], eps=0.1)
        return {"o": o * F.silu(x["g"]) if gated else o}

    with running_on(backend):
        got = compare.with_gradients(ours, x, weights)
    assert_close(got, compare.with_gradients(definition, compare.leaves(x, torch.float64), weights), TOLERANCE[dtype])


def test_a_program_takes_several_tiles_and_their_overhang_adds_nothing():
    with hardware.posing_as(hardware.describe(torch.device(DEVICE))._replace(multiprocessors=1)):
        launches = check(draw((3, 13, 512), parameters=("weight", "bias")), "triton", group_size=256, eps=0)
    assert [programs for name, programs, _ in launches if "backward" in name] == [2]  # for 6 tiles


@backends
def test_a_worked_example(backend):
    x, g, weight = (torch.tensor(t, device=DEVICE) for t in ([1.0, 7], [0.0, 100], [10.0, 20]))
    y = ops.rms_norm_gated(x, g, weight, weight, "sigmoid", None, False, False, 0, backend=backend)
    assert y.tolist() == pytest.approx([(0.2 * 10 + 10) / 2, 1.4 * 20 + 20])
    y = ops.rms_norm_gated(x, g, weight, norm_before_gate=False, backend=backend)
    assert y.tolist() == pytest.approx([0, 20 * 2**0.5])


@backends
@orders
def test_the_largest_float16_values(backend, norm_before_gate):
    """The squares and the products are far beyond float16, and the results are not."""
    x = draw((4, 32), torch.float16)
    x["x"] = 65504 * x["x"].clamp(-1, 1)
    x["g"] = x["g"].clamp(-1, 1) * (100 if norm_before_gate else 65504)
    check(x, backend, norm_before_gate=norm_before_gate)


def test_slices_are_not_copied_and_every_access_is_in_bounds():
    from fla_edu.runtime.interpreter import watching

    x, projection, accesses = draw((2, 3, 2, 8)), torch.randn(2, 5, 51, device=DEVICE), []
    x["g"] = projection[:, 1:4, 35:].unflatten(2, (2, 8))
    x["x"] = x["x"].transpose(1, 2).contiguous().transpose(1, 2)
    with watching(accesses.append) if DEVICE == "cpu" else contextlib.nullcontext():
        launches = check(x, "triton") + check(x | {name: x[name][:, :, 1] for name in "xg"}, "triton")
    storages = {tuple(view.data.untyped_storage().data_ptr() for view in args[:2]) for *_, args in launches}
    assert storages == {(x["x"].untyped_storage().data_ptr(), projection.untyped_storage().data_ptr())}
    assert all(access.in_bounds for access in accesses)
    check(x | {"x": torch.randn(2, 3, 8, 2, device=DEVICE).mT, "g": x["g"][:1, :1].expand(2, 3, 2, 8)}, "triton")


@backends
def test_it_saves_only_its_inputs_and_each_gradient_has_its_dtype(backend):
    x, saved = draw((3, 8), torch.bfloat16), []
    x = compare.leaves(x | {"g": x["g"].float()})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = ops.rms_norm_gated(**x, backend=backend)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in x.values()] and y.dtype == torch.bfloat16
    y.sum().backward()  # whose gradient has no strides
    exact = compare.leaves(x, torch.float64)
    fused.gated_norm(exact)["o"].sum().backward()
    assert_close({name: x[name].grad for name in ("g", "weight")}, {n: exact[n].grad for n in ("g", "weight")}, 1e-4)
    assert compare.error(x["x"].grad, exact["x"].grad) < 1e-2


ones = torch.ones


@pytest.mark.parametrize(
    ("wrong", "kind", "message"),
    [
        ({"x": ones(2, 6).int()}, TypeError, "x has dtype"),
        ({"x": ones(2, 6).double()}, TypeError, "x is float64"),
        ({"x": ones(())}, ValueError, "x has shape"),
        ({"x": ones(16385), "g": ones(16385)}, ValueError, "at most 16384"),
        ({"g": None}, TypeError, "g is a NoneType"),
        ({"g": ones(1, 6)}, ValueError, "g has shape"),
        ({"g": ones(2, 6, device="meta")}, ValueError, "g is on meta"),
        ({"weight": ones(3), "group_size": 3}, ValueError, "weight has shape"),
        ({"bias": 1e-5}, TypeError, "bias is a float"),
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"activation": None}, ValueError, "activation is None"),
        ({"residual": ones(2, 6)}, TypeError, "'residual'"),
        ({"prenorm": True}, TypeError, "'prenorm'"),
        ({"residual_in_fp32": True}, TypeError, "'residual_in_fp32'"),
        ({"eps": None}, TypeError, "eps is a NoneType"),
        ({"eps": -1}, ValueError, "eps is -1"),
        ({"eps": torch.nan}, ValueError, "eps is nan"),
        ({"group_size": 4}, ValueError, "group_size is 4"),
        ({"group_size": 0}, ValueError, "group_size is 0"),
        ({"group_size": 3.0}, TypeError, "group_size is a float"),
        ({"norm_before_gate": 0}, TypeError, "norm_before_gate"),
        ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
    ],
)
def test_mistakes(wrong, kind, message):
    with recording() as launches, pytest.raises(kind, match=message):
        ops.rms_norm_gated(**{"x": ones(2, 6), "g": ones(2, 6), "backend": "triton"} | wrong)
    assert not launches


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(("shape", "norm_before_gate"), [((8, 4096, 16, 128), True), ((8, 4096, 5120), False)], ids=str)
def test_on_hopper_nothing_spills_and_the_tensors_move_16_bytes_at_a_time(shape, norm_before_gate):
    x = torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True)
    g, weight = x.new_empty(*shape[:2], 2, *shape[2:])[:, :, 1], ones(shape[-1], device="meta", requires_grad=True)
    forward, backward = resources(
        lambda: ops.rms_norm_gated(x, g, weight, norm_before_gate=norm_before_gate).backward(torch.empty_like(x))
    )
    for report in forward, backward:
        narrow = re.findall(r"(?:ld|st)\.global(?!\.v4\.b32)|cp\.async\.ca", report.ptx)
        assert report.spills == 0 and len(narrow) <= 1  # a head's weight, or its gradient
    assert "cp.async.cg" in backward.ptx and backward.programs * backward.warps >= 16


@pytest.mark.gpu
@dtypes
@orders
@pytest.mark.parametrize(
    ("row", "group_size"),
    [*(((12, V), None) for V in (16, 33, 100, 128, 256)), *(((D,), None) for D in (2048, 5120, 16384)), ((4096,), 512)],
    ids=str,
)
def test_a_models_size(dtype, norm_before_gate, row, group_size):
    x = draw((2, 2051, *row), dtype, ("weight", "bias")[: 1 + (dtype == torch.float16)])
    x["g"] = torch.stack([x["g"], x["g"]], 2)[:, :, 1]
    check(x, "triton", group_size=group_size, norm_before_gate=norm_before_gate)
