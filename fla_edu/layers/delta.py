"""The layers whose states correct what they hold."""

from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from fla_edu import ops
from fla_edu.layers.mixer import Mixer
from fla_edu.layers.parts import EPSILON, Decay, GatedNorm, Past, Projection, gate_from, low_rank, wide
from fla_edu.ops import variants
from fla_edu.ops.common import checks


class DeltaNet(Mixer):
    """DeltaNet (Yang et al., 2024): a convolution, `q` and `k` of length 1, a sigmoid `beta`, and a norm for each head.

    `negative_eigenvalues` doubles `beta`, so that a step can reflect the state (Grazzi et al., 2024). The three layers
    below take it too.
    """

    _VARIANT, _CONV_SIZE, _STEPS_IN_PLACE = variants.DELTA, 4, True
    _SILU_GATE = True  # or else a sigmoid

    def __init__(self, hidden_size: int, num_heads: int, *, negative_eigenvalues: bool = False, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.negative_eigenvalues = checks.flag("negative_eigenvalues", negative_eigenvalues)
        self.step, self.norm = Projection(hidden_size, num_heads), GatedNorm(self.value_size, silu=self._SILU_GATE)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"negative_eigenvalues": self.negative_eigenvalues}

    def _raw_step(self) -> dict[str, bool]:
        return {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": self.negative_eigenvalues}

    def _can_scale(self, past: Past) -> bool:
        """The convolution rounds what it has scaled. A reflection along a key that is a little too long would grow."""
        return super()._can_scale(past) and not self.negative_eigenvalues

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        unit = self._can_scale(past)
        q, k, v, b = self._project(x, cu_seqlens, past, self.step, silu=True, unit=unit)
        o = self._recur(
            ops.chunk_delta_rule, ops.fused_recurrent_delta_rule, (q, k, v, b), cu_seqlens, past,
            use_qk_l2norm_in_kernel=not unit, **self._raw_step(),
        )
        return self.norm(o, None, self.backend).flatten(2)


class GatedDeltaNet(DeltaNet):
    """Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): `DeltaNet` with Mamba-2's decay, and a SiLU gate."""

    _VARIANT = variants.GATED_DELTA

    def _build(self) -> None:
        self.time, self.decay = Projection(self.hidden_size, self.num_heads), Decay(self.num_heads)
        self.gate = Projection(self.hidden_size, self.out.in_features)

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        unit = self._can_scale(past)  # the convolution gives q and k length 1, or else the operator does
        q, k, v, a, b, z = self._project(x, cu_seqlens, past, self.time, self.step, self.gate, silu=True, unit=unit)
        g, raw_gate = gate_from(self.decay, a)
        o = self._recur(
            ops.chunk_gated_delta_rule, ops.fused_recurrent_gated_delta_rule, (q, k, v, g, b), cu_seqlens, past,
            use_qk_l2norm_in_kernel=not unit, **raw_gate, **self._raw_step(),
        )
        return self.norm(o, z, self.backend).flatten(2)


class KDA(DeltaNet):
    """Kimi Delta Attention (Kimi Team, 2025): `GatedDeltaNet` with a time for each channel, and a sigmoid gate.

    Both come from projections whose rank is the head size.
    """

    _VARIANT, _SILU_GATE = variants.KDA, False

    def _gated_size(self) -> int:
        return self.key_size

    def _build(self) -> None:
        H, size = self.num_heads, self._gated_size()
        self.time, self.decay = low_rank(self.hidden_size, size, H * size), Decay(H, size)
        self.gate = low_rank(self.hidden_size, self.value_size, self.out.in_features)

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        unit = self._can_scale(past)
        q, k, v, a, b, z = self._project(x, cu_seqlens, past, self.time, self.step, self.gate, silu=True, unit=unit)
        g, raw_gate = gate_from(self.decay, a)
        o = self._recur(
            ops.chunk_kda, ops.fused_recurrent_kda, (q, k, v, g, b), cu_seqlens, past,
            use_qk_l2norm_in_kernel=not unit, **raw_gate, **self._raw_step(),
        )
        return self.norm(o, z, self.backend).flatten(2)


class GatedOja(KDA):
    """`KDA` in the mirror: the values have length 1 and the decays, and the keys are left as they are.

    The gated Oja rule was published as an operator, without a layer, so this one is our own.
    """

    _VARIANT = variants.OJA

    def _gated_size(self) -> int:
        return self.value_size

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, a, b, z = self._project(x, cu_seqlens, past, self.time, self.step, self.gate, silu=True)
        v, (g, raw_gate) = normalize(wide(v), dim=3, eps=EPSILON).to(v.dtype), gate_from(self.decay, a)
        o = self._recur(
            ops.chunk_gated_oja_rule, ops.fused_recurrent_gated_oja_rule, (q, k, v, g, b), cu_seqlens, past,
            use_q_l2norm=True, **raw_gate, **self._raw_step(),
        )
        return self.norm(o, z, self.backend).flatten(2)
