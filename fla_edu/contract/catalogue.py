"""One row for each way of calling an operator. A new operator joins the contract by adding its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fla_edu import ops
from fla_edu.contract import definitions as define
from fla_edu.contract.definitions import Inputs
from fla_edu.ops import variants
from fla_edu.ops.variants import Variant


@dataclass(frozen=True)
class Usage:
    """A public function, with some arguments fixed, and its definition."""

    name: str
    variant: Variant
    entry: str  # its name in `fla_edu.ops`
    definition: define.Definition
    kernel: str  # the Triton kernel that a short call without gradients must run
    extras: dict[str, str] = field(default_factory=dict)  # inputs beyond q, k and v, and their kinds in `inputs.DRAW`
    fixed: dict[str, Any] = field(default_factory=dict)
    normalised: bool = False  # needs positive q and k, and its state is a pair
    packs: bool = True
    bare: bool = False  # takes [B, H, T, D] and no scale, and returns the output alone
    alone: bool = False  # returns the output alone

    @property
    def limits(self) -> tuple[int, int]:
        return self.variant.limits

    @property
    def stateful(self) -> bool:
        return self.entry in (self.variant.chunk, self.variant.decode)

    @property
    def taylor(self) -> bool:
        """Whether it is Based, whose state is `[F, V + 1]`."""
        return self.variant is variants.BASED

    @property
    def decodes(self) -> bool:
        return self.entry == self.variant.decode

    @property
    def erases(self) -> bool:
        """Whether it is a delta rule, or its mirror image, and so erases with vectors of about unit length."""
        return bool({"step_size", "raw_step_size"} & set(self.extras.values()))

    @property
    def reflects(self) -> bool:
        """Whether it is PaTH: a softmax, in which it is `q` that may have more heads."""
        return self.variant is variants.PATH

    @property
    def mirrored(self) -> bool:
        """Whether it is Oja's rule, in which `v` has the gates and does the erasing."""
        return self.variant.transition == "mirrored"

    @property
    def gate(self) -> str:
        """The name of its log decay for each token, or "". A raw gate is not one."""
        kinds = "token_gate", "key_gate", "value_gate"
        return next((name for name, kind in self.extras.items() if kind in kinds), "")

    @property
    def raw(self) -> bool:
        """Whether it takes `beta`, and its gate if it has one, as projections give them."""
        return "raw_step_size" in self.extras.values()

    @property
    def per_channel(self) -> bool:
        return self.mirrored or variants.KEY_GATE in self.variant.inputs.values()

    @property
    def shares_heads(self) -> bool:
        """Whether `v`, or PaTH's `q`, may have a multiple of the heads of `k`."""
        return bool(self.variant.more_heads) and (self.stateful or self.reflects)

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


def _kinds(variant: Variant, without: str = "") -> dict[str, str]:
    return {name: given.kind for name, given in variant.inputs.items() if name != without}


def _both_forms(
    name: str, variant: Variant, definition: define.Definition, kernels: tuple[str, str], without: str = "", **rest: Any
) -> list[Usage]:
    """With all of the variant's inputs, unless it is to go `without` one."""
    extras = _kinds(variant, without)
    return [
        Usage(name, variant, variant.chunk, definition, kernels[0], extras, **rest),
        Usage(f"{name}_decode", variant, variant.decode, definition, kernels[1], extras, **rest),
    ]


def _raw_forms(
    name: str, variant: Variant, rule: define.Definition, kernels: tuple[str, str], **fixed: Any
) -> list[Usage]:
    """With all of the variant's inputs raw, and with the parameters of its gate."""
    extras = {given: f"raw_{kind}" for given, kind in _kinds(variant).items()}
    fixed["use_beta_sigmoid_in_kernel"] = True
    for gate in variant.inputs.keys() - {"beta"}:
        extras |= {"A_log": "log_rate", "dt_bias": f"{variant.inputs[gate].kind}_bias"}
        fixed["use_gate_in_kernel"] = True
    definition = define.raw(rule, fixed.get("lower_bound"), 2 if fixed.get("allow_neg_eigval") else 1)
    return [replace(row, extras=extras) for row in _both_forms(name, variant, definition, kernels, fixed=fixed)]


_DECAY, _BASED = ("decay_scan_kernel", "decay_decode_kernel"), ("output_kernel", "based_decode_kernel")
_DELTA, _CHANNEL = ("scan_kernel", "decode_kernel"), ("channel_prepare_kernel", "decode_kernel")
_DPLR = "dplr_prepare_kernel", "decode_kernel"
_DEPTH = {"layer_idx": 3, "num_layers": 12}
_BARE: dict[str, Any] = {"packs": False, "bare": True}
_L2 = {"use_qk_l2norm_in_kernel": True}

