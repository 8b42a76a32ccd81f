"""Switch Triton's interpreter on for a block, and correct it where it differs from a GPU.

Remove a piece when the oldest supported Triton no longer needs it:

- `interpreting`, `_run` and `_language`: when it can interpret one launch, and leaves `triton.language` as it was;
- `_interpreted` and `_current`: when its rewriting neither adds names to a kernel's module nor keeps stale ones;
- `_Assignment` and the stand-in for `__index__`: with Triton 3.6;
- `_widen`, `_dot`, `_cast` and `_binary`: when it computes in bfloat16, rounds to nearest, and compares into `int1`;
- `_unwrapped`: with Triton 3.8, the last to take the result of `CONSTANT * tile` for a constant;
- `_truth`: when it refuses a tile as a condition, as the compiler does;
- `_empty_instruction`: when it accepts empty inline assembly.
"""

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.compiler.code_generator  # noqa: F401  (or a kernel imports it late, and it keeps our stand-ins)
import triton.language as tl
from triton.runtime import interpreter as private
from triton.runtime.jit import JITFunction

from fla_edu.runtime import readers
from fla_edu.runtime.interpreter import fast
from fla_edu.runtime.interpreter.fast import Members

# Given a kernel and its arguments by name, a hook returns a context for the launch to run in.
Hook = Callable[[Any, dict[str, Any]], contextlib.AbstractContextManager[Any]]


class Launch(NamedTuple):
    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    options: dict[str, Any]  # the arguments by name, and such as `num_warps`

    def again(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)


_lock = threading.RLock()  # the patches are process-wide, so threads take turns
_builder = private.InterpreterBuilder
_hooks: list[Hook] = []
_logs: list[list[Launch]] = []

TRITONS_RUN = JITFunction.run  # before anything stands in for it


@contextlib.contextmanager
def replaced(members: Members) -> Iterator[None]:
    """Set attributes for the length of a block."""
    with contextlib.ExitStack() as undo:
        for (place, name), member in members.items():
            if name in vars(place):
                undo.callback(setattr, place, name, vars(place)[name])
            else:  # inherited
                undo.callback(delattr, place, name)
            setattr(place, name, member)
        yield


@contextlib.contextmanager
def hooked(hook: Hook) -> Iterator[None]:
    """Inside the block, interpreted launches run in `hook`, in place of any earlier one."""
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.remove(hook)


@contextlib.contextmanager
def logged() -> Iterator[list[Launch]]:
    """Yields a list, to which each launch that is interpreted inside the block is added."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


@functools.lru_cache(maxsize=512)
def _interpreted(fn: Callable[..., Any]) -> Any:
    """The interpreter's rewriting of `fn`, and the names that it added to the module, which are taken out again."""
    names = set(fn.__globals__)
    rewritten = private.FunctionRewriter(fn).rewrite_ast()
    added = {name: fn.__globals__.pop(name) for name in set(fn.__globals__) - names}
    return rewritten, added


class _Assignment:
    """The rewriting sends every assigned value through this."""

    @staticmethod
    def to_tensor(value: Any, check_type: bool) -> Any:
        if isinstance(value, tl.constexpr) and isinstance(value.value, tuple):  # Triton 3.6's `(tile,) * N`
            return value.value
        return private.interpreter_semantic.to_tensor(value, check_type)


def _current(fn: Callable[..., Any]) -> Any:
    """`fn` rewritten, seeing its module's globals as they are now (a notebook may have redefined a helper)."""
    rewritten, added = _interpreted(fn)
    names = added | fn.__globals__ | {"interpreter_semantic": _Assignment}
    copy = type(rewritten)(rewritten.__code__, names, fn.__name__, rewritten.__defaults__)
    copy.__annotations__ = rewritten.__annotations__
    return copy


