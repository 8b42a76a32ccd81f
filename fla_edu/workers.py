"""Processes that share a list of jobs. One that dies takes only its own job with it.

The standard pools cannot do that: `multiprocessing.Pool` waits for ever, and `ProcessPoolExecutor` fails every job.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

PROCESS_BYTES = 4 * 2**30  # memory to allow for each process that compiles and runs kernels


class Failure(NamedTuple):
    reason: str


def briefly(error: Exception) -> str:
    """Both ends of a long message, as a compiler's ends with the cause."""
    text = f"{type(error).__name__}: {error}"
    return text if len(text) <= 300 else f"{text[:120]} ... {text[-175:]}"


def attempt(function: Callable[[Any], Any], job: Any) -> Any:
    """The job's result, or a `Failure`."""
    try:
        return function(job)
    except Exception as error:
        return Failure(briefly(error))


def _end_with_the_parent() -> None:
    """One that is killed outright cannot end its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    torch.set_num_threads(1)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(attempt(function, pipe.recv()))


class Worker:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(function, far_end), daemon=True)
        with far_end:  # once only the worker holds it, its death closes the pipe
            self.process.start()

    def give(self, job: Any) -> None:
        self.job = job
        with contextlib.suppress(ConnectionError):  # it is dead, as `result` will say
            self.pipe.send(job)

    def result(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(5)  # the pipe closes a moment before there is a status
        status = self.process.exitcode
        if status is not None and status < 0:
            return Failure(f"its process was ended by signal {-status} ({signal.strsignal(-status)})")
        return Failure(f"its process ended with status {status}")

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def outcomes(function: Callable[[Any], Any], jobs: Sequence[Any], count: int) -> Generator[tuple[Any, Any], None, None]:
    """Each job with its result or `Failure`, as it finishes in one of `count` processes. Closing this ends them.

    A single process is this one.
    """
    if count == 1:
        yield from ((job, attempt(function, job)) for job in jobs)
        return
    waiting = deque(jobs)
    workers: list[Worker] = []
    try:
        while waiting or workers:
            while waiting and len(workers) < count:
                workers.append(Worker(function))
                workers[-1].give(waiting.popleft())
            ready = wait([worker.pipe for worker in workers])
            for worker in [worker for worker in workers if worker.pipe in ready]:
                result = worker.result()
                yield worker.job, result
                if waiting and not isinstance(result, Failure):  # after a CUDA fault, it would fail every later job
                    worker.give(waiting.popleft())
                else:
                    worker.end()
                    workers.remove(worker)
    finally:
        for worker in workers:
            worker.end()
