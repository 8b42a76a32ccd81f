"""The cases that the checker runs for each exercise. The specs, stubs, hints and solutions are in the notebooks."""

from fla_edu.teach.exercises import (
    based,
    channel,
    decay,
    delta,
    fast_delta,
    fast_retention,
    machine,
    memories,
    momentum,
    packing,
    path,
    puzzles,
    rank_one,
    segments,
    teams,
    triton_basics,
    whole_layer,
)
from fla_edu.teach.exercises.case import EXERCISES, Budget, Case

__all__ = [
    "EXERCISES", "Budget", "Case", "based", "channel", "decay", "delta", "fast_delta", "fast_retention", "machine",
    "memories", "momentum", "packing", "path", "puzzles", "rank_one", "segments", "teams", "triton_basics",
    "whole_layer",
]
