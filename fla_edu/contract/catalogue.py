"""One row for each way of calling an operator. A new operator joins the contract by adding its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fla_edu import ops
from fla_edu.contract import definitions as define
from fla_edu.contract.definitions import Inputs


@dataclass(frozen=True)
class Operator:
    """A public function, with some arguments fixed, and its definition."""

    name: str
    entry: str  # its name in `fla_edu.ops`
    definition: define.Definition
    kernel: str  # the Triton kernel that a short call without gradients must run
    extras: dict[str, str] = field(default_factory=dict)  # inputs beyond q, k and v, and their kinds in `inputs.DRAW`
    fixed: dict[str, Any] = field(default_factory=dict)
    stateful: bool = True
    normalised: bool = False  # needs positive q and k, and its state is a pair
    packs: bool = True
    bare: bool = False  # takes [B, H, T, D] and no scale, and returns the output alone
    alone: bool = False  # returns the output alone
    taylor: bool = False  # Based: its state is [F, V + 1]
    limits: tuple[int, int] = 512, 512  # on K and V

    @property
    def decodes(self) -> bool:
        return self.entry.startswith("fused_recurrent")

    @property
    def erases(self) -> bool:
        """Whether it is a delta rule, or its mirror image, and so erases with vectors of about unit length."""
        return "beta" in self.extras and not self.reflects

    @property
    def reflects(self) -> bool:
        """Whether it is PaTH: a softmax, in which it is `q` that may have more heads."""
        return "w" in self.extras

    @property
    def mirrored(self) -> bool:
        """Whether it is Oja's rule, in which `v` has the gates and does the erasing."""
        return "gv" in self.extras

    @property
    def gate(self) -> str:
        """The name of its gate for each token, or ""."""
        kinds = "token_gate", "key_gate", "value_gate"
        return next((name for name, kind in self.extras.items() if kind in kinds), "")

    @property
    def per_channel(self) -> bool:
        return self.mirrored or "key_gate" in self.extras.values()

    @property
    def shares_heads(self) -> bool:
        """Whether `v`, or PaTH's `q`, may have a multiple of the heads of `k`."""
        return self.stateful and not self.taylor or self.reflects

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(ops, self.entry)

    def __call__(self, inputs: Inputs, function: Callable[..., Any] | None = None, **options: Any) -> Inputs:
        """Call in one convention for all: `[B, T, H, D]`, states in as `S` and `z`, and out as `final_S`, `final_z`."""
        arguments: dict[str, Any] = {name: x for name, x in inputs.items() if name not in ("S", "z")}
        function = function or self.function
        if self.bare:
            arguments.update({name: inputs[name].transpose(1, 2) for name in "qkv"})
            return {"o": function(**arguments, **self.fixed, **options).transpose(1, 2)}
        if self.stateful:
            options = {"output_final_state": True, **options}
            arguments["initial_state"] = (inputs["S"], inputs["z"]) if "z" in inputs else inputs.get("S")
        result = function(**arguments, **self.fixed, **options)
        o, final = (result, None) if self.alone else result
        if isinstance(final, tuple):
            return {"o": o, "final_S": final[0], "final_z": final[1]}
        return {"o": o} if final is None else {"o": o, "final_S": final}

    def scale(self, K: int, given: float | None) -> float:
        return 1.0 if self.bare else K**-0.5 if given is None else given


def _with_decode(
    name: str, variant: str, definition: define.Definition, kernels: tuple[str, str] = ("scan", "recurrent"),
    **rest: Any,
) -> list[Operator]:
    return [
        Operator(name, f"chunk_{variant}", definition, f"{kernels[0]}_kernel", **rest),
        Operator(f"{name}_decode", f"fused_recurrent_{variant}", definition, f"{kernels[1]}_kernel", **rest),
    ]


