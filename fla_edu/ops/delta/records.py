"""What passes between `api.py` and the kernels' host code."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_edu.ops.common.activation_naive import Form


class Inputs(NamedTuple):
    """A call's checked tensors. The backward returns their gradients in the same record."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None  # the plain delta rule has none
    beta: Tensor
    A_log: Tensor | None  # these two are only for a raw `g`
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    normalise: bool  # both q and k
    g_form: Form  # these four are members of an `Activation`
    g_bound: float
    beta_form: Form
    beta_bound: float
    want_final: bool
    decoding: bool  # the caller asked for the decode kernel


class Saved(NamedTuple):
    """The portable kernels save the members of `Cuts` and of `Prepared`, and Hopper's the transitions and `Kept`.

    With heads of 128, the inverses and scores together are the size of `q`. Finding them again in the backward would
    make a training call a tenth slower.
    """

    transitions: Tensor
    carries: Any = None
    weights: Any = None
    across: Any = None
    norms: Any = None
    inverses: Any = None
    scores: Any = None
    states: Any = None
    units: Any = None
