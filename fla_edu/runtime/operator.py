"""From a family's forward and backward to an operator that autograd and `torch.compile` can use.

An eager call goes straight to the family, as PyTorch's dispatcher would cost more than a short kernel does. A call that
is `transforms.intercepted` goes through a custom operation, whose schema is read from the annotations.

Private API: an eager call skips the Python half of `Function.apply`, which only serves `torch.func`. Tested with torch
2.11 to 2.16, and off with `FLA_EDU_REPLAY=0`. It can go when that half costs less than a few microseconds.
"""

import ast
import functools
import itertools
import typing
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from fla_edu.runtime import backend as backends
from fla_edu.runtime import replay, transforms
from fla_edu.runtime.backend import precision, uses_kernels

Function = TypeVar("Function", bound=Callable[..., Any])
Inputs = TypeVar("Inputs", bound=tuple[Tensor | None, ...])
Options = TypeVar("Options", bound=tuple[Any, ...])


class Mode(NamedTuple):
    """How a call is to be computed."""

    kernels: bool  # or else the PyTorch back end
    training: bool  # a backward will follow
    precision: str  # of `tl.dot`, for float32 tiles
    portable: bool = False  # the caller wants no kernel that is written for one architecture


class Results(NamedTuple):
    o: Tensor
    final: Tensor | None = None  # the states, or whatever else a later call goes on from
    saved: Any = None  # the family's record of what its backward needs besides the inputs. Only when training


class Upstream(NamedTuple):
    """What autograd hands to a backward."""

    do: Tensor
    dfinal: Tensor | None
    wanted: frozenset[str]  # the inputs that need a gradient. The others' may be left out


def needs_gradient(*tensors: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


@functools.cache
def _digest_of_the_code() -> int:
    digest = 0
    for path in sorted(Path(__file__).parents[1].glob("ops/**/*.py")):
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):  # a docstring
                node.value.value = ""
        digest = zlib.crc32(ast.dump(tree).encode(), digest)
    return digest


@torch.compiler.assume_constant_result
def edition() -> int:
    """An argument that changes with the operators' code. The sizes of what a forward saves follow the launch settings,
    and `torch.compile` would otherwise find the old ones in its cache on disk."""
    return _digest_of_the_code()


def opaque(name: str, shapes: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Function], Function]:
    """Make a function without a backward one operation for whatever intercepts it. `shapes` makes empty results."""

    def decorate(function: Function) -> Function:
        operation = torch.library.custom_op(f"fla_edu::{name}", function, mutates_args=mutates)
        operation.register_fake(shapes)

        def call(*arguments: Any) -> Any:
            if not transforms.intercepted(arguments):
                return function(*arguments)
            transforms.refuse_the_rest(arguments)
            return operation(*arguments)

        call.__doc__ = function.__doc__
        return cast(Function, call)

    return decorate


