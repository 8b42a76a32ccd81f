"""Which calls take Hopper's kernels. It is decided here, and nowhere else; a backward follows its forward."""

import torch

from fla_edu.ops.delta.records import Inputs
from fla_edu.runtime import hardware
from fla_edu.runtime.backend import triton_release

# The releases of Triton under which these kernels have passed the contract on a GPU. Gluon changes with each.
PASSED: frozenset[tuple[int, int]] = frozenset()


def untested(device: torch.device) -> str:
    if device.type != "cuda" or not hardware.describe(device).is_hopper:
        return "they need a Hopper GPU"
    if triton_release() not in PASSED:
        return "they have not been run with Triton {}.{}".format(*triton_release())
    return ""


def declines(x: Inputs) -> str:
    """Why a call gets the portable kernels, or "". Lengths and strides have no say: `torch.compile` varies those."""
    K, V = x.k.shape[3], x.v.shape[3]
    if reason := untested(x.v.device):
        return reason
    if x.v.dtype not in (torch.bfloat16, torch.float16):
        return f"they need 16 bits, and the inputs are {x.v.dtype}"
    if K not in (64, 128) or V % K:
        return f"they need keys of 64 or 128 and values of a multiple of that, not {K} and {V}"
    return ""
