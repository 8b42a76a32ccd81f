"""Benchmark results: their JSON format, and their table. `docs/benchmarks.md` describes the format."""

import dataclasses
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import fla_edu
from fla_edu.bench.cases import FUSED

FORMAT = 1
INTERRUPTED = "interrupted"  # in place of an exception, for a case that the run never reached
STORED = Path(__file__).with_name("h100")  # a folder of runs
STORED_NEWEST = STORED.with_name("newest")  # the operators on an H100, under the newest Triton
STORED_H200 = STORED.with_name("h200")  # it has only a lesson's profile
EVERY_STORED = STORED, STORED_NEWEST

Row = dict[str, Any]


@dataclasses.dataclass
class Results:
    format: int
    card: str
    date: str
    versions: dict[str, str]
    ceilings: dict[str, float]
    shapes: dict[str, dict[str, Any]]
    rows: list[Row]
    notes: list[str] = dataclasses.field(default_factory=list)  # what a reader of these figures must know

    def best(self, variant: str, shape: str, contender: str, key: str) -> float | None:
        """A contender's figure, or None if it was not measured. For fla-core, the least over its entry points."""
        place = variant, shape, contender
        rows = [row for row in self.rows if (row["variant"], row["shape"], row["contender"]) == place]
        return min((row[key] for row in rows if key in row), default=None)

    def speed_up(self, row: Row, key: str) -> float | None:
        """Over the peer's entry point that is fastest by this same `key`."""
        peer = self.best(row["variant"], row["shape"], "fla-core", key)
        return peer / row[key] if peer and key in row else None

    def of_the_floor(self, row: Row, key: str) -> float | None:
        """The floor's time over a row's. Where the floor is that of moving memory, it is a share of the copy rate."""
        floor = self.best(row["variant"], row["shape"], "floor", key)
        return floor / row[key] if floor and key in row else None

    def describe(self) -> str:
        return f"{self.card}; " + ", ".join(f"{name} {version}" for name, version in self.versions.items())

    def to_json(self) -> str:
        return dumps(dataclasses.asdict(self))


def dumps(content: dict[str, Any]) -> str:
    """JSON with one of the `rows` to a line, and five digits to a number."""
    content = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.5g}"))
    rows = ",\n".join(f"  {json.dumps(row)}" for row in content.pop("rows"))
    head = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in content.items())
    return f'{{\n{head} "rows": [\n{rows}\n ]\n}}\n'


def versions(*packages: str) -> dict[str, str]:
    ours = {"fla_edu": fla_edu.__version__, "python": platform.python_version()}
    return ours | {name: importlib.metadata.version(name) for name in packages}


def _joined(runs: list[Results]) -> Results:
    """Runs of different operators or shapes, as one. Every ratio is then still between two figures of one run."""
    if not runs:
        raise ValueError("it holds no .json file")
    used = {name: version for run in runs for name, version in run.versions.items()}  # not every run has the peer
    if any(run.card != runs[0].card or run.versions.items() - used.items() for run in runs):
        raise ValueError("its runs differ in their cards or versions")
    places = [place for run in runs for place in {f"{row['variant']} on {row['shape']}" for row in run.rows}]
    if repeated := sorted({place for place in places if places.count(place) > 1}):
        raise ValueError(f"more than one of its runs has {', '.join(repeated)}")
    return dataclasses.replace(
        runs[0],
        versions=used,
        date=" and ".join(sorted({run.date for run in runs})),
        shapes={name: shape for run in runs for name, shape in run.shapes.items()},
        rows=[row for run in runs for row in run.rows],
        notes=[note for run in runs for note in run.notes],
    )


def load(path: Path = STORED) -> Results:
    """A file that `fla-edu bench --json` wrote, or a folder of them; by default the stored H100 runs."""
    from fla_edu.bench import formats

    try:
        if path.is_dir():
            return _joined([load(file) for file in sorted(path.glob("*.json"))])
        return Results(**formats.read(path, formats.Benchmark, FORMAT))
    except ValueError as error:
        raise ValueError(f"{path} is not a benchmark result that can be read here: {error}") from error


def time_key(row: Row) -> str:
    """The time that a row is compared by: with the backward, if it has one."""
    return "train_ms" if "train_ms" in row else "forward_ms"


def _failure(row: Row) -> str:
    return "not run" if row["failed"] == INTERRUPTED else "failed"


def _number(value: float | None, form: str, unit: str = "") -> str:
    return "" if value is None else format(value, form) + unit


HEADER = [
    "operator",
    "shape",
    "contender",
    "forward ms",
    "+backward ms",
    "speed-up",
    "peak MiB",
    "error",
    "first call s",
    "graph ms",
    "tokens/s",
    "of copy rate",
]


def _of_the_copy_rate(results: Results, row: Row) -> str:
    """Forward, and with the backward."""
    if row["variant"] not in FUSED or row["contender"] == "floor":
        return ""
    shares = [results.of_the_floor(row, key) for key in ("forward_ms", "train_ms")]
    return " / ".join(f"{share:.0%}" for share in shares if share)


def table(results: Results) -> list[list[str]]:
    """`HEADER`'s cells for each row, grouped by operator and shape. The speed-up includes any backward."""
    places = list(dict.fromkeys((row["variant"], row["shape"]) for row in results.rows))
    variants = [variant for variant, _ in places]
    places.sort(key=lambda place: variants.index(place[0]))  # an operator's shapes may be from several runs
    lines = []
    for row in sorted(results.rows, key=lambda row: places.index((row["variant"], row["shape"]))):
        key = time_key(row)
        lines.append([
            row["variant"],
            row["shape"],
            f"{row['contender']} {row['entry']}".strip(),
            _failure(row) if "failed" in row else _number(row["forward_ms"], ".3f"),
            _number(row.get("train_ms"), ".3f"),
            _number(results.speed_up(row, key) if row["contender"] == "fla_edu" else None, ".2f", "x"),
            _number(row.get("peak_mib"), ".0f"),
            _number(max(row.get("errors", {}).values(), default=None), ".1e"),
            _number(row.get("first_call_s"), ".0f"),
            _number(row.get("replay_ms"), ".4f"),
            _number(row.get("tokens_per_s"), ".0f"),
            _of_the_copy_rate(results, row),
        ])
    return lines
