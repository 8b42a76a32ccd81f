"""Gluon, Triton's lower-level language, under one set of names for Triton 3.6 to 3.9.

It is experimental, so nothing else imports it directly. This can go when its names stop moving.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language
from triton.experimental.gluon.language import _layouts, _semantic, nvidia

gl, hopper, jit, constexpr_function = language, nvidia.hopper, gluon.jit, gluon.constexpr_function
async_copy, mbarrier = hopper.async_copy, hopper.mbarrier

Shared: Any = gl.shared_memory_descriptor  # a tile, a vector or a signal in shared memory, or a ring of them
Product: Any = hopper.warpgroup_mma_accumulator  # one that is under way
Tile: Any = gl.base_value  # either of those, or one in registers

# Triton 3.9 never frees the globals of `_layouts`, and so reports leaks at exit. Python empties a module held there.
_layouts.emptied_at_exit = _semantic

_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_tma_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
_tma_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global


@jit
def barrier() -> None:
    """Wait for the other warps that run this function."""
    _barrier()


@jit
def async_load(tile: Shared, pointers: Tile, inside: Tile = None) -> None:
    """Begin a `cp.async`. What is not `inside` becomes zeros."""
    _async_load(tile, pointers, inside)


@jit
def tma_load(descriptor: Tile, corner: Tile, signal: Shared, tile: Shared) -> None:
    """Have the TMA unit fill a `tile` from a tensor, and count its bytes off at the `signal`."""
    _tma_load(descriptor, corner, signal, tile)


@jit
def tma_store(descriptor: Tile, corner: Tile, tile: Shared) -> None:
    """The reverse. `hopper.tma.store_wait` waits until the tile has been read."""
    _tma_store(descriptor, corner, tile)
