"""The choice between the Triton kernels and PyTorch. It is made here, and nowhere else."""

import contextlib
import functools
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Literal, get_args

import torch
from torch import Tensor

from fla_edu.runtime import hardware

Backend = Literal["auto", "torch", "triton", "portable"]

NO_TRITON = "Triton is not installed"
OLDEST_TRITON = 3, 6
OLDEST_WITH_TENSOR_MEMORY = 3, 8  # earlier ones have a race in loops of `tl.dot` (Triton's issues 9871 and 10590)

pretending = False  # that CPU and meta tensors are on a GPU: see `offline.as_on_a_gpu`


@functools.cache
def triton_release() -> tuple[int, int]:
    import triton

    major, minor = triton.__version__.split(".")[:2]
    return int(major), int(minor)


def _too_old(oldest: tuple[int, int], where: str = "") -> str:
    if triton_release() >= oldest:
        return ""
    return "Triton is {}.{}, and the kernels need {}.{} or later".format(*triton_release(), *oldest) + where


@functools.cache
def obstacle(device: torch.device) -> str:
    """Why the kernels cannot run on `device`, or "" if they can. On the CPU they are interpreted."""
    if importlib.util.find_spec("triton") is None:
        return NO_TRITON
    if (reason := _too_old(OLDEST_TRITON)) or device.type == "cpu":
        return reason
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels need an NVIDIA GPU, and this {'ROCm' if device.type == 'cuda' else device.type} is not one"
    major, minor = torch.cuda.get_device_capability(device)
    admitted = [card.architecture for card in hardware.CARDS.values()]
    if 10 * major + minor not in admitted:
        return f"this GPU is sm_{major}{minor}, and the kernels are for {', '.join(f'sm_{n}' for n in admitted)}"
    return _too_old(OLDEST_WITH_TENSOR_MEMORY, f" on sm_{major}{minor}") if major == 10 else ""


def check(backend: str) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend is {backend!r}; expected 'auto', 'torch', 'triton' or 'portable'")


@functools.cache
def _say_once(reason: str) -> None:
    warnings.warn(
        f"fla_edu is using its PyTorch back end, which is many times slower than its kernels: {reason}. "
        "Pass backend='torch' to choose it without this warning.",
        stacklevel=2,
    )


@torch.compiler.assume_constant_result
def uses_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a call runs the kernels. Rather than answer no, `"auto"` on a GPU warns, and the others raise."""
    if backend == "torch":
        return False
    if pretending and dtype != torch.float64:
        return True
    if backend == "auto":
        if device.type in ("cpu", "meta"):
            return False
        if reason := "the inputs are float64" if dtype == torch.float64 else obstacle(device):
            _say_once(reason)
        return not reason
    if reason := obstacle(device):
        raise RuntimeError(f"backend={backend!r} is not available: {reason}")
    if dtype == torch.float64:
        raise TypeError(f"q is float64; expected float32, bfloat16 or float16 with backend={backend!r}")
    return True


def autocast_dtype(x: Tensor) -> torch.dtype:
    """That in which a product would take `x`: autocast's if it applies, or else its own."""
    casts = x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if casts else x.dtype


def no_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)


def precision(dtype: torch.dtype) -> str:
    """How `tl.dot` treats float32 tiles. Three TF32 products are as good as float32, and still use the tensor cores.

    `fp32_precision` follows each of PyTorch's switches for TF32, and unlike the others can always be read.
    """
    return "tf32x3" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """PyTorch has an older switch and a newer one, and the older raises when it is read while they disagree."""
    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as afterwards:
        if matmul.fp32_precision == "tf32":
            afterwards.callback(setattr, matmul, "fp32_precision", "tf32")
            with contextlib.suppress(RuntimeError):  # they disagree already, as the caller has set only the newer
                afterwards.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            matmul.fp32_precision = "ieee"
        yield
