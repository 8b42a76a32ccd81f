"""What the public functions of this folder share in handling their arguments."""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common import checks, fla_options
from fla_edu.runtime.backend import check as check_backend

WIDEST_WINDOW = 16
# Options of fla-core's that are lacking here, and whose advice for the operators would not apply.
ADVICE = {
    "cp_context": "pass the last W inputs of the shard before as initial_state",
    "seq_idx": "pass cu_seqlens",
    "residual": "add it to x before the call",
    "prenorm": "add the residual to x before the call, and keep that sum",
    "residual_in_fp32": "add the residual to x in float32 before the call",
}


def refuse(function: str, given: dict[str, Any]) -> None:
    """As `fla_options.refuse`."""
    for name, value in given.items():
        if name not in ADVICE:
            fla_options.refuse(function, {name: value})
        elif value is not None and value is not False:
            raise TypeError(f"{function}() does not support {name!r}: {ADVICE[name]}")


def first(x: Any, backend: str) -> None:
    """`x` gives a call its dtype and its device."""
    check_backend(backend)
    checks.floating("x", x)
    if backend in ("triton", "portable") and x.dtype == torch.float64:
        raise TypeError(f"x is float64; expected float32, bfloat16 or float16 with backend={backend!r}")


def activation(value: Any, *known: str | None) -> None:
    if not (value is None or isinstance(value, str)):
        raise TypeError(f"activation is a {type(value).__name__}; expected one of {list(known)}")
    if value not in known:
        raise ValueError(f"activation is {value!r}; expected one of {list(known)}")


def window(weight: Any, bias: Any, D: int, x: Tensor) -> int:
    """Check a convolution's parameters for `D` channels. Returns `W`."""
    checks.floating("weight", weight)
    if weight.ndim != 2 or not 1 <= weight.shape[1] <= WIDEST_WINDOW:
        raise ValueError(f"weight has shape {list(weight.shape)}; expected [D, W] with W from 1 to {WIDEST_WINDOW}")
    checks.tensor("weight", weight, "a row for each channel of x, [D, W]", (D, weight.shape[1]), x.device, "x")
    if bias is not None:
        checks.tensor("bias", bias, "[D]", (D,), x.device, "x")
    return weight.shape[1]


def like(values: Tensor, argument: Tensor) -> Tensor:
    """`values` as a new tensor with the shape and dtype of `argument`, in order, as a compiled graph expects it."""
    return argument.new_empty(argument.shape).copy_(values.reshape(argument.shape))
