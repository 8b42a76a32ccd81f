"""Gluon has no interpreter, so this adds one to Triton's: shared memory, asynchronous work, and teams that take turns.

Beside the numbers, it checks what a GPU would get wrong only now and then. Each access to shared memory must be ordered
after the earlier ones of other teams, by signals; vector clocks show that whichever team happens to run first.

It ignores layouts, and takes a team for one thread. So it says nothing of the compiler, nor of speed.
"""

import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from fla_edu.runtime import gluon
from fla_edu.runtime.gluon import async_copy, gl, hopper, mbarrier
from fla_edu.runtime.interpreter.patches import replaced

MOST_TEAMS = 4
NOBODY = -1


class Hazard(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Hazard(f"{team.get().name}: {message}")


class Team:
    def __init__(self, name, number, warps):
        self.name, self.number, self.warps = name, number, warps
        self.clock = np.zeros(MOST_TEAMS, np.int32)  # how far it knows each team to have come
        self.clock[number] = 1
        self.products, self.copies, self.unfenced = [], [], []
        self.draining = []  # tiles that one warp's product has finished reading, but perhaps not another's
        self.ready, self.ended = lambda: True, False


team = contextvars.ContextVar("team")


class Turns:
    """One team runs at a time, until it has to wait."""

    def __init__(self, teams):
        self.teams, self.running, self.failure, self.changed = teams, teams[0], None, threading.Condition()

    def hand_over(self):
        with self.changed:
            waiting = [other for other in self.teams if not other.ended]
            self.running = next((other for other in waiting if other.ready()), None)
            if waiting and self.running is None and self.failure is None:
                self.failure = Hazard(f"deadlock: {', '.join(other.name for other in waiting)}")
            self.changed.notify_all()

    def wait(self):
        with self.changed:
            self.changed.wait_for(lambda: self.running is team.get() or self.failure)
        if self.failure:
            raise self.failure

    def run(self, me, function, arguments):
        team.set(me)
        me.turns = self
        try:
            self.wait()
            function(*arguments)
            require(not me.products and not me.copies, "it ended with work under way")
        except BaseException as error:
            self.failure = self.failure or error
        me.ended = True
        self.hand_over()


class Memory:
    def __init__(self, dtype, size):
        self.dtype, self.data = dtype, np.zeros(size, interpreter._get_np_dtype(dtype))
        self.writer, self.written = np.full(size, NOBODY), np.zeros(size, np.int32)
        self.read = np.zeros((MOST_TEAMS, size), np.int32)
        self.arriving, self.fenced = np.zeros(size, bool), np.zeros(size, bool)
        self.flips, self.clocks = np.zeros(size, int), {}  # for signals


class Shared:
    def __init__(self, memory, cells):
        self.memory, self.cells, self.dtype = memory, cells, memory.dtype
        self.shape = [tl.constexpr(size) for size in cells.shape]

    def index(self, n):
        require(0 <= n.__index__() < len(self.cells), "an index is out of range")
        return Shared(self.memory, self.cells[n.__index__()])

    def slice(self, start, length, dim=0):
        return Shared(self.memory, self.cells.take(range(start, start + length), dim))

    def permute(self, order):
        return Shared(self.memory, self.cells.transpose(order))

    def overlaps(self, other):
        return self.memory is other.memory and np.isin(self.cells, other.cells).any()

    def follows_its_writes(self):
        return (self.memory.written[self.cells] <= team.get().clock[self.memory.writer[self.cells]]).all()

    def load(self, layout=None):
        me, memory, cells = team.get(), self.memory, self.cells
        require((memory.writer[cells] != NOBODY).all(), "it reads what nobody has written")
        require(self.follows_its_writes(), "it reads without waiting for a signal")
        require(not memory.arriving[cells].any(), "it reads a copy that has not landed")
        memory.read[me.number, cells] = me.clock[me.number]
        handle = interpreter.TensorHandle(memory.data[cells], self.dtype)
        return tl.tensor(handle, tl.block_type(self.dtype, list(cells.shape)))

    def store(self, tile):
        me, memory, cells = team.get(), self.memory, self.cells
        require(tile.dtype == self.dtype and tile.handle.data.shape == cells.shape, "a tile does not fit its place")
        follows_its_reads = (memory.read[:, cells.ravel()] <= me.clock[:, None]).all()
        require(follows_its_reads and self.follows_its_writes(), "it writes without waiting for a signal")
        in_use = [*me.draining, *me.copies, *(x for product in me.products for x in product.shared)]
        require(not any(map(self.overlaps, in_use)), "it writes a tile that is still in use")
        memory.data[cells], memory.fenced[cells] = tile.handle.data, False
        memory.writer[cells], memory.written[cells] = me.number, me.clock[me.number]
        me.unfenced.append(self)


def allocate(dtype, shape, layout):
    shape = [int(size) for size in shape]
    return Shared(Memory(tl.core._unwrap_if_constexpr(dtype), np.prod(shape)), np.arange(np.prod(shape)).reshape(shape))


def async_load(tile, pointers, inside):
    tile.store(tl.load(pointers) if inside is None else tl.load(pointers, inside, other=0.0))
    tile.memory.arriving[tile.cells] = True
    team.get().copies.append(tile)


def wait_group(outstanding):
    assert outstanding == 0
    while team.get().copies:
        tile = team.get().copies.pop()
        tile.memory.arriving[tile.cells] = False


def fence():
    me = team.get()
    for tile in me.unfenced:
        tile.memory.fenced[tile.cells] = ~tile.memory.arriving[tile.cells]
    me.unfenced = list(me.copies)


class Product:
    def __init__(self, a, b, total, use_acc=True, is_async=False):
        assert is_async
        self.shared = [x for x in (a, b) if isinstance(x, Shared)]
        self.left = None if isinstance(a, Shared) else a
        a, b = (x.load() if isinstance(x, Shared) else x for x in (a, b))
        require(all(x.memory.fenced[x.cells].all() for x in self.shared), "a product reads a tile without a fence")
        self.result = tl.dot(a, b, getattr(total, "result", total) if use_acc else None)
        team.get().products.append(self)


def finish(later, deps):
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


def arrive(signal):
    me, cell = team.get(), signal.cells.item()
    require(not me.draining, "it gives a signal while a warp may still be reading")
    signal.memory.flips[cell] += 1
    signal.memory.clocks[cell] = me.clock.copy()
    me.clock[me.number] += 1


def wait(signal, phase):
    me, cell, phase = team.get(), signal.cells.item(), phase.__index__()
    me.ready = lambda: signal.memory.flips[cell] % 2 != phase
    me.turns.hand_over()
    me.turns.wait()
    me.clock = np.maximum(me.clock, signal.memory.clocks.get(cell, 0))


def assembly(text, constraints, arguments, dtype, is_pure, pack):
    """It either widens, or prefetches."""
    return arguments[0].to(dtype) if is_pure else None


def initialise(signal, count):
    assert count == 1


def passed_on(name):
    """`triton.language` has the interpreter's members only during a launch."""
    return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)


