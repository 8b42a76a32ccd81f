"""`torch.vmap` for a dictionary of tensors, without its walks over nested arguments, which take longer than a step.

Private API: the four functions that `torch.vmap` is made of, the loader of its decompositions, and a guard against
function modes, tested with torch 2.11 to 2.16. `FLA_EDU_REPLAY=0` turns them off. They can go when `torch.vmap`
itself takes a few microseconds.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.vmap import lazy_load_decompositions

from fla_edu.runtime import replay, transforms

Tensors = dict[str, Tensor]


def over_two_axes(function: Callable[[Tensors], list[Tensors]], inputs: Tensors) -> list[Tensors]:
    """Run `function` on all entries of the first two axes at once. It sees neither, and so cannot mix them."""
    B, T = next(iter(inputs.values())).shape[:2]
    if transforms.intercepted(inputs.values()) or not replay.ENABLED:
        flat = torch.vmap(function, randomness="different")({name: x.flatten(0, 1) for name, x in inputs.items()})
        return [{name: x.unflatten(0, (B, T)) for name, x in results.items()} for results in flat]

    lazy_load_decompositions()
    hide, show = _functorch._add_batch_dim, _functorch._remove_batch_dim
    outer = _functorch._vmap_increment_nesting(B, "different")
    inner = _functorch._vmap_increment_nesting(T, "different")
    try:
        found = function({name: hide(hide(x, 0, outer), 0, inner) for name, x in inputs.items()})
        return [{name: show(show(x, inner, T, 0), outer, B, 0) for name, x in results.items()} for results in found]
    finally:
        _functorch._vmap_decrement_nesting()
        _functorch._vmap_decrement_nesting()


def kind_of(x: Tensor) -> tuple[torch.Size, bool]:
    """Its shape, and whether it is floating-point. Under a function mode, each such question is a call of Python."""
    if torch.compiler.is_compiling() or not replay.ENABLED:
        return x.shape, x.is_floating_point()
    with torch._C.DisableTorchFunction():
        return x.shape, x.is_floating_point()
