"""The layers whose states only decay and add."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, logsigmoid, silu

from fla_edu import ops
from fla_edu.layers import packing, reuse
from fla_edu.layers.mixer import Layout, Mixer, check_count
from fla_edu.layers.parts import UNIFORM, Decay, GatedNorm, Norm, Past, Projection, Undecayed, low_rank, wide
from fla_edu.ops import variants
from fla_edu.ops.fused.rotary import rotate


class LinearAttention(Mixer):
    """Linear attention (Katharopoulos et al., 2020): features `elu + 1`, and a normaliser. It has no gate."""

    _VARIANT, _INITS = variants.LINEAR, (UNIFORM, UNIFORM)

    def _memory(self, capacity: int | None, wide: torch.dtype) -> Layout:
        return super()._memory(capacity, wide) | {"key_sum": ((1, self.num_heads, self.key_size), wide)}

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v = self._project(x, cu_seqlens, past)
        inputs, chunk, decode = (elu(q) + 1, elu(k) + 1, v), ops.chunk_linear_attn, ops.fused_recurrent_linear_attn
        if not isinstance(past, dict):
            return self._recur(chunk, decode, inputs, cu_seqlens, past).flatten(2)
        initial = past["state"], past["key_sum"]
        o, final = decode(*inputs, None, initial, True, cu_seqlens=cu_seqlens, backend=self.backend)
        past["state"], past["key_sum"] = final[0].detach(), final[1].detach()
        return o.flatten(2)


class Retention(Mixer):
    """RetNet's multi-scale retention (Sun et al., 2023): rotary positions, a norm for each head, and a SiLU gate.

    `V` is twice `K` by default, and `K` must be even.
    """

    _VARIANT, _STEPS_IN_PLACE = variants.RETENTION, True
    _INITS = functools.partial(nn.init.xavier_uniform_, gain=2**-2.5), nn.init.xavier_uniform_

    def _usual_sizes(self, width: int) -> tuple[int, int]:
        return width, 2 * width

    def _build(self) -> None:
        if self.key_size % 2:
            raise ValueError(f"key_size is {self.key_size}; expected an even number, as channels are rotated in pairs")
        self.gate = Projection(self.hidden_size, self.out.in_features, init=self._INITS[0])
        self.norm = GatedNorm(self.value_size, learned=False, centre=True)

    def _memory(self, capacity: int | None, wide: torch.dtype) -> Layout:
        return super()._memory(capacity, wide) | {"lengths": ((), torch.int32), "seen": ((), torch.int32)}

    def _check_cache(self, cache: Any, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> None:
        if isinstance(cache, dict) and "lengths" in cache:
            cache = {"seen": cache["lengths"]} | cache  # which format 1 lacks
        super()._check_cache(cache, x, real, cu_seqlens)
        reuse.check_state_not_lowered(cache["lengths"], cache["seen"])

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, z = self._project(x, cu_seqlens, past, self.gate)
        q, k = rotate(q, k, packing.positions(x, cu_seqlens, past), backend=self.backend)
        o = self._recur(ops.chunk_retention, ops.fused_recurrent_retention, (q, k, v), cu_seqlens, past)
        if isinstance(past, dict):
            past["lengths"] = past["seen"] = past["lengths"] + packing.counts(x, cu_seqlens)
        return self.norm(o, z, self.backend).flatten(2)


class LightningAttention(Mixer):
    """TransNormerLLM's layer (Qin et al., 2023): SiLU on `q` and `k`, one norm over all heads, and a linear gate.

    `layer_idx` and `num_layers` choose the slopes. The paper's optional learned rotation is left out.
    """

    _VARIANT, _STEPS_IN_PLACE = variants.LIGHTNING, True

    def __init__(
        self, hidden_size: int, num_heads: int, *, layer_idx: int = 0, num_layers: int = 1, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_layers = check_count("num_layers", num_layers)
        self.layer_idx = check_count("layer_idx", layer_idx, 0, num_layers)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"layer_idx": self.layer_idx, "num_layers": self.num_layers}

    def _build(self) -> None:
        self.gate, self.norm = Projection(self.hidden_size, self.out.in_features), Norm(self.out.in_features, False)

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, z = self._project(x, cu_seqlens, past, self.gate)
        if self.conv is None:
            q, k = silu(q), silu(k)
        inputs = q, k, v, self.layer_idx, self.num_layers, 1.0
        o = self._recur(ops.chunk_lightning_attn, ops.fused_recurrent_lightning_attn, inputs, cu_seqlens, past)
        return self.norm(o.flatten(2)) * z


class Mamba2(Mixer, Undecayed):
    """Mamba-2's layer (Dao and Gu, 2024), over simple GLA. Its `C`, `B` and `x` are our `q`, `k` and `v`.

    By default all heads share one `q` and `k`, of size 128, and `V` is twice `hidden_size / num_heads`. `dt` sets both
    the decay and the size of the write, `v` also skips past the state, and the gate comes before the norm.

    `num_key_heads` is the paper's number of groups. Each group of heads has its own `q`, `k` and norm.
    """

    _VARIANT, _INITS = variants.SIMPLE_GLA, (UNIFORM, UNIFORM)
    _CONV_SIZE, _CONV_BIAS, _SHARES_KEYS, _STEPS_IN_PLACE = 4, True, True, True
    _UNDECAYED = ("skip",)

    def _usual_sizes(self, width: int) -> tuple[int, int]:
        return 128, 2 * width

    def _build(self) -> None:
        self.gate = Projection(self.hidden_size, self.out.in_features, init=UNIFORM)
        self.time, self.decay = Projection(self.hidden_size, self.num_heads, init=UNIFORM), Decay(self.num_heads)
        self.skip = nn.Parameter(torch.ones(self.num_heads))
        self.norm = GatedNorm(self.out.in_features, groups=self.num_key_heads, gate_first=True)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.skip)

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, a, z = self._project(x, cu_seqlens, past, self.time, self.gate, silu=True)
        g, dt = self.decay(a)
        inputs = q, k, v * dt[..., None].to(v.dtype), g
        o = self._recur(ops.chunk_simple_gla, ops.fused_recurrent_simple_gla, inputs, cu_seqlens, past, scale=1.0)
        return self.norm(torch.addcmul(o, v, self.skip[:, None].to(v.dtype)).flatten(2), z, self.backend)


class Based(Mixer):
    """Based's Taylor attention (Arora et al., 2024), with `K = 16` by default. It has no gate and no output norm.

    The paper's model also has layers of sliding-window attention and of convolutions, which are not here.
    """

    _VARIANT = variants.BASED

    def _usual_sizes(self, width: int) -> tuple[int, int]:
        return 16, width

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v = self._project(x, cu_seqlens, past)
        if self.num_key_heads != self.num_heads:  # its operator shares no heads
            q, k = (t.repeat_interleave(self.num_heads // self.num_key_heads, 2) for t in (q, k))
        return self._recur(ops.chunk_based, ops.fused_recurrent_based, (q, k, v), cu_seqlens, past).flatten(2)


class GLA(Mixer):
    """Gated linear attention (Yang et al., 2023): gates `logsigmoid / 16` from a projection of rank 16.

    `K` is half of `V` by default. Each head's output has an RMS norm, and a SiLU gate follows.
    """

    _VARIANT, _STEPS_IN_PLACE = variants.GLA, True

    def _usual_sizes(self, width: int) -> tuple[int, int]:
        return width // 2, width

    def _build(self) -> None:
        self.forget = low_rank(self.hidden_size, 16, self.num_heads * self.key_size, bias=True)
        self.gate, self.norm = Projection(self.hidden_size, self.out.in_features), GatedNorm(self.value_size)

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        q, k, v, a, z = self._project(x, cu_seqlens, past, self.forget, self.gate)
        g = logsigmoid(wide(a)).view(*v.shape[:3], self.key_size) / 16
        o = self._recur(ops.chunk_gla, ops.fused_recurrent_gla, (q, k, v, g), cu_seqlens, past)
        return self.norm(o, z, self.backend).flatten(2)
