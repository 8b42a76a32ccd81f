"""The fields of the files that the commands read. Import this only when one is read: it needs msgspec."""

import difflib
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from fla_edu.bench.profiles import COUNTERS

Positive = Annotated[float, Meta(gt=0)]
Whole = Annotated[float, Meta(multiple_of=1)]  # some tools write 1 as 1.0
Share = Annotated[float, Meta(ge=0, le=1)]


class Versioned(Struct):
    format: Annotated[Whole, Meta(ge=1)]


class Run(Versioned):
    card: str
    date: str
    versions: dict[str, str]


class Ceilings(Struct):
    bytes_per_s: Positive
    flops_per_s: Positive


def _require(row: Struct, *names: str) -> None:
    for name in names:
        if getattr(row, name) is UNSET:
            raise ValueError(f"Object has neither `{name}` nor `failed`")


class Shape(Struct):
    B: Whole
    T: Whole
    H: Whole
    K: Whole
    V: Whole
    group: Whole = 1
    offsets: list[Whole] | None = None


class BenchmarkRow(Struct):
    variant: str
    shape: str
    contender: str
    entry: str
    forward_ms: Positive | UnsetType = UNSET
    train_ms: Positive | UnsetType = UNSET
    replay_ms: Positive | UnsetType = UNSET
    tokens_per_s: float | UnsetType = UNSET
    parameters: Whole | UnsetType = UNSET
    peak_mib: float | UnsetType = UNSET
    errors: dict[str, float] | UnsetType = UNSET
    first_call_s: float | UnsetType = UNSET
    failed: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.failed is UNSET:
            _require(self, "forward_ms")


class Benchmark(Run, forbid_unknown_fields=True):
    ceilings: Ceilings
    shapes: dict[str, Shape]
    rows: list[BenchmarkRow]
    notes: list[str] = []


class Trial(Struct):
    levels: list[Whole]
    batch_size: Whole
    steps: Whole


class Settings(Struct):
    model: dict[str, Any]
    tasks: dict[str, Trial]


class SweepRow(Struct):
    task: str
    variant: str
    learning_rate: float
    seed: Whole
    losses: Annotated[list[float | None], Meta(min_length=1)] | UnsetType = UNSET
    accuracy: list[Share] | UnsetType = UNSET
    failed: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.failed is UNSET:
            _require(self, "losses", "accuracy")


class Sweep(Run, forbid_unknown_fields=True):
    settings: Settings
    rows: list[SweepRow]

    def __post_init__(self) -> None:
        for n, row in enumerate(self.rows):
            if row.task not in self.settings.tasks:
                raise ValueError(f"Expected one of `settings.tasks`, got {row.task!r} - at `$.rows[{n}].task`")
            levels = len(self.settings.tasks[row.task].levels)
            if row.accuracy is not UNSET and len(row.accuracy) != levels:
                raise ValueError(f"Expected a number for each of the {levels} `levels` - at `$.rows[{n}].accuracy`")


Kernel: Any = msgspec.defstruct("Kernel", [("name", str), *((name, float) for name in COUNTERS)])


class ProfileRow(Struct):
    name: str
    errors: dict[str, float] | UnsetType = UNSET
    forward_ms: Positive | UnsetType = UNSET
    kernels: list[Kernel] | UnsetType = UNSET
    train_ms: Positive | UnsetType = UNSET
    train_kernels: list[Kernel] | UnsetType = UNSET
    failed: str | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.failed is UNSET:
            _require(self, "errors", "forward_ms", "kernels")


class Profile(Run):
    ceilings: Ceilings
    digest: str
    rows: list[ProfileRow]
    script_digest: str | UnsetType = UNSET


class TimedStep(Struct):
    name: str
    parts: dict[str, Annotated[float, Meta(ge=0)]]


class TimedParts(Run):
    rows: list[TimedStep]


class CellMetadata(Struct):
    tags: list[str] = []


class Cell(Struct):
    source: str | list[str]
    metadata: CellMetadata


class Notebook(Struct):
    cells: list[Cell]


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # msgspec's own parser refuses NaN, which a measured error can be
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not JSON: {error}") from error


def _check(content: Any, kind: type[Struct]) -> None:
    try:
        msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _check_spelling(rows: list[dict[str, Any]]) -> None:
    """A row may have fields of the user's own. But a figure under a misspelt name would just be left out."""
    known = set(BenchmarkRow.__struct_fields__)
    for n, row in enumerate(rows):
        for name in sorted(row.keys() - known):
            if meant := difflib.get_close_matches(name.lower(), known - row.keys(), n=1, cutoff=0.85):
                raise ValueError(f"Object has `{name}`; expected `{meant[0]}` - at `$.rows[{n}]`")


def read(path: Path, kind: type[Run], newest: int) -> dict[str, Any]:
    """All that the file holds. A `ValueError` names the first field that is missing or wrong."""
    content = _parse(path)
    _check(content, Versioned)  # first, as a later format may have other fields
    if content["format"] > newest:
        raise ValueError(f"its format is {content['format']}, and this release reads up to {newest}")
    _check(content, kind)
    if kind is Benchmark:
        _check_spelling(content["rows"])
    return content


def cells(notebook: Path) -> list[dict[str, Any]]:
    content = _parse(notebook)
    _check(content, Notebook)
    return content["cells"]