@contextlib.contextmanager
def modelled(last_first=False):
    """Inside the block, interpreted launches may be Gluon's. Of the teams that can run, the first does, or the last."""

    def specialise(jobs, warps, registers):
        teams = [Team(job.__name__, n, [4, *warps][n]) for n, (job, _) in enumerate(jobs)]
        turns = Turns(teams[::-1] if last_first else teams)
        with ThreadPoolExecutor(len(teams)) as threads:
            for me, job in zip(teams, jobs, strict=True):
                threads.submit(contextvars.copy_context().run, turns.run, me, *job)
        if turns.failure:
            raise turns.failure

    same = "abs cdiv exp2 gather join load log2 max maximum minimum program_id rsqrt split store sum where".split()
    members = {(gl, name): passed_on(name) for name in same} | {
        (gl, "allocate_shared_memory"): allocate,
        (gl, "arange"): lambda start, end, layout: tl.arange(int(start), int(end)),
        (gl, "convert_layout"): lambda x, layout: x,
        (gl, "full"): lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
        (gl, "inline_asm_elementwise"): assembly,
        (gl, "num_warps"): lambda: int(team.get().warps),
        (gl, "static_range"): range,
        (gl, "to_tensor"): lambda x: x if isinstance(x, tl.tensor) else tl.cast(x, tl.float32),
        (gl, "warp_specialize"): specialise,
        (tl.constexpr, "__rmod__"): lambda self, n: n % self.value,  # a loop's counter is a plain integer here
        (tl.block_type, "layout"): None,
        (gluon, "_async_load"): async_load,
        (gluon, "_barrier"): lambda: team.get().draining.clear(),
        (async_copy, "commit_group"): lambda: None,
        (async_copy, "wait_group"): wait_group,
        (hopper, "fence_async_shared"): fence,
        (hopper, "mma_v2"): passed_on("dot"),
        (hopper, "warpgroup_mma"): Product,
        (hopper, "warpgroup_mma_wait"): finish,
        (mbarrier, "arrive"): arrive,
        (mbarrier, "init"): initialise,
        (mbarrier, "wait"): wait,
    }
    token = team.set(Team("the kernel", 0, 4))
    try:
        with replaced(members):
            yield
    finally:
        team.reset(token)
