"""Which calls take Hopper's kernels. It is decided here, and nowhere else; a backward follows its forward."""

import torch
from torch import Tensor

from fla_edu.runtime import hardware
from fla_edu.runtime.backend import triton_release

# The releases of Triton under which these kernels have been right on a GPU. Gluon changes with each.
PASSED = frozenset({(3, 6), (3, 9)})


def untested(device: torch.device) -> str:
    if device.type != "cuda" or not hardware.describe(device).is_hopper:
        return "they need a Hopper GPU"
    if triton_release() not in PASSED:
        return "they have not been run with Triton {}.{}".format(*triton_release())
    return ""


def why_portable(k: Tensor, v: Tensor, g: Tensor | None = None) -> str:
    """Why a call would not take Hopper's own kernels, or `""` if they would.

    Lengths, strides, packing and the options have no say.

    Args:
        k: The call's keys, `[B, T, H, K]`.
        v: Its values, `[B, T, H, V]`.
        g: Its gates, for GLA, KDA and the gated Oja rule. The delta rules need not give theirs.
    """
    K, V = k.shape[-1], v.shape[-1]
    if reason := untested(v.device):
        return reason
    if v.dtype not in (torch.bfloat16, torch.float16):
        return f"they need 16 bits, and the inputs are {v.dtype}"
    if g is not None and g.ndim == 4:
        return "" if K == V == 128 else f"with a gate for each channel they need heads of 128, not {K} and {V}"
    if K not in (64, 128) or V % K:
        return f"they need keys of 64 or 128 and values of a multiple of that, not {K} and {V}"
    return ""
