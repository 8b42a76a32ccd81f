"""Which cards get the kernels, and what the others are told."""

import warnings

import pytest
import torch
from support import in_a_new_process

from fla_edu.runtime import backend, hardware

pytestmark = pytest.mark.quick
GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def to_have(capability, triton=(3, 9), hip=None):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(backend, "triton_release", lambda: triton)
        monkeypatch.setattr(torch.version, "hip", hip)

    def forget():
        backend.obstacle.cache_clear()
        backend._say_once.cache_clear()

    forget()
    yield to_have
    forget()


@pytest.mark.parametrize("card", hardware.CARDS.values(), ids=hardware.CARDS)
def test_an_admitted_card_gets_the_kernels_quietly(card, pretend):
    pretend(divmod(card.architecture, 10), triton=(3, 8))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backend.uses_kernels("auto", GPU, torch.bfloat16)
    assert card.is_hopper == (card.architecture == 90)


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"capability": (7, 5)}, "sm_75"),
        ({"capability": (13, 0)}, "sm_130"),
        ({"capability": (9, 0), "hip": "7.0"}, "ROCm"),
        ({"capability": (9, 0), "triton": (3, 5)}, "Triton is 3.5, and the kernels need 3.6"),
        ({"capability": (10, 0), "triton": (3, 7)}, "need 3.8 or later on sm_100"),
        ({"capability": (10, 3), "triton": (3, 6)}, "need 3.8 or later on sm_103"),
    ],
)
def test_any_other_is_told_once(machine, reason, pretend):
    pretend(**machine)
    with pytest.warns(UserWarning, match=f"PyTorch back end.*{reason}") as said:
        assert not any(backend.uses_kernels("auto", GPU, dtype) for dtype in (torch.bfloat16, torch.float32))
        assert not backend.uses_kernels("torch", GPU, torch.bfloat16)
    assert len(said) == 1
    with pytest.raises(RuntimeError, match=reason):
        backend.uses_kernels("triton", GPU, torch.bfloat16)


def test_float64_on_a_gpu_is_told_too_and_a_cpu_is_not(pretend):
    pretend((9, 0))
    with pytest.warns(UserWarning, match="float64") as said:
        assert not backend.uses_kernels("auto", GPU, torch.float64)
        assert not backend.uses_kernels("auto", torch.device("cpu"), torch.float32)
    assert len(said) == 1


@pytest.mark.parametrize(
    ("switch", "precision"), [("pass", "tf32x3"), ("torch.set_float32_matmul_precision('high')", "tf32")]
)
def test_the_documented_switch_for_tf32_can_still_be_read_by_others(switch, precision):
    """Also during and after `fla-edu check`, which turns it off for a while."""
    printed = in_a_new_process(f"""
import torch
from fla_edu.contract import self_check
from fla_edu.runtime.backend import precision

def show():
    print(precision(torch.float32), torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision())

{switch}
show()
self_check._row = lambda *job: show()
list(self_check.run(["retention_decode"], ["float32"], torch.device("cpu"), "torch", None))
show()
""").splitlines()
    assert printed[0] == printed[2] and printed[0].startswith(f"{precision} ")
    assert printed[1] == "tf32x3 False highest"
