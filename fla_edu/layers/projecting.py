"""All the projections of one input, with one backward. Lesson 19.

Left to autograd, each projection writes a whole gradient for the input, and those are then added up. The gradients of
`q`, `k` and `v` are also copied side by side, for the one matrix that made them. Here each gradient is read where it
is, and each product adds its result to the input's gradient as it stores it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from fla_edu.layers.parts import Projection
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import autocast_dtype, no_autocast
from fla_edu.runtime.operator import needs_gradient


def is_narrow(outputs: int, inputs: int) -> bool:
    """Such a product waits for memory, so it pays to copy several together and pass over the input once."""
    return 8 * outputs <= inputs


def _blocks(widths: list[int], inputs: int) -> list[list[int]]:
    """The parts of each product. A wide one is alone, and so contiguous: PyTorch is far slower on a slice."""
    blocks = []
    for narrow, run in itertools.groupby(widths, lambda width: is_narrow(width, inputs)):
        parts = list(run)
        blocks += [parts] if narrow else [[width] for width in parts]
    return blocks


def _together(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), axis)


class Products(torch.autograd.Function):
    """`x` times each of the `weights`, in parts of the given `widths`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: list[list[int]], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:]) else None, *weights)
        ctx.widths, ctx.shape = widths, x.shape
        results: list[Tensor] = []
        for weight, own in zip(weights, widths, strict=True):
            blocks = _blocks(own, x.shape[-1])
            for block, rows in zip(blocks, weight.split([sum(block) for block in blocks]), strict=True):
                y = linear(x, rows)
                results += y.split_with_sizes(block, -1) if len(block) > 1 else [y]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dparts: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), upstream, D = ctx.saved_tensors, (dpart.flatten(0, -2) for dpart in dparts), ctx.shape[-1]
        dx, dweights = None, []
        with no_autocast(dparts[0]):
            for weight, widths, trained in zip(weights, ctx.widths, ctx.needs_input_grad[2:], strict=True):
                blocks = [_together([next(upstream) for _ in block], 1) for block in _blocks(widths, D)]
                if ctx.needs_input_grad[0]:
                    for dy, rows in zip(blocks, weight.split([dy.shape[1] for dy in blocks]), strict=True):
                        dx = dy @ rows if dx is None else dx.addmm_(dy, rows)
                dweights.append(_together([dy.T @ x.flatten(0, -2) for dy in blocks], 0) if trained else None)
        return None if dx is None else dx.view(ctx.shape), None, *dweights


def _as_autocast_would(x: Tensor) -> Tensor:
    return x.to(autocast_dtype(x))


def _first_of(module: nn.Module) -> Any:
    """The projection that reads the input, if it can be done without calling the module."""
    first = module[0] if transforms.is_bare(module, nn.Sequential) else module  # type: ignore[index]
    return first if transforms.is_bare(first, Projection) else None


def project(x: Tensor, widths: list[int], wide: nn.Module, others: Sequence[nn.Module]) -> list[Tensor]:
    """The parts of `wide(x)`, which have these `widths`, and then the result of each of the `others`.

    With an adapter or a hook on any of them, they are all called as usual. So they are for `torch.compile`.
    """
    modules, eager = [wide, *others], torch.is_grad_enabled() and not torch.compiler.is_compiling()
    firsts: list[Any] = [_first_of(module) if eager else None for module in modules]
    weights = [] if any(first is None for first in firsts) else [first.weight for first in firsts]
    if not weights or transforms.intercepted((x, *weights)) or not needs_gradient(x, *weights):
        return [*wide(x).split_with_sizes(widths, -1), *[module(x) for module in others]]

    narrow = [n for n in range(1, len(modules)) if is_narrow(*weights[n].shape)]
    groups = [[n] for n in range(len(modules)) if n not in narrow]
    groups = [narrow, *groups] if narrow else groups  # first, as the first product need not read the sum
    sizes = [widths if group == [0] else [len(weights[n]) for n in group] for group in groups]
    matrices = [_as_autocast_would(_together([weights[n] for n in group], 0)) for group in groups]
    results = iter(Products.apply(_as_autocast_would(x), sizes, *matrices))

    found = {n: [next(results) for _ in (widths if n == 0 else [n])] for n in itertools.chain(*groups)}
    for n, (module, first) in enumerate(zip(modules, firsts, strict=True)):
        if first.bias is not None:
            biases = first.bias.split([part.shape[-1] for part in found[n]])
            found[n] = [part + bias.to(part.dtype) for part, bias in zip(found[n], biases, strict=True)]
        if module is not first:
            for later in itertools.islice(module, 1, None):  # type: ignore[call-overload]
                found[n] = [later(found[n][0])]
    return [part for n in range(len(modules)) for part in found[n]]
