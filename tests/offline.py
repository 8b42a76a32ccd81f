"""Compile the kernels that a call would launch, for an architecture that need not be there."""

import contextlib

from triton import knobs

from fla_edu.runtime import hardware, offline

CARDS = {card.architecture: card for card in hardware.CARDS.values()}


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
