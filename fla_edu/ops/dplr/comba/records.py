"""What passes between `operator.py` and the kernels' host code. What a forward saves is the delta rule's `Saved`."""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """A call's checked tensors. The backward returns their gradients in the same record."""

    q: Tensor
    k: Tensor
    v: Tensor
    p: Tensor  # shaped and typed like k
    g: Tensor
    beta: Tensor
    initial: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    normalise: bool  # q, k and p
    want_final: bool
