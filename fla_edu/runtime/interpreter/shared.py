"""Shared memory for interpreted Gluon, and all that reads or writes it behind a team's back. See `gluon.py`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as private

from fla_edu.runtime.interpreter.teams import MOST_TEAMS, require, team

NOBODY = -1


class Signal:
    """An `mbarrier` with a count of 1."""

    def __init__(self) -> None:
        self.flips, self.owed = 0, 0  # the bytes that the TMA unit has yet to bring
        self.clock = np.zeros(MOST_TEAMS, np.int32)
        self.tiles: list[Shared] = []  # that it has brought

    def flip(self) -> None:
        me = team.get()
        self.flips, self.clock = self.flips + 1, me.clock.copy()
        me.clock[me.number] += 1


class Memory:
    """One allocation, and the history of each of its entries."""

    def __init__(self, dtype: Any, size: int) -> None:
        self.dtype, self.data = dtype, np.zeros(size, private._get_np_dtype(dtype))
        self.writer, self.written = np.full(size, NOBODY), np.zeros(size, np.int32)
        self.read = np.zeros((MOST_TEAMS, size), np.int32)
        self.arriving, self.leaving, self.fenced = np.zeros((3, size), bool)
        self.signals: dict[int, Signal] = {}


class Shared:
    def __init__(self, memory: Memory, cells: Any) -> None:
        self.memory, self.cells, self.dtype = memory, cells, memory.dtype
        self.shape = [tl.constexpr(size) for size in cells.shape]

    @property
    def signal(self) -> Signal:
        require(self.cells.item() in self.memory.signals, "it uses a signal that was never initialised")
        return self.memory.signals[self.cells.item()]

    def index(self, n: Any) -> "Shared":
        require(0 <= n.__index__() < len(self.cells), "an index is out of range")
        return Shared(self.memory, self.cells[n.__index__()])

    def slice(self, start: int, length: int, dim: int = 0) -> "Shared":
        return Shared(self.memory, self.cells.take(range(start, start + length), dim))

    def permute(self, order: Sequence[int]) -> "Shared":
        return Shared(self.memory, self.cells.transpose(order))

    def overlaps(self, other: "Shared") -> bool:
        return self.memory is other.memory and bool(np.isin(self.cells, other.cells).any())

    def follows_its_writes(self) -> bool:
        return bool((self.memory.written[self.cells] <= team.get().clock[self.memory.writer[self.cells]]).all())

    def load(self, layout: Any = None) -> Any:
        me, memory, cells = team.get(), self.memory, self.cells
        require((memory.writer[cells] != NOBODY).all(), "it reads what nobody has written")
        require(self.follows_its_writes(), "it reads without waiting for a signal")
        require(not memory.arriving[cells].any(), "it reads a copy that has not landed")
        memory.read[me.number, cells] = me.clock[me.number]
        handle = private.TensorHandle(memory.data[cells], self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, [*cells.shape]))

    def write(self, data: Any) -> None:
        me, memory, cells = team.get(), self.memory, self.cells
        for other in me.turns.teams:
            require(
                (memory.read[other.number, cells] <= me.clock[other.number]).all(),
                f"it writes a tile that {other.name} may still be reading. A signal is missing, or came too early",
            )
        require(self.follows_its_writes(), "it writes without waiting for a signal")
        in_use = [*me.draining, *(x for product in me.products for x in product.shared)]
        copying = memory.arriving[cells].any() or memory.leaving[cells].any()
        require(not copying, "it writes a tile that is still in use by a copy")
        in_a_product = "it writes a tile that is still in use by a product. Finish it, and pass a barrier"
        require(not any(map(self.overlaps, in_use)), in_a_product)
        memory.data[cells], memory.fenced[cells] = data, False
        memory.writer[cells], memory.written[cells] = me.number, me.clock[me.number]

    def store(self, tile: Any) -> None:
        fits = tile.dtype == self.dtype and tile.handle.data.shape == self.cells.shape
        require(fits, "a tile does not have the dtype and shape of its place")
        self.write(tile.handle.data)
        team.get().unfenced.append(self)


def allocate(dtype: Any, shape: Sequence[int], layout: Any) -> Shared:
    cells = np.arange(np.prod([*map(int, shape)])).reshape([*map(int, shape)])
    return Shared(Memory(tl.core._unwrap_if_constexpr(dtype), cells.size), cells)


def fence() -> None:
    me = team.get()
    for tile in me.unfenced:
        tile.memory.fenced[tile.cells] = ~tile.memory.arriving[tile.cells]
    me.unfenced = list(me.copies)


def async_load(tile: Shared, pointers: Any, inside: Any) -> None:
    tile.store(tl.load(pointers) if inside is None else tl.load(pointers, inside, other=0.0))
    tile.memory.arriving[tile.cells] = True
    team.get().copies.append(tile)


def wait_group(outstanding: int) -> None:
    require(outstanding == 0, "the interpreter can only wait for all copies")
    while team.get().copies:
        tile = team.get().copies.pop()
        tile.memory.arriving[tile.cells] = False


def _box(descriptor: Any, corner: Sequence[Any], tile: Shared) -> tuple[Any, tuple[slice, ...]]:
    """The entries of a tensor that a tile covers, and the part of the tile that does not overhang."""
    require([*tile.cells.shape] == [*descriptor.block_shape], "a tile does not have the shape of its descriptor")
    whole = descriptor.base.detach().as_strided(descriptor.shape, descriptor.strides)
    starts = [n.__index__() for n in corner]
    box = whole[tuple(slice(start, start + size) for start, size in zip(starts, tile.cells.shape, strict=True))]
    return box.view(torch.uint8).numpy().view(tile.memory.data.dtype), tuple(map(slice, box.shape))


def tma_load(descriptor: Any, corner: Sequence[Any], signal: Shared, tile: Shared) -> None:
    (box, inside), data = _box(descriptor, corner, tile), np.zeros(tile.cells.shape, tile.memory.data.dtype)
    data[inside] = box
    tile.write(data)
    tile.memory.arriving[tile.cells] = tile.memory.fenced[tile.cells] = True
    signal.signal.tiles.append(tile)
    team.get().loads.append(tile)
    expect(signal, -data.nbytes)


def tma_store(descriptor: Any, corner: Sequence[Any], tile: Shared) -> None:
    (box, inside), data = _box(descriptor, corner, tile), tile.load().handle.data
    require(tile.memory.fenced[tile.cells].all(), "the TMA unit reads a tile without a fence")
    box[...], tile.memory.leaving[tile.cells] = data[inside], True
    team.get().stores.append(tile)


def store_wait(outstanding: int) -> None:
    while len(team.get().stores) > outstanding:
        tile = team.get().stores.pop(0)
        tile.load()
        tile.memory.leaving[tile.cells] = False


class Product:
    def __init__(self, a: Any, b: Shared, total: Any, use_acc: bool = True, is_async: bool = False) -> None:
        require(is_async, "the interpreter needs is_async=True, and a wait")
        self.shared = [x for x in (a, b) if isinstance(x, Shared)]
        self.left = None if isinstance(a, Shared) else a
        left, right = (x.load() if isinstance(x, Shared) else x for x in (a, b))
        require(all(x.memory.fenced[x.cells].all() for x in self.shared), "a product reads a tile without a fence")
        self.result = tl.dot(left, right, getattr(total, "result", total) if use_acc else None)
        team.get().products.append(self)

    def __repr__(self) -> str:
        return "a product that was started and never finished"


def finish(later: int, deps: Sequence[Any]) -> Any:
    me = team.get()
    while len(me.products) > later:
        product = me.products.pop(0)
        require(product.left is None or any(x is product.left for x in deps), "an operand's registers are not kept")
        for tile in product.shared:
            tile.load()
        me.draining += product.shared
    require(not any(x is product for x in deps for product in me.products), "it reads a product that is under way")
    results = tuple(getattr(x, "result", x) for x in deps)
    return results if len(deps) > 1 else results[0]


def initialise(signal: Shared, count: int) -> None:
    require(count == 1, "the interpreter has only signals with a count of 1")
    signal.memory.signals[signal.cells.item()] = Signal()


def arrive(signal: Shared) -> None:
    require(not team.get().draining, "it gives a signal while a warp may still be reading")
    signal.signal.flip()


def expect(signal: Shared, size: Any) -> None:
    signal.signal.owed += size.__index__()
    require(signal.signal.owed >= 0, "the TMA unit brings more bytes than the signal expects")
    if not signal.signal.owed:
        signal.signal.flip()


def wait(signal: Shared, phase: Any) -> None:
    me, awaited, parity = team.get(), signal.signal, phase.__index__()
    me.wait_until(lambda: awaited.flips % 2 != parity)
    me.clock = np.maximum(me.clock, awaited.clock)
    while awaited.tiles and awaited.flips % 2 != parity and not awaited.owed:
        tile = awaited.tiles.pop()
        tile.memory.arriving[tile.cells] = False
