"""Keep clear of a fault in the assembler that older Triton releases ship.

On Hopper a product reads shared memory through a 64-bit descriptor: a 14-bit address, widened, plus a constant.
When one address meets two constants, as it does when tiles of two widths take turns in a buffer, ptxas 12.8 may add to
an upper half that it never cleared. The product then reads the wrong rows, silently. Whether it does depends on the
head sizes and strides, so no table of tested settings can rule it out.

The same descriptor, built from two 32-bit halves, is assembled correctly.

That has no off switch, as it keeps results right. Triton 3.9 emits no such sums. The guard also applies
`descriptors.py`, which is only for speed, and which `FLA_EDU_DESCRIPTORS=0` turns off.

It uses Triton's hook for compiler stages, tested with 3.6 to 3.9, and can go when the oldest supported Triton is
later than that. `docs/kernels.md` offers `guarded` to users, so that name would stay.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from triton import JITFunction, knobs
from triton.runtime import driver

from fla_edu.runtime import descriptors, readers
from fla_edu.runtime.backend import triton_release

NAME = "fla_edu-descriptors-3"  # for Triton's cache keys
WIDENED = re.compile(r"cvt\.u64\.u32\s+(%rd\d+),")
SUM = re.compile(r"add\.s64\s+(%rd\d+), (%rd\d+), (-?\d{10,19});")  # the constant reaches into the upper half

_lock = threading.RLock()


def split_descriptors(ptx: str) -> str:
    """Rewrite each sum that makes a descriptor. Nothing carries from its lower half, which stays far below 2^32."""
    widened = set(WIDENED.findall(ptx))
    used = set(re.findall(r"%rd\d+", " ".join(re.findall(r"wgmma\.mma_async.*", ptx))))

    def halves(found: re.Match[str]) -> str:
        descriptor, address, constant = found[1], found[2], int(found[3]) % 2**64
        if descriptor not in used or address not in widened:
            return found[0]
        return (
            f"{{ .reg .b32 lower; cvt.u32.u64 lower, {address}; add.u32 lower, lower, {constant % 2**32}; "
            f"mov.b64 {descriptor}, {{lower, {constant >> 32}}}; }}"
        )

    return SUM.sub(halves, ptx)


def is_needed(for_speed: bool) -> bool:
    """For the current device."""
    return triton_release() <= (3, 9 if for_speed else 8) and driver.active.get_current_target().arch == 90


def rewritten(ptx: str) -> str:
    newest, crowded = triton_release() >= (3, 9), any(f".entry {name}(" in ptx for name in descriptors.CROWDED)
    if (newest or crowded) and os.environ.get("FLA_EDU_DESCRIPTORS") != "0":
        ptx = descriptors.beside_their_products(ptx)
    return ptx if newest else split_descriptors(ptx)


@contextlib.contextmanager
def guarded(for_speed: bool = False) -> Iterator[None]:
    """What Triton compiles inside the block is `rewritten`. A hook of the user's still runs.

    The package's own launches are `for_speed` too. A reader's kernel is changed only where its results depend on it.
    """
    if not is_needed(for_speed):
        yield
        return
    with _lock:
        theirs = knobs.runtime.add_stages_inspection_hook
        if getattr(theirs, "__module__", None) == __name__:  # inside another such block
            yield
            return

        def hook(*arguments: Any) -> Any:
            result = theirs(*arguments) if theirs else ("", "")
            if not arguments:  # Triton asks how this hook changes its cache keys
                name = NAME + os.environ.get("FLA_EDU_DESCRIPTORS", "")
                return result[0] + name, result[1] + name
            stages = arguments[1]
            emit = stages["ptx"]
            stages["ptx"] = lambda source, metadata: rewritten(emit(source, metadata))
            return result

        knobs.runtime.add_stages_inspection_hook = hook
        try:
            yield
        finally:
            knobs.runtime.add_stages_inspection_hook = theirs


@contextlib.contextmanager
def guarding_readers() -> Iterator[None]:
    """Inside the block, each launch of a reader's kernel is `guarded`, in whichever thread makes it.

    `guarded` itself cannot go around a backward: autograd's thread would wait for its lock for ever.
    """
    launch = JITFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with guarded() if readers.owns(kernel) else contextlib.nullcontext():
            return launch(kernel, *args, **kwargs)

    JITFunction.run = run
    try:
        yield
    finally:
        JITFunction.run = launch
