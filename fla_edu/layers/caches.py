"""Who may write to a cache, and when. A call works on a draft, and the cache takes the result once the call is over."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from fla_edu.layers import sharding
from fla_edu.layers.parts import Cache
from fla_edu.runtime.operator import opaque
from fla_edu.runtime.transforms import writes

CAST_BY_FSDP = "If it passes through a module of yours that FSDP shards, give that policy cast_forward_inputs=False"


class Sealed:
    """A cache on its way into a module. FSDP casts the tensors in any list or dict, and we would write to copies."""

    def __init__(self, cache: Any) -> None:
        self.cache = cache


class Disposable(Sealed):
    """A cache that nobody will see after a failure. Its blocks store at once, which needs less memory."""


class Loan:
    """A block's cache during one call of a model, which has checked it.

    If the loan is `deferred`, the block leaves its `draft` here, and the model stores all of them at the call's end.
    With a `start`, the block reads that copy and never the cache. So checkpointing can run the block again.
    Unless it is `guarded`, nobody needs the old cache after a failure.
    """

    def __init__(self, cache: Cache, start: Cache | None, deferred: bool, guarded: bool = True) -> None:
        self.cache, self.start, self.deferred, self.guarded = cache, start, deferred, guarded
        self.draft: Cache | None = None


class Unguarded(Cache):
    """The draft of a decode step that may write to the state itself. It then moves the state once, and not twice."""


def sealed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of a layer or a model, of which the cache is the fourth."""

    def seal(cache: Any) -> Any:
        return Sealed(cache) if isinstance(cache, (dict, list, tuple)) else cache

    if len(args) > 3:
        return (*args[:3], seal(args[3]), *args[4:]), kwargs
    return args, {name: seal(value) if name == "cache" else value for name, value in kwargs.items()}


def unsealed(cache: Any) -> Any:
    return cache.cache if isinstance(cache, Sealed) else cache


def in_a_graph(x: Tensor) -> bool:
    """Whether this call is being compiled or captured. No Python runs between a graph's steps, to fail or to repair."""
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


class Visit(NamedTuple):
    """The last call that advanced a cache."""

    layer: weakref.ref[nn.Module] | None
    offset: int
    version: int
    in_backward: bool


_VISITS: weakref.WeakKeyDictionary[torch.UntypedStorage, Visit] = weakref.WeakKeyDictionary()
_TRACKER = ModuleTracker()


def _memory(cache: Cache) -> Tensor:
    """The tensor that stands for the cache. Its storage does, in fact, so a view of a cache counts as that cache."""
    return cache["state"] if "state" in cache else cache["keys"]


def _note(tensor: Tensor, layer: nn.Module | None) -> None:
    owner = None if layer is None else weakref.ref(layer)
    _VISITS[tensor.untyped_storage()] = Visit(owner, int(tensor.storage_offset()), writes(tensor), _TRACKER.is_bw)


def _refuse_recomputation() -> None:
    raise RuntimeError(
        "cache came to a layer a second time, in the backward, as under activation checkpointing; the forward has "
        "written over the state that this call needs. Expected the call outside the checkpoint, or a checkpointed "
        "function that clones the cache and returns the clone. A LanguageModel's blocks can be checkpointed as they are"
    )


def check_history(cache: Cache, layer: Any, repeatable: bool) -> None:
    """Refuse a cache that this call has advanced already, or that comes straight from a layer with other weights."""
    tensor = _memory(cache)
    last = _VISITS.get(tensor.untyped_storage())
    if last is None:
        return
    if _TRACKER.is_bw and not last.in_backward and not repeatable:
        _refuse_recomputation()
    other: Any = last.layer and last.layer()
    if other is None or other is layer or (last.offset, last.version) != (tensor.storage_offset(), writes(tensor)):
        return
    ours, theirs = layer.out.weight, other.out.weight
    if tensor.is_meta or sharding.is_sharded(ours) or sharding.is_sharded(theirs):
        return
    twins = ours.shape == theirs.shape and torch.allclose(ours.float(), theirs.to(ours.device).float(), rtol=2**-7)
    if not twins and tensor.any():
        raise ValueError(
            f"cache holds the past of another layer, a {type(other).__name__}; expected a cache for each layer, from "
            "its new_cache(). To hand one over, clone its tensors"
        )


@opaque("copy_of_cache", lambda tensor: tensor.new_empty(tensor.shape))
def _checked_copy(tensor: Tensor) -> Tensor:
    """A compiled call cannot run `check_history`, and one without gradients leaves no note but the tensor's version."""
    last = _VISITS.get(tensor.untyped_storage())
    if _TRACKER.is_bw and (writes(tensor) > 0 if last is None else not last.in_backward):
        _refuse_recomputation()
    _note(tensor, None)
    return tensor.clone(memory_format=torch.contiguous_format)


@opaque("copy", lambda tensor: tensor.new_empty(tensor.shape))
def _copy(tensor: Tensor) -> Tensor:
    """A compiled backward would repeat a `clone` to save memory, and by then the call has written over its source."""
    return tensor.clone(memory_format=torch.contiguous_format)


def copied(cache: Cache) -> Cache:
    """For a call with a backward, which needs what the call is about to write over."""
    if not torch.compiler.is_compiling():
        return {name: tensor.clone() for name, tensor in cache.items()}
    return {
        name: tensor.clone() if tensor.requires_grad else (_checked_copy if name == "state" else _copy)(tensor)
        for name, tensor in cache.items()
    }


def store(cache: Cache, draft: Cache, layer: nn.Module) -> None:
    """Copy the tensors that a call has replaced in its draft. In place, as a CUDA graph knows them by address."""
    for name, tensor in cache.items():
        if draft[name] is not tensor:
            tensor.copy_(draft[name])
    if not torch.compiler.is_compiling():
        _note(_memory(cache), layer)


def check_separate(caches: Sequence[Cache]) -> None:
    """Refuse tensors that share memory. Slices of one buffer that do not meet are welcome."""
    named = [(index, name, tensor) for index, cache in enumerate(caches) for name, tensor in cache.items()]
    if torch.compiler.is_compiling():  # which knows no addresses
        shared = [(a, b) for a, b in itertools.combinations(named, 2) if a[2] is b[2]]
    else:
        places = sorted((t.data_ptr(), n) for n, (_, _, t) in enumerate(named) if t.numel() and not t.is_meta)
        shared = [
            (named[m], named[n])
            for (first, m), (second, n) in itertools.pairwise(places)
            if second - first < (named[m][2].nbytes if named[m][2].is_contiguous() else 1)
        ]
    if shared:
        a, b = (f"cache[{index}]'s {name}" if len(caches) > 1 else f"cache's {name}" for index, name, _ in shared[0])
        raise ValueError(f"{a} and {b} share memory; expected tensors of their own, as new_cache() makes")
