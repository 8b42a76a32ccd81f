"""Repeat a host function's launches without running the function again.

Choosing tiles, describing tensors and letting Triton look up a binary take longer than a short kernel runs. All of it
depends only on the *signature* of a call: shapes, strides, dtypes, alignment and options. So the second call with a
signature is recorded as a list of allocations and launches, and later calls run that list on their own tensors. Unlike
a CUDA graph, a recording holds no memory and fixes no address.

A `replayed` function should make, change and read tensors only through `recorded` functions and `launch.launch`. If it
does so in any other way, the recording is dropped and the function keeps running in full.

To debug host code, set `FLA_EDU_REPLAY=0` before importing the package. Every call then runs it, and nothing else.
"""

import contextvars
import functools
import itertools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fla_edu.runtime import hardware, transforms

Function = TypeVar("Function", bound=Callable[..., Any])
Signature = tuple[Any, ...]

ENABLED = os.environ.get("FLA_EDU_REPLAY") != "0"
MOST = 512  # signatures that one function remembers
# These neither change a tensor nor read its values. If one makes a new tensor, the recording notices its use.
HARMLESS = {"__get__", "__len__", "data_ptr", "device", "dim", "is_contiguous", "numel", "size", "stride"}
HARMLESS |= {"contiguous", "sym_max", "sym_min", "to"}
SCALARS = {bool, int, float, str}
NO_TENSORS = SCALARS | {type(None), frozenset}


