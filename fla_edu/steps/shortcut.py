"""A step that only hands its inputs to an operator need not be lowered at every call.

The step itself always runs, on the call's own inputs, so whatever it reads from elsewhere is fresh. Only the lowering
is remembered, which depends on nothing but the step's `outline`. No tensor is kept.
"""

from typing import Any, NamedTuple

from torch import Tensor

from fla_edu.ops.variants import Variant
from fla_edu.steps.symbols import State, Sum, Term

Outline = list[Any]


class Shortcut(NamedTuple):
    outline: Outline
    variant: Variant
    sources: dict[str, str]  # for each tensor of the operator, the step's input that it is
    scale: float


def outline_of(result: Any, entering: State, token: dict[str, Tensor], given: dict[str, Any]) -> Outline | None:
    """All that a step did, with names for its tensors and numbers for its states; and the kinds of its inputs.

    None if it used any tensor but those of its `token`, which is one of those `given`.
    """
    if type(result) is not tuple or tuple(map(type, result)) != (State, Sum):
        return None
    names: dict[int, Any] = {id(None): None}
    names.update(zip(map(id, token.values()), token, strict=True))
    names.update((id(state), n) for n, state in enumerate(entering.family))

    def of(terms: tuple[Term, ...]) -> Outline:
        return [(names[id(t.x)], names[id(t.state)], t.number, [names[id(x)] for x in t.factors]) for t in terms]

    try:
        states = [
            (names[id(s.before)], names[id(s.gate)], names[id(s.key)], of(s.terms), s.used) for s in entering.family
        ]
        kinds = [(name, given[name].shape[2:], given[name].dtype) for name in token]
        return [states, names[id(result[0])], of(result[1].terms), kinds]
    except KeyError:
        return None


def sources_of(part: dict[str, Tensor], token: dict[str, Tensor]) -> dict[str, str]:
    """For those of a part's tensors that are inputs of the step, their names there."""
    return {name: source for name, x in part.items() for source, t in token.items() if x is t}


def are_as_given(operands: dict[str, Tensor], sources: dict[str, str], given: dict[str, Any]) -> bool:
    """Whether each of an operator's tensors is an input that needed no cast, and no more heads or channels."""
    return operands.keys() == sources.keys() and all(
        (x.shape, x.dtype) == (given[sources[name]].shape, given[sources[name]].dtype) for name, x in operands.items()
    )