class Operator(Generic[Inputs, Options]):
    """A family's computation, made differentiable. Its three records are named tuples:

    - `Inputs` holds tensors or None, and the first gives the device and dtype. Gradients come back in it too.
    - `Options` holds floats, bools and strings.
    - `Saved`, the annotation of `backward`'s third argument, holds tensors or None. What a forward did not
      save is None. A family that never saves anything annotates it as `None`.

    `shapes` returns what `forward` would, but empty, and must not branch on the number of tokens or sequences.
    """

    def __init__(
        self, name: str, *, forward: Callable[[Inputs, Options, Mode], Results],
        backward: Callable[[Inputs, Options, Any, Upstream, Mode], Inputs],
        shapes: Callable[[Inputs, Options, Mode], Results], final_has_gradient: bool = True,
    ) -> None:
        self.name, self.forward, self.backward, self.final_has_gradient = name, forward, backward, final_has_gradient
        self.inputs, self.options, saved, *_ = typing.get_type_hints(backward).values()
        self.saved, self.saved_count = saved, len(getattr(saved, "_fields", ()))

        tensors = [f"Tensor? {field}" for field in self.inputs._fields]
        options = [f"{_schema_type(kind)} {field}" for field, kind in typing.get_type_hints(self.options).items()]
        self.arguments = arguments = ", ".join([*tensors, *options, "str backend", "bool training", "int edition"])
        self.forward_operation = torch.library.custom_op(
            f"fla_edu::{name}", functools.partial(self._flat_forward, forward), mutates_args=(),
            schema=f"({arguments}) -> (Tensor{', Tensor?' * (1 + self.saved_count)})",
        )
        self.forward_operation.register_fake(functools.partial(self._flat_forward, shapes))
        self.forward_operation.register_autograd(self._differentiate_operation, setup_context=self._remember_operation)
        self.backward_operation = torch.library.custom_op(
            f"fla_edu::{name}_backward", functools.partial(self._flat_backward, backward), mutates_args=(),
            schema=f"(Tensor?[] saved, Tensor do, Tensor? dfinal, bool[] wanted, {arguments})"
            f" -> ({', '.join(['Tensor?'] * len(tensors))})",
        )
        self.backward_operation.register_fake(functools.partial(self._flat_backward, self._gradient_shapes))

    def __call__(self, x: Inputs, options: Options, backend: str) -> tuple[Tensor, Tensor | None]:
        """The output and the final states."""
        training = needs_gradient(*x)
        if transforms.intercepted(x):
            transforms.refuse_the_rest(x)
            o, final, *_ = self.forward_operation(*x, *options, backend, training, edition())
        elif training:
            o, final = _apply_eagerly(*x, (self, x, options, backend))
        else:
            o, final, _ = self.forward(x, options, _mode(x, backend, training))
        return o, final

    # Autograd, for both routes.

    def remember(self, ctx: Any, x: Sequence[Any], options: Any, backend: str, final: Any, saved: Any) -> None:
        ctx.save_for_backward(*x, *saved or ())
        ctx.call = self, options, backend
        if final is not None and not self.final_has_gradient:
            ctx.mark_non_differentiable(final)

    def differentiate(self, ctx: Any, do: Tensor, dfinal: Tensor | None) -> Sequence[Tensor | None]:
        """A gradient or None for each input."""
        (_, options, backend), tensors, count = ctx.call, ctx.saved_tensors, len(self.inputs._fields)
        x, saved, wanted = self.inputs._make(tensors[:count]), tensors[count:], ctx.needs_input_grad[:count]
        if torch.is_grad_enabled():  # `create_graph`
            with torch.no_grad():
                gradients = self._gradients(x, options, backend, saved, do, dfinal, wanted)
            return transforms.first_order(gradients, (*x, do, dfinal))
        return self._gradients(x, options, backend, saved, do, dfinal, wanted)

    def _gradients(
        self, x: Inputs, options: Options, backend: str, saved: Sequence[Tensor | None], do: Tensor,
        dfinal: Tensor | None, wanted: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        transforms.refuse_batched(do)
        if transforms.intercepted((*x, do, dfinal)):
            transforms.refuse_the_rest((do, dfinal))
            return self.backward_operation(list(saved), do, dfinal, wanted, *x, *options, backend, True, edition())
        upstream = self._upstream(do, dfinal, wanted)
        return _only(wanted, self.backward(x, options, self._saved(saved), upstream, _mode(x, backend, True)))

    def _saved(self, tensors: Sequence[Tensor | None]) -> Any:
        return self.saved._make(tensors or [None] * self.saved_count) if self.saved_count else None

    def _upstream(self, do: Tensor, dfinal: Tensor | None, wanted: Sequence[bool]) -> Upstream:
        return Upstream(do, dfinal if self.final_has_gradient else None, _names(self.inputs, tuple(wanted)))

    # The custom operations, which take and return the records' members one by one.

    def records(self, flat: Sequence[Any]) -> tuple[Inputs, Options, str, bool]:
        *members, backend, training, _ = flat
        count = len(self.inputs._fields)
        return self.inputs._make(members[:count]), self.options._make(members[count:]), backend, training

    def _flat_forward(self, forward: Callable[..., Results], *flat: Any) -> tuple[Tensor | None, ...]:
        x, options, backend, training = self.records(flat)
        o, final, saved = forward(x, options, _mode(x, backend, training))
        return o, final, *(saved if saved and training else [None] * self.saved_count)

    def _flat_backward(
        self, backward: Callable[..., Inputs], saved: list[Tensor | None], do: Tensor, dfinal: Tensor | None,
        wanted: list[bool], *flat: Any,
    ) -> tuple[Tensor | None, ...]:
        x, options, backend, _ = self.records(flat)
        found = backward(x, options, self._saved(saved), self._upstream(do, dfinal, wanted), _mode(x, backend, True))
        return _only(wanted, found)

    def _gradient_shapes(self, x: Inputs, *_: Any) -> Inputs:
        return self.inputs._make(None if tensor is None else tensor.new_empty(tensor.shape) for tensor in x)

    def _remember_operation(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor | None]) -> None:
        (x, options, backend, training), (_, final, *saved) = self.records(inputs), output
        if not training:  # a graph that was traced without gradients, and is now trained
            with torch.no_grad():
                _, _, *saved = self.forward_operation(*x, *options, backend, True, edition())
        self.remember(ctx, x, options, backend, final, [t if t is None else t.detach() for t in saved])

    def _differentiate_operation(self, ctx: Any, do: Tensor, dfinal: Tensor | None, *_: Any) -> tuple[Any, ...]:
        return *self.differentiate(ctx, do, dfinal), *[None] * (len(self.options._fields) + 3)


@functools.cache
def _names(record: Any, chosen: tuple[bool, ...]) -> frozenset[str]:
    return frozenset(itertools.compress(record._fields, chosen))


def _only(wanted: Sequence[bool], gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    return tuple([gradient if is_wanted else None for is_wanted, gradient in zip(wanted, gradients, strict=True)])


def _schema_type(annotation: Any) -> str:
    return "str" if typing.get_origin(annotation) is typing.Literal else annotation.__name__


@functools.cache
def _known_mode(backend: str, device: torch.device, dtype: torch.dtype, training: bool, precision: str) -> Mode:
    kernels = uses_kernels(backend, device, dtype)
    return Mode(kernels=kernels, training=training, precision=precision, portable=backend == "portable")


def _mode(x: Any, backend: str, training: bool) -> Mode:
    dtype, device = x[0].dtype, x[0].device
    find = _known_mode.__wrapped__ if backends.pretending else _known_mode  # a pretence must not be remembered
    return find(backend, device, dtype, training, precision(dtype))


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        operator, x, options, backend = arguments[-1]  # the tensors before it are those of `x`, for autograd to see
        o, final, saved = operator.forward(x, options, _mode(x, backend, True))
        operator.remember(ctx, x, options, backend, final, saved)
        return o, final

    @staticmethod
    def backward(ctx: Any, do: Tensor, dfinal: Tensor | None) -> Any:
        return *ctx.call[0].differentiate(ctx, do, dfinal), None


_apply_eagerly: Any = super(torch.autograd.Function, Eager).apply if replay.ENABLED else Eager.apply
