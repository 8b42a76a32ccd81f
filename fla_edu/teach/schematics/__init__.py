"""Drawings of a GPU, and of how a kernel uses it. Each writes its alternative text from its arguments."""

from fla_edu.teach.schematics.grids import grid
from fla_edu.teach.schematics.layouts import sectors, tile
from fla_edu.teach.schematics.parts import memories, multiprocessor, operands, product
from fla_edu.teach.schematics.timelines import stages, teams, waves
from fla_edu.teach.schematics.usage import busy, lives, occupancy

__all__ = [
    "busy", "lives", "memories", "multiprocessor", "occupancy", "operands", "product", "sectors", "stages", "tile",
    "waves",
    "grid", "teams",
]
