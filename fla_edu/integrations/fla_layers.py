"""`patch_fla`: our operators under the layers and models of flash-linear-attention."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from fla_edu import ops
from fla_edu.integrations import choice
from fla_edu.integrations.patch import Patch, replaced
from fla_edu.ops import variants
from fla_edu.ops.common.fla_options import HINTS
from fla_edu.runtime.backend import Backend, check

Function = Callable[..., Any]

# What fla-core reads from its `**kwargs`. It ignores the rest, or gives it a meaning of its own, and ours might not.
UNNAMED = {"chunk_gated_delta_rule": {"use_gate_in_kernel", "A_log", "dt_bias"}, "chunk_kda": {"A_log", "dt_bias"}}
RETIRED = {"fused_chunk_gla": "chunk_gla", "fused_chunk_delta_rule": "chunk_delta_rule"}  # they only raise, in fla-core

_latest = Patch((), contextlib.ExitStack())


class Replacement:
    """Takes one of fla-core's calls as fla-core would read it, and leaves to it those that ours refuses."""

    def __init__(self, name: str, theirs: Function, backend: Backend) -> None:
        self.name, self.theirs, self.ours, self.backend = name, theirs, getattr(ops, name), backend
        named = [x for x in inspect.signature(theirs).parameters.values() if x.kind == x.POSITIONAL_OR_KEYWORD]
        self.names, self.defaults = [x.name for x in named], {x.name: x.default for x in named}
        self.known = {*self.names, *HINTS, *UNNAMED.get(name, ())}
        self.flags = {x.name for x in named if isinstance(x.default, bool)} | {"use_gate_in_kernel"}
        self.in_force = True

    def end(self) -> None:
        """For a module that was imported meanwhile, and still holds this."""
        self.in_force = False

    def _keywords(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if unknown := kwargs.keys() - self.known:
            raise TypeError(f"it was given {min(unknown)!r}, which its signature does not name")
        if len(args) > len(self.names):
            raise TypeError("it was given too many arguments")
        given = self.defaults | dict(zip(self.names, args, strict=False), **kwargs)
        given |= {name: bool(given[name]) for name in self.flags & given.keys()}  # layers pass `use_cache=None`
        return {name: x for name, x in given.items() if x is not None and x is not inspect.Parameter.empty}

    def call(self, *args: Any, **kwargs: Any) -> Any:
        if self.in_force:
            try:
                given = self._keywords(args, kwargs)
                if "q" not in given or not choice.stands_aside(self.backend, given["q"].device, "fla"):
                    return self.ours(**given, backend=self.backend)
            except (TypeError, ValueError) as refusal:  # ours check everything before they launch or change anything
                choice.say_once(f"fla's own {self.name} runs the calls that ours refuses: {refusal}", "fla", self.name)
        return self.theirs(*args, **kwargs)


def _holders() -> dict[str, ModuleType]:
    """The layers, the models, and the packages that export operators. fla's other operators keep what they call."""
    loaded = {name: module for name, module in sys.modules.items() if name.startswith("fla.") and module is not None}
    return {name: x for name, x in loaded.items() if _exports(name) or name.startswith(("fla.layers.", "fla.models."))}


def _exports(place: str) -> bool:
    """Whether it is `fla.ops`, or one of the packages in it."""
    return place.split(".")[:2] == ["fla", "ops"] and place.count(".") <= 2


def _their_operators(holders: dict[str, ModuleType]) -> dict[str, Function]:
    exported = {name: x for place, module in holders.items() if _exports(place) for name, x in vars(module).items()}
    ours = [name for name in ops.__all__ if name.startswith(("chunk_", "fused_", "parallel_"))]
    theirs = [name for variant in (variants.DPLR, *variants.REWRITTEN) for name in (variant.chunk, variant.decode)]
    return {name: exported[name] for name in ours if name in exported and name not in theirs}


def patch_fla(backend: Backend = "auto") -> Patch:
    """Make the layers and models of flash-linear-attention run this package's operators.

    It holds for the whole process, for models that exist and for those built later. No weight, checkpoint or cache
    changes. A second call replaces the first. A call that ours would refuse runs fla's own operator, with one warning.

    Args:
        backend: Passed to the operators. With `"auto"`, a GPU that cannot run the kernels keeps fla's.

    Returns:
        The patch, which says what it replaced, and can undo it.
    """
    global _latest
    check(backend)
    try:
        import fla.ops  # noqa: F401
    except ImportError as error:
        raise ImportError("patch_fla() needs fla; expected `pip install flash-linear-attention`") from error
    _latest.undo()
    holders = _holders()
    theirs, layers = _their_operators(holders), set()
    with contextlib.ExitStack() as changes:  # an error leaves nothing half patched
        for name, function in theirs.items():
            like = theirs.get(RETIRED.get(name, name), function)
            canonical = getattr(ops, name).__name__  # of a function with several names
            replacement = Replacement(canonical if canonical in UNNAMED else name, like, backend)
            changes.callback(replacement.end)
            ours = torch.compiler.disable(functools.wraps(like)(functools.partial(replacement.call)))  # as theirs are
            for place, module in holders.items():
                if vars(module).get(name) is function:
                    changes.enter_context(replaced(module, name, ours))
                    layers.add(place)
        models = sorted(place.removeprefix("fla.layers.") for place in layers if place.startswith("fla.layers."))
        _latest = Patch(tuple(models), changes.pop_all(), operators=tuple(theirs))
    return _latest
