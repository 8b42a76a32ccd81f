"""Find, without a GPU, shared memory that Gluon gives away while it is still in use.

To the compiler a tile is free after the last operation that names it. A product or a copy only starts there.
"""

import dataclasses
import math
import re
import tempfile

from rings import NAME
from triton._C.libtriton import ir, nvidia, passes

ENDED_BY = {
    "ttng.warp_group_dot": "ttng.warp_group_dot_wait",
    "ttg.async_copy_global_to_local": "ttg.async_wait",
    "ttng.async_tma_copy_local_to_global": "ttng.async_tma_store_wait",
}
WRITES = "ttg.local_store", "ttg.async_copy_global_to_local", "ttng.async_tma_copy_global_to_local"
BARRIERS = "gpu.barrier", "ttg.barrier", "ttg.local_barrier"


@dataclasses.dataclass(eq=False)
class Room:
    name: str
    start: int
    end: int
    last_named: int = 0

    def overlaps(self, other):
        return other is not self and self.start < other.end and other.start < self.end


@dataclasses.dataclass
class Started:
    """The compiler puts a barrier between two uses of a place, but any one after the start will satisfy it."""

    ended_by: str
    rooms: list
    waited: bool = False
    had_a_barrier: bool = False


def with_places(binary):
    """Its Triton GPU IR, after the passes that lay out shared memory."""
    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
        print(binary.asm["ttgir"], file=file, flush=True)
        module = ir.parse_mlir_module(file.name, context)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, 90, 87)
    manager.run(module, "places")
    text = module.str()
    assert f"ttg.shared = {binary.metadata.shared} " in text
    return text


def size_of(types):
    """In bytes, of the first tile. A conversion's scratch is at most that, and a reduction's is less."""
    shape, bits = re.search(r"<((?:\d+x)+)[a-z]*(\d+)?", types).groups()
    return math.prod(map(int, shape.split("x")[:-1])) * int(bits or 64) // 8


def given_away_too_soon(binary):
    """The tiles that something else may overwrite while a product or a copy has them, and the lines that would."""
    room_of, started, suspects = {}, [], []
    for number, line in enumerate(with_places(binary).splitlines()):
        result, operation = re.match(rf"\s*(?:({NAME})(?::\d+)? = )?(.*)", line).groups()
        name, (operands, _, types) = operation.split(" ")[0], re.sub(r"\{.*?\}", "", operation).partition(" : ")
        rooms = [room_of[operand] for operand in re.findall(NAME, operands) if operand in room_of]
        for room in rooms:
            room.last_named = number
        room_of.pop(result, None)
        written = rooms[-1] if rooms and name in WRITES else None
        if (place := re.search(r"allocation.offset = (\d+)", operation)) and "<" in types and "x" in types:
            size = size_of(types.partition("->")[2] if name == "ttg.local_alloc" else types)
            written = Room(result, int(place[1]), int(place[1]) + (size if result else min(size, 1024)))
            if name == "ttg.local_alloc":
                room_of[result], written = written, None if "()" in types else written
        elif name.startswith("ttg.memdesc_") and rooms:
            room_of[result] = rooms[0]
        if written:
            exposed = [one for one in started if not one.waited or one.had_a_barrier]
            suspects += [(room, number) for one in exposed for room in one.rooms if room.overlaps(written)]
        if name in ENDED_BY:
            started.append(Started(ENDED_BY[name], rooms))
        elif name in ENDED_BY.values():
            pending = int(re.search(r"(?:pendings|num) = (\d+)", operation)[1])
            own = [one for one in started if one.ended_by == name]
            for one in own[: max(0, len(own) - pending)]:
                one.waited = True
        elif name in BARRIERS:
            started = [dataclasses.replace(one, had_a_barrier=True) for one in started if not one.waited]
        elif name in ("ttg.warp_yield", "ttg.warp_return"):
            started = []
    return sorted({(room.name, number) for room, number in suspects if room.last_named < number})
