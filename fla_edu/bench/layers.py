"""One whole layer, ours or flash-linear-attention's of the same sizes: its forward, and its backward too."""

import contextlib
import pkgutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fla_edu.bench import measure as clocks
from fla_edu.bench.cases import Case, shape_of
from fla_edu.contract import compare
from fla_edu.contract.inputs import Shape
from fla_edu.layers import MIXERS


def ours(name: str, shape: Shape) -> nn.Module:
    """The hidden size is `H * V`, so no layer expands its values."""
    return MIXERS[name](shape.H * shape.V, shape.H, key_size=shape.K, value_size=shape.V)


def peers(entry: str, shape: Shape) -> nn.Module:
    """`entry` is a class of `fla.layers`, and perhaps a mode. These options give it our layer's parts and sizes."""
    (kind, *mode), (H, K, V) = entry.split(), shape[2:5]
    expanded = {"expand_k": K / V, "expand_v": 1}
    options: dict[str, dict[str, Any]] = {
        "LinearAttention": expanded | {"feature_map": "elu", "do_feature_map_norm": True, "output_norm": "identity"},
        "MultiScaleRetention": expanded | {"elementwise_affine": False},
        "Mamba2": {"expand": 1, "head_dim": V, "state_size": K},
        "BasedLinearAttention": {"feature_dim": K, "num_key_value_heads": H},
        "DeltaNet": expanded,
        "GatedDeltaNet": {"head_dim": K, "expand_v": V / K},
        "GatedLinearAttention": expanded,
        "KimiDeltaAttention": {"head_dim": K, "expand_v": V / K},
        "PaTHAttention": {},
        "Attention": {},
    }
    chosen = options[kind] | ({"mode": mode[0]} if mode else {})
    return pkgutil.resolve_name(f"fla.layers:{kind}")(hidden_size=H * V, num_heads=H, **chosen)


class Layer(clocks.Steps):
    """Weights and hidden states in bfloat16. The backward finds the gradients of both."""

    def __init__(self, case: Case, device: str) -> None:
        shape = shape_of(case.variant, case.shape)
        if case.contender == "unpacked":  # sequences of one length, as a plain batch
            N = shape.B if shape.offsets is None else len(shape.offsets) - 1
            shape = shape._replace(B=N, T=shape.B * shape.T // N, offsets=None)
        with torch.random.fork_rng([] if device == "cpu" else None), torch.device(device):
            torch.manual_seed(0)
            name = case.variant.removesuffix("_layer")
            self.layer = (peers(case.entry, shape) if case.entry else ours(name, shape)).bfloat16()
            hidden = torch.randn(shape.B, shape.T, shape.H * shape.V, dtype=torch.bfloat16, requires_grad=True)
        self.x = {"hidden_states": hidden, **dict(self.layer.named_parameters())}
        self.weights, self.packing = compare.weights_for({"o": hidden}), shape.cu_seqlens(device)
        if case.shape == "masked" and case.contender != "unpacked":
            self.packing = {"attention_mask": torch.ones(shape.B, shape.T, dtype=torch.bool, device=device)}

    def forward(self) -> Tensor:
        result = self.layer(self.x["hidden_states"], **self.packing)
        return result if isinstance(result, Tensor) else result[0]

    def gradients(self, o: Tensor) -> Sequence[Any]:
        """Some of the peer's layers checkpoint a part in the reentrant way, which `autograd.grad` refuses."""
        o.backward(self.weights["o"])
        found = [leaf.grad for leaf in self.x.values()]
        for leaf in self.x.values():
            leaf.grad = None
        return found


def measure(case: Case, device: str = "cuda") -> dict[str, Any]:
    with clocks.peers_guard_lifted() if case.entry else contextlib.nullcontext():
        work = Layer(case, device)
        row = clocks.times_and_memory(work)
        if wrong := [name for name, t in work.train().items() if not t.isfinite().all()]:
            raise FloatingPointError(f"{wrong[0]} is not finite")
    return row | {"parameters": sum(parameter.numel() for parameter in work.layer.parameters())}
