"""What is measured: variants, shapes, and the contenders on each."""

import importlib.metadata
import importlib.util
import itertools
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from fla_edu.bench.rivals import RIVALS
from fla_edu.contract.inputs import Shape
from fla_edu.layers import MIXERS


def log_normal_lengths(tokens: int, median: int) -> list[int]:
    """Documents that fill a row, in a seeded order. Their logarithms have a standard deviation of 1.

    They are evenly spaced quantiles, as a few dozen random draws would miss the median. The longest is cut to fit.
    """
    normal, lengths, count = statistics.NormalDist(math.log(median), 1), [median], 1
    while sum(lengths) < tokens:
        count += 2
        lengths = [round(math.exp(normal.inv_cdf((n + 0.5) / count))) for n in range(count)]
    lengths[-1] -= sum(lengths) - tokens
    order = random.Random(0)
    return sorted(lengths, key=lambda _: order.random())


PACKED_LENGTHS = 9000, 37, 4100, 1, 650, 2048, 12000, 333, 4599
RACE = {f"T{T}": Shape(32768 // T, T, 16, 128, 128) for T in (128, 256, 512, 1024, 2048, 8192, 16384)}
CACHED = {f"cache{T}": Shape(256, T, 16, 128, 128) for T in (64, 256, 1024, 4096)}  # a step that sees T tokens
MODEL = {
    "step": Shape(8, 4096, 8, 128, 128),
    "long_step": Shape(1, 32768, 8, 128, 128),
    "token": Shape(1, 1, 8, 128, 128),
}
LAYER = {  # H * V is the hidden size
    "batch": Shape(8, 4096, 16, 128, 128),
    "documents": Shape(1, 32768, 16, 128, 128, offsets=(0, *itertools.accumulate(log_normal_lengths(32768, 600)))),
    "equal": Shape(1, 32768, 16, 128, 128, offsets=tuple(range(0, 32769, 4096))),  # batch, packed
    "masked": Shape(8, 4096, 16, 128, 128),  # batch, with a mask that hides nothing
}
DELTA = {  # calls that models make, and those that are hardest for Hopper's own kernels
    "heads": Shape(1, 8192, 64, 128, 128),
    "slow": Shape(1, 32768, 16, 128, 128),
}
QWEN = {
    "qwen": LAYER["batch"]._replace(group=2),
    "qwen_packed": LAYER["documents"]._replace(group=2),
    "qwen_half": LAYER["batch"]._replace(group=2),
}
BOUNDED = {"bounded": LAYER["batch"], "bounded_long": DELTA["slow"]}  # with the gate of GLM and Ling
SHAPES = {
    "train": Shape(8, 4096, 16, 128, 128),
    "long": Shape(1, 32768, 16, 128, 128),
    "small": Shape(1, 512, 16, 128, 128),
    "narrow": Shape(16, 2048, 16, 64, 64),
    "packed": Shape(1, 32768, 16, 128, 128, offsets=(0, *itertools.accumulate(PACKED_LENGTHS))),
    "wide": Shape(8, 4096, 16, 16, 128),
    "strong": Shape(8, 4096, 16, 128, 128),
    "steep": Shape(8, 4096, 16, 128, 128),
    "repeated": Shape(1, 16384, 16, 128, 128),
    "parallel": Shape(1, 16384, 16, 128, 128),
    "reflections": Shape(1, 8192, 16, 64, 64),
    "sharp": Shape(8, 4096, 16, 64, 64),
    "decode1": Shape(1, 1, 16, 128, 128),
    "decode256": Shape(256, 1, 16, 128, 128),
    **RACE,  # the tokens of train and long, in sequences of other lengths
    **CACHED,
    **MODEL,  # H * K is its hidden size; each layer has the head sizes of its paper
    **LAYER,
    **DELTA,
    "half": Shape(8, 4096, 16, 128, 128),
    **QWEN,
    **BOUNDED,
    "kimi": Shape(8, 4096, 32, 128, 128),
    "hosted": Shape(4, 4096, 32, 128, 128),  # in a model of transformers
}
MAIN = "train", "long", "small", "narrow", "packed"
DECODE = "decode1", "decode256"
ALIKE = {"repeated": 0.0, "parallel": 0.05}  # keys all alike, to within this share of their length
ILL_CONDITIONED = *ALIKE, "reflections"  # measured for their errors
STEEP = "strong", "steep"
GATES = {"strong": 16.0, "steep": 400.0, "slow": 0.001}  # times the usual ones: strong's are `logsigmoid`
HALF = "half", "qwen_half"  # in float16


class Subject(NamedTuple):
    """A row of the contract's catalogue, where to measure it, and fla-core's entry points for it."""

    shapes: tuple[str, ...]
    peers: tuple[str, ...]
    fused_peer: str = ""  # fewer launches, but one loop per head: it is tried on the shapes in `SHORT`
    kernels_of: str = ""  # a variant that compiles the same kernels
    sizes: tuple[int, int] | None = None  # its own K and V, on every shape but "wide"
    peer_packs: bool = True
    softmax: bool = False  # whether PyTorch's softmax attention is timed beside it
    shard_of: str = ""  # the operator whose work on one rank of several is timed beside a plain call
    step_of: str = ""  # the operator that is timed beside its own rule, written for `fla_edu.recurrence`
    peer_needs: tuple[str, ...] = ()  # distributions besides fla-core, without which it is left out
    needs: tuple[str, ...] = ()  # those without which every contender is
    rivals: tuple[str, ...] = ()  # of `RIVALS`
    portable: tuple[str, ...] = ()  # where `backend="portable"` is timed too, as Hopper has other kernels


_OF_DELTA, _OF_KDA = ("flash-qla", "flashinfer-python"), ("nvidia-cudnn-frontend",)
SHORT = "small", "narrow"
_LARGE = "train", "long"
_BASED: dict[str, Any] = {"sizes": (16, 64), "peer_packs": False}
PEER_LAYERS = "flash-linear-attention"


def _layer(*peers: str, packs: bool = True, needs: tuple[str, ...] = (), K: int = 128) -> Subject:
    return Subject(("batch", "documents"), peers, sizes=(K, 128), peer_packs=packs, peer_needs=(PEER_LAYERS, *needs))


LAYERS = {  # the peers are classes of `fla.layers`. Its Mamba-2 and its softmax have no kernels of their own
    "linear_layer": _layer("LinearAttention"),
    "retention_layer": _layer("MultiScaleRetention"),
    "lightning_layer": _layer(),
    "simple_gla_layer": _layer("Mamba2", packs=False, needs=("mamba-ssm", "causal-conv1d")),
    "based_layer": _layer("BasedLinearAttention parallel", "BasedLinearAttention fused_chunk", packs=False, K=16),
    "delta_layer": _layer("DeltaNet"),
    "gated_delta_layer": _layer("GatedDeltaNet"),
    "gla_layer": _layer("GatedLinearAttention", K=64),
    "kda_layer": _layer("KimiDeltaAttention"),
    "oja_layer": _layer(),
    "path_layer": _layer("PaTHAttention"),
    "softmax_layer": _layer("Attention", needs=("flash-attn",))._replace(shapes=tuple(LAYER)),
}
FUSED = {  # under their names in `fla-edu check`
    "conv": Subject(("batch", "documents"), ("causal_conv1d",)),
    "norm_gate": Subject(("batch",), ("rms_norm_gated",)),
    "gate_norm": Subject(("batch",), ("rmsnorm_fn",)),
}
HOSTED = {  # model types of transformers
    "qwen3_5": Subject(("hosted",), ("chunk_gated_delta_rule",), needs=("transformers",)),
    "bamba": Subject(("hosted",), (), needs=("transformers",)),
}
VARIANTS = {
    "retention": Subject((*MAIN, "half", *RACE), ("chunk_retention",), "fused_chunk_retention", softmax=True),
    "simple_gla": Subject((*MAIN, "half"), ("chunk_simple_gla",), "fused_chunk_simple_gla"),
    "based": Subject((*MAIN, "half", "wide", *RACE), ("fused_chunk_based", "parallel_based"), **_BASED),
    "lightning": Subject(("train",), ("chunk_lightning_attn",), kernels_of="retention"),
    "linear_normalised": Subject(("train", "half"), ("chunk_linear_attn",)),
    "retention_decode": Subject(DECODE, ("fused_recurrent_retention",)),
    "simple_gla_decode": Subject(DECODE, ("fused_recurrent_simple_gla",)),
    "retention_parallel": Subject((*MAIN, *RACE), ("parallel_retention",)),
    "based_decode": Subject(DECODE, (), **_BASED),
    "based_parallel": Subject((*MAIN, "wide", *RACE), ("parallel_based",), **_BASED),
    "delta": Subject((*MAIN, "half", *ALIKE), ("chunk_delta_rule",), portable=_LARGE),
    "gated_delta": Subject(
        (*MAIN, "half", *DELTA, *ALIKE), ("chunk_gated_delta_rule",), rivals=_OF_DELTA, portable=_LARGE
    ),
    "gated_delta_l2": Subject(
        ("train", *QWEN), ("chunk_gated_delta_rule",), rivals=_OF_DELTA, portable=("train", "qwen")
    ),
    "gla": Subject((*MAIN, "half", *STEEP), ("chunk_gla",), portable=(*_LARGE, *STEEP)),
    "kda": Subject(
        (*MAIN, "half", *STEEP, *BOUNDED, *ALIKE), ("chunk_kda",), rivals=_OF_KDA,
        portable=(*_LARGE, "bounded", "steep"),
    ),
    "kda_l2": Subject(("train", "kimi"), ("chunk_kda",)),
    "oja": Subject((*MAIN, "half", *STEEP, *ALIKE), ("gated_oja_rule.chunk_gated_oja_rule",), portable=_LARGE),
    "dplr": Subject(("train", "long", "half"), ("generalized_delta_rule.chunk_dplr_delta_rule",)),
    "gdn2": Subject(("train", "half"), ("gdn2.chunk_gdn2",)),
    "comba": Subject(("train", "half"), ("chunk_comba",)),
    "path": Subject(
        (*MAIN, "half", "wide", "sharp", "reflections"), ("parallel_path_attn",), sizes=(64, 64), softmax=True,
        portable=_LARGE,
    ),
    "delta_decode": Subject(DECODE, ("fused_recurrent_delta_rule",)),
    "gated_delta_decode": Subject(DECODE, ("fused_recurrent_gated_delta_rule",)),
    "gla_decode": Subject(DECODE, ("fused_recurrent_gla",)),
    "kda_decode": Subject(DECODE, ("fused_recurrent_kda",)),
    "oja_decode": Subject(DECODE, ("gated_oja_rule.fused_recurrent_gated_oja_rule",)),
    "path_step": Subject(tuple(CACHED), (), softmax=True),
    **{f"{name}_shard": Subject(("long",), (), shard_of=name) for name in ("retention", "gated_delta")},
    "gated_delta_step": Subject(("train",), (), step_of="gated_delta"),
    **{f"{name}_model": Subject(tuple(MODEL), ()) for name in MIXERS},
    **LAYERS,
    **FUSED,
    **HOSTED,
}
OWN_SHAPES = {("path", "long"): Shape(1, 16384, 16, 64, 64), ("path", "wide"): Shape(4, 4096, 16, 128, 128)}
OWN_SHAPES["bamba", "hosted"] = Shape(1, 512, 128, 256, 64)  # without the patch, more tokens do not fit
OWN_SHAPES |= {  # their papers' heads are narrower
    (variant, name): shape._replace(H=16, K=64, V=64)
    for variant in ("based_model", "path_model")
    for name, shape in MODEL.items()
}


def shape_of(variant: str, name: str) -> Shape:
    if (variant, name) in OWN_SHAPES:
        return OWN_SHAPES[variant, name]
    sizes = VARIANTS[variant].sizes
    return SHAPES[name] if sizes is None or name == "wide" else SHAPES[name]._replace(K=sizes[0], V=sizes[1])


class Case(NamedTuple):
    variant: str
    shape: str
    contender: str  # "fla_edu", "fla-core", or one of the others in `select`
    entry: str = ""  # the peer's function


def has_peer() -> bool:
    return importlib.util.find_spec("fla") is not None


def lacking(case: Case) -> list[str]:
    """The distributions that a case needs, and that are not installed."""
    variant = VARIANTS[case.variant]
    needed = variant.needs + (variant.peer_needs if case.contender == "fla-core" else ())
    needed += (case.contender,) * (case.contender in RIVALS)
    return [name for name in needed if not any(importlib.metadata.distributions(name=name))]


def select(variants: Sequence[str] = (), shapes: Sequence[str] = (), peer: bool = False) -> list[Case]:
    """The cases that pass both filters; an empty filter passes all."""
    cases = []
    for name, variant in VARIANTS.items():
        for shape in variant.shapes:
            if (variants and name not in variants) or (shapes and shape not in shapes):
                continue
            cases.append(Case(name, shape, "fla_edu"))
            if peer and shape not in RACE and (variant.peer_packs or SHAPES[shape].offsets is None):
                entries = (*variant.peers, variant.fused_peer) if shape in SHORT else variant.peers
                cases += [Case(name, shape, "fla-core", entry) for entry in entries if entry]
            cases += [Case(name, shape, rival) for rival in variant.rivals if peer and shape in RIVALS[rival].shapes]
            others = {
                "portable": shape in variant.portable,
                "softmax": variant.softmax and shape not in ("packed", "half", *ILL_CONDITIONED),
                "torch": (name, shape) == ("retention", "train"),  # our PyTorch back end
                "unsplit": (name, shape) == ("retention", "long"),  # our scan, never cut
                "step": bool(variant.step_of),
                "pooled": shape in DECODE,  # in place, on a pool of states in a random order
                "sharded": bool(variant.shard_of),
                "compiled": shape == "step",
                "unpatched": name == "bamba",  # transformers' own choice: mamba-ssm if it is installed, or PyTorch
                "unpacked": shape in ("equal", "masked"),  # the same layer and sequences, as a plain batch
            }
            cases += [Case(name, shape, contender) for contender, wanted in others.items() if wanted]
    if not cases:
        offered = "; ".join(f"{name}: {', '.join(VARIANTS[name].shapes)}" for name in variants)
        raise ValueError(f"no case has that operator and that shape ({offered})")
    return cases