_LIGHTNING = {"layer_idx": 3, "num_layers": 12}
_BARE: dict[str, Any] = {"stateful": False, "packs": False, "bare": True}
_BASED: dict[str, Any] = {"taylor": True, "limits": (32, 256)}
_DELTA: dict[str, Any] = {"kernels": ("delta_scan", "rule_recurrent"), "limits": (256, 256)}
_GATED = {"g": "token_gate", "beta": "step_size"}
_CHANNEL: dict[str, Any] = {"kernels": ("channel_prepare", "rule_recurrent"), "limits": (256, 256)}
_KDA, _OJA = {"g": "key_gate", "beta": "step_size"}, {"gv": "value_gate", "beta": "step_size"}
_PATH: dict[str, Any] = {"kernel": "path_prepare_kernel", "stateful": False, "limits": (128, 128)}
_FACTORS = {"w": "direction", "beta": "reflection"}
_L2 = {"use_qk_l2norm_in_kernel": True}

_ROWS = [
    *_with_decode("linear", "linear_attn", define.decay(define.no_gates), fixed={"normalize": False}),
    *_with_decode("linear_normalised", "linear_attn", define.normalised, normalised=True),
    *_with_decode("retention", "retention", define.decay(define.retention_gates)),
    *_with_decode("lightning", "lightning_attn", define.decay(define.lightning_gates(**_LIGHTNING)), fixed=_LIGHTNING),
    *_with_decode("simple_gla", "simple_gla", define.decay(lambda x: x["g"]), extras={"g": "token_gate"}),
    *_with_decode("gamma_gla", "simple_gla", define.decay(lambda x: x["g_gamma"]), extras={"g_gamma": "head_gate"}),
    Operator("retention_parallel", "parallel_retention", define.decay(define.retention_gates), "quadratic_kernel",
             stateful=False),
    Operator("slopes_parallel", "parallel_retention", define.decay(lambda x: -x["slopes"]), "quadratic_kernel",
             extras={"slopes": "slope"}, stateful=False),
    Operator("lightning_causal", "lightning_attention", define.decay(lambda x: -x["ed"]), "scan_kernel",
             extras={"ed": "slope"}, fixed={"causal": True}, **_BARE),
    Operator("lightning_noncausal", "lightning_attention", define.noncausal, "read_kernel",
             fixed={"causal": False, "ed": None}, **_BARE),
    *_with_decode("based", "based", define.based(True), ("output", "decode"), **_BASED),
    *_with_decode("based_sums", "based", define.based(False), ("output", "decode"), fixed={"use_norm": False},
                  **_BASED),
    Operator("based_fused", "fused_chunk_based", define.based(True), "output_kernel", stateful=False, alone=True,
             **_BASED),
    Operator("based_parallel", "parallel_based", define.based(True), "output_kernel", stateful=False, alone=True,
             **_BASED),
    *_with_decode("delta", "delta_rule", define.delta(False), extras={"beta": "step_size"}, **_DELTA),
    *_with_decode("gated_delta", "gated_delta_rule", define.delta(False), extras=_GATED, **_DELTA),
    *_with_decode("gated_delta_l2", "gated_delta_rule", define.delta(True), extras=_GATED, fixed=_L2, **_DELTA),
    *_with_decode("gla", "gla", define.per_channel("gla"), extras={"g": "key_gate"}, **_CHANNEL),
    *_with_decode("kda", "kda", define.per_channel("kda"), extras=_KDA, **_CHANNEL),
    *_with_decode("kda_l2", "kda", define.per_channel("kda", "qk"), extras=_KDA, fixed=_L2, **_CHANNEL),
    *_with_decode("oja", "gated_oja_rule", define.per_channel("oja"), extras=_OJA, **_CHANNEL),
    *_with_decode("oja_l2", "gated_oja_rule", define.per_channel("oja", "qk"), extras=_OJA, fixed=_L2, **_CHANNEL),
    Operator("path", "parallel_path_attn", define.path, extras=_FACTORS | {"g": "token_gate"}, **_PATH),
    Operator("path_ungated", "parallel_path_attn", define.path, extras=_FACTORS, **_PATH),
]

OPERATORS = {row.name: row for row in _ROWS}
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}
