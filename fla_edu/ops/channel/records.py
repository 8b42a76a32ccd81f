"""What passes between `api.py` and the kernels' host code."""

from typing import Any, NamedTuple

from torch import Tensor

from fla_edu.ops.common.activation_naive import Form


class Inputs(NamedTuple):
    """A call's checked tensors, by the caller's names. The backward returns their gradients in the same record."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor  # shaped like k; for Oja's rule, like v
    beta: Tensor | None  # GLA has none
    A_log: Tensor | None  # these two are only for a raw `g`
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    mirrored: bool  # Oja's rule
    normalise_q: bool
    normalise_k: bool
    g_form: Form  # these four are members of an `Activation`
    g_bound: float
    beta_form: Form
    beta_bound: float
    want_final: bool
    decoding: bool  # the caller asked for the decode kernel


class Saved(NamedTuple):
    """The portable kernels save the members of `Cuts`, and the inverses, which are half the size of `q`. The rest of
    `Prepared` is up to 3.5 times that size, so their backward prepares it again. Hopper's save the `Cuts` and
    their `KeptChunks`."""

    carries: Tensor
    transitions: Tensor
    inverses: Any = None
    states: Any = None
    scores: Any = None
    gates: Any = None
    finest: Any = None
    units: Any = None
