"""Whose kernels run: ours, or those that the patched library would have used."""

import warnings

import torch

from fla_edu.runtime.backend import obstacle, uses_kernels

said: set[str] = set()


@torch.compiler.assume_constant_result
def say_once(message: str, library: str = "transformers", topic: str = "") -> None:
    """Once for each `topic`, if the message has details that vary."""
    if (topic or message) not in said:
        said.add(topic or message)
        warnings.warn(f"patch_{library}(): {message}", stacklevel=2)


@torch.compiler.assume_constant_result
def stands_aside(backend: str, device: torch.device, library: str = "transformers") -> bool:
    """On a GPU that our kernels cannot use, our PyTorch back end would displace fla's kernels or the Hub's."""
    if backend != "auto" or device.type in ("cpu", "meta"):
        return False
    if reason := obstacle(device):
        say_once(f"the kernels that {library} chose stay on {device}: {reason}", library)
    return bool(reason)


def on_our_kernels(backend: str, x: torch.Tensor) -> bool:
    """For a part that our PyTorch back end would make no better."""
    if x.dtype == torch.float64 or stands_aside(backend, x.device):
        return False
    return uses_kernels(backend, x.device, x.dtype)
