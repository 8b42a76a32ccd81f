"""A whole run: compile in parallel processes, then time in this one."""

import contextlib
import datetime
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fla_edu import files, stopping
from fla_edu.bench import cached, floor, fused, hosted, layers, measure, model
from fla_edu.bench.cases import CACHED, DECODE, FUSED, HOSTED, LAYERS, MODEL, SHAPES, VARIANTS, Case, shape_of
from fla_edu.bench.first_call import compile_all
from fla_edu.bench.results import FORMAT, INTERRUPTED, Results, versions
from fla_edu.bench.rivals import RIVALS
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.workers import briefly


def _floors(cases: list[Case], ceilings: dict[str, float]) -> list[dict[str, Any]]:
    rows = []
    for variant, name in dict.fromkeys((case.variant, case.shape) for case in cases if case.variant in OPERATORS):
        row = Case(variant, name, "floor")._asdict()
        row["forward_ms"] = floor.milliseconds(variant, name, False, ceilings)
        rows.append(row if name in DECODE else row | {"train_ms": floor.milliseconds(variant, name, True, ceilings)})
    for case in dict.fromkeys(Case(case.variant, case.shape, "floor") for case in cases if case.variant in FUSED):
        forward, train = (fused.floor_milliseconds(case, backward, ceilings) for backward in (False, True))
        rows.append(case._asdict() | {"forward_ms": forward, "train_ms": train})
    return rows


def figures(case: Case) -> dict[str, Any]:
    if case.variant in HOSTED:
        return hosted.measure(case)
    if case.variant in LAYERS or case.variant in FUSED:
        return (layers if case.variant in LAYERS else fused).measure(case)
    return (model if case.shape in MODEL else cached if case.shape in CACHED else measure).measure(case)


def _measured(cases: list[Case], seconds: dict[Case, float | None]) -> list[dict[str, Any]]:
    """The peer goes last, as a CUDA fault would fail every later case. A stop keeps what has been measured."""
    rows = {case: case._asdict() | {"failed": INTERRUPTED} for case in cases}
    with contextlib.suppress(KeyboardInterrupt):
        in_order = sorted(cases, key=lambda case: case.contender in ("fla-core", *RIVALS))
        for case in tqdm(in_order, "timing", leave=False, disable=None):
            stopping.raise_if_asked()
            first_call = {} if seconds.get(case) is None else {"first_call_s": seconds[case]}
            try:
                rows[case] = case._asdict() | figures(case) | first_call
            except Exception as error:
                stopping.raise_if_asked()  # which may be why it failed
                rows[case]["failed"] = briefly(error)
            torch.cuda.empty_cache()  # a library that loads its kernels late cannot take memory from PyTorch's cache
    stopping.postpone()
    return list(rows.values())


def run(cases: list[Case], first_call: bool = True, cache: Path | None = None) -> Results:
    """Measure `cases`. One that fails gets a row that says why, and the others go on.

    What is compiled goes under `cache`, for a later run with the same card and versions; by default it is thrown away.
    """
    from triton import knobs

    peers = [VARIANTS[case.variant].peer_needs for case in cases if case.contender == "fla-core"]
    packages = dict.fromkeys(name for needs in peers for name in ("fla-core", *needs))
    packages |= dict.fromkeys(name for case in cases for name in VARIANTS[case.variant].needs)
    packages |= dict.fromkeys(case.contender for case in cases if case.contender in RIVALS)
    card, used = torch.cuda.get_device_name(), versions("torch", "triton", *packages)
    with contextlib.ExitStack() as stack:
        seconds = {}
        if first_call:
            parent = cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder = parent.resolve() / re.sub(r"[^\w.]+", "_", " ".join([card, *used.values()]))
            files.make_folder(folder)
            seconds = compile_all([case for case in cases if case.variant in OPERATORS], folder)
            stack.enter_context(knobs.cache.scope())
            knobs.cache.dir = str(folder)
        ceilings = measure.ceilings()
        rows = _measured(cases, seconds) + _floors(cases, ceilings)
    shapes = {case.shape: SHAPES[case.shape]._asdict() for case in cases}
    for case in cases:
        if (own := shape_of(case.variant, case.shape)) != SHAPES[case.shape]:
            shapes[f"{case.variant}/{case.shape}"] = own._asdict()
    return Results(FORMAT, card, datetime.date.today().isoformat(), used, ceilings, shapes, rows)
