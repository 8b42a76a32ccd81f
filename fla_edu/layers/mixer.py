"""The interface of every layer, and what they all do: project, convolve, and keep a cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fla_edu.distributed import SequenceShard
from fla_edu.layers import caches, identity, packing, padding, projecting, reuse, sharding
from fla_edu.layers.parts import NORMAL, Cache, Init, Past, Projection, ShortConvolution
from fla_edu.ops import variants
from fla_edu.ops.common import checks, sizes
from fla_edu.ops.common.decoding import is_short
from fla_edu.ops.variants import Variant
from fla_edu.runtime import backend as backends
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import Backend

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]  # a cache's shapes for one sequence, and its dtypes


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an int")
    if value < least or (most is not None and value > most):
        raise ValueError(f"{name} is {value}; expected " + (f"{least} to {most}" if most else f"at least {least}"))
    return value


class Mixer(nn.Module):
    """What every layer takes and does. It is a base class, and mixes nothing itself.

    Args:
        hidden_size: The width of the input and of the output.
        num_heads: The number of heads of the output.
        num_key_heads: The heads of `k`, a divisor of `num_heads`. Neighbouring heads then share one `q` and `k` and
            keep their own states, or in a softmax layer share one `k` and `v`. By default no head shares any.
        key_size: A head's `K`. By default that of the layer's paper, which is usually `hidden_size / num_heads`.
        value_size: A head's `V`, likewise.
        conv_size: The tokens that a convolution of `q`, `k` and `v` spans, up to 16. A SiLU follows it. 0 leaves it
            out. By default 4 if the paper has one, and otherwise 0.
        backend: That of the operators. It is an attribute, and can be changed.
    """

    _VARIANT: Variant = variants.DELTA  # its operator's, which limits K and V
    _CONV_SIZE, _CONV_BIAS = 0, False
    _SHARES_KEYS = False  # by default, one q and k for all heads
    _APPENDS = False  # keys and values, to the cache itself: it is too large to copy
    _STEPS_IN_PLACE = False  # its decode kernel can write the state where it read it
    _INITS: tuple[Init, Init] = NORMAL, NORMAL  # of the projections in and out

    def __init__(
        self, hidden_size: int, num_heads: int, *, num_key_heads: int | None = None, key_size: int | None = None,
        value_size: int | None = None, conv_size: int | None = None, backend: Backend = "auto",
    ) -> None:
        super().__init__()
        backends.check(backend)
        self.hidden_size, self.num_heads = check_count("hidden_size", hidden_size), check_count("num_heads", num_heads)
        if hidden_size % num_heads and None in (key_size, value_size):
            raise ValueError(f"num_heads is {num_heads}; expected a divisor of {hidden_size}, or both head sizes")
        usual = 1 if self._SHARES_KEYS else num_heads
        self.num_key_heads = check_count("num_key_heads", usual if num_key_heads is None else num_key_heads)
        if num_heads % self.num_key_heads:
            raise ValueError(f"num_key_heads is {num_key_heads}; expected a divisor of num_heads, {num_heads}")
        K, V = self._usual_sizes(hidden_size // num_heads)
        self.key_size = check_count("key_size", K if key_size is None else key_size, 1, self._VARIANT.limits[0])
        self.value_size = check_count("value_size", V if value_size is None else value_size, 1, self._VARIANT.limits[1])
        conv_size = check_count("conv_size", self._CONV_SIZE if conv_size is None else conv_size, 0, 16)
        self.backend = backend

        widths = [heads * size for heads, size in self._parts()]
        self.qkv = Projection(hidden_size, *widths, init=self._INITS[0])
        self.conv = ShortConvolution(sum(widths), conv_size, "conv", self._CONV_BIAS) if conv_size else None
        self.out = Projection(num_heads * self.value_size, hidden_size, init=self._INITS[1])
        self._build()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sharding.is_managed(self):
            args, kwargs = caches.sealed(args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, cu_seqlens: Tensor | None = None,
        cache: Cache | None = None, shard: SequenceShard | None = None,
    ) -> Tensor:
        """Mix each token with those before it in its sequence.

        Args:
            hidden_states: `[B, T, hidden_size]`.
            attention_mask: `[B, T]`, with 1 for a token and 0 for padding, which may be anywhere and is skipped.
            cu_seqlens: In place of a mask, `[N + 1]` offsets of sequences laid end to end in one row (`B = 1`).
            cache: From `new_cache`. The tokens continue its sequences, and it is updated **in place**.
            shard: In place of those three, where this rank's tokens lie in rows that are spread over several ranks.

        Returns:
            A tensor shaped like `hidden_states`, with zeros for padding.
        """
        x = hidden_states
        transforms.refuse_tracing()
        checks.floating("hidden_states", x)
        if x.ndim != 3 or x.shape[2] != self.hidden_size:
            raise ValueError(f"hidden_states has shape {list(x.shape)}; expected [B, T, {self.hidden_size}]")
        if shard is not None:
            cu_seqlens = packing.of_a_shard(shard, x, "hidden_states", attention_mask, cu_seqlens, cache)
            return self._run(shard.in_step(x, self), None, cu_seqlens, shard)
        cu_seqlens = packing.checked(x, attention_mask, cu_seqlens, "hidden_states")
        real, given = packing.real_tokens(attention_mask), caches.unsealed(cache)
        if given is None:
            return self._run(x, real, cu_seqlens, None)

        if isinstance(given, caches.Loan):
            loan = given
        else:
            self._check_cache(given, x, real, cu_seqlens)
            caches.check_separate([given])
            loan = caches.Loan(given, None, deferred=False, guarded=not caches.in_a_graph(x))
        self._check_call(loan.cache, x, repeatable=loan.start is not None)
        draft = dict(loan.start or self._start(loan.cache) or loan.cache)
        if not (loan.guarded or torch.is_grad_enabled() or torch.compiler.is_compiling()) and is_short(x, cu_seqlens):
            draft = caches.Unguarded(draft)
        try:
            y = self._run(x, real, cu_seqlens, draft)
        except BaseException:
            self._abandon(loan.cache, draft)
            raise
        if loan.deferred:
            loan.draft = draft
        else:
            caches.store(loan.cache, draft, self)
        return y

    def new_cache(self, batch_size: int, capacity: int | None = None) -> Cache:
        """The past of `batch_size` sequences that have no tokens yet: a dict of zeros, each with a row for a sequence.

        The two softmax layers need a `capacity`, the most tokens that a sequence can hold. The others ignore it.
        """
        N, device = check_count("batch_size", batch_size, 0), sharding.device(self.out.weight)
        layout = self._layout(capacity).items()
        return {name: torch.zeros(N, *shape, dtype=dtype, device=device) for name, (shape, dtype) in layout}

    def get_extra_state(self) -> Tensor:
        """The class and its options, for `state_dict()`: the weights alone fit layers that compute something else."""
        return identity.encode(self._options(), self.out.weight)

    def set_extra_state(self, state: Any) -> None:
        """Loading compares the options, and never changes them."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:
        key = prefix + "_extra_state"
        if type(self).get_extra_state is Mixer.get_extra_state:
            if key not in state_dict:  # format 1
                state_dict[key] = None
            elif difference := identity.difference(state_dict[key], self._options()):
                unexpected_keys.append(f"{key} ({difference})")  # which strict=False returns, and does not raise
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _options(self) -> dict[str, Any]:
        """All that decides what the layer computes from its weights. FSDP puts classes of its own before ours."""
        kind = next(kind for kind in type(self).__mro__ if not kind.__module__.startswith("torch."))
        names = "hidden_size", "num_heads", "num_key_heads", "key_size", "value_size"
        sizes = {name: getattr(self, name) for name in names}
        return {"class": kind.__name__, **sizes, "conv_size": 0 if self.conv is None else self.conv.history[0] + 1}

    def _start(self, cache: Cache) -> Cache | None:
        """A copy of the cache, if the call needs one for its backward."""
        return caches.copied(cache) if torch.is_grad_enabled() and not self._APPENDS else None

    def _abandon(self, cache: Cache, draft: Cache) -> None:
        """Take back what a call that failed has written to the cache itself."""

    def _run(self, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        shape = x.shape
        if isinstance(past, dict) and "lengths" in past:
            for name in past:
                if name not in ("keys", "values", "gates", "lengths", "seen"):
                    reuse.restart(past[name], past["lengths"], past.get("seen"), self.backend)
        if real is not None and x.numel():
            x, cu_seqlens, order = packing.pack(x, real)
        if cu_seqlens is None:
            return self.out(self._mix(x, None, past))
        x = padding.without_padding(x, cu_seqlens, self.backend)
        y = self.out(self._mix_rows(x, cu_seqlens, past, shape[1]))
        return y if real is None else packing.unpack(y, order, shape)

    def _usual_sizes(self, width: int) -> tuple[int, int]:
        """`K` and `V`, for this much of the hidden size to a head."""
        return width, width

    def _heads(self) -> tuple[int, int, int]:
        """Of `q`, `k` and `v`."""
        return self.num_key_heads, self.num_key_heads, self.num_heads

    def _parts(self) -> list[tuple[int, int]]:
        """The heads and head sizes of `q`, `k` and `v`. `self.qkv` is not asked, as an adapter may have replaced it."""
        of_q, of_k, of_v = self._heads()
        return [(of_q, self.key_size), (of_k, self.key_size), (of_v, self.value_size)]

    def _build(self) -> None:
        """Add the layer's own parameters."""

    def _mix(self, x: Tensor, cu_seqlens: Tensor | None, past: Past) -> Tensor:
        """`[B, T, H * V]`, ready for the last projection, and zero after the last offset.

        A cache here is a draft: put new tensors in it, and they are copied to the user's once nothing can fail.
        """
        raise NotImplementedError("Mixer is a base class; use one of the layers")

    def _mix_rows(self, x: Tensor, cu_seqlens: Tensor | None, past: Past, longest: int) -> Tensor:
        """`_mix` of a packed row, for a layer that gains from knowing that no sequence is longer than `longest`."""
        return self._mix(x, cu_seqlens, past)

    def _memory(self, capacity: int | None, wide: torch.dtype) -> Layout:
        return {"state": ((self.num_heads, *self._VARIANT.state(self.key_size, self.value_size)), wide)}

    def _layout(self, capacity: int | None) -> Layout:
        layout = self._memory(capacity, wide := sizes.state_dtype(self.out.weight))
        for module in self._modules.values():  # every decode step comes here, and `children()` is slow
            if isinstance(module, ShortConvolution):
                layout[module.name] = module.history, wide
        return layout

    def _takes_dtype(self, name: str, came: torch.dtype, usual: torch.dtype) -> bool:
        return came == usual

    def _check_cache(self, cache: Any, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None) -> None:
        """Refuse a cache that does not fit, before anything in it has changed."""
        if not isinstance(cache, dict) or not all(isinstance(t, Tensor) for t in cache.values()):
            raise TypeError(f"cache is a {type(cache).__name__}; expected a dict of tensors, from new_cache()")
        keys, N = cache.get("keys"), sizes.sequences(x, cu_seqlens)
        layout = self._layout(keys.shape[2] if keys is not None and keys.ndim == 4 else 1)
        if cache.keys() != layout.keys():
            raise ValueError(f"cache holds {sorted(cache)}; expected {sorted(layout)}, as new_cache() makes")
        for name, (shape, dtype) in layout.items():
            tensor, shape = cache[name], (N, *shape)
            if tensor.shape != shape:
                raise ValueError(f"cache's {name} has shape {list(tensor.shape)}; expected {list(shape)} for N = {N}")
            if tensor.device != x.device:
                raise ValueError(f"cache's {name} is on {tensor.device}; expected {x.device}")
            if not self._takes_dtype(name, tensor.dtype, dtype):
                raise TypeError(f"cache's {name} has dtype {tensor.dtype}; expected {dtype}. {caches.CAST_BY_FSDP}")
            if N > 1 and tensor.stride(0) == 0 and tensor.numel():
                raise ValueError(f"cache's {name} has rows that share memory; expected a copy for each sequence")

    def _check_call(self, cache: Cache, x: Tensor, repeatable: bool) -> None:
        """What a model cannot check for its blocks beforehand: they may need gradients, or be run a second time."""
        if not torch.compiler.is_compiling():
            caches.check_history(cache, self, repeatable)

    def _project(
        self, x: Tensor, cu_seqlens: Tensor | None, past: Past, *others: nn.Module, silu: bool = False,
        unit: bool = False,
    ) -> list[Tensor]:
        """`q`, `k` and `v` as `[B, T, H, D]`, and then what each of the `others` makes of `x`.

        `silu` asks for one even without a convolution. If `_can_scale`, `unit` gives `q` and `k` length 1.
        """
        shapes, conv = self._parts(), self.conv
        widths = [heads * size for heads, size in shapes]
        if past is None:  # apart, so that their gradients need not be copied together
            q, k, v, *rest = projecting.project(x, widths, self.qkv, others)
            parts: Sequence[Tensor] = q, k, v
            if conv is not None:
                parts = conv(parts, cu_seqlens, None, self.backend, (self.key_size * unit, self.key_size * unit, 0))
            elif silu:
                parts = [nn.functional.silu(part) for part in parts]
        else:
            qkv, rest = self.qkv(x), [module(x) for module in others]
            if conv is not None:
                qkv = conv(qkv, cu_seqlens, past, self.backend)
            elif silu:
                qkv = nn.functional.silu(qkv)
            parts = qkv.split_with_sizes(widths, 2)
        B, T, _ = x.shape
        return [part.view(B, T, *shape) for part, shape in zip(parts, shapes, strict=True)] + rest

    def _can_scale(self, past: Past) -> bool:
        """Whether there is a convolution of `q` and `k` alone, whose kernels can normalise them on the way."""
        return past is None and self.conv is not None

    def _recur(
        self, chunk: Callable[..., Any], decode: Callable[..., Any], inputs: tuple[Any, ...],
        cu_seqlens: Tensor | None, past: Past, **options: Any,
    ) -> Tensor:
        """Run an operator. With a cache, go on from its state and leave the new one: `decode` takes long inputs too."""
        options |= {"cu_seqlens": cu_seqlens, "backend": self.backend}
        if past is None:
            return chunk(*inputs, **options)[0]
        if isinstance(past, SequenceShard):  # lesson 14
            return past.run(chunk, *inputs, **options)
        if isinstance(past, caches.Unguarded) and self._STEPS_IN_PLACE:
            return decode(*inputs, initial_state=past["state"], inplace_final_state=True, **options)[0]
        o, state = decode(*inputs, initial_state=past["state"], output_final_state=True, **options)
        past["state"] = state.detach()
        return o
