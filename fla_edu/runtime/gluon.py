"""Gluon, Triton's lower-level language, under one set of names for Triton 3.6 to 3.9.

It is experimental, so nothing else imports it directly. This can go when its names stop moving.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon.language import nvidia

gl, hopper, jit, constexpr_function = language, nvidia.hopper, gluon.jit, gluon.constexpr_function
async_copy, mbarrier = hopper.async_copy, hopper.mbarrier

Shared: Any = gl.shared_memory_descriptor  # a tile, a vector or a signal in shared memory, or a ring of them
Product: Any = hopper.warpgroup_mma_accumulator  # one that is under way
Tile: Any = gl.base_value  # either of those, or one in registers

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


@jit
def barrier() -> None:
    """Wait for the other warps that run this function."""
    _barrier()


@jit
def async_load(tile: Shared, pointers: Tile, inside: Tile = None) -> None:
    """Begin a `cp.async`. What is not `inside` becomes zeros."""
    _async_load(tile, pointers, inside)
