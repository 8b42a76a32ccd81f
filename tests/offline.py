"""Compile the kernels that a call would launch, for an architecture that need not be there."""

import contextlib

import pytest
from triton import knobs

from fla_edu.runtime import hardware, offline
from fla_edu.runtime.backend import triton_release

CARDS = {card.architecture: card for card in hardware.CARDS.values()}
names_binaries = pytest.mark.skipif(triton_release() < (3, 7), reason="its hook fails on a function as an argument")


def compiling(architecture):
    return offline.compiling(CARDS[architecture])


@contextlib.contextmanager
def needed(architecture):
    """Yields a set, which afterwards has a name for each binary that the block's launches need. None is compiled."""
    names = set()

    def note(key, fn, **_):
        names.add((fn.name, key))
        return True

    with knobs.runtime.scope(), compiling(architecture) as binaries:
        knobs.runtime.jit_cache_hook = note
        yield names
    names.update(binary.hash for binary in binaries if binary)  # this process had these already
