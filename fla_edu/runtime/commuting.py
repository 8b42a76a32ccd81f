"""Run the reader's kernels on a GPU that the package's are not for, such as a T4.

A lesson mixes both on the same tensors, so those stay on the CPU, where the package's kernels are interpreted. Each
launch of the reader's takes its tensors to the GPU and back. One that does not compile for it, or fit it, stays behind.

Private API: this stands in for `JITFunction.run`, and loads a binary to see whether it fits. It has run with Triton
3.6, and nothing here is active outside `commuting`. It can go when hosted notebooks have supported GPUs.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton import TritonError
from triton.runtime.jit import JITFunction

from fla_edu.runtime import readers
from fla_edu.runtime.interpreter import interpreting, patches
from fla_edu.runtime.interpreter.watch import tensors_in


class Copies:
    """Of whole storages, so that tensors which overlap still do, and strides keep their meaning."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def of(self, x: Tensor) -> Tensor:
        storage = x.untyped_storage()
        if storage.data_ptr() not in self.pairs:
            whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
            self.pairs[storage.data_ptr()] = whole, whole.to(self.device, copy=True)
        there = self.pairs[storage.data_ptr()][1].untyped_storage()
        return torch.empty(0, dtype=x.dtype, device=self.device).set_(there, x.storage_offset(), x.shape, x.stride())

    def bring_back(self) -> None:
        for whole, there in self.pairs.values():
            whole.copy_(there)


def _loads(build: Callable[[], Any]) -> bool:
    """If not, and the reader's mistake is why, the interpreter will report it."""
    try:
        build()._init_handles()
    except (TritonError, RuntimeError):
        return False
    return True


@contextlib.contextmanager
def commuting(device: str = "cuda") -> Iterator[None]:
    """As `interpreting`, but for the reader's launches that the GPU can take. Inside `interpreting`, none commutes."""
    compiled = JITFunction.run
    refused: set[Any] = set()  # Triton would compile those again at every launch

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        kinds = kernel, repr(tree_map_only(Tensor, lambda x: x.dtype, (args, kwargs)))
        if readers.owns(kernel) and not kernel.is_gluon() and kinds not in refused:
            copies = Copies(device)
            moved, named = tree_map_only(Tensor, copies.of, (args, kwargs))
            whole = all(x.device.type == device for x in tensors_in((*moved, *named.values())))  # a descriptor is not
            if whole and _loads(lambda: compiled(kernel, *moved, grid=grid, warmup=True, **named)):
                binary = compiled(kernel, *moved, grid=grid, warmup=warmup, **named)
                copies.bring_back()
                return binary
            refused.add(kinds)
        return interpreted(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with interpreting():
        interpreted = JITFunction.run
        with patches.replaced({(JITFunction, "run"): run}):
            yield
