"""`fla-edu check`: every operator against its definition, on this machine."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fla_edu import workers
from fla_edu.contract import compare, fused, inputs, pooled, prefill
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE, Usage
from fla_edu.runtime import hardware
from fla_edu.runtime.backend import without_tf32

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
Sizes = tuple[int, int] | None  # K and V, or None for each operator's usual ones
LIMITS = {name: op.limits for name, op in OPERATORS.items()} | dict.fromkeys(fused.CHECKS, fused.LIMITS)  # of each row


class Outcome(NamedTuple):
    operator: str
    dtype: str
    errors: dict[str, float]
    failure: str = ""  # an exception

    @property
    def passed(self) -> bool:
        return not self.failure and max(self.errors.values()) <= TOLERANCE[DTYPES[self.dtype]]

    def worst(self, gradients: bool) -> str:
        errors = {name: error for name, error in self.errors.items() if name.startswith("d") == gradients}
        name = max(errors, key=errors.__getitem__, default=None)
        return "" if name is None else f"{errors[name]:.1e} {name.split()[0]}"


def usual_sizes(op: Usage, device: torch.device) -> tuple[int, int]:
    """K and V: those of a model on a GPU, and small ones for the interpreter."""
    if device.type == "cuda":
        return (16, 64) if op.taylor else (64, 64) if op.reflects else (128, 128)
    return (8, 16) if op.taylor else (24, 16)


def usual_dtypes(device: torch.device, backend: str) -> list[str]:
    """Where kernels are compiled, each dtype takes over a minute of 16 cores."""
    return ["bfloat16"] if device.type == "cuda" and backend != "torch" else list(DTYPES)


def _errors(op: Usage, dtype: torch.dtype, device: torch.device, backend: Any, sizes: Sizes) -> dict[str, float]:
    """On an input that is cut into segments and ends in a ragged chunk. A decode operator gets a few tokens."""
    short = device.type == "cpu"  # the interpreter is slow
    T = 5 if op.decodes else 140 if short else 1100
    shape = inputs.Shape(1 if short else 2, T, 2 if short else 4, *sizes or usual_sizes(op, device))
    x = inputs.draw(op, shape, dtype, device)
    with hardware.posing_as(hardware.H100._replace(shortest_segment=64)) if short else contextlib.nullcontext():
        errors = compare.errors(op, x, backend)
    if op.decodes:
        errors |= pooled.errors(op, shape, dtype, device, backend)
    if op.reflects:
        want = compare.expected(op, {name: t.double() for name, t in x.items()})["o"]
        errors["steps"] = compare.error(prefill.then_steps(x, 3, backend)[:, -3:], want[:, -3:])
        sharp = compare.errors(op, inputs.with_sharp_scores(x), backend)
        errors |= {f"{name} (sharp)": error for name, error in sharp.items()}
    return errors


def sizes_of(name: str, device: torch.device, sizes: Sizes) -> tuple[int, int]:
    return sizes or (fused.usual_sizes(device) if name in fused.CHECKS else usual_sizes(OPERATORS[name], device))


def _row(name: str, dtype: torch.dtype, device: torch.device, backend: str, sizes: Sizes) -> dict[str, float]:
    if name in fused.CHECKS:
        return fused.CHECKS[name](dtype, device, backend, *sizes_of(name, device, sizes))
    return _errors(OPERATORS[name], dtype, device, backend, sizes)


class Job(NamedTuple):
    name: str
    dtype: str


def _job(job: Job, device: torch.device, backend: str, sizes: Sizes) -> dict[str, float]:
    """TF32 is off meanwhile, whatever the process had chosen."""
    with without_tf32():
        return _row(job.name, DTYPES[job.dtype], device, backend, sizes)


def processes(jobs: int, device: torch.device, backend: str) -> int:
    """On a GPU nearly all the time goes to compiling, which a core does. A process takes seconds to start."""
    if device.type != "cuda" or backend == "torch":
        return 1
    memory = min(torch.cuda.mem_get_info(device)[0], os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return max(1, min(len(os.sched_getaffinity(0)), memory // workers.PROCESS_BYTES, jobs // 3))


def _rank(job: Job) -> int:
    """Kernels that solve or take levels compile for most of a minute, and those that decode for seconds."""
    op = OPERATORS.get(job.name)
    if op and op.decodes:
        return 2
    return 0 if op and (op.erases or op.per_channel or op.reflects) else 1


def spread(jobs: Sequence[Job]) -> list[Job]:
    """The longest first. Rows of one variant share kernels, which two processes would both compile: they take turns."""
    groups: dict[object, list[Job]] = {}
    for job in jobs:
        kernels = OPERATORS[job.name].variant.chunk if job.name in OPERATORS else job.name
        groups.setdefault((kernels, job.dtype, _rank(job)), []).append(job)
    return sorted((job for turn in itertools.zip_longest(*groups.values()) for job in turn if job), key=_rank)


def run(
    names: Sequence[str], dtypes: Sequence[str], device: torch.device, backend: str, sizes: Sizes
) -> Iterator[Outcome]:
    """Each row as it finishes. A kernel that does not compile is a finding too."""
    jobs = [Job(name, dtype) for dtype in dtypes for name in names]
    check = functools.partial(_job, device=device, backend=backend, sizes=sizes)
    count = processes(len(jobs), device, backend)
    with contextlib.closing(workers.outcomes(check, jobs if count == 1 else spread(jobs), count)) as outcomes:
        for job, result in outcomes:
            failed = isinstance(result, workers.Failure)
            yield Outcome(job.name, job.dtype, {} if failed else result, result.reason if failed else "")
