"""Seeded random arguments, as a model would produce them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import elu, logsigmoid, normalize

from fla_edu.contract.catalogue import Inputs, Usage
from fla_edu.ops.based import naive as taylor


class Shape(NamedTuple):
    B: int
    T: int
    H: int
    K: int
    V: int
    group: int = 1  # heads of v for each head of q and k; in PaTH, of q for each head of the others
    offsets: tuple[int, ...] | None = None  # cu_seqlens

    def cu_seqlens(self, device: torch.device | str, dtype: torch.dtype = torch.int32) -> dict[str, Tensor]:
        """The keyword argument, if the shape is packed."""
        return {} if self.offsets is None else {"cu_seqlens": torch.tensor(self.offsets, dtype=dtype, device=device)}


# How to draw each kind of extra input, from a source of normal numbers and [B, T, H, K, V].
DRAW: dict[str, Callable[..., Tensor]] = {
    "token_gate": lambda normal, B, T, H, K, V: logsigmoid(normal(B, T, H)) / 16,
    "key_gate": lambda normal, B, T, H, K, V: logsigmoid(normal(B, T, H, K)) / 16,
    "value_gate": lambda normal, B, T, H, K, V: logsigmoid(normal(B, T, H, V)) / 16,
    "head_gate": lambda normal, B, T, H, K, V: logsigmoid(normal(H)) / 16,
    "slope": lambda normal, B, T, H, K, V: -logsigmoid(normal(H)) / 16,
    "step_size": lambda normal, B, T, H, K, V: normal(B, T, H).sigmoid(),
    "reader": lambda normal, B, T, H, K, V: normalize(normal(B, T, H, K), dim=-1),
    "writer": lambda normal, B, T, H, K, V: normal(B, T, H, K).sigmoid(),  # `draw` multiplies it by minus the reader
    "erasing": lambda normal, B, T, H, K, V: normal(B, T, H, K).sigmoid(),
    "writing": lambda normal, B, T, H, K, V: normal(B, T, H, V).sigmoid(),
    "guesser": lambda normal, B, T, H, K, V: normal(B, T, H, K).sigmoid(),  # and this by the key
    "direction": lambda normal, B, T, H, K, V: normalize(normal(B, T, H, K), dim=-1),
    "reflection": lambda normal, B, T, H, K, V: 2 * normal(B, T, H).sigmoid(),
    "raw_token_gate": lambda normal, B, T, H, K, V: normal(B, T, H),
    "raw_key_gate": lambda normal, B, T, H, K, V: normal(B, T, H, K),
    "raw_value_gate": lambda normal, B, T, H, K, V: normal(B, T, H, V),
    "raw_step_size": lambda normal, B, T, H, K, V: normal(B, T, H),
    "log_rate": lambda normal, B, T, H, K, V: normal(H) / 4,
    "token_gate_bias": lambda normal, B, T, H, K, V: normal(H) / 2 - 3.5,  # decays about as strong as those above
    "key_gate_bias": lambda normal, B, T, H, K, V: normal(H * K) / 2 - 3.5,
    "value_gate_bias": lambda normal, B, T, H, K, V: normal(H * V) / 2 - 3.5,
}


def draw(
    op: Usage, shape: Shape, dtype: torch.dtype, device: torch.device | str, state: bool = True, seed: int = 0
) -> Inputs:
    """`q`, `k`, `v` and raw inputs in `dtype`; the others and the states in float32, or float64 beside float64."""
    generator = torch.Generator(device).manual_seed(seed)
    wide = torch.promote_types(dtype, torch.float32)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, device=device, dtype=wide)

    def feature(*size: int) -> Tensor:
        if op.erases and not op.mirrored and not op.fixed.get("use_qk_l2norm_in_kernel"):
            return normalize(normal(*size), dim=-1)
        return elu(normal(*size)) + 1 if op.normalised else normal(*size)

    B, T, H, K, V, group, offsets = shape
    grouped = ("q", "g") if op.reflects else ("v", *op.extras.keys() - {"p"})
    heads = {name: H * group if name in grouped else H for name in ("q", "v", *op.extras)}
    x = {"q": feature(B, T, heads["q"], K).to(dtype), "k": feature(B, T, H, K).to(dtype)}
    v = normal(B, T, heads["v"], V)
    x["v"] = (normalize(v, dim=-1) if op.mirrored else v).to(dtype)
    x |= {name: DRAW[kind](normal, B, T, heads[name], K, V) for name, kind in op.extras.items()}
    if "a" in x:  # it erases, as in RWKV-7: with any other `b`, the state could grow without bound
        x["a"], x["b"] = x["a"].to(dtype), (-x["a"] * x["b"]).to(dtype)
    if "p" in x:
        x["p"] = (x["p"] * x["k"]).to(dtype)
    x |= {name: x[name].to(dtype) for name, kind in op.extras.items() if kind.startswith("raw_")}
    if state and op.stateful:
        N = B if offsets is None else len(offsets) - 1
        if op.taylor:  # that of a few tokens: any other could make a sum of weights 0
            x["S"] = taylor.features(normal(N, H, 8, K)).mT @ taylor.with_ones(normal(N, H, 8, V))
        else:
            x["S"] = normal(N, H * group, K, V)
        if op.normalised:
            x["z"] = feature(N, 1, H * group, K)
    return x


def with_keys_alike(x: Inputs, spread: float) -> Inputs:
    """A delta rule's hardest input: each head's first key, moved by `spread` of its length, and `beta k . k = 1.9`.

    For Oja's rule, the same with the values, and for PaTH with `w`.
    """
    name = "v" if "gv" in x else "w" if "w" in x else "k"
    k = normalize(x[name][:, :1].double() + spread * x[name].double(), dim=-1).to(x[name].dtype)
    return x | {name: k, "beta": (1.9 / k.double().square().sum(-1)).to(x["beta"].dtype)}


def with_sharp_scores(x: Inputs) -> Inputs:
    """PaTH's scores get a standard deviation of 64, for which it has kernels of its own."""
    return x | {"q": 64 * x["q"]}


def with_full_reflections(x: Inputs) -> Inputs:
    """PaTH's hardest input: `beta` between 1.99 and 2, and no forgetting, so that every rounding error lasts."""
    return x | {"beta": 1.99 + x["beta"] / 200} | {name: torch.zeros_like(t) for name, t in x.items() if name == "g"}
