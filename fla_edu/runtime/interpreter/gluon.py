"""Gluon has no interpreter, so this adds one to Triton's: shared memory, asynchronous work, and teams that take turns.

Beside the numbers, it checks what a GPU would get wrong only now and then, and raises a `Hazard`. Each access to shared
memory must be ordered after the earlier ones of other teams, by signals; vector clocks show that whichever team happens
to run first.

It ignores layouts, and takes a team for one thread. So it says nothing of the compiler, nor of speed. It has what the
package and lesson 20 use, is tested with Triton 3.6 and 3.9, and can go when Gluon has an interpreter that finds races.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl

from fla_edu.runtime import gluon
from fla_edu.runtime.gluon import async_copy, gl, hopper, mbarrier
from fla_edu.runtime.interpreter import shared
from fla_edu.runtime.interpreter.patches import replaced
from fla_edu.runtime.interpreter.teams import Team, require, specialise, team

AS_IN_TRITON = (
    "abs cdiv exp exp2 gather join load log2 max maximum min minimum program_id rsqrt split sqrt store sum where"
)


def _passed_on(name: str) -> Callable[..., Any]:
    """`triton.language` has the interpreter's members only during a launch."""
    return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)


def _assembly(text: str, constraints: str, arguments: list[Any], dtype: Any, is_pure: bool, pack: int) -> Any:
    if text.startswith("prefetch"):
        return None
    if "set.le.u32.f16x2" in text:  # which keeps the entries whose column is between two others
        x, first, column, last = arguments
        return tl.where((first <= column) & (column < last), x, tl.zeros_like(x))
    if "shl.b32 $0, pair, 16" not in text:  # which widens a pair of bfloat16
        raise NotImplementedError("Triton's interpreter cannot run inline assembly")
    return arguments[0].to(dtype)


MEMBERS: dict[tuple[Any, str], Any] = {(gl, name): _passed_on(name) for name in AS_IN_TRITON.split()} | {
    (gl, "allocate_shared_memory"): shared.allocate,
    (gl, "arange"): lambda start, end, layout: tl.arange(int(start), int(end)),
    (gl, "convert_layout"): lambda x, layout: x,
    (gl, "full"): lambda shape, value, dtype, layout: tl.full(shape, value, dtype),
    (gl, "inline_asm_elementwise"): _assembly,
    (gl, "num_warps"): lambda: int(team.get().warps),
    (gl, "static_range"): range,
    (gl, "to_tensor"): lambda x: x if isinstance(x, tl.tensor) else tl.cast(x, tl.float32),
    (gl, "warp_specialize"): specialise,
    (tl.constexpr, "__rmod__"): lambda self, n: n % self.value,  # a loop's counter is a plain integer here
    (tl.block_type, "layout"): None,
    (gluon, "_async_load"): shared.async_load,
    (gluon, "_barrier"): lambda: team.get().draining.clear(),
    (gluon, "_tma_load"): shared.tma_load,
    (gluon, "_tma_store"): shared.tma_store,
    (async_copy, "commit_group"): lambda: None,
    (async_copy, "wait_group"): shared.wait_group,
    (hopper, "fence_async_shared"): shared.fence,
    (hopper, "mma_v2"): _passed_on("dot"),
    (hopper, "warpgroup_mma"): shared.Product,
    (hopper, "warpgroup_mma_wait"): shared.finish,
    (hopper.tma, "store_wait"): shared.store_wait,
    (mbarrier, "arrive"): shared.arrive,
    (mbarrier, "expect"): shared.expect,
    (mbarrier, "init"): shared.initialise,
    (mbarrier, "wait"): shared.wait,
}


@contextlib.contextmanager
def modelled(name: str, warps: int) -> Iterator[None]:
    """Around one interpreted launch."""
    token = team.set(Team(name, 0, warps))
    try:
        with replaced(MEMBERS):
            yield
        team.get().end()
        arriving = any(tile.memory.arriving[tile.cells].any() for tile in team.get().loads)
        require(not arriving, "it ended while the TMA unit was still bringing a tile")
    finally:
        team.reset(token)
