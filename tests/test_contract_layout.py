"""The contract's rows on layout and repeatability."""

import pytest
import torch
from support import SMALL, assert_close, assert_same, backends, draw, everything, has_own_kernels, operators, recording

from fla_edu.contract import compare


def fused(x):
    """q, k and v as slices of one projection, with a gate's few columns after them."""
    parts = [x[name].flatten(2) for name in "qkv"]
    slices = torch.cat([*parts, parts[0][..., :3]], -1).split([*(part.shape[-1] for part in parts), 3], -1)
    return x | {name: part.view(x[name].shape) for name, part in zip("qkv", slices, strict=False)}


def stored_with(first, second):
    def rearranged(x):
        return {
            n: t.transpose(first, second).contiguous().transpose(first, second) if t.ndim > 2 else t
            for n, t in x.items()
        }

    return rearranged


def every_other(x):
    return {name: torch.stack([t, t], -1)[..., 0] for name, t in x.items()}


UNIT_STRIDE = {"fused": fused, "heads first": stored_with(1, 2), "time first": stored_with(0, 1)}
LAYOUTS = UNIT_STRIDE | {"last two exchanged": stored_with(-1, -2), "every other": every_other}


@operators(lambda op: has_own_kernels(op) or op.name == "linear_normalised")
@backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(op, backend, layout):
    x = draw(op, SMALL._replace(B=2))
    want = everything(op, x, backend)
    strided = LAYOUTS[layout](x)
    weights = LAYOUTS[layout if layout != "fused" else "heads first"](compare.weights_for(op(x, backend="torch")))
    assert_close(everything(op, strided, backend, weights), want, 1e-3)
    assert_same(strided, x)  # the inputs are as they were


@operators(has_own_kernels)
@pytest.mark.parametrize("layout", UNIT_STRIDE)
def test_no_copy_when_the_last_stride_is_one(op, layout):
    x = UNIT_STRIDE[layout](draw(op, SMALL._replace(B=2)))
    with recording() as launches:
        op(x, backend="triton")

    def addresses(value):
        if isinstance(value, tuple):
            return {address for member in value for address in addresses(member)}
        if isinstance(value, torch.Tensor):
            return {value.data_ptr()}
        return {value} if isinstance(value, int) else set()  # a replay on a GPU passes addresses

    assert {x[name].data_ptr() for name in "qkv"} <= addresses(tuple(args for _, _, args in launches))


@operators()
@backends
def test_the_gradient_of_a_sum(op, backend):
    x = compare.leaves(draw(op))
    outputs = op(x, backend=backend)
    sum(y.sum() for y in outputs.values()).backward()
    ones = {name: torch.ones_like(y) for name, y in outputs.items()}
    want = compare.gradients(x, op(x, backend=backend), ones)
    assert_close({f"d{name}": t.grad for name, t in x.items()}, want, 1e-6)


@operators()
@backends
def test_outputs_can_be_changed_in_place(op, backend):
    x = compare.leaves(draw(op, SMALL._replace(H=1), torch.float32))
    (doubled,) = torch.autograd.grad(op(x, backend=backend)["o"].mul_(2).sum(), x["v"])
    (plain,) = torch.autograd.grad(op(x, backend=backend)["o"].sum(), x["v"])
    assert compare.error(doubled, 2 * plain) < 1e-6


@operators()
@backends
def test_repeatable_and_inputs_untouched(op, backend, short_segments):
    x = draw(op, SMALL._replace(T=130))
    before = {name: t.clone() for name, t in x.items()}
    assert_same(everything(op, x, backend), everything(op, x, backend))
    assert_same(x, before)
