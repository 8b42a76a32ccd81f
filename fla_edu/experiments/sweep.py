"""The sweep of lesson 13: every variant on every task, at some learning rates and from some seeds."""

import contextlib
import dataclasses
import datetime
import functools
import itertools
import math
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fla_edu import stopping, workers
from fla_edu.bench.results import INTERRUPTED, Row, versions
from fla_edu.experiments import training
from fla_edu.experiments.results import FORMAT, Sweep
from fla_edu.experiments.tasks import Parity, Recall, Swaps
from fla_edu.layers import MIXERS, LanguageModel


class Trial(NamedTuple):
    task: Recall | Parity | Swaps
    levels: tuple[int, ...]
    batch_size: int
    steps: int


LENGTHS = 32, 64, 128, 256, 512
TASKS = {
    "recall": Trial(Recall(), Recall().pairs[1:], 64, 3000),
    "parity": Trial(Parity(), LENGTHS, 128, 1000),
    "swaps": Trial(Swaps(), LENGTHS, 128, 2000),
}
MODEL: dict[str, Any] = {"hidden_size": 64, "num_heads": 2, "key_size": 32, "value_size": 32, "conv_size": 4}
BLOCKS, SEEDS, RATES = 2, 3, (2e-3, 8e-3)
LOSS_POINTS = 20

# Each variant's layer, and where it departs from `MODEL`.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {name: (name, {}) for name in MIXERS}
VARIANTS["based"] = "based", {"key_size": 16}
VARIANTS |= {f"{name}_negative": (name, {"negative_eigenvalues": True}) for name in ("delta", "gated_delta")}
VARIANTS |= {f"{name}_no_conv": (name, {"conv_size": 0}) for name in ("delta", "softmax")}


def own_layer(name: str) -> Callable[..., Any]:
    """What `module:name` stands for: a class or a function that builds a layer from the arguments in `MODEL`."""
    try:
        found = pkgutil.resolve_name(name) if ":" in name else None
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"the layer {name!r} cannot be imported: {error}. Is its folder on PYTHONPATH?") from error
    if not callable(found):
        raise ValueError(f"the layer is {name!r}; expected MODULE:NAME, for a class or a function that builds one")
    return found


def build(task: str, variant: str, seed: int) -> LanguageModel:
    """`variant` is one of `VARIANTS`, or an `own_layer`."""
    mixer, options = VARIANTS.get(variant, ("", {}))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if mixer:
            return LanguageModel(TASKS[task].task.vocab_size, mixers=[mixer] * BLOCKS, **MODEL | options)
        mixers = [own_layer(variant)(**MODEL) for _ in range(BLOCKS)]
        return LanguageModel(TASKS[task].task.vocab_size, MODEL["hidden_size"], MODEL["num_heads"], mixers)


def _runs(place: tuple[str, str], seeds: int, rates: Sequence[float]) -> list[Row]:
    task, variant = place
    return [{"task": task, "variant": variant, "learning_rate": r, "seed": s} for r in rates for s in range(seeds)]


def _train(rows: list[Row], steps: int | None, device: torch.device) -> list[Row]:
    """All the runs of one variant on one task."""
    task, levels, batch_size, usual_steps = TASKS[rows[0]["task"]]
    steps = steps or usual_steps
    models = [build(row["task"], row["variant"], row["seed"]).to(device) for row in rows]
    runs = [
        training.stepping(model, task, steps, row["learning_rate"], batch_size, row["seed"], cuda_graph=True)
        for model, row in zip(models, rows, strict=True)
    ]
    finished = []
    for row, model, *losses in zip(rows, models, *training.side_by_side(runs, device), strict=True):
        means = [part.mean().item() for part in torch.stack(losses).cpu().tensor_split(min(steps, LOSS_POINTS))]
        scores = [training.accuracy(model, task, level) for level in levels]
        finished.append(row | {"losses": [mean if math.isfinite(mean) else None for mean in means], "accuracy": scores})
    return finished


def run(
    tasks: Sequence[str], variants: Sequence[str], steps: int | None, seeds: int, rates: Sequence[float],
    device: torch.device, jobs: int,
) -> Sweep:
    """`jobs` processes share the device, so that one trains while another compiles. A stop keeps what has finished."""
    groups = {place: _runs(place, seeds, rates) for place in itertools.product(tasks, variants)}
    done = {place: [row | {"failed": INTERRUPTED} for row in rows] for place, rows in groups.items()}
    train = functools.partial(_train, steps=steps, device=device)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tqdm(desc="training", total=len(groups) * seeds * len(rates), unit="model", leave=False, disable=None) as bar,
        contextlib.closing(workers.outcomes(train, list(groups.values()), jobs)) as outcomes,
    ):
        for rows, result in outcomes:
            if isinstance(result, workers.Failure):
                stopping.raise_if_asked()  # which may be why it failed
                result = [row | {"failed": result.reason} for row in rows]
            done[rows[0]["task"], rows[0]["variant"]] = result
            bar.update(len(rows))
            stopping.raise_if_asked()
    stopping.postpone()
    trials = {
        name: dataclasses.asdict(task) | {"levels": levels, "batch_size": batch_size, "steps": steps or usual_steps}
        for name, (task, levels, batch_size, usual_steps) in TASKS.items()
        if name in tasks
    }
    settings = {"model": MODEL | {"blocks": BLOCKS}, "tasks": trials}
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    used = versions("torch", *["triton"] * (device.type == "cuda"))
    return Sweep(FORMAT, card, datetime.date.today().isoformat(), used, settings, list(itertools.chain(*done.values())))
