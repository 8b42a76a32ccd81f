"""A state that holds no numbers. It notes down what a step does to it, and its reads are sums that wait to be done.

Nothing is multiplied out here. So a later look can see that the key which reads is the very key which writes.
"""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fla_edu.runtime.batching import kind_of

LINEAR = "a read can only be added to reads and tensors, and multiplied or divided by a number or a head's scalar"


class StepError(ValueError):
    """A step that is not linear in its state, or that no kernel fits. The message has the line, and the reason."""


class Term(NamedTuple):
    """`number * prod(factors) * exp(sum(gates)) * x`; or if it is a read, the `state` read with all that for a key."""

    x: Tensor
    state: "State | None" = None
    number: float = 1.0
    factors: tuple[Tensor, ...] = ()  # each is a head's scalar
    gates: tuple[Tensor, ...] = ()


def _width(x: Any) -> int:
    """`D` for a floating-point `[H, D]`, which is the usual case and needs no more checks. Otherwise 0."""
    shape, is_floating = kind_of(x) if isinstance(x, Tensor) else ((), False)
    return shape[1] if is_floating and len(shape) == 2 else 0


def _tensor(what: str, x: Any) -> Tensor:
    if _width(x):
        return x
    if isinstance(x, Sum):
        raise StepError(f"{what} depends on a read, so the step is not linear in the state")
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise StepError(f"{what} is a {getattr(x, 'dtype', type(x).__name__)}; expected a floating-point tensor")
    if x.ndim not in (1, 2):
        raise StepError(f"{what} has shape {list(x.shape)}; expected [H, D], or [H, 1] for a head's scalar")
    return x


def _refuse(what: str) -> NoReturn:
    raise StepError(f"{what} of a read is not allowed: {LINEAR}")


def refuse_in_place(*_: Any) -> NoReturn:
    raise StepError("a step must change nothing in place; write `x = x + y` for `x += y`")


def as_a_gate(g: Any, like: Tensor) -> Tensor:
    """A number serves every head. A lone axis could be the heads or the channels."""
    if _width(g):
        return g
    if isinstance(g, (int, float, numbers.Real)):
        return like.new_full((1,), float(g), dtype=torch.promote_types(like.dtype, torch.float32))
    g = _tensor("the gate", g.reshape(1) if isinstance(g, Tensor) and g.ndim == 0 else g)
    if g.ndim == 1 and g.shape[0] > 1:
        raise StepError(f"the gate has shape {list(g.shape)}; expected g[:, None] for heads, or g[None] for channels")
    return g


def _as_a_factor(factor: Any) -> Tensor:
    if _width(factor) == 1:
        return factor
    if isinstance(factor, Tensor) and (factor.ndim == 0 or not factor.is_floating_point()):
        factor = factor.reshape(factor.shape or (1,)) * 1.0
    if _tensor("a read's factor", factor).shape[-1] != 1:
        raise StepError(
            f"a read's factor has shape {list(factor.shape)}, and no kernel treats a state's columns differently; "
            "expected a head's scalar, [H, 1]. To gate the output, multiply it after the call"
        )
    return factor


