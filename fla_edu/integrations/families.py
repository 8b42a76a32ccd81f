"""The model types of transformers that are patched, and where each keeps its parts."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from fla_edu import ops
from fla_edu.integrations import functions, lightning, state_space
from fla_edu.integrations.functions import Function
from fla_edu.integrations.masks import Attention
from fla_edu.runtime.backend import Backend

OLDEST = (5, 10)  # before it, a layer is not told about packing

Wrapper = Callable[[Function, Backend], Function]  # from transformers' function and a back end to ours


class Family(NamedTuple):
    """Names in the module `modeling_<model type>`."""

    model: str  # the class that makes the masks and runs the blocks
    layer: str  # the class of the linear attention layer
    functions: dict[str, Wrapper]  # that the layer calls
    since: tuple[int, int] = OLDEST  # the oldest release that it is known to fit
    attention: Attention = "masked"
    forward: Wrapper | None = None  # for a layer that calls none


CONVOLUTION: dict[str, Wrapper] = {
    "causal_conv1d_fn": functions.convolution,
    "causal_conv1d_update": functions.convolution_step,
}
GATED_DELTA = CONVOLUTION | {
    "torch_chunk_gated_delta_rule": functools.partial(functions.recurrence, ops.chunk_gated_delta_rule),
    "torch_recurrent_gated_delta_rule": functools.partial(functions.recurrence, ops.fused_recurrent_gated_delta_rule),
}
KDA = CONVOLUTION | {
    "chunk_kimi_delta_attention": functools.partial(functions.recurrence, ops.chunk_kda),
    "recurrent_kimi_delta_attention": functools.partial(functions.recurrence, ops.fused_recurrent_kda),
}
MAMBA2 = CONVOLUTION | {
    "mamba2_chunk_scan": state_space.scan,
    "mamba2_selective_state_update": state_space.step,
    "mamba2_split_conv1d_scan_combined": state_space.whole_layer,
}
FAMILIES = {
    "qwen3_next": Family("Qwen3NextModel", "Qwen3NextGatedDeltaNet", GATED_DELTA),
    "qwen3_5": Family("Qwen3_5TextModel", "Qwen3_5GatedDeltaNet", GATED_DELTA),
    "qwen3_5_moe": Family("Qwen3_5MoeTextModel", "Qwen3_5MoeGatedDeltaNet", GATED_DELTA),
    "qwen4": Family("Qwen4TextModel", "Qwen4TextGatedDeltaNet", GATED_DELTA, since=(5, 26), attention="indexed"),
    "qwen4_moe": Family(
        "Qwen4MoeTextModel", "Qwen4MoeTextGatedDeltaNet", GATED_DELTA, since=(5, 26), attention="indexed"
    ),
    "qwen4_exp": Family(
        "Qwen4ExpTextModel", "Qwen4ExpTextGatedDeltaNet", GATED_DELTA, since=(5, 26), attention="indexed"
    ),
    "olmo_hybrid": Family("OlmoHybridModel", "OlmoHybridGatedDeltaNet", GATED_DELTA, since=(5, 17)),
    "lara_mini": Family("LaraMiniModel", "LaraMiniGatedDeltaNet", GATED_DELTA, since=(5, 24)),
    "kimi_linear": Family("KimiLinearModel", "KimiLinearDeltaAttention", KDA),
    "bailing_hybrid": Family("BailingHybridModel", "BailingHybridDeltaAttention", KDA, since=(5, 20)),
    "glm5_next": Family("Glm5NextTextModel", "Glm5NextTextLinearAttention", KDA, since=(5, 26), attention="indexed"),
    "mamba2": Family("Mamba2Model", "Mamba2Mixer", MAMBA2, since=(5, 25), attention="none"),
    "bamba": Family("BambaModel", "BambaMixer", MAMBA2, since=(5, 17)),
    "falcon_h1": Family("FalconH1Model", "FalconH1Mixer", MAMBA2, since=(5, 17)),
    "granitemoehybrid": Family("GraniteMoeHybridModel", "GraniteMoeHybridMambaLayer", MAMBA2, since=(5, 17)),
    "nemotron_h": Family("NemotronHModel", "NemotronHMamba2Mixer", MAMBA2, since=(5, 17)),
    "zamba2": Family("Zamba2Model", "Zamba2MambaMixer", MAMBA2, since=(5, 17)),
    "minimax": Family(
        "MiniMaxModel", "MiniMaxLightningAttention", {}, since=(5, 24), attention="windowed", forward=lightning.forward
    ),
}


def modules() -> dict[str, ModuleType]:
    """Import the module of each family that the installed release has."""
    if importlib.util.find_spec("transformers") is None:
        raise ImportError("patch_transformers() needs transformers: pip install 'fla-edu[transformers]'")
    import transformers

    release = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    if release < OLDEST:
        raise ImportError(
            f"transformers is {transformers.__version__}, whose layers cannot keep packed documents apart; "
            f"expected {OLDEST[0]}.{OLDEST[1]} or later: pip install --upgrade transformers"
        )
    return {
        name: importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        for name, family in FAMILIES.items()
        if release >= family.since and importlib.util.find_spec(f"transformers.models.{name}")
    }
