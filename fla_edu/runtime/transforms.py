"""PyTorch's ways of intercepting a computation. A kernel writes through bare addresses, which none of them can see.

So each is either served, by sending the call through PyTorch's dispatcher as one operation, or refused by name.

Private API: the queries below, `_assert_async`, `_version` and a guard of dispatch keys, tested with torch 2.11 to
2.16. They have no off switch, as without them results would be silently wrong. Each can go when PyTorch makes it
public.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

PLAIN = {Tensor, torch.nn.Parameter, type(None), bool, int, float, str}

_modes = torch._C._len_torch_dispatch_stack
_in_torch_func = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def active() -> bool:
    """Whether a dispatch mode, a `torch.func` transform, forward mode or `jit.trace` is on."""
    return bool(_modes() or _in_torch_func() or forward_ad._current_level >= 0 or _is_tracing())


def intercepted(arguments: Iterable[Any]) -> bool:
    """Whether a call must go through `refuse_the_rest` and the dispatcher, and not straight to its kernels."""
    return torch.compiler.is_compiling() or active() or not PLAIN.issuperset(map(type, arguments))


def is_bare(module: torch.nn.Module, kind: type) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else: no subclass, hook or compiled form."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return not (any(own) or module._compiled_call_impl or torch.nn.modules.module._has_any_global_hook())


def refuse_the_rest(arguments: Iterable[Any]) -> None:
    """Raise for what the dispatcher would not serve either."""
    if _in_torch_func():
        raise NotImplementedError(
            "fla_edu's operators do not support torch.func transforms (grad, vmap, jvp, ...); use torch.autograd.grad"
        )
    refuse_tracing()
    for x in arguments:
        if isinstance(x, Tensor):
            refuse_sharded("an argument", x)
            if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
                raise NotImplementedError("fla_edu's operators do not support forward-mode differentiation")


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise NotImplementedError("fla_edu does not support torch.jit.trace; use torch.compile or torch.export")


def refuse_sharded(name: str, x: Tensor) -> None:
    if type(x) is not Tensor and "torch.distributed.tensor" in sys.modules:  # which is slow to import
        if isinstance(x, torch.distributed.tensor.DTensor):
            raise TypeError(
                f"{name} is a DTensor; expected a local tensor. If it is sharded by batch or by head, pass to_local() "
                "of each argument; for shards of a sequence, see fla_edu.distributed.context_parallel"
            )


def refuse_batched(gradient: Tensor) -> None:
    if not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(gradient):
        raise NotImplementedError("fla_edu's operators do not support vmap (is_grads_batched, vectorize=True)")


class _NoFurther(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor | None) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("fla_edu's operators have no second derivatives: one cannot differentiate twice")


def first_order(gradients: Sequence[Tensor | None], sources: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Gradients that raise if they are differentiated, under `create_graph`, by anything that `sources` depend on.

    `once_differentiable` leaves its error outside the graph of the inputs, where `autograd.grad` never comes.
    """
    return [x if x is None else _NoFurther.apply(x, *sources) for x in gradients]


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """Record gradients inside a custom operation, where PyTorch has turned autograd off beyond `enable_grad`."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for key in keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def assert_on_device(holds: Tensor, message: str) -> None:
    """Fail as PyTorch's indexing does on a GPU: loudly, at the next synchronisation, and without causing one."""
    torch._assert_async(holds, message)


def writes(x: Tensor) -> int:
    """How often PyTorch has changed `x` in place. Kernels, CUDA graphs and inference tensors are not counted."""
    return 0 if x.is_inference() else x._version


def without_wrappers(name: str) -> str:
    """A module's or a weight's name, less the private children in which `compile` and `checkpoint_wrapper` keep it."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))
