"""A layer around a recurrence of your own."""

import zlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fla_edu.layers.mixer import Mixer
from fla_edu.layers.parts import Decay, GatedNorm, Past, Projection, wide
from fla_edu.ops import variants
from fla_edu.ops.common.l2norm_naive import normalise
from fla_edu.steps import Recurrence

KINDS = "gate", "key_gate", "step_size", "scalar", "key", "value"


class Source(nn.Module):
    """Makes one of a step's inputs from the hidden states."""

    def __init__(self, kind: str, hidden_size: int, H: int, K: int, V: int) -> None:
        super().__init__()
        self.kind, self.shape = kind, {"key_gate": (H, K), "key": (H, K), "value": (H, V)}.get(kind, (H,))
        self.projection = Projection(hidden_size, H * self.shape[-1] if len(self.shape) == 2 else H)
        self.decay = Decay(*self.shape) if kind.endswith("gate") else None

    def forward(self, x: Tensor) -> Tensor:
        y = self.projection(x)
        if self.decay is not None:
            return self.decay(y)[0]
        y = y.unflatten(2, self.shape)
        return wide(y).sigmoid() if self.kind == "step_size" else wide(y) if self.kind == "scalar" else y


class Recurrent(Mixer):
    """`GatedDeltaNet`, with any `fla_edu.recurrence` in the place of its operator.

    The step gets `q`, `k` and `v` by those names, after the convolution. `k` has length 1, and `q` `K ** -0.5`.

    Args:
        rule: The recurrence.
        inputs: The kind of each of the step's other inputs, by its name. Each gets a projection. A `"gate"` or a
            `"key_gate"` is Mamba-2's log decay, for a head or for each channel. A `"step_size"` is a sigmoid for each
            head. A `"scalar"`, a `"key"` or a `"value"` is as the projection gives it, with 1, `K` or `V` numbers.
        **options: Those of `Mixer`.
    """

    _VARIANT, _CONV_SIZE = variants.DPLR, 4

    def __init__(
        self, hidden_size: int, num_heads: int, rule: Recurrence, inputs: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(rule, Recurrence):
            raise TypeError(f"rule is a {type(rule).__name__}; expected a step under @fla_edu.recurrence")
        inputs, names = dict(inputs or {}), set(rule.inputs)
        if not names - rule.defaults.keys() <= {*"qkv", *inputs} <= names or inputs.keys() & {*"qkv"}:
            raise ValueError(
                f"inputs has {list(inputs)}, and the step takes {list(rule.inputs)}; expected a step with q, k and v, "
                "and a kind for each of its other inputs"
            )
        if wrong := [kind for kind in inputs.values() if kind not in KINDS]:
            raise ValueError(f"inputs has the kind {wrong[0]!r}; expected one of {', '.join(KINDS)}")
        super().__init__(hidden_size, num_heads, **options)
        sizes = hidden_size, num_heads, self.key_size, self.value_size
        self.rule, self.names = rule, [name for name in rule.inputs if name in inputs]
        self.sources = nn.ModuleList(Source(inputs[name], *sizes) for name in self.names)
        self.norm, self.gate = GatedNorm(self.value_size), Projection(hidden_size, self.out.in_features)

    def _options(self) -> dict[str, Any]:
        kinds = [(name, source.kind) for name, source in zip(self.names, self.sources, strict=True)]
        name = self.rule.__name__.encode("ascii", "replace")[:64].decode()  # the record has a fixed size
        return super()._options() | {"rule": name, "inputs": f"{zlib.crc32(repr(kinds).encode()):08x}"}

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, z = self._project(x, cu_seqlens, past, self.gate, silu=True)
        q, k = (normalise(wide(q)) * self.key_size**-0.5).to(q.dtype), normalise(wide(k)).to(k.dtype)
        others = {name: source(x) for name, source in zip(self.names, self.sources, strict=True)}
        o = self._recur(self.rule, self.rule, (), cu_seqlens, past, q=q, k=k, v=v, **others)
        return self.norm(o, z, self.backend).flatten(2)