def _holds_a_tensor(value: Any) -> bool:
    return any(map(_holds_a_tensor, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def _without_names(value: Any) -> Any:
    return tuple(map(_without_names, value)) if isinstance(value, tuple) else value


def _allocate(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


class Recording(TorchFunctionMode):
    """Writes a call down as the source of a function, in which tensors are `t0, t1, ...` and all else is a constant:

        def play(t0, t1):
            t2 = t1.new_empty(8, 64, dtype=c1)                        # an allocation
            c2(((a0 := t0.data_ptr()), c3), (a2 := t2.data_ptr()))    # a launch
            c4(a2, c5)                                                # and another
            return (t2, c6)
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.names = WeakIdKeyDictionary()  # of the tensors that are still alive
        self.unused = map("t{}".format, itertools.count())
        self.names.update((x, next(self.unused)) for x in tensors)
        self.lines = [f"def play({', '.join(self.names.values())}):"]
        self.constants: dict[str, Any] = {"new": tuple.__new__}
        self.last_use: dict[str, int] = {}
        self.addresses: set[str] = set()
        self.complete = True
        self.inside = False  # of something that is written down whole

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.complete &= self.inside or getattr(function, "__name__", "") in HARMLESS
        return function(*arguments, **keywords or {})

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that the caller is about to `add`."""
        self.inside = True
        try:
            return function(*arguments)
        finally:
            self.inside = False

    def expression(self, value: Any, bare: bool = False) -> str:
        """A compiled kernel takes `bare` arguments, and is quicker with them: addresses, and tuples without names."""
        if isinstance(value, Tensor):
            self.complete &= value in self.names
            name = self.names.get(value, "t0")
            self.last_use[name] = len(self.lines)
            return self.address(name) if bare else name
        if isinstance(value, tuple) and _holds_a_tensor(value):
            members, named = self.members(value, bare), hasattr(value, "_fields") and not bare
            return f"new({self.expression(type(value))}, {members})" if named else members
        name = f"c{len(self.constants)}"
        self.constants[name] = _without_names(value) if bare else value
        return name

    def members(self, values: tuple[Any, ...], bare: bool) -> str:
        return f"({''.join(self.expression(value, bare) + ', ' for value in values)})"

    def address(self, tensor: str) -> str:
        name = f"a{tensor[1:]}"
        if name in self.addresses:
            return name
        self.addresses.add(name)
        return f"({name} := {tensor}.data_ptr())"

    def add(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], result: Tensor | None, bare: bool = False
    ) -> None:
        if function is _allocate:  # most lines are these, and with their sizes spelt out they take a third less
            like, shape, dtype = arguments
            sizes = ", ".join(str(int(size)) for size in shape) or "()"
            line = f"{self.expression(like)}.new_empty({sizes}, dtype={self.expression(dtype)})"
        else:
            line = self.expression(function) + self.members(arguments, bare)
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


def recorded(function: Function) -> Function:
    """Mark a PyTorch computation, with positional arguments and a tensor or None for a result, as one to repeat."""

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        recording = current.get()
        if recording is None or recording.inside:
            return function(*arguments)
        result = recording.run(function, *arguments)
        recording.add(function, arguments, result)
        return result

    return cast(Function, call)


def _apart(value: Any, tensors: list[Tensor]) -> Any:
    """`value` with an object of its own for each tensor, which joins `tensors`: `q` may be `k` only this time."""
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return tensors[-1]
    return tuple.__new__(type(value), [_apart(x, tensors) for x in value]) if isinstance(value, tuple) else value


class Recordings(dict[Signature, Callable[..., Any] | None]):
    """Those of one function, by signature. None stands for one that was dropped."""

    def __init__(self) -> None:
        self.seen: set[Signature] = set()

    def run_in_full(self, signature: Signature, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Call `function`, and record the second call: a shape that never comes again is not worth it."""
        if len(self.seen) >= MOST:
            self.seen.clear()
            self.clear()
        if signature not in self.seen or signature in self:
            result = function(*arguments)
            self.seen.add(signature)
            return result
        tensors: list[Tensor] = []
        arguments = _apart(arguments, tensors)
        recording = Recording(tensors)
        token = current.set(recording)
        try:
            with recording:
                result = function(*arguments)
        finally:
            current.reset(token)
        self[signature] = recording.finish(result)
        return result


def replayed(function: Function) -> Function:
    """Replay a host function, and on a GPU rehearse its first call.

    Its arguments come by position. They are tensors on one device and hashable values, or flat records of those.
    """
    recordings, rehearsed = Recordings(), set()

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if current.get() is not None:  # it is part of a caller's recording
            return function(*arguments)
        parts: list[Any] = []
        tensors = []
        for argument in arguments:
            members = argument if isinstance(argument, tuple) else (argument,)
            if NO_TENSORS.issuperset(map(type, members)):
                parts += members
                continue
            for x in members:
                if type(x) is Tensor or (x is not None and isinstance(x, Tensor)):  # the last test is slow
                    tensors.append(x)
                    x = x.shape, x.stride(), x.dtype, x.data_ptr() & 15
                parts.append(x)
        device = tensors[0].device
        if play := recordings.get(signature := (device, hardware.describe(device), *parts)):
            return play(*tensors)
        kind = *[(x.dtype, x.shape[2:]) for x in tensors], *[x is None for x in parts]
        if device.type == "cuda" and kind not in rehearsed:  # calls of one kind are likely to share their kernels
            from fla_edu.runtime.rehearsal import rehearse

            rehearsed.add(kind)
            with torch.cuda.device(device):
                rehearse(function, arguments)
        return recordings.run_in_full(signature, function, arguments)

    return cast(Function, call) if ENABLED else function


def _describe(values: tuple[Any, ...], parts: list[Any]) -> list[Tensor] | None:
    """Add unchecked `values` to a signature, and return the tensors among them; or None, if there is no shortcut."""
    tensors, gradients = [], torch.is_grad_enabled()
    for x in values:
        if type(x) is Tensor or type(x) is Parameter:
            if gradients and x.requires_grad:
                return None
            tensors.append(x)
            parts += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15
        elif x is None or type(x) in SCALARS:
            parts += type(x), x  # True equals 1, but is no scale
        else:
            return None
    kind = "cuda" if tensors and tensors[0].is_cuda else "cpu"
    parts.append(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
    return tensors


def shortcut(function: Function, when: Callable[..., bool]) -> Function:
    """Replay a public function, its checks included, for the calls that need no gradient and of which `when` holds.

    A decode kernel runs for a few microseconds, and checking its arguments takes several times that. But the checks
    too depend only on the signature, or else are `recorded`.
    """
    recordings = Recordings()

    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or transforms.active() or current.get() is not None:
            return function(*arguments, **keywords)
        values, parts = (*arguments, *keywords.values()), [*keywords]
        tensors, signature = _describe(values, parts), tuple(parts)
        if tensors is None:
            return function(*arguments, **keywords)
        if play := recordings.get(signature):
            return play(*tensors)
        if signature in recordings.seen and signature not in recordings and not when(*arguments, **keywords):
            recordings[signature] = None

        def by_position(*values: Any) -> Any:
            return function(*values[: len(arguments)], **dict(zip(keywords, values[len(arguments) :], strict=True)))

        return recordings.run_in_full(signature, by_position, values)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # torch.compile limits the graphs of each code
    return cast(Function, functools.wraps(function)(call)) if ENABLED else function


empty = recorded(_allocate)


@recorded
def cast_to(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@recorded
def _copied_in_order(x: Tensor) -> Tensor:
    return x.contiguous()


def contiguous(x: Any) -> Any:
    """A tensor with its entries in order, copied only if they are not. None stays None."""
    return x if x is None or x.is_contiguous() else _copied_in_order(x)
