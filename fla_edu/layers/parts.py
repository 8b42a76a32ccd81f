"""What the layers are made of. Each module that owns a parameter can draw it again, in `reset_parameters`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, softplus

from fla_edu.distributed import SequenceShard
from fla_edu.layers.sharding import draw
from fla_edu.ops.common.sizes import state_dtype
from fla_edu.ops.fused import norm_gate
from fla_edu.ops.fused.conv import convolve
from fla_edu.runtime import transforms

Cache = dict[str, Tensor]
Past = Cache | SequenceShard | None  # where the tokens before a call's are: in a cache, on other ranks, or nowhere
Init = Callable[[Tensor], object]

EPSILON = 1e-6
NORMAL: Init = functools.partial(nn.init.normal_, std=0.02)
UNIFORM: Init = functools.partial(nn.init.kaiming_uniform_, a=5**0.5)  # PyTorch's default: within fan_in ** -0.5


def wide(x: Tensor) -> Tensor:
    """Gates are computed in float32, whatever the projections ran in."""
    return x.to(state_dtype(x))


def carried(past: Past, name: str) -> Tensor | None:
    """What the last call left."""
    return past[name] if isinstance(past, dict) else None


class Undecayed(nn.Module):
    """Keeps `_no_weight_decay` on some parameters. PyTorch drops a parameter's attributes whenever it replaces one."""

    _UNDECAYED: tuple[str, ...] = ()

    def _mark(self) -> None:
        for name in self._UNDECAYED:
            if (parameter := self._parameters.get(name)) is not None:
                vars(parameter)["_no_weight_decay"] = True

    def __setattr__(self, name: str, value: Any) -> None:  # building, and FSDP
        super().__setattr__(name, value)
        if name in self._UNDECAYED:
            self._mark()

    def __setstate__(self, state: Any) -> None:  # deepcopy
        super().__setstate__(state)
        self._mark()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:  # to and to_empty
        super()._apply(*args, **kwargs)
        self._mark()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._mark()


class Projection(nn.Linear):
    """Several linear maps of one input, as one product. Each is drawn as if it stood alone."""

    def __init__(self, inputs: int, *outputs: int, init: Init = NORMAL, bias: bool = False) -> None:
        self.parts, self.init = list(outputs), init
        super().__init__(inputs, sum(outputs), bias)

    def reset_parameters(self) -> None:
        draw(self.weight, lambda weight: [self.init(part) for part in weight.split(self.parts)])
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def low_rank(inputs: int, rank: int, outputs: int, bias: bool = False) -> nn.Module:
    return nn.Sequential(Projection(inputs, rank), Projection(rank, outputs, bias=bias))


class Norm(nn.RMSNorm):
    """An RMS norm in the dtype of its input, which keeps PyTorch on its fused kernel under autocast."""

    def __init__(self, size: int, learned: bool = True) -> None:
        super().__init__(size, EPSILON, learned)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight  # a module is slow to find a parameter, and `to` is slow to do nothing
        cast = weight is not None and weight.dtype != x.dtype
        return rms_norm(x, x.shape[-1:], weight.to(x.dtype) if cast else weight, self.eps)


class GatedNorm(nn.RMSNorm):
    """The norm after an operator, and the output gate if there is one, in one kernel.

    Each of the `groups` of neighbouring channels is normalised by itself. The rest is as in `norm_gate.Options`.
    """

    def __init__(
        self, size: int, learned: bool = True, *, groups: int = 1, silu: bool = True, gate_first: bool = False,
        centre: bool = False,
    ) -> None:
        super().__init__(size, EPSILON, learned)
        self.silu, self.gate_first, self.group_size, self.centre = silu, gate_first, size // groups, centre

    def forward(self, x: Tensor, gate: Tensor | None = None, backend: str = "auto") -> Tensor:
        """`gate` is `[B, T, ...]`, with as many numbers as `x`."""
        gate = gate if gate is None or gate.ndim == x.ndim else gate.view_as(x)
        inputs = norm_gate.NormInputs(x=x, g=gate, weight=self.weight, bias=None)
        eps = torch.finfo(x.dtype).eps if self.eps is None else self.eps
        options = norm_gate.Options(self.silu, self.gate_first, self.group_size, eps, self.centre)
        return norm_gate.norm_and_gate(inputs, options, "torch" if options.size > norm_gate.WIDEST_GROUP else backend)


class ShortConvolution(nn.Module):
    """A causal convolution of each channel with itself, and then a SiLU. Its history is `cache[name]`."""

    def __init__(self, channels: int, size: int, name: str, bias: bool = False) -> None:
        super().__init__()
        self.name, self.history = name, (size - 1, channels)
        self.weight = nn.Parameter(torch.empty(channels, size))
        self.bias = nn.Parameter(torch.empty(channels)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw(self.weight, UNIFORM)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self, x: Tensor | Sequence[Tensor], cu_seqlens: Tensor | None, past: Past, backend: str,
        units: Sequence[int] = (),
    ) -> Any:
        """Without a past, `x` may be parts of the channels, each with a `unit` for `convolve`. They stay apart."""
        if not isinstance(x, Tensor):
            widths = [part.shape[2] for part in x]
            biases = [None] * len(x) if self.bias is None else self.bias.split_with_sizes(widths)
            each = zip(x, self.weight.split_with_sizes(widths), biases, units, strict=True)
            return [convolve(part, w, bias, None, cu_seqlens, backend, unit)[0] for part, w, bias, unit in each]
        if isinstance(past, SequenceShard):  # the halo goes in front as tokens, since a history gets no gradient
            halo = past.before(x, self.history[0])
            cu_seqlens = None if cu_seqlens is None else pad(cu_seqlens[1:] + halo.shape[1], (1, 0))
            y, _ = convolve(torch.cat([halo, x], 1), self.weight, self.bias, None, cu_seqlens, backend)
            return y[:, halo.shape[1] :]
        y, history = convolve(x, self.weight, self.bias, carried(past, self.name), cu_seqlens, backend)
        if past is not None and history is not None:
            past[self.name] = history
        return y


class Decay(Undecayed):
    """Mamba-2's gate: a head forgets at a rate `A`, for a time `dt` that the token chooses.

    `A` starts between 1 and 16, and `dt` between 0.001 and 0.1, evenly in its logarithm. `shape` is `[H]`, or `[H, D]`
    for a time in each channel.
    """

    _UNDECAYED = "A_log", "dt_bias"

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.A_log, self.dt_bias = nn.Parameter(torch.empty(shape[0])), nn.Parameter(torch.empty(shape))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        low, high = math.log(0.001), math.log(0.1)
        draw(self.A_log, lambda x: x.uniform_(1, 16).log_())
        draw(self.dt_bias, lambda x: x.uniform_(low, high).exp_().expm1_().log_())  # softplus, inverted

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The log decay, and `dt`."""
        bias, rate, logits = self.dt_bias, wide(self.A_log).exp(), wide(logits)
        if bias.ndim > 1:
            rate, logits = rate[:, None], logits.unflatten(2, bias.shape)
        dt = softplus(logits + bias)
        return -rate * dt, dt


def gate_from(decay: Any, logits: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """A delta rule's gate, and the options for it. It is raw, unless the `Decay` has a hook or a wrapper to run."""
    if not transforms.is_bare(decay, Decay):
        return decay(logits)[0], {}
    raw = {"use_gate_in_kernel": True, "A_log": decay.A_log, "dt_bias": decay.dt_bias}
    return logits if raw["dt_bias"].ndim == 1 else logits.unflatten(2, raw["dt_bias"].shape), raw
