"""Check every address of the reader's own kernels, so that a stray one raises and does not end the process.

An interpreted kernel is watched access by access. On a GPU, a `probe` of the kernel runs before a launch that is new,
and `gpu` decides which are. Gluon's kernels have no probe.
Tested with Triton 3.6 to 3.9; nothing here is active outside `guarding`.

This wraps `JITFunction.run`, reads Triton's IR as text, and runs one of its passes. Remove it when Triton has a mode
that checks addresses against a kernel's arguments, and survives a stray one.
"""

import contextlib
import functools
import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from fla_edu.runtime import ptxas
from fla_edu.runtime.guard import gpu
from fla_edu.runtime.interpreter import Access, patches, watch
from fla_edu.runtime.readers import is_readers, owns


class StrayAccess(IndexError):
    """A kernel was about to touch memory outside the tensors that it was given."""


def _error(text: str, places: list[tuple[str, int]]) -> StrayAccess:
    """`places` are files and line numbers, from the kernel down to the helper that holds the access."""
    lines = [(number, linecache.getline(file, number).strip()) for file, number in places]
    return StrayAccess("\n".join([text, *(f"line {number}: {line}" for number, line in lines if line)]))


@contextlib.contextmanager
def _interpreted(describe: Callable[[Access], str], kernel: Any, arguments: dict[str, Any]) -> Iterator[None]:
    def report(access: Access) -> None:
        if not access.in_bounds:
            places: list[tuple[str, int]] = []
            for frame, number in traceback.walk_stack(inspect.currentframe()):
                module, file = frame.f_globals.get("__name__"), frame.f_code.co_filename
                if is_readers(module, file):
                    places.insert(0, (file, number))
                if (file, frame.f_code.co_name) == (kernel.fn.__code__.co_filename, kernel.fn.__name__):
                    break
            raise _error(describe(access), places)

    try:
        with watch.spying(kernel, arguments, report, poison=False):
            yield
    except InterpreterError as error:
        if isinstance(error.__cause__, StrayAccess):  # without the interpreter's frames, and its wrapping
            raise error.__cause__.with_traceback(None) from None
        raise


@contextlib.contextmanager
def guarding(describe: Callable[[Access], str]) -> Iterator[None]:
    """Inside the block, a stray access of the reader's raises `StrayAccess`, in the words of `describe`.

    The reader's kernels are also kept clear of the fault in ptxas, as the package's are.
    """
    launch, checks = JITFunction.run, gpu.Checks()

    def hook(kernel: Any, arguments: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        return _interpreted(describe, kernel, arguments) if owns(kernel) else contextlib.nullcontext()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        go = functools.partial(launch, kernel, *args, grid=grid, **kwargs)
        if not owns(kernel):
            return go(warmup=warmup)
        with ptxas.guarded():
            probed = not warmup and not kernel.is_gluon()
            if probed and (stray := checks.find(kernel, grid, args, kwargs, functools.partial(go, warmup=True))):
                raise _error(describe(stray.access), [place for place in stray.places if is_readers("", place[0])])
            return go(warmup=warmup)

    with patches.hooked(hook), patches.replaced({(JITFunction, "run"): run} | patches.ALREADY_INTERPRETED):
        yield
