"""What passes between `operator.py` and the kernels' host code. What a forward saves is DPLR's `Saved`."""

from typing import NamedTuple

from torch import Tensor

from fla_edu.ops.common.activation_naive import Form


class Inputs(NamedTuple):
    """A call's checked tensors. The backward returns their gradients in the same record."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    b: Tensor
    w: Tensor
    A_log: Tensor | None  # these two are only for a raw `g`
    dt_bias: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    normalise: bool  # both q and k
    g_form: Form  # these two are members of an `Activation`
    g_bound: float
    want_final: bool
