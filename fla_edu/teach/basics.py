"""A lesson's first cell, and its two kinds of assertion."""

import contextlib
import os
import warnings
from typing import Any

import torch

from fla_edu.contract.compare import error
from fla_edu.runtime.backend import NO_TRITON, obstacle
from fla_edu.runtime.hardware import describe
from fla_edu.teach import diagnosis, errors, skipping

_for_good = contextlib.ExitStack()
_hopper_only = False


def _why_no_gpu() -> str:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    device = torch.device("cuda")
    return obstacle(device) or "this lesson needs a Hopper GPU" * (_hopper_only and not describe(device).is_hopper)


def _has_turing() -> bool:
    """Whether there is a T4, which hosted notebooks lend, or another card of its architecture."""
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (7, 5)


def has_gpu() -> bool:
    """Whether there is a GPU that the kernels can run on."""
    return not _why_no_gpu()


def has_triton() -> bool:
    return obstacle(torch.device("cpu")) != NO_TRITON


def start(hopper: bool = False) -> str:
    """Seed PyTorch, say where the kernels will run, and return that device.

    The addresses of the reader's kernels are checked from now on, and a stray one raises an `IndexError`.
    A notebook shows any other error in a kernel in a few lines, with advice.
    Without a usable GPU, kernels are interpreted. Without Triton, a notebook skips them.
    With a T4 the tensors stay on the CPU too, but the reader's kernels run on it wherever they can.
    With `hopper`, no other GPU is usable.
    """
    global _hopper_only
    _hopper_only = hopper
    torch.manual_seed(0)
    torch.set_printoptions(precision=3, sci_mode=False)
    warnings.filterwarnings("ignore", "IProgress not found")  # tqdm's, when a library imports it in a notebook
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # PyTorch's, if a product opens its first backward
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or PyTorch's profiler reports each start and stop
    if not has_triton():
        skipping.install()
        return "cpu"
    from fla_edu.runtime.commuting import commuting
    from fla_edu.runtime.guard import guarding
    from fla_edu.runtime.interpreter import interpreting

    _for_good.close()
    _for_good.enter_context(guarding(diagnosis.stray))
    _for_good.enter_context(errors.briefly())
    if has_gpu():
        print(f"Kernels run on the GPU: {torch.cuda.get_device_name()}.")
        return "cuda"
    if _has_turing():
        print(
            f"Kernels run on the GPU, {torch.cuda.get_device_name()}, if they are this lesson's or yours and compile "
            f"for it. The rest, and answers to exercises, run in Triton's interpreter: {_why_no_gpu()}."
        )
        _for_good.enter_context(commuting())
        return "cpu"
    print(f"Kernels run on the CPU, in Triton's interpreter: {_why_no_gpu()}.")
    _for_good.enter_context(interpreting())
    return "cpu"


def _pairs(got: Any, want: Any) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if isinstance(want, torch.Tensor):
        return [(got.detach().cpu(), want.detach().cpu())]
    return [pair for a, b in zip(got, want, strict=True) for pair in _pairs(a, b)]


def same(got: Any, want: Any) -> None:
    """Assert an identity: float64 tensors, or tuples of them, that agree up to float64's rounding."""
    for a, b in _pairs(got, want):
        torch.testing.assert_close(a, b, rtol=1e-9, atol=1e-9)
    print("same")


def close(got: Any, want: Any, tolerance: float = 1e-2) -> None:
    """Assert that a kernel's results are within a relative error. The default allows for TF32 and 16-bit products."""
    for a, b in _pairs(got, want):
        if a.shape != b.shape:
            raise AssertionError(f"the shape is {list(a.shape)}; expected {list(b.shape)}")
        if not error(a, b) <= tolerance:
            raise AssertionError(f"the relative error is {error(a, b):.1e}; expected at most {tolerance:.0e}")
    print("close")
