"""Compile a host function's kernels side by side, before its first call.

Triton compiles a kernel at its first launch, and the next launch waits for that. A rehearsal runs the function with
launches that only start a compilation, each in a thread, and throws the result away. So the function must change its
arguments only by launches, and never read a tensor's values. `FLA_EDU_REPLAY=0` switches it off.
"""

import contextvars
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton

from fla_edu.runtime import ptxas

MOST_THREADS = 8  # no host function has more kernels that are slow to compile

active = contextvars.ContextVar("rehearsal", default=False)


def rehearse(function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """A kernel that does not compile is left for the real call to report."""

    def run() -> None:
        active.set(True)
        with (
            ptxas.guarded(for_speed=True),  # until the last thread has ended
            warnings.catch_warnings(),  # Triton's threads save and restore the filters, and can do so out of order
            ThreadPoolExecutor(MOST_THREADS) as threads,
            triton.AsyncCompileMode(threads, ignore_errors=True),
        ):
            function(*arguments)

    contextvars.Context().run(run)  # an interrupted `AsyncCompileMode` can stay on, but only in this context
