"""What passes between `api.py` and the kernels' host code."""

from typing import Literal, NamedTuple

from torch import Tensor

Algorithm = Literal["chunk", "decode", "quadratic"]
EPSILON = 1e-10  # in the normaliser's denominator


class Inputs(NamedTuple):
    """A call's checked tensors. The backward returns their gradients in the same record, with None for any it skips."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # [B, T, H], or [H] for one gate per head
    initial: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    want_final: bool
    algorithm: Algorithm
    gates_name: str = ""  # the argument that the gates came from, for an error to name. Empty for a fixed schedule


class NoncausalInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor


class NoncausalOptions(NamedTuple):
    """There are none."""


class Quotient(NamedTuple):
    """What the normaliser's forward saves, in float32."""

    o: Tensor
    inverse: Tensor  # [B, T, H], of the denominator
