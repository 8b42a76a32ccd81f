"""A training step of a model of transformers, at the width of a released one, with and without the patch."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from fla_edu.bench import measure as clocks
from fla_edu.bench.cases import Case, shape_of
from fla_edu.integrations import patch_transformers

VOCAB_SIZE = 32_000
# Every other size is the default of the class. Qwen's fourth block has softmax attention, and Bamba's two have none.
CONFIGS = {"qwen3_5": ("Qwen3_5TextConfig", 4), "bamba": ("BambaConfig", 2)}


class Model(clocks.Steps):
    """Weights in bfloat16. A step is the loss and the gradient of every weight."""

    def __init__(self, case: Case, device: str, **sizes: Any) -> None:
        import transformers

        (kind, blocks), shape = CONFIGS[case.variant], shape_of(case.variant, case.shape)
        config = getattr(transformers, kind)(**{"vocab_size": VOCAB_SIZE, "num_hidden_layers": blocks} | sizes)
        with torch.random.fork_rng([] if device == "cpu" else None), torch.device(device):
            torch.manual_seed(0)
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            self.tokens = torch.randint(config.vocab_size, (shape.B, shape.T))
            self.x, self.weights = dict(self.model.named_parameters()), {"o": torch.ones(())}

    def forward(self) -> Tensor:
        return self.model(self.tokens, labels=self.tokens, use_cache=False).loss


def measure(case: Case, device: str = "cuda", **sizes: Any) -> dict[str, Any]:
    """Without the patch, transformers calls fla-core by itself."""
    with contextlib.ExitStack() as stack:
        if case.contender == "fla_edu":
            stack.enter_context(patch_transformers())
        elif case.contender == "fla-core":
            stack.enter_context(clocks.peers_guard_lifted())
        work = Model(case, device, **sizes)
        row = clocks.times_and_memory(work)
        if wrong := [name for name, t in work.train().items() if not t.isfinite().all()]:
            raise FloatingPointError(f"{wrong[0]} is not finite")
    row["tokens_per_s"] = 1e3 * work.tokens.numel() / row["train_ms"]
    return row | {"parameters": sum(parameter.numel() for parameter in work.x.values())}
