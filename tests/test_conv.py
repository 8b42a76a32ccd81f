"""The short convolution on both back ends, against PyTorch's `conv1d` in float64, a sequence at a time."""

import itertools

import pytest
import torch
from support import DEVICE, assert_close, assert_same, backends, dtypes, running_on
from torch.nn.functional import conv1d, silu

from fla_edu.contract import compare
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.ops.fused.conv import convolve


def draw(B, T, D, W, dtype, offsets=None, extras=True):
    torch.manual_seed(0)
    x = {"x": torch.randn(B, T, D).to(DEVICE, dtype), "weight": torch.randn(D, W, device=DEVICE)}
    history = torch.randn(len(offsets) - 1 if offsets else B, W - 1, D, device=DEVICE) if extras else None
    return x | ({"bias": torch.randn(D, device=DEVICE)} if extras else {}), history


def definition(x, history, offsets, unit=0):
    (B, T, D), W = x["x"].shape, x["weight"].shape[1]
    sequences = [x["x"][0, a:b] for a, b in itertools.pairwise(offsets)] if offsets else list(x["x"])
    before = x["x"].new_zeros(len(sequences), W - 1, D) if history is None else history.double()
    rows = [torch.cat([past, new, new.new_zeros(1, D)]) for past, new in zip(before, sequences, strict=True)]
    outputs = [silu(conv1d(row.T, x["weight"][:, None], x.get("bias"), groups=D)).T[:-1] for row in rows]
    o = torch.cat([*outputs, x["x"].new_zeros(T - offsets[-1] if offsets else 0, D)]).view(B, T, D)
    if unit:
        o = torch.cat([head / (head.square().sum(2, keepdim=True) + 1e-6).sqrt() for head in o.split(unit, 2)], 2)
    return {"o": o} | ({} if history is None else {"final": torch.stack([row[len(row) - W : -1] for row in rows])})


def run(x, history, offsets, backend, unit=0):
    cu_seqlens = offsets and torch.tensor(offsets, device=DEVICE)
    o, final = convolve(x["x"], x["weight"], x.get("bias"), history, cu_seqlens, backend, unit)
    return {"o": o} | ({} if final is None else {"final": final})


def check(B, T, D, W, dtype, backend, offsets=None, extras=True, unit=0):
    x, history = draw(B, T, D, W, dtype, offsets, extras)
    weights = compare.weights_for({"o": x["x"]})
    with running_on(backend):
        got = compare.with_gradients(lambda x: run(x, history, offsets, backend, unit), x, weights)
    exact = compare.leaves(x, torch.float64)
    want = compare.with_gradients(lambda x: definition(x, history, offsets, unit), exact, weights)
    assert_close(got, want, TOLERANCE[dtype])
    assert got["o"].dtype == dtype


@pytest.mark.oldest
@backends
@dtypes
@pytest.mark.parametrize("extras", [True, False])
def test_outputs_and_gradients(backend, dtype, extras):
    check(2, 67, 70, 4, dtype, backend, extras=extras)


@backends
@pytest.mark.parametrize(("T", "W"), [(0, 4), (1, 4), (2, 4), (5, 1), (260, 3), (9, 16)])
def test_lengths_and_widths(backend, T, W):
    check(2, T, 5, W, torch.float32, backend)


@backends
@pytest.mark.parametrize(("T", "offsets"), [(70, (0, 0, 2, 64, 65, 65, 68)), (4, (0, 1, 1, 3, 4)), (3, (0, 0))])
def test_packing(backend, T, offsets):
    check(1, T, 5, 4, torch.float32, backend, offsets)


@backends
@dtypes
@pytest.mark.parametrize(("unit", "offsets"), [(5, None), (128, (0, 1, 1, 33))])
def test_heads_of_length_one(backend, dtype, unit, offsets):
    check(1 if offsets else 2, 35, 2 * unit, 4, dtype, backend, offsets, unit=unit)


@backends
def test_no_nan_crosses_a_boundary(backend):
    offsets, (x, history) = (0, 5, 7, 36), draw(1, 40, 3, 4, torch.float32, (0, 5, 7, 36))
    clean = [*range(5), *range(7, 36)]
    results = []
    for value in 1.0, torch.nan:
        x["x"][:, 5:7], x["x"][:, 36:], history[1] = value, value, value
        found = compare.with_gradients(lambda x: {"o": run(x, history, offsets, backend)["o"]}, x)
        results.append({name: found[name][:, clean] for name in ("o", "dx")})
    assert_same(*results)


@pytest.mark.skipif(DEVICE == "cuda", reason="there they fail an assertion, which ends the process's use of the GPU")
def test_wrong_offsets_stay_in_bounds():
    from fla_edu.runtime.interpreter import watching

    (x, history), accesses = draw(1, 40, 3, 4, torch.float32, (0, 1, 2, 3)), []
    with watching(accesses.append):
        found = compare.with_gradients(lambda x: {"o": run(x, history, (-5, 90, 3, 38), "triton")["o"]}, x)
    assert found["dx"].shape == (1, 40, 3) and all(access.in_bounds for access in accesses)


@pytest.mark.gpu
@pytest.mark.parametrize(("D", "unit"), [(3080, 0), (2048, 128), (512, 256)])
@pytest.mark.parametrize(("B", "offsets"), [(2, None), (1, (0, 1, 700, 700, 1213, 4000))])
def test_a_models_size_and_repeatability(D, unit, B, offsets):
    check(B, 4100, D, 4, torch.bfloat16, "triton", offsets, unit=unit)
    x, history = draw(B, 4100, D, 4, torch.bfloat16, offsets)
    weights = compare.weights_for({"o": x["x"]})
    runs = (compare.with_gradients(lambda x: run(x, history, offsets, "triton", unit), x, weights) for _ in range(2))
    assert_same(*runs)
