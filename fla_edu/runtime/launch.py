"""Run a kernel: compiled on a GPU, and interpreted on the CPU.

Private API: a replayed launch calls the binary's launcher itself, on the Triton releases of `TESTED`. Other releases,
and `FLA_EDU_REPLAY=0`, take Triton's own way, which makes an eager decode step and a short training call about an
eighth slower on an H100. It can go when that way skips the hooks that nobody has set.
"""

import functools
from typing import Any

import torch
import triton.language as tl
from triton import knobs
from triton.runtime import driver

from fla_edu.runtime import ptxas, rehearsal, replay
from fla_edu.runtime.backend import triton_release

TESTED = (3, 6) <= triton_release() <= (3, 9)

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)  # marks a record's member as compile-time


def launch(kernel: Any, programs: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Run `programs` programs, all on grid axis 0: the other axes end at 65,535. `args` has all of the kernel's."""
    grid, options = (programs,), {"enable_fp_fusion": True, **options}  # Triton's default is due to change
    if rehearsal.active.get():  # which already holds the guard that `find_or_compile` would add
        kernel.run(*args, grid=grid, warmup=True, **options)
    elif (recording := replay.current.get()) is None:
        run(kernel, grid, device, args, options)
    else:
        binary = recording.run(run, kernel, grid, device, args, options)
        if programs:
            bare = device.type != "cpu"
            recording.add(lambda *args: run(kernel, grid, device, args, options, binary), args, None, bare)


def run(
    kernel: Any, grid: Any, device: torch.device, args: tuple[Any, ...], options: dict[str, Any], binary: Any = None
) -> Any:
    """Returns the binary; passing it back skips Triton's search for it."""
    if device.type == "cpu":
        from fla_edu.runtime.interpreter import interpreting  # a GPU user never loads it

        with interpreting():
            return kernel[grid](*args, **options)
    if device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(kernel, grid, device, args, options, binary)
    if binary is None:
        return find_or_compile(kernel, grid, args, options, and_run=True)
    stream = driver.active.get_current_stream(device.index)
    if TESTED and not watched():
        binary.run(grid[0], 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *args)
    else:
        binary[grid[0], 1, 1](*args, stream=stream)
    return binary


def watched() -> bool:
    """Whether a profiler has hooks on Triton's launches. Each knob holds a chain of them, or a function, or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def find_or_compile(kernel: Any, grid: Any, args: tuple[Any, ...], options: dict[str, Any], and_run: bool) -> Any:
    with ptxas.guarded(for_speed=True):
        return kernel.run(*args, grid=grid, warmup=not and_run, **options)
