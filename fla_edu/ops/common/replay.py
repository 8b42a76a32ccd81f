"""Repeat a host function's launches without running the function again.

Choosing tiles, describing tensors and letting Triton look up a binary take longer than a short kernel runs. All of it
depends only on the *signature* of a call: shapes, strides, dtypes, alignment and options. So the second call with a
signature is recorded as a list of steps, each an allocation or a launch, and later calls run that list on their own
tensors. Unlike a CUDA graph, a recording holds no memory and fixes no address.

A `replayed` function must make and change tensors only through `step` functions and `launch.launch`. If any other
tensor reaches a step or the result, the recording is dropped and the function keeps running in full.
"""

import contextvars
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fla_edu.ops.common import hardware, segments
from fla_edu.ops.common.backend import kernels

Function = TypeVar("Function", bound=Callable[..., Any])

MOST = 512  # signatures that one function remembers


class Recording:
    """Writes the steps down as the source of a function, in which tensors are `t0, t1, ...` and all else is a constant:

        def play(t0, t1):
            t2 = c0(t1, c1)                                           # an allocation
            c2(((a0 := t0.data_ptr()), c3), (a2 := t2.data_ptr()))    # a launch
            c4(a2, c5)                                                # and another
            return (t2, c6)
    """

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.names = WeakIdKeyDictionary()  # of the tensors that are still alive
        self.unused = map("t{}".format, itertools.count())
        self.names.update((x, next(self.unused)) for x in arguments if isinstance(x, Tensor))
        self.lines = [f"def play({', '.join(self.names.values())}):"]
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self.last_use: dict[str, int] = {}
        self.addresses: set[str] = set()
        self.complete = True

    def expression(self, value: Any, bare: bool = False) -> str:
        """A compiled kernel takes `bare` arguments, and is quicker with them: addresses, and tuples without names."""
        if isinstance(value, Tensor):
            self.complete &= value in self.names
            name = self.names.get(value, "t0")
            self.last_use[name] = len(self.lines)
            return self.address(name) if bare else name
        if isinstance(value, tuple):
            members = f"({''.join(self.expression(member, bare) + ', ' for member in value)})"
            named = hasattr(value, "_fields") and not bare
            return f"new({self.expression(type(value))}, {members})" if named else members
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def address(self, tensor: str) -> str:
        name = f"a{tensor[1:]}"
        if name in self.addresses:
            return name
        self.addresses.add(name)
        return f"({name} := {tensor}.data_ptr())"

    def add(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], result: Tensor | None, bare: bool = False
    ) -> None:
        line = self.expression(function) + self.expression(arguments, bare)
        if result is not None:
            self.names[result] = next(self.unused)
            line = f"{self.names[result]} = {line}"
        self.lines.append(line)

    def finish(self, result: Any) -> Callable[..., Any] | None:
        """The function that repeats all this on other argument tensors, or None if that cannot be done."""
        ending = f"return {self.expression(result)}"
        for name, last in self.last_use.items():
            if last < len(self.lines):
                self.lines[last] += f"; del {name}"  # frees a temporary
        exec("\n    ".join([*self.lines, ending]), self.constants)
        return self.constants["play"] if self.complete else None


current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)


def step(function: Function) -> Function:
    """Mark a PyTorch computation, with positional arguments and one tensor for a result, as a step of a recording."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        if recording := current.get():
            recording.add(function, arguments, result)
        return result

    return cast(Function, call)


def record(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, Callable[..., Any] | None]:
    """Call `function`. Returns its result, and what `Recording.finish` does."""
    arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)  # q may be k only this time
    recording = Recording(arguments)
    token = current.set(recording)
    try:
        result = function(*arguments)
    finally:
        current.reset(token)
    return result, recording.finish(result)


def _kind(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Calls of one kind are likely to share their kernels."""
    return tuple((x.dtype, x.shape[2:]) if isinstance(x, Tensor) else x is None for x in arguments)


def replayed(function: Function) -> Function:
    """Replay `function`. It takes a tensor, then tensors on the same device or hashable values, by position."""
    plans: dict[tuple[Any, ...], Callable[..., Any] | None] = {}
    seen: set[tuple[Any, ...]] = set()
    rehearsed: set[tuple[Any, ...]] = set()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if current.get():  # the steps belong to a caller's recording
            return function(*arguments)
        device = arguments[0].device
        signature = [device, segments.SHORTEST, hardware.describe(device)]
        tensors = []
        for x in arguments:
            if isinstance(x, Tensor):
                tensors.append(x)
                x = x.shape, x.stride(), x.dtype, x.data_ptr() & 15
            signature.append(x)
        key = tuple(signature)
        if play := plans.get(key):
            return play(*tensors)
        if len(seen) >= MOST:
            seen.clear()
            plans.clear()
            rehearsed.clear()
        if device.type == "cuda" and (kind := _kind(arguments)) not in rehearsed:
            rehearsed.add(kind)
            with torch.cuda.device(device):
                kernels("common.rehearsal").rehearse(function, arguments)
        if key not in seen or key in plans:  # a shape that never comes again is not worth recording
            seen.add(key)
            return function(*arguments)
        result, plans[key] = record(function, arguments)
        return result

    return cast(Function, call)


@step
def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


@step
def cast_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@step
def contiguous(x: Tensor) -> Tensor:
    return x.contiguous()
