"""What replaces the `forward` of a family's gated norm.

The families, and the releases, differ in the activation and in whether the gate comes first, and do not always say so.
So each kind of norm is tried once on a few numbers, and is replaced only by a form that gives the same result.
"""

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fla_edu.integrations import choice
from fla_edu.integrations.functions import Function
from fla_edu.ops.fused.norm_gate import WIDEST_GROUP, NormInputs, Options, norm_and_gate
from fla_edu.runtime import transforms

SETTINGS = "variance_epsilon", "activation", "group_size", "n_groups", "norm_before_gate"


@functools.cache
def _form_of(theirs: Function, D: int, settings: tuple[Any, ...]) -> Options | None:
    known = {name: value for name, value in zip(SETTINGS, settings, strict=True) if value is not None}
    size, eps = known.get("group_size", D // known.get("n_groups", 1)), known.get("variance_epsilon")
    if eps is None or D % size or size > WIDEST_GROUP:
        return None
    numbers = torch.arange(5 * D, dtype=torch.float32, device="cpu").square().sin().view(5, D)
    tiny = torch.tensor([[1.0], [eps**0.5]], dtype=torch.float32, device="cpu")  # in the second row, `eps` counts
    probe = NormInputs(x=(numbers[:2] * tiny)[None], g=numbers[None, 2:4], weight=numbers[4], bias=None)
    try:
        want = theirs(SimpleNamespace(weight=probe.weight, **known), probe.x, probe.g)
    except AttributeError:  # it has a part that we do not know
        return None
    for silu, gate_first in itertools.product((True, False), repeat=2):
        form = Options(silu=silu, gate_first=gate_first, size=size, eps=float(eps))
        if torch.allclose(norm_and_gate(probe, form, "torch"), want, rtol=1e-4, atol=1e-5):
            return form
    return None


def gated(theirs: Function, backend: str) -> Function:
    """`torch.compile` keeps transformers' lines, which it fuses by itself."""

    @functools.wraps(theirs)
    def forward(norm: nn.Module, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        x, weight, form = hidden_states, getattr(norm, "weight", None), None
        if gate is not None and weight is not None and not transforms.intercepted((x, gate, weight)):
            if choice.on_our_kernels(backend, x) and gate.shape == x.shape and weight.shape == x.shape[-1:]:
                form = _form_of(theirs, len(weight), tuple(vars(norm).get(name) for name in SETTINGS))
        if form is None:
            return theirs(norm, x, gate)
        return norm_and_gate(NormInputs(x=x, g=gate, weight=weight, bias=None), form, backend)

    return forward
