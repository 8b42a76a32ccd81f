"""A small language model: an embedding, pre-norm blocks of a mixer and a SwiGLU, and a head."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu
from torch.utils.checkpoint import checkpoint

from fla_edu.distributed import SequenceShard
from fla_edu.layers import building, caches, configuration, generation, guests, loss, packing, saving, sharding
from fla_edu.layers.mixer import check_count
from fla_edu.layers.parts import NORMAL, Cache, Norm, Projection
from fla_edu.ops.common import checks
from fla_edu.runtime.backend import Backend

Model = TypeVar("Model", bound="LanguageModel")


class ModelOutput(NamedTuple):
    """What a call with `labels` or `output_hidden_states` returns. What was not asked for is `None`.

    Attributes:
        logits: `[B, T, vocab_size]`.
        loss: The mean cross-entropy of the targets, in float32 or wider. It is 0 if there are none.
        num_targets: How many there are, as a tensor on the model's device. With a shard, on all its ranks together.
        hidden_states: `[B, T, hidden_size]` each: the input of every block, and then that of the head, after its norm.
    """

    logits: Tensor
    loss: Tensor | None
    num_targets: Tensor | None
    hidden_states: tuple[Tensor, ...] | None


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        sharding.draw(self.weight, NORMAL)


class Block(nn.Module):
    def __init__(self, mixer: nn.Module, hidden_size: int, mlp_size: int) -> None:
        super().__init__()
        self.mixer_norm, self.mixer = Norm(hidden_size), mixer
        self.mlp_norm = Norm(hidden_size)
        self.up, self.down = Projection(hidden_size, mlp_size, mlp_size), Projection(mlp_size, hidden_size)

    def forward(self, x: Tensor, *rest: Any) -> Tensor:
        x = x + guests.hosted(self.mixer)(self.mixer_norm(x), *rest)
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(silu(gate) * up)


class LanguageModel(nn.Module):
    """A block for each of `mixers`, between an embedding and a head that share no weights.

    Args:
        vocab_size: The number of tokens.
        hidden_size: The width of the residual stream.
        num_heads: The heads of each mixer that is given by name.
        mixers: Names in `MIXERS`, layers that you have built, or any modules with their call, in any mix.
        mlp_size: The inner width of the SwiGLU. By default 8/3 of `hidden_size`, rounded up to a multiple of 64.
        layer_options: Options for the mixers of one name or for one index, such as `{"softmax": {"num_heads": 4}}`.
            An index overrides a name, which overrides `options`.
        checkpointing: Whether the backward computes each block again, to save memory. An attribute, which can change.
        **options: Each goes to all the mixers given by name that take it. There must be one.
    """

    checkpointing = False

    def __init__(
        self, vocab_size: int, hidden_size: int, num_heads: int, mixers: Sequence[str | nn.Module], *,
        mlp_size: int | None = None, layer_options: building.LayerOptions | None = None, checkpointing: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        layer_options = {} if layer_options is None else layer_options
        building.check(mixers, options, layer_options)
        self.checkpointing = checks.flag("checkpointing", checkpointing)
        self.embedding = Embedding(check_count("vocab_size", vocab_size), check_count("hidden_size", hidden_size))
        mlp_size = check_count("mlp_size", -(-hidden_size // 24) * 64 if mlp_size is None else mlp_size)
        built = building.layers(hidden_size, num_heads, mixers, options, layer_options)
        self.blocks = nn.ModuleList(Block(mixer, hidden_size, mlp_size) for mixer in built)
        self.norm, self.head = Norm(hidden_size), Projection(hidden_size, vocab_size)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if sharding.is_managed(self):
            args, kwargs = caches.sealed(args, kwargs)
        return super().__call__(*args, **kwargs)

    def forward(
        self, tokens: Tensor, attention_mask: Tensor | None = None, cu_seqlens: Tensor | None = None,
        cache: list[Cache] | None = None, shard: SequenceShard | None = None, *, labels: Tensor | None = None,
        output_hidden_states: bool = False, _at: Tensor | None = None,
    ) -> Any:
        """Logits, `[B, T, vocab_size]`, for `[B, T]` tokens. The next four arguments are as in `Mixer.forward`.

        Padding must hold valid tokens, and its logits mean nothing.

        Args:
            labels: `[B, T]`, not shifted: usually `tokens`. Each token predicts the label of the next one in its
                sequence, unless that is -100.
            output_hidden_states: Whether to return the residual stream too.

        Returns:
            The logits, or with either of these a `ModelOutput`.
        """
        self._check(tokens, attention_mask, cu_seqlens)
        if shard is not None:
            cu_seqlens = packing.of_a_shard(shard, tokens, "tokens", attention_mask, cu_seqlens, cache)
            guests.refuse_shards(self._mixers())
        real, x, targets = packing.real_tokens(attention_mask), self.embedding(tokens), None
        if labels is not None:
            loss.check_labels(labels, tokens)
            targets = loss.targets(labels, real, cu_seqlens, shard)
            loss.check_targets(targets, self.head.out_features)
        asked = shard, _at, targets, checks.flag("output_hidden_states", output_hidden_states)
        disposable, cache = isinstance(cache, caches.Disposable), caches.unsealed(cache)
        if cache is None:
            return self._run(x, real, cu_seqlens, [None] * len(self.blocks), *asked)

        parts = self._checked_parts(cache, x, real, cu_seqlens)
        if disposable or (caches.in_a_graph(x) and not torch.is_grad_enabled()):
            loans = [caches.Loan(part, None, deferred=False, guarded=False) for part in cache]
            return self._run(x, real, cu_seqlens, loans, *asked)
        loans = [caches.Loan(part, mixer._start(part), deferred=True) for mixer, part in parts]
        try:
            output = self._run(x, real, cu_seqlens, loans, *asked)
        except BaseException:
            for (mixer, part), loan in zip(parts, loans, strict=True):
                mixer._abandon(part, loan.draft or part)
            raise
        for (mixer, part), loan in zip(parts, loans, strict=True):
            guests.store(part, part if loan.draft is None else loan.draft, mixer)
            loan.draft = None
        return output

    def new_cache(self, batch_size: int, capacity: int | None = None) -> list[Cache]:
        """`Mixer.new_cache` for each block."""
        return [mixer.new_cache(batch_size, capacity) for mixer in self._mixers()]

    @torch.no_grad()
    def generate(
        self, tokens: Tensor, max_new_tokens: int, attention_mask: Tensor | None = None, *, temperature: float = 0.0,
        top_k: int | None = None, top_p: float | None = None, eos_token: int | Sequence[int] | None = None,
        generator: torch.Generator | None = None, cuda_graph: bool = False, cache: list[Cache] | None = None,
        cache_last_token: bool = True,
    ) -> Tensor:
        """Continue some prompts: read them in one call, and then take a token at a time from a cache.

        Args:
            tokens: The prompts, `[B, T]`.
            max_new_tokens: How many tokens to add.
            attention_mask: `[B, T]`, with 1 for a token and 0 for padding, on either side.
            temperature: Divides the logits. 0 takes the likeliest token.
            top_k: Sample from this many of the likeliest tokens only.
            top_p: Of those, sample from the fewest whose probabilities, after the temperature, add up to this.
            eos_token: A token or several. A sequence that gives one repeats it. When all have, generation stops.
            generator: The source of randomness, on the model's device.
            cuda_graph: Whether to replay each step as a CUDA graph, which spares most of the host's time.
            cache: From `new_cache`: the text before the prompts. It gains each prompt, and each reply up to and with
                its stop token. If the call fails, it gains nothing.
            cache_last_token: False leaves each reply's last token out of `cache`, to start the next prompt with.

        Returns:
            The new tokens alone, `[B, at most max_new_tokens]`.
        """
        self._check(tokens, attention_mask, None)
        choose = generation.sampler(temperature, top_k, top_p, generator)
        real = None if attention_mask is None else packing.real_tokens_on_the_host(attention_mask)
        last = generation.last_tokens(tokens, real)
        managed: list[Any] = [module for module in self.modules() if sharding.is_managed(module)]
        if checks.flag("cuda_graph", cuda_graph) and managed:
            raise ValueError("cuda_graph cannot hold the gathers of FSDP; expected False for a sharded model")
        if cuda_graph and not tokens.is_cuda:
            raise ValueError(f"cuda_graph needs a GPU, and tokens is on {tokens.device}")
        if not checks.flag("cache_last_token", cache_last_token) and cache is None:
            raise ValueError("cache_last_token came without a cache; expected both, or neither")
        stops = None if eos_token is None else generation.stop_tokens(eos_token, self.head.out_features, tokens.device)
        (B, T), count = tokens.shape, check_count("max_new_tokens", max_new_tokens, 0)
        if cache is None:
            parts, own = [], caches.Disposable(self.new_cache(B, T + count))
        else:  # it must have room for the longest reply. We work on a copy
            replying = count if cache_last_token else max(count - 1, 0)
            whole = pad(torch.ones_like(tokens, dtype=torch.bool) if real is None else real, (0, replying), value=True)
            parts, own = self._checked_parts(cache, whole[..., None], whole, None), _copy(cache)
        logits = self(tokens, real, cache=own, _at=last)
        groups = sharding.gathering_groups(self) if managed else []
        # A row that has stopped still takes the others' steps. So the replies will be read again, from here.
        kept = _copy(own.cache) if parts and stops is not None and B > 1 and count > 1 else None

        def step(token: Tensor) -> Tensor:
            sharding.on_any_rank(True, groups, tokens.device)
            return self(token[:, None], cache=own)[:, 0]

        advance = generation.graphed(step) if cuda_graph else step
        new_tokens = generation.continuation(logits, advance, choose, count, stops)
        if kept is not None and stops is not None:
            sharding.on_any_rank(True, groups, tokens.device)
            own = kept
            self(new_tokens, generation.replies(new_tokens, stops, cache_last_token), cache=own, _at=last * 0)
        elif parts and count and cache_last_token:
            step(new_tokens[:, -1])
        while sharding.on_any_rank(False, groups, tokens.device):  # ranks that go on need this one's shards
            self(tokens[:1, :1])
        for module in managed:  # or the next forward would use these weights, even after an optimiser's step
            module.reshard()
        if parts:
            _store_all(parts, own.cache)
        return new_tokens

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the weights and the configuration to one safetensors file, whole or not at all.

        It replaces a model that was saved there before, and no other file. Under FSDP2, every rank must call it.
        """
        saving.save(self, Path(path))

    @classmethod
    def load(
        cls: type[Model], path: str | os.PathLike[str], *, dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None, backend: Backend = "auto",
        modules: Mapping[int, nn.Module] | None = None,
    ) -> Model:
        """The model that `save` wrote. No code is taken from the file.

        Args:
            path: The file.
            dtype: For all the weights. By default each keeps the one that it was saved in.
            device: By default PyTorch's, which is usually the CPU.
            backend: That of the layers.
            modules: Your own mixers, built, by the index of their block. They receive their saved weights.
        """
        return saving.load(cls, Path(path), modules, dtype, device, backend)

    def to_config(self) -> dict[str, Any]:
        """The sizes, the layers with their options, and the tied weights, ready for `json.dump`."""
        return configuration.describe(self)

    @classmethod
    def from_config(
        cls: type[Model], config: Mapping[str, Any] | str | os.PathLike[str], *, backend: Backend = "auto",
        modules: Mapping[int, nn.Module] | None = None,
    ) -> Model:
        """A model with new weights, from the result of `to_config` or a JSON file of it. The rest is as in `load`."""
        checked = configuration.read(config)
        model = configuration.build(cls, checked, modules, backend)
        configuration.check_ties(model, checked["tied"])
        configuration.tie(model, checked["tied"])
        return model

    def _mixers(self) -> list[Any]:
        return [guests.hosted(block.mixer) for block in self.blocks]

    def _check(self, tokens: Any, attention_mask: Tensor | None, cu_seqlens: Tensor | None) -> None:
        if not isinstance(tokens, Tensor) or tokens.dtype not in (torch.int32, torch.int64):
            came = tokens.dtype if isinstance(tokens, Tensor) else type(tokens).__name__
            raise TypeError(f"tokens is {came}; expected an int32 or int64 tensor")
        if tokens.ndim != 2:
            raise ValueError(f"tokens has shape {list(tokens.shape)}; expected [B, T]")
        packing.checked(tokens, attention_mask, cu_seqlens, "tokens")

    def _checked_parts(
        self, cache: Any, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None
    ) -> list[tuple[Any, Cache]]:
        """Each mixer with its part of the cache. All are checked before any runs: PaTH's keys cannot be put back."""
        if not isinstance(cache, (list, tuple)) or len(cache) != len(self.blocks):
            raise TypeError(f"cache must be a list of {len(self.blocks)} dicts, from the model's new_cache()")
        parts = list(zip(self._mixers(), cache, strict=True))
        for mixer, part in parts:
            mixer._check_cache(part, x, real, cu_seqlens)
        caches.check_separate(cache)
        for mixer, part in parts:
            mixer._check_call(part, x, repeatable=False)
        return parts

    def _run(
        self, x: Tensor, real: Tensor | None, cu_seqlens: Tensor | None, loans: Sequence[Any],
        shard: SequenceShard | None, at: Tensor | None, targets: Tensor | None, keeps_states: bool,
    ) -> Tensor | ModelOutput:
        """`at` picks one token of each row, which spares `generate` the logits of a whole prompt."""
        states, checkpoints = [], self.checkpointing and torch.is_grad_enabled()
        for block, loan in zip(self.blocks, loans, strict=True):
            if keeps_states:
                states.append(x)
            rest = (real, cu_seqlens, loan) if shard is None else (None, None, None, shard)
            if checkpoints and (loan is None or loan.start is not None):  # a softmax layer cannot append twice
                x = checkpoint(block, x, *rest, use_reentrant=False)
            else:
                x = block(x, *rest)
        x = self.norm(x)
        logits = self.head(x if at is None else x[torch.arange(len(x)), at])
        if targets is None and not keeps_states:
            return logits
        mean, count = (None, None) if targets is None else loss.mean(logits, targets, shard)
        return ModelOutput(logits, mean, count, (*states, x) if keeps_states else None)


def _copy(cache: Sequence[Cache]) -> caches.Disposable:
    return caches.Disposable([guests.cloned(part) for part in cache])


def _store_all(parts: list[tuple[Any, Cache]], drafts: list[Cache]) -> None:
    """An interrupt must not leave some blocks ahead of the others. Storing twice does no harm."""

    def store() -> None:
        for (mixer, part), draft in zip(parts, drafts, strict=True):
            guests.store(part, draft, mixer)

    try:
        store()
    except KeyboardInterrupt:
        store()
        raise
