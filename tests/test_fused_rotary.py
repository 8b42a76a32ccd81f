"""Rotary positions on both back ends, against complex numbers in float64."""

import pytest
import torch
from support import DEVICE, assert_close, backends, dtypes, running_on

from fla_edu.contract import compare, fused
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.ops.fused.rotary import rotate


def turned(x, positions):
    half = x.shape[3] // 2
    angles = positions[:, :, None, None] * 50.0 ** (-torch.arange(half, device=DEVICE).double() / half)
    z = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], 3)


def check(shape, dtype, backend, rows):
    """`q` and `k` are slices of one projection, and `k` has one head."""
    x = fused.draw(dtype, DEVICE, x=shape)
    positions = torch.arange(rows * shape[1], device=DEVICE).view(rows, -1) % 37
    weights = compare.weights_for({"o": x["x"]})

    def ours(x):
        return {"o": torch.cat(rotate(x["x"][:, :, :-1], x["x"][:, :, -1:], positions, 50.0, backend), 2)}

    with running_on(backend):
        got = compare.with_gradients(ours, x, weights)
    want = compare.with_gradients(lambda x: {"o": turned(x["x"], positions)}, compare.leaves(x, torch.float64), weights)
    assert_close(got, want, TOLERANCE[dtype])


@pytest.mark.oldest
@backends
@dtypes
def test_outputs_and_gradients(backend, dtype):
    check((2, 19, 6, 128), dtype, backend, 1)


@backends
@pytest.mark.parametrize("shape", [(2, 1, 2, 2), (2, 130, 2, 6), (2, 9, 3, 256)], ids=str)
def test_sizes_and_positions_for_each_row(backend, shape):
    check(shape, torch.float32, backend, 2)


def test_the_positions_may_change_before_the_backward():
    x, positions = torch.ones(1, 1, 1, 2, device=DEVICE, requires_grad=True), torch.tensor([[1]], device=DEVICE)
    y = rotate(x, x, positions, backend="triton")[0]
    positions += 1
    assert torch.autograd.grad(y, x, y)[0].flatten().tolist() == pytest.approx([1, 1])


@pytest.mark.gpu
def test_a_models_size():
    check((2, 4100, 17, 128), torch.bfloat16, "triton", 1)
