"""`patch_transformers`: which attributes of transformers are replaced, and by what."""

import contextlib
import functools
from types import ModuleType

from fla_edu.integrations import choice, families, norms
from fla_edu.integrations.layer import around_call, around_forward
from fla_edu.integrations.model import AroundModel
from fla_edu.integrations.patch import Patch, replaced, wrapped_within
from fla_edu.runtime.backend import Backend, check

_latest = Patch((), contextlib.ExitStack())


def _over_the_layers_own(name: str, wrap: families.Wrapper, backend: Backend) -> property:
    return property(lambda layer: wrap(vars(layer)[name], backend), lambda layer, x: vars(layer).__setitem__(name, x))


def _patch_layer(module: ModuleType, family: families.Family, backend: Backend, changes: contextlib.ExitStack) -> bool:
    """Whether it could be. One family that a new release has rebuilt must not stop the users of the others."""
    older = hasattr(module, "chunk_gated_delta_rule")  # its layers choose their functions when they are built
    if missing := [name for name in [family.layer, *(() if older else family.functions)] if not hasattr(module, name)]:
        choice.say_once(f"{family.model} stays as it is, and refuses packed documents: its module has no {missing[0]}")
        return False
    layer = getattr(module, family.layer)
    for name, wrap in family.functions.items():
        if not older:
            changes.enter_context(replaced(module, name, wrap(getattr(module, name), backend)))
        elif name != "causal_conv1d_fn":
            name = name.removeprefix("torch_")
            changes.enter_context(replaced(layer, name, _over_the_layers_own(name, wrap, backend)))
    for name, norm in vars(module).items():
        if name.endswith("RMSNormGated") and getattr(norm, "__module__", None) == module.__name__:
            changes.enter_context(replaced(norm, "forward", norms.gated(norm.forward, backend)))
    if (forward := family.forward) is not None:
        changes.enter_context(wrapped_within(layer, "forward", lambda x: functools.wraps(x)(forward(x, backend))))
    changes.enter_context(replaced(layer, "__call__", around_call(layer.__call__, backend)))
    changes.enter_context(wrapped_within(layer, "forward", functools.partial(around_forward, backend=backend)))
    return True


def _patch_model(module: ModuleType, family: families.Family, backend: Backend, changes: contextlib.ExitStack) -> None:
    if (model := getattr(module, family.model, None)) is None:
        raise RuntimeError(f"{module.__name__} has no {family.model}; this release of transformers is not supported")
    around = AroundModel(model, family.attention, backend)
    changes.callback(around.end)
    changes.enter_context(replaced(model, "__call__", around.wrap(model.__call__)))
    changes.enter_context(wrapped_within(model, "forward", around.wrap))


def patch_transformers(backend: Backend = "auto") -> Patch:
    """Make the gated delta, KDA, Mamba-2 and lightning layers of Hugging Face transformers run on this package.

    It holds for the whole process, for models that exist and for those built later. No weight or checkpoint changes.
    A second call replaces the first. Packed documents are kept apart in every layer.

    Args:
        backend: Passed to the operators. With `"auto"`, a GPU that cannot run the kernels keeps those that
            transformers chose.

    Returns:
        The patch, to undo it.
    """
    global _latest
    check(backend)
    modules = families.modules()
    _latest.undo()
    with contextlib.ExitStack() as changes:  # an error leaves nothing half patched
        patched = []
        for name, module in modules.items():
            _patch_model(module, families.FAMILIES[name], backend, changes)
            if _patch_layer(module, families.FAMILIES[name], backend, changes):
                patched.append(name)
        _latest = Patch(tuple(patched), changes.pop_all())
    return _latest
