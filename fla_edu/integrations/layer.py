"""Around each call of a linear attention layer: hand it the documents, and see that its own `forward` runs."""

import contextlib
import functools
from types import MethodType
from typing import Any

from torch import nn

from fla_edu.integrations import choice, documents, functions
from fla_edu.integrations.functions import Function
from fla_edu.integrations.patch import replaced
from fla_edu.runtime.backend import Backend

PACKING = (documents.KEY, "seq_idx", "cu_seq_lens_q", "cu_seqlens")
POSITIONAL = ("hidden_states", "cache", "attention_mask")  # some releases hide the signature behind a decorator


def cache_in(arguments: dict[str, Any]) -> Any:
    """Its name depends on the release."""
    for name in "cache", "past_key_values", "cache_params":
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def _undecorated(function: Function) -> Function:
    return getattr(function, "__wrapped__", function)


def _slot_of_hub_kernel(layer: nn.Module) -> str | None:
    """`kernels` binds another class's `forward` to the layer, and accelerate's hooks then move it."""
    slot = "_old_forward" if hasattr(layer, "_old_forward") else "forward"
    method = getattr(layer, slot)
    if not isinstance(method, MethodType) or method.__func__ is type(layer).forward:
        return None
    if _undecorated(method.__func__) is _undecorated(type(layer).forward):  # from before `wrapped_within` gave it one
        return None
    of_a_class = method.__func__.__qualname__.endswith(".forward") and not hasattr(method.__func__, "__wrapped__")
    if of_a_class or hasattr(layer, "_kernel_repo"):
        return slot
    # A loose function or a wrapper is the user's own, and may compute something else.
    choice.say_once(f"a {type(layer).__name__} has a forward of its own, which stays and may not reach our kernels")
    return None


def _own_forward(call: Function, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    slot = _slot_of_hub_kernel(layer)
    if slot is None:
        return call(layer, *args, **kwargs)
    choice.say_once(f"{type(layer).__name__} runs transformers' forward in place of its Hub kernel for the whole layer")
    with replaced(layer, slot, MethodType(type(layer).forward, layer)):
        return call(layer, *args, **kwargs)


def _packed_forward(
    run: Function, layer: nn.Module, found: documents.Documents, arguments: dict[str, Any], backend: Backend
) -> Any:
    documents.refuse_cache(cache_in(arguments))
    found.arrived = True
    # The cache is None, and the release may call it something else.
    arguments = {name: y for name, y in arguments.items() if name not in (*PACKING, "cache")}
    x, packed, real = arguments["hidden_states"], functions.Packed(found), found.real
    if real is not None:  # older releases ignore the mask of a single row
        x = x * (real := real.to(x.device))[:, :, None]
    arguments = arguments | {"hidden_states": x, "attention_mask": real, "seq_idx": packed, "cu_seq_lens_q": packed}
    # In older releases a layer holds its convolution, or None if it is to use its `nn.Conv1d`.
    holds = hasattr(layer, "causal_conv1d_fn")
    ours = functions.convolution(vars(layer)["causal_conv1d_fn"], backend) if holds else None
    with replaced(layer, "causal_conv1d_fn", ours) if holds else contextlib.nullcontext():
        y = run(layer, **arguments)
    if not (packed.convolved and packed.scanned):
        raise RuntimeError(
            f"{type(layer).__name__} did not run the patched {'recurrence' if packed.convolved else 'convolution'}, so "
            "packed documents would mix; remove what has replaced it or the layer's forward, or do not pack"
        )
    return y


def _with_documents(
    ours: Function, theirs: Function, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
) -> Any:
    """Run `ours`. Where the patch stands aside, `theirs` gets the input that is not packed."""
    arguments = dict(zip(POSITIONAL, args, strict=False)) | kwargs
    x = arguments["hidden_states"]
    aside = choice.stands_aside(backend, x.device)
    if documents.KEY in arguments:
        found = arguments[documents.KEY]
    else:  # a decode step, or a layer that is used without its model
        found = documents.find(x, arguments, caching=cache_in(arguments) is not None, needs_lengths=aside)
    if found is not None:
        return _packed_forward(ours, layer, found, arguments, backend)
    # Each row is one document, and transformers' functions refuse even to be told that.
    kwargs = {name: y for name, y in kwargs.items() if name not in PACKING}
    return (theirs if aside else ours)(layer, *args, **kwargs)


def around_call(call: Function, backend: Backend) -> Function:
    """A `__call__` for the class. Unlike `forward`, nothing set on a layer can hide it."""

    def ours(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _own_forward(call, layer, *args, **kwargs)

    def __call__(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _with_documents(ours, call, layer, args, kwargs, backend)

    return __call__


def around_forward(method: Function, backend: Backend) -> Function:
    """For a caller that skips `__call__`, which leaves nothing to do here."""

    @functools.wraps(method)
    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        mask = args[2] if len(args) > 2 else kwargs.get("attention_mask")
        told = getattr(mask, "ndim", 0) == 4 or any(kwargs.get(name) is not None for name in (*PACKING, "position_ids"))
        if not told or isinstance(kwargs.get("seq_idx"), functions.Packed):
            return method(layer, *args, **kwargs)
        return _with_documents(method, method, layer, args, kwargs, backend)

    return forward
