"""The two softmax layers. They keep every key and value, so their caches have a capacity."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize
from torch.utils.weak import WeakIdKeyDictionary

from fla_edu import ops
from fla_edu.distributed import SequenceShard
from fla_edu.layers import caches, key_cache, packing, reuse, sharding, softmax
from fla_edu.layers.mixer import Layout, Mixer, check_count
from fla_edu.layers.parts import EPSILON, Cache, Norm, Past, Projection, ShortConvolution, low_rank, wide
from fla_edu.ops import variants
from fla_edu.ops.common import checks
from fla_edu.ops.fused.rotary import BASE as ROTARY_BASE
from fla_edu.ops.fused.rotary import rotate
from fla_edu.runtime.backend import autocast_dtype
from fla_edu.runtime.operator import needs_gradient

# The dtype of each cache that a sharded layer made, by its `lengths`, which is the one tensor that FSDP does not cast.
_MADE_SHARDED = WeakIdKeyDictionary()


class Attention(Mixer):
    _VARIANT, _APPENDS = variants.PATH, True

    def __init__(self, hidden_size: int, num_heads: int, *, qk_norm: bool, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.q_norm = Norm(self.key_size) if checks.flag("qk_norm", qk_norm) else None
        self.k_norm = Norm(self.key_size) if qk_norm else None

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"qk_norm": self.q_norm is not None}

    def _normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return (q, k) if self.q_norm is None or self.k_norm is None else (self.q_norm(q), self.k_norm(k))

    def new_cache(self, batch_size: int, capacity: int | None = None) -> Cache:
        cache = super().new_cache(batch_size, capacity)
        if sharding.is_sharded(self.out.weight):
            _MADE_SHARDED[cache["lengths"]] = cache["values"].dtype
        return cache

    def _heads(self) -> tuple[int, int, int]:
        return self.num_heads, self.num_key_heads, self.num_key_heads

    def _rewinds(self) -> bool:
        """Whether a token leaves nothing but its own key and value, so that lowering `lengths` takes it back."""
        return False

    def _values_dtype(self) -> torch.dtype:
        return autocast_dtype(self.out.weight)

    def _memory(self, capacity: int | None, wide: torch.dtype) -> Layout:
        if capacity is None:
            raise ValueError(f"capacity is None; {type(self).__name__} expects the most tokens of a sequence")
        rows, dtype = (self.num_key_heads, check_count("capacity", capacity)), self._values_dtype()
        return {
            "keys": ((*rows, self.key_size), dtype),
            "values": ((*rows, self.value_size), dtype),
            "lengths": ((), torch.int32),
        }

    def _takes_dtype(self, name: str, came: torch.dtype, usual: torch.dtype) -> bool:
        """A cache that was made outside autocast, or from sharded weights, is wider than the layer's inputs."""
        if name not in ("keys", "values") or came == usual:
            return came == usual
        if sharding.is_sharded(self.out.weight):  # its dtype shows only once it is gathered
            return came.is_floating_point
        return came == torch.float32 and usual != torch.float64

    def _check_cache(self, cache: Any, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> None:
        super()._check_cache(cache, x, real, cu_seqlens)
        keys, values, lengths = cache["keys"], cache["values"], cache["lengths"]
        if not all(tensor.is_contiguous() for tensor in cache.values()):
            raise ValueError("cache has a tensor that is not contiguous; expected those of new_cache(), or copies")
        if torch.compiler.is_compiling():
            return
        if _MADE_SHARDED and (made := _MADE_SHARDED.get(lengths, values.dtype)) != values.dtype:
            raise TypeError(f"cache's values has dtype {values.dtype}; expected {made}. {caches.CAST_BY_FSDP}")
        key_cache.check_room(lengths, packing.counts(x, cu_seqlens) if real is None else real.sum(1), keys.shape[2])
        if not self._rewinds():
            reuse.check_not_lowered(keys, values, lengths)

    def _check_call(self, cache: Cache, x: Tensor, repeatable: bool) -> None:
        super()._check_call(cache, x, repeatable)
        if torch.is_grad_enabled() and needs_gradient(x, *self.parameters()):
            raise ValueError(f"{type(self).__name__} has no backward with a cache; expected torch.no_grad()")


class SoftmaxAttention(Attention):
    """Causal softmax attention with rotary positions, as the baseline. Its heads may be up to 256 wide.

    It runs on PyTorch's kernels. A packed or padded batch runs on PaTH's, with no factors, unless there is a `window`
    or a head above 128. Those take a call for each sequence: the host reads the offsets, and no CUDA graph can hold it.

    Args:
        hidden_size: The width of the input and of the output.
        num_heads: The heads of `q`. `num_key_heads` gives `k` and `v`, and so the cache, fewer.
        window: A token sees itself and the `window - 1` before it, so time and memory grow with `T * window`. A cache
            still has a slot for every token.
        rope_base: The base of the rotary angles.
        rope_size: How many of a head's first channels are rotated: an even number, by default `K`. 0 rotates none.
        qk_norm: Whether each head of `q` and `k` goes through an RMS norm, before it is rotated.
        output_gate: Whether a sigmoid of a projection multiplies the output.
        **options: Those of `Mixer`.
    """

    _VARIANT = variants.PATH._replace(limits=(256, 256))

    def __init__(
        self, hidden_size: int, num_heads: int, *, window: int | None = None, rope_base: float = ROTARY_BASE,
        rope_size: int | None = None, qk_norm: bool = False, output_gate: bool = False, **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, qk_norm=qk_norm, **options)
        K = self.key_size
        self.window = None if window is None else check_count("window", window, 1, 2**31 - 1)
        if isinstance(rope_base, bool) or not isinstance(rope_base, (int, float)):
            raise TypeError(f"rope_base is a {type(rope_base).__name__}; expected a number")
        if not 1 <= rope_base < math.inf:
            raise ValueError(f"rope_base is {rope_base}; expected a finite number, at least 1")
        self.rope_base = rope_base
        self.rope_size = K if rope_size is None else check_count("rope_size", rope_size, 0, K)
        if self.rope_size % 2:
            name = "key_size" if rope_size is None else "rope_size"
            raise ValueError(f"{name} is {self.rope_size}; expected an even number, as channels are rotated in pairs")
        self.gate = Projection(hidden_size, self.out.in_features) if checks.flag("output_gate", output_gate) else None

    def _options(self) -> dict[str, Any]:
        return super()._options() | {
            "window": self.window, "rope_base": self.rope_base,
            "rope_size": None if self.rope_size == self.key_size else self.rope_size,
            "output_gate": self.gate is not None,
        }

    def _rewinds(self) -> bool:
        return self.conv is None or self.conv.history[0] == 0

    def _check_cache(self, cache: Any, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> None:
        super()._check_cache(cache, x, real, cu_seqlens)
        if cache["keys"].dtype != cache["values"].dtype:
            raise TypeError(f"cache's keys has dtype {cache['keys'].dtype}; expected that of its values")

    def _abandon(self, cache: Cache, draft: Cache) -> None:
        if draft["lengths"] is not cache["lengths"]:
            reuse.clear_ends(cache["keys"], cache["values"], cache["lengths"])

    def _rotated(self, q: Tensor, k: Tensor, positions: Tensor) -> list[Tensor]:
        size = self.rope_size
        if size == self.key_size:
            return rotate(q, k, positions, self.rope_base, self.backend)
        turned_q, turned_k = rotate(q[..., :size], k[..., :size], positions, self.rope_base, self.backend)
        return [torch.cat([turned_q, q[..., size:]], 3), torch.cat([turned_k, k[..., size:]], 3)]

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        return self._mix_rows(x, cu_seqlens, past, x.shape[1])

    def _mix_rows(self, x: Tensor, cu_seqlens: Tensor | None, past: Past, longest: int) -> Tensor:
        q, k, v, *gates = self._project(x, cu_seqlens, past, *[] if self.gate is None else [self.gate])
        q, k = self._normed(q, k)
        if self.rope_size:
            q, k = self._rotated(q, k, packing.positions(x, cu_seqlens, past))
        if past is None:
            o = softmax.attend(q, k, v, cu_seqlens, self.window, self.backend, longest)
        elif isinstance(past, SequenceShard):
            o = past.by_heads(functools.partial(softmax.attend, window=self.window, backend=self.backend), q, k, v)
        else:
            tokens = q, k, v, None, None, None
            o = key_cache.attend(tokens, past, cu_seqlens, self.window, self._rewinds(), self.backend)
        return o.flatten(2) * gates[0].sigmoid() if gates else o.flatten(2)


class PathAttention(Attention):
    """PaTH (Yang et al., 2025): `w` from a projection of rank 32, a convolution of 3 and a norm; `beta` up to 2.

    `forget_gate` adds the gate of the Forgetting Transformer, which the paper calls PaTH-FoX. With
    `num_key_heads`, the queries that share a head of `k` and `v` share its `w` and `beta` too, but not their gates.
    `qk_norm` puts each head of `q` and `k` through an RMS norm. That keeps the scores small, and so the kernels fast.
    """

    def __init__(
        self, hidden_size: int, num_heads: int, *, forget_gate: bool = False, qk_norm: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, qk_norm=qk_norm, **options)
        width = self.num_key_heads * self.key_size
        self.direction, self.w_conv = low_rank(hidden_size, 32, width), ShortConvolution(width, 3, "w_conv")
        self.step = Projection(hidden_size, self.num_key_heads, bias=True)
        self.forget = Projection(hidden_size, num_heads, bias=True) if checks.flag("forget_gate", forget_gate) else None

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"forget_gate": self.forget is not None}

    def _memory(self, capacity: int | None, wide: torch.dtype) -> Layout:
        layout = super()._memory(capacity, wide)
        shape = layout["keys"][0]
        gates: Layout = {} if self.forget is None else {"gates": ((self.num_heads, shape[1]), wide)}
        return layout | {"keys": (shape, wide)} | gates

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, cu_seqlens: Tensor | None
    ) -> Tensor:
        return ops.parallel_path_attn(q, k, v, w, beta, g, cu_seqlens=cu_seqlens, backend=self.backend)[0]

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        forgets = [] if self.forget is None else [self.forget]
        q, k, v, w, b, *gates = self._project(x, cu_seqlens, past, self.direction, self.step, *forgets)
        w = self.w_conv(w, cu_seqlens, past, self.backend)
        w, beta = normalize(wide(w).view(k.shape), dim=3, eps=EPSILON), 2 * wide(b).sigmoid()
        tokens = *self._normed(q, k), v, w, beta, logsigmoid(wide(gates[0])) if gates else None
        if past is None:
            o = self._attend(*tokens, cu_seqlens=cu_seqlens)
        elif isinstance(past, SequenceShard):
            o = past.by_heads(self._attend, *tokens)
        else:
            o = key_cache.attend(tokens, past, cu_seqlens, None, self._rewinds(), self.backend)
        return o.flatten(2)
