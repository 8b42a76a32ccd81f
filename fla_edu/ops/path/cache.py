"""What PaTH remembers between decode steps."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fla_edu.ops.common import checks
from fla_edu.ops.common.sizes import state_dtype
from fla_edu.ops.path import decoding, ends
from fla_edu.ops.path.naive import above_minus_infinity
from fla_edu.runtime import transforms


def _heads(name: str, gates: Tensor, axis: int, H: int) -> int:
    """Those of the gates, which are the queries' heads."""
    checks.floating(name, gates)
    if gates.ndim != 3 or gates.shape[axis] % max(H, 1):
        raise ValueError(f"{name} has shape {list(gates.shape)}; expected three axes, with a multiple of {H} heads")
    return gates.shape[axis]


def _copy(x: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.empty(x.shape, dtype=dtype, device=device).copy_(x.detach())


class PathCache:
    """The past of `N` sequences, for `path_attn_step`. `PathCache(**cache.state_dict())` makes a copy of one.

    Its four tensors can be changed in place, but not replaced. The next decode step after a change waits for the
    GPU, to check it.

    A length can be set to 0, and whole rows can be copied in: from other rows, or from an earlier copy of the tensors.
    A length cannot be lowered or raised, as a token's factor stays in the keys. The slots after a sequence's end hold
    zeros, so `path_attn_step` sees where its tokens end, and refuses any other length.
    """

    def __init__(self, keys: Tensor, values: Tensor, gates: Tensor | None, lengths: Tensor) -> None:
        for name, x in ("keys", keys), ("values", values):
            checks.floating(name, x)
            if x.ndim != 4:
                raise ValueError(f"{name} has shape {list(x.shape)}; expected four axes, [N, H, capacity, D]")
        (N, H, capacity, _), device = keys.shape, keys.device
        checks.tensor("values", values, "[N, H, capacity, V]", (N, H, capacity, values.shape[3]), device, "keys")
        if gates is not None:
            shape = N, _heads("gates", gates, 1, H), capacity
            checks.tensor("gates", gates, "[N, H, capacity]", shape, device, "keys")
        if not isinstance(lengths, Tensor) or lengths.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"lengths is {lengths!r}; expected an int32 or int64 tensor")
        if lengths.shape != (N,) or not all(0 <= n <= capacity for n in lengths.tolist()):
            raise ValueError(f"lengths is {lengths.tolist()}; expected N = {N} lengths from 0 to {capacity}")
        wide = state_dtype(values)
        with torch.inference_mode(False):  # so that decode steps can change them outside that mode too
            self._keys, self._values = _copy(keys, device, wide), _copy(values, device, values.dtype)
            self._gates = None if gates is None else _copy(gates, device, wide)
            self._lengths = _copy(lengths, device, torch.int32)
            ends.adopt(self._keys, self._values, self._lengths)
            self._longest = torch.tensor(max(lengths.tolist(), default=0), device="cpu")  # see `decoding.reserve`
        self._counted = self._writes()

    @classmethod
    def from_prefill(
        cls, k_cache: Tensor, v: Tensor, g: Tensor | None, capacity: int, cu_seqlens: Tensor | None = None
    ) -> "PathCache":
        """Copy a prompt into a new cache. This waits for the GPU, to learn the lengths; decode steps do not.

        Args:
            k_cache: What `parallel_path_attn(..., use_cache=True)` returned. `T` may be 0.
            v: The values of that call.
            g: Its gates, or `None`.
            capacity: The most tokens that a sequence can hold, its prompt included.
            cu_seqlens: Its packing. Each sequence becomes a batch row of the decode steps.
        """
        checks.floating("k_cache", k_cache)
        checks.floating("v", v)
        if k_cache.ndim != 4:
            raise ValueError(f"k_cache has shape {list(k_cache.shape)}; expected four axes, [B, T, H, K]")
        (B, T, H, _), device = k_cache.shape, k_cache.device
        checks.tensor("v", v, "[B, T, H, V]", (B, T, H, *v.shape[-1:]), device, "k_cache")
        if g is not None:
            checks.tensor("g", g, "[B, T, H]", (B, T, _heads("g", g, 2, H)), device, "k_cache")
        if v.dtype != k_cache.dtype and not torch.is_autocast_enabled(device.type):
            raise TypeError(f"v has dtype {v.dtype}; expected {k_cache.dtype}, that of k_cache")
        if isinstance(capacity, bool) or not isinstance(capacity, int):
            raise TypeError(f"capacity is a {type(capacity).__name__}; expected an int")
        if cu_seqlens is None:
            offsets = torch.arange(B + 1, device=device) * T
        else:
            checks.offsets(cu_seqlens, None, k_cache, "k_cache")
            offsets = cu_seqlens.long()
            checks.offset_values("cu_seqlens", offsets.tolist(), T)
        lengths = offsets.diff()
        longest = max(lengths.tolist(), default=0)
        if capacity < max(longest, 1):
            raise ValueError(f"capacity is {capacity}; expected at least 1, and room for the prompt's {longest} tokens")

        positions = torch.arange(longest, device=device)
        rows, real = (offsets[:-1, None] + positions).clamp(max=B * T - 1), positions < lengths[:, None]

        def by_sequence(x: Tensor, blank: float = 0.0) -> Tensor:
            """From `[B, T, H, D]` to `[N, H, longest, D]`."""
            return x.detach().flatten(0, 1)[rows].masked_fill(~real[..., None, None], blank).movedim(2, 1)

        def zeros(heads: int, *width: int) -> Tensor:
            return k_cache.new_zeros(()).expand(len(lengths), heads, capacity, *width)

        gates = None if g is None else zeros(g.shape[2])
        cache = cls(zeros(H, k_cache.shape[3]), zeros(H, v.shape[3]), gates, lengths)
        cache.keys[:, :, :longest] = by_sequence(k_cache, blank=-0.0)
        cache.values[:, :, :longest] = by_sequence(ends.marked(v.to(k_cache.dtype)))
        cache._counted = cache._writes()
        if g is not None and cache.gates is not None:
            own = by_sequence(g[..., None])[..., 0].to(cache.gates.dtype)
            cache.gates[:, :, :longest] = above_minus_infinity(pad(own, (0, 1))[..., 1:].flip(-1).cumsum(-1).flip(-1))
        return cache

    @property
    def keys(self) -> Tensor:
        """`[N, H, capacity, K]`, each put through every later factor. In float32: each decode step rounds them."""
        return self._keys

    @property
    def values(self) -> Tensor:
        """`[N, H, capacity, V]`."""
        return self._values

    @property
    def gates(self) -> Tensor | None:
        """`[N, H, capacity]` with the heads of `q`, float32: the sum of the gates after each token. Or `None`."""
        return self._gates

    @property
    def lengths(self) -> Tensor:
        """`[N]`, int32: the tokens that each sequence holds. Set one to 0 to start a new sequence in its place."""
        return self._lengths

    @property
    def capacity(self) -> int:
        """The most tokens that a sequence can hold."""
        return self.keys.shape[2]

    def state_dict(self) -> dict[str, Tensor | None]:
        """The four tensors, for `torch.save`. They are not copies."""
        return {"keys": self.keys, "values": self.values, "gates": self.gates, "lengths": self.lengths}

    def _writes(self) -> list[int]:
        return [transforms.writes(x) for x in (self._keys, self._values, self._lengths)]

    def _check_step(self, k: Tensor, v: Tensor, g: Tensor | None) -> None:
        (N, H, _, K), T, device = self.keys.shape, k.shape[1], self.keys.device
        checks.tensor("k", k, "the cache's [N, T, H, K]", (N, T, H, K), device, "the cache")
        checks.tensor("v", v, "the cache's [N, T, H, V]", (N, T, H, self.values.shape[3]), device, "the cache")
        if v.dtype != self.values.dtype:
            raise TypeError(f"v has dtype {v.dtype}; expected {self.values.dtype}, that of the cache")
        if self.gates is not None:
            checks.tensor("g", g, "the cache's [N, T, H]", (N, T, self.gates.shape[1]), device, "the cache")
        elif g is not None:
            raise ValueError("g is a tensor; expected None, as the cache was built without gates")

    def _steps(
        self, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, scale: float, backend: str
    ) -> Tensor:
        eager = not torch.compiler.is_compiling()
        if eager and self._writes() != self._counted:  # the caller has changed them
            decoding.check_ends(self._keys, self._values, self._lengths)
            self._longest.fill_(self.capacity)  # so that they are counted again
        stored = self._keys, self._values, self._gates, self._lengths, self._longest
        with torch.no_grad():
            o = decoding.steps(q, k, v, w, beta, g, *stored, scale, backend, True)
        if eager:
            self._counted = self._writes()
        return o
