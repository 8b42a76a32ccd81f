"""Launch settings. Hopper's for 16 bits were timed on an H100.

These programs are short. Their speed depends on how few instructions they issue, and on how many of them share a
multiprocessor.
"""

from typing import NamedTuple

import torch

from fla_edu.runtime.hardware import Card

ENDLESS = 2**30  # tokens in the one interval of the quadratic form

DECODE_ENTRIES = 1024  # of the state, in one turn of the decode kernel's loop
DECODE_WARPS = 2

# Limits on a thread's registers, by how many programs of four warps then fit on a multiprocessor.
FOUR_PROGRAMS = 128
THREE_PROGRAMS = 168


class BasedTiles(NamedTuple):
    """The settings of one kernel."""

    rows: int  # of the result, for one program: tokens, or in `moments_kernel` features
    tokens: int  # that one turn of a loop takes
    features: int  # likewise
    stages: int  # of prefetching
    registers: int | None = None  # the most for a thread

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": 4, "num_stages": self.stages, "maxnreg": self.registers}


class Settings(NamedTuple):
    moments: BasedTiles
    output: BasedTiles
    dq: BasedTiles
    dkv: BasedTiles
    bounds: BasedTiles = BasedTiles(rows=64, tokens=64, features=16, stages=1)  # it only streams, and only float16
    prefix_warps: int = 4


def choose(card: Card, dtype: torch.dtype, K: int, V: int) -> Settings:
    if not (card.is_hopper and dtype.itemsize == 2):
        if card.is_hopper or dtype.itemsize == 2:
            tiles = BasedTiles(rows=64, tokens=32, features=32, stages=2)
        else:  # float32 tiles are twice the size, and these cards have less room
            tiles = BasedTiles(rows=32, tokens=16, features=16, stages=1)
        return Settings(moments=tiles, output=tiles, dq=tiles, dkv=tiles)

    # 64 rows and 32 features let three or four programs share a multiprocessor. 128 rows are slower, with 4 warps or 8.
    four, three = (FOUR_PROGRAMS, THREE_PROGRAMS) if K <= 16 else (None, None)  # wider keys get no limit
    if V <= 64:
        return Settings(
            moments=BasedTiles(rows=64, tokens=64, features=32, stages=3),
            output=BasedTiles(rows=64, tokens=64, features=32, stages=3, registers=four),
            dq=BasedTiles(rows=64, tokens=64, features=32, stages=3, registers=four),
            dkv=BasedTiles(rows=64, tokens=64, features=32, stages=3, registers=three),
        )
    half = dtype == torch.float16
    return Settings(
        moments=BasedTiles(rows=64, tokens=64, features=32, stages=3, registers=three),
        output=BasedTiles(rows=64, tokens=64, features=32, stages=2, registers=three),
        dq=BasedTiles(rows=64, tokens=64, features=32, stages=2, registers=three),
        dkv=BasedTiles(rows=64, tokens=32, features=32, stages=2 if half else 3, registers=three),  # to fit three
        prefix_warps=8 if half else 4,  # with a thread for each value, the rows' maxima are slow
    )


def interval(card: Card, quadratic: bool) -> int:
    """The tokens between two stored states: 512, like the shortest segment of any family.

    With the backward, 256 and 1,024 are both slower for `K = 16`. For `K = 32`, 1,024 is about as fast.
    """
    return ENDLESS if quadratic else card.shortest_segment


def widest_values(dtype: torch.dtype) -> int:
    """The most values that a program can hold. Float32 tiles are twice the size.

    Wider tiles spill: with 256 float32 values, the backward is tens of times slower for each value.
    """
    return 128 if dtype.itemsize == 2 else 64