_ROWS = [
    *_both_forms("linear", variants.LINEAR, define.decay(define.no_gates), _DECAY, fixed={"normalize": False}),
    *_both_forms(
        "linear_normalised", variants.LINEAR, define.normalised, _DECAY, fixed={"normalize": True}, normalised=True
    ),
    *_both_forms("retention", variants.RETENTION, define.decay(define.retention_gates), _DECAY),
    *_both_forms("lightning", variants.LIGHTNING, define.decay(define.lightning_gates(**_DEPTH)), _DECAY, fixed=_DEPTH),
    *_both_forms("simple_gla", variants.SIMPLE_GLA, define.decay(lambda x: x["g"]), _DECAY, without="g_gamma"),
    *_both_forms("gamma_gla", variants.SIMPLE_GLA, define.decay(lambda x: x["g_gamma"]), _DECAY, without="g"),
    Usage("retention_parallel", variants.RETENTION, "parallel_retention", define.decay(define.retention_gates),
          "quadratic_kernel"),
    Usage("slopes_parallel", variants.RETENTION, "parallel_retention", define.decay(lambda x: -x["slopes"]),
          "quadratic_kernel", extras={"slopes": "slope"}),
    Usage("lightning_causal", variants.LIGHTNING, "lightning_attention", define.decay(lambda x: -x["ed"]),
          "decay_scan_kernel", extras={"ed": "slope"}, fixed={"causal": True}, **_BARE),
    Usage("lightning_noncausal", variants.LIGHTNING, "lightning_attention", define.noncausal, "read_kernel",
          fixed={"causal": False, "ed": None}, **_BARE),
    *_both_forms("based", variants.BASED, define.based(True), _BASED),
    *_both_forms("based_sums", variants.BASED, define.based(False), _BASED, fixed={"use_norm": False}),
    Usage("based_fused", variants.BASED, "fused_chunk_based", define.based(True), "output_kernel", alone=True),
    Usage("based_parallel", variants.BASED, "parallel_based", define.based(True), "output_kernel", alone=True),
    *_both_forms("delta", variants.DELTA, define.delta(False), _DELTA),
    *_both_forms("gated_delta", variants.GATED_DELTA, define.delta(False), _DELTA),
    *_both_forms("gated_delta_l2", variants.GATED_DELTA, define.delta(True), _DELTA, fixed=_L2),
    *_both_forms("gla", variants.GLA, define.per_channel("gla"), _CHANNEL),
    *_both_forms("kda", variants.KDA, define.per_channel("kda"), _CHANNEL),
    *_both_forms("kda_l2", variants.KDA, define.per_channel("kda", "qk"), _CHANNEL, fixed=_L2),
    *_both_forms("oja", variants.OJA, define.per_channel("oja"), _CHANNEL),
    *_both_forms("oja_l2", variants.OJA, define.per_channel("oja", "qk"), _CHANNEL, fixed=_L2),
    *_both_forms("dplr", variants.DPLR, define.diagonal_plus_rank_one, _DPLR),
    *_both_forms("gdn2", variants.GDN2, define.gdn2, ("gdn2_rewrite_kernel", "decode_kernel"), fixed=_L2),
    *_both_forms("comba", variants.COMBA, define.comba, ("comba_prepare_kernel", "decode_kernel")),
    *_raw_forms("delta_raw", variants.DELTA, define.delta(False), _DELTA, allow_neg_eigval=True),
    *_raw_forms("gated_delta_raw", variants.GATED_DELTA, define.delta(True), _DELTA, **_L2),
    *_raw_forms("kda_raw", variants.KDA, define.per_channel("kda", "qk"), _CHANNEL, **_L2),
    *_raw_forms("kda_bounded", variants.KDA, define.per_channel("kda"), _CHANNEL, lower_bound=-5.0),
    *_raw_forms("oja_raw", variants.OJA, define.per_channel("oja"), _CHANNEL),
    Usage("path", variants.PATH, "parallel_path_attn", define.path, "path_attention_kernel", _kinds(variants.PATH)),
    Usage("path_ungated", variants.PATH, "parallel_path_attn", define.path, "path_attention_kernel",
          _kinds(variants.PATH, without="g")),
]

OPERATORS = {row.name: row for row in _ROWS}
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 1e-2, torch.float16: 1e-2}