def _widen(tile: Any) -> Any:
    """The interpreter holds bfloat16 as uint16, and would compute with those integers."""
    if tile.dtype.scalar != tl.bfloat16:
        return tile
    return private.TensorHandle((tile.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _dot(self: Any, a: Any, b: Any, *rest: Any, original: Any = _builder.create_dot) -> Any:
    return original(self, _widen(a), _widen(b), *rest)


def _cast(self: Any, tile: Any, to: Any, original: Any = _builder.cast_impl) -> Any:
    """Round to the nearest bfloat16, as a GPU does. The interpreter would truncate."""
    if to.scalar != tl.bfloat16:
        return original(self, _widen(tile), to)
    rounded = torch.tensor(np.array(_widen(tile).data)).bfloat16()
    return private.TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _binary(self: Any, a: Any, b: Any, operation: Any, original: Any = _builder.binary_op) -> Any:
    """The interpreter gives a comparison its operands' dtype, which breaks a mask built from a scalar one."""
    result = original(self, _widen(a), _widen(b), operation)
    if result.data.dtype == np.bool_:
        return private.TensorHandle(result.data, tl.int1)
    return _cast(self, result, tl.bfloat16) if a.dtype.scalar == tl.bfloat16 else result


def _unwrapped(constant: Any, other: Any, original: Any) -> Any:
    result = original(constant, other)
    return result.value if isinstance(other, tl.tensor) else result


def _truth(tile: Any) -> bool:
    """Triton's own code asks whether a tile is given at all. In the reader's, the interpreter would take any tile for
    true, and so the wrong branch."""
    if tile.handle.data.size == 1:
        return bool(tile.handle.data)
    caller = sys._getframe(1)
    if readers.is_readers(caller.f_globals.get("__name__"), caller.f_code.co_filename):
        raise ValueError("Boolean value of Tensor with more than one value is ambiguous")
    return True


def _empty_instruction(asm: str, *args: Any, **kwargs: Any) -> None:
    if asm:
        raise NotImplementedError("Triton's interpreter cannot run inline assembly")


@functools.cache
def _language(quick: bool, original: Any = private._patch_lang) -> Members:
    """What stands in for each member of `triton.language`. Triton would work this out again at every launch."""
    # Patch `tl.core` too, which Triton's own helpers such as `tl.sum` are written in.
    scope = original(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    members = {(place, name): vars(place)[name] for place, name, _ in scope._changes}
    scope.restore()
    members[tl, "inline_asm_elementwise"] = _empty_instruction
    members[tl.tensor, "__bool__"] = _truth
    # Triton 3.6 calls int() on a one-element array here, which NumPy 2.4 refuses.
    members[tl.tensor, "__index__"] = lambda self: int(self.handle.data.item())
    for name in "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge".split():
        method = f"__{name}__"
        members[tl.constexpr, method] = functools.partialmethod(_unwrapped, original=vars(tl.constexpr)[method])
    for name, member in vars(tl.tensor).items():
        if isinstance(member, JITFunction):  # x.sum() and the like
            members[tl.tensor, name] = functools.partialmethod(lambda x, f, *a, **k: f(x, *a, **k), member)
    return members | fast.shortcuts(members) if quick else members


def _patch_language(fn: Any) -> Any:
    scope = private._LangPatchScope()
    for (place, name), member in _language(fast.enabled()).items():
        scope.set_attr(place, name, member)
    return scope


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    """Stands in for `kernel[grid](...)`."""
    helpers: dict[Any, Any] = {}
    for log in _logs:
        log.append(Launch(kernel, grid, args, kwargs))

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        if helper.fn not in helpers:
            helpers[helper.fn] = _current(helper.fn)
        return helpers[helper.fn](*args, **kwargs)

    def enter_hook(*args: Any, **kwargs: Any) -> None:
        """Called with the tensors that the kernel will see: copies, if they were on a GPU."""
        if _hooks:
            contexts.enter_context(_hooks[-1](kernel, dict(zip(kernel.arg_names, args, strict=False)) | kwargs))

    corrections = {
        (JITFunction, "__call__"): call,
        (private.InterpretedFunction, "__call__"): call,
        (private, "_patch_lang"): _patch_language,
        (_builder, "create_dot"): _dot,
        (_builder, "get_bf16"): lambda self, value: _cast(self, self.get_fp32(value), tl.bfloat16),  # new after 3.6
        (_builder, "cast_impl"): _cast,
        (_builder, "binary_op"): _binary,
    }
    with (
        replaced(corrections | fast.CACHES if fast.enabled() else corrections),
        np.errstate(all="ignore"),  # masked lanes may overflow, silently on a GPU
        contextlib.ExitStack() as contexts,
    ):
        if isinstance(kernel, JITFunction) and kernel.is_gluon():
            from fla_edu.runtime.interpreter.gluon import modelled  # which needs this module

            contexts.enter_context(modelled(kernel.fn.__name__, kwargs.get("num_warps", 4)))
        members = set(vars(tl.tensor))
        try:
            private.GridExecutor(_current(kernel.fn), kernel.arg_names, grid, [enter_hook])(*args, **kwargs)
        finally:
            for name in set(vars(tl.tensor)) - members:  # Triton puts an inherited member back as the class's own
                delattr(tl.tensor, name)


ALREADY_INTERPRETED = {(private.InterpretedFunction, "run"): _run}  # what kernels are under TRITON_INTERPRET=1


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Inside the block, launching any `@triton.jit` kernel interprets it with NumPy."""
    with _lock, replaced({(JITFunction, "run"): _run} | ALREADY_INTERPRETED):
        yield