class Sum:
    """What `S.read` returns, and what becomes of it: a vector of the values' size that is linear in the state."""

    def __init__(self, terms: tuple[Term, ...]) -> None:
        self.terms = terms

    @staticmethod
    def of(what: str, x: Any) -> "Sum":
        return x if isinstance(x, Sum) else Sum((Term(_tensor(what, x)),))

    def __add__(self, other: Any) -> "Sum":
        if isinstance(other, (int, float)) and other == 0:  # as `sum` starts
            return self
        return Sum(self.terms + Sum.of("what is added to a read", other).terms)

    def __mul__(self, factor: Any) -> "Sum":
        factors: tuple[Tensor, ...]
        if not isinstance(factor, Tensor) and isinstance(factor, (int, float, numbers.Real)):
            number, factors = float(factor), ()
        else:
            number, factors = 1.0, (_as_a_factor(factor),)
        return Sum(tuple([Term(t.x, t.state, t.number * number, t.factors + factors, t.gates) for t in self.terms]))

    def __neg__(self) -> "Sum":
        return self * -1

    def __sub__(self, other: Any) -> "Sum":
        return self + -Sum.of("what is taken from a read", other)

    def __rsub__(self, other: Any) -> "Sum":
        return Sum.of("what a read is taken from", other) + -self

    def __truediv__(self, divisor: Any) -> "Sum":
        return self * (1 / divisor)

    def __rtruediv__(self, other: Any) -> NoReturn:
        _refuse("the reciprocal")

    def __pow__(self, other: Any) -> NoReturn:
        _refuse("a power")

    def __abs__(self) -> NoReturn:
        _refuse("abs")

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse("indexing")

    def __bool__(self, *_: Any) -> NoReturn:
        _refuse("a test")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f".{name}")

    __radd__, __rmul__ = __add__, __mul__
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refuse_in_place
    __hash__ = object.__hash__
    __array_ufunc__ = None  # so that NumPy's numbers leave a product to us

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, given: Any = (), options: Any = None) -> "Sum":
        """PyTorch calls this for any function that is given a read, and for a tensor's operators."""
        if function not in OPERATORS or options:
            _refuse(getattr(function, "__name__", "that function"))
        left, right = given
        return OPERATORS[function][0](left, right) if isinstance(left, Sum) else OPERATORS[function][1](right, left)


OPERATORS: dict[Any, tuple[Any, Any]] = {  # what each does with a read on its left, and on its right
    function: methods
    for name, methods in {
        "add": (Sum.__add__, Sum.__add__), "sub": (Sum.__sub__, Sum.__rsub__), "mul": (Sum.__mul__, Sum.__mul__),
        "div": (Sum.__truediv__, Sum.__rtruediv__),
    }.items()
    for function in (getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__"))
}


class State:
    """The state that enters a token; or the one `before`, after a decay by `gate` or a write of `value` at `key`.

    `like` is any of the inputs, for its device.
    """

    def __init__(
        self, like: Tensor, before: "State | None" = None, gate: Tensor | None = None, key: Tensor | None = None,
        value: Sum | None = None,
    ) -> None:
        self.like, self.before, self.gate, self.key, self.value = like, before, gate, key, value
        self.history: tuple[State, ...] = () if before is None else (*before.history, before)
        self.family: list[State] = [] if before is None else before.family  # all that the step has made
        self.family.append(self)
        self.used = False

    def decay(self, g: Tensor | float) -> "State":
        """`diag(exp(g)) S`, for a logarithm `g` of a head's decay, or of one for each channel of the keys."""
        self.used = True
        return State(self.like, self, gate=as_a_gate(g, self.like))

    def write(self, key: Tensor, value: "Tensor | Sum") -> "State":
        """`S + key value^T`."""
        self.used = True
        written = State(self.like, self, key=_tensor("the key", key), value=Sum.of("the value", value))
        earlier = [state for state in written.history if state.writes_a_read]
        if earlier and not all(term.state is None or term.state.follows(earlier[-1]) for term in written.terms):
            raise StepError(
                "this writes a read from before an earlier write of a read, so the transition may have a rank "
                "above 1, and no kernel fits. If both write the same read, write it once, at the sum of their keys"
            )
        return written

    def read(self, key: Tensor) -> Sum:
        """`S^T key`."""
        self.used = True
        return Sum((Term(_tensor("the key", key), self),))

    def __mul__(self, other: Any) -> NoReturn:
        raise StepError("the state is no tensor; expected S.decay(g), S.write(key, value) or S.read(key)")

    __rmul__ = __add__ = __radd__ = __sub__ = __matmul__ = __rmatmul__ = __mul__

    @property
    def terms(self) -> tuple[Term, ...]:
        return () if self.value is None else self.value.terms

    @property
    def writes_a_read(self) -> bool:
        return any(term.state is not None for term in self.terms)

    def follows(self, other: "State") -> bool:
        return self is other or any(state is other for state in self.history)
