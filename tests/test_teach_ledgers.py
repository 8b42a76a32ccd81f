"""The count of a step's bytes and FLOPs, and the sorting of a profile into the same parts."""

import time

import pytest
import torch
import triton
import triton.language as tl
from torch.profiler import record_function as part

from fla_edu import teach
from fla_edu.bench import results
from fla_edu.teach.ledgers import profiled

pytestmark = pytest.mark.quick


def two_parts(device):
    x, w = (torch.ones(shape, device=device, requires_grad=True) for shape in [(64, 32), (32, 16)])
    upstream = torch.ones(64, 16, device=device)

    def step():
        with part("product"):
            y = x @ w
        with part("gate"):
            y = y.view(-1).sigmoid().view(64, 16)
        torch.autograd.grad(-y, (x, w), upstream)

    return step


def test_both_passes_are_counted_under_the_forwards_part():
    counted, x, w, y = teach.ledger(two_parts), 4 * 64 * 32, 4 * 32 * 16, 4 * 64 * 16
    product = "mm", x + w + y, 2 * 64 * 32 * 16
    assert [entry[:5] for entry in counted.entries] == [
        ("product", False, *product), ("gate", False, "sigmoid", 2 * y, 0), ("the rest", False, "neg", 2 * y, 0),
        ("the rest", True, "neg", 2 * y, 0), ("gate", True, "sigmoid_backward", 3 * y, 0),
        ("product", True, *product), ("product", True, *product),
    ]
    assert counted.kept == {"product": x + w, "gate": y}
    assert counted.milliseconds["gate"] == pytest.approx(1e3 * 5 * y / results.load().ceilings["bytes_per_s"])
    assert "gate 0.00" in teach.ledgers({"both": counted}).alt


@triton.jit
def copy_kernel(x, y):
    tl.store(y, tl.load(x))


def test_a_kernel_moves_its_tensors_and_a_broadcast_is_read_once():
    x, row = torch.empty(8, 16, device="meta"), torch.empty(16, device="meta")
    counted = teach.ledger(lambda _: lambda: (copy_kernel[(1,)](x, torch.empty_like(x)), x * row.expand(8, 16)))
    assert [(entry.name, entry.bytes) for entry in counted.entries] == [("copy_kernel", 1024), ("mul", 1024 + 64)]


def test_a_destination_is_not_read():
    x, w, y = (torch.empty(shape, device="meta") for shape in [(8, 4), (4, 2), (8, 2)])
    counted = teach.ledger(lambda _: lambda: (torch.zeros_like(x).copy_(x), torch.mm(x, w, out=y)))
    assert [entry[2:5] for entry in counted.entries] == [("zeros_like", 128, 0), ("copy_", 256, 0), ("mm", 224, 128)]


def test_mistakes():
    with pytest.raises(ValueError, match="another device"):
        teach.ledger(lambda _: two_parts("cpu"))
    with pytest.raises(ValueError, match="expected one of product, gate"):
        teach.ledger(two_parts).show("norm")


def test_a_profile_gives_a_backward_to_its_forwards_part():
    class Slow(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: time.sleep(0.2) or dy)

    def step():
        with part("before"):
            y = 2 * torch.ones(4, requires_grad=True)
            y.detach().neg()  # it makes no node, so it has the next one's number
        with part("slow"):
            y = Slow.apply(y)
        y.sum().backward()

    times = profiled(step, ["before", "slow"], "cpu")
    assert times["slow"] >= 200 and max(times, key=times.get) == "slow"


@pytest.mark.gpu
def test_a_profile_on_a_gpu():
    times = profiled(two_parts("cuda"), ["product", "gate"], "cuda")
    assert all(0 < ms < 1 for ms in times.values())


def test_a_stored_profile(tmp_path, monkeypatch):
    steps, path, inside = {"both": teach.ledger(two_parts)}, tmp_path / "parts.json", teach.ledgers.__globals__
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setitem(inside, "has_gpu", lambda: True)
        on_a_gpu.setitem(inside, "profiled", lambda *_: {"gate": 1.5})
        on_a_gpu.setattr(torch.cuda, "get_device_name", lambda: "$A_Card^$")
        steps["both"].setup = lambda device: two_parts("cpu")
        teach.time_ledgers(steps, path)
        with pytest.raises((ValueError, FileExistsError), match="parts.json"):
            teach.time_ledgers(steps, path)
    assert "both, timed: gate 1.50." in teach.ledgers(steps, profile=path).alt
    with pytest.raises(ValueError, match="no step named 'other'"):
        teach.ledgers({"other": steps["both"]}, profile=path)
