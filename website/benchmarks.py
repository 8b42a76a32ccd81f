"""Fill the `<!-- results: ... -->` comments of a page from the stored runs, so no figure is typed twice."""

import functools
import math
import re
from collections.abc import Collection, Iterable
from operator import truediv
from pathlib import Path

from fla_edu.bench import cases, results
from fla_edu.bench.rivals import RIVALS
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.experiments import results as sweeps
from fla_edu.layers import MIXERS
from fla_edu.teach.figures import Picture
from fla_edu.teach.steps import decoding
from fla_edu.teach.timings import overview, race

HEADLINE = "retention", "simple_gla", "based", "delta", "gated_delta", "gla", "kda", "oja", "path"
UNLIKE_THE_PEERS = {"chunk_based": "based", "fused_recurrent_based": "based_decode", "path_attn_step": "path_step"}
BESIDE_THE_PEER = {
    "layers": (cases.LAYERS, "Layer"), "fused": (cases.FUSED, "Function"), "hosted": (cases.HOSTED, "Model"),
}


@functools.cache
def _stored(path: Path) -> results.Results:
    """With its rows in the benchmark's order, whichever run each is from."""
    stored, order = results.load(path), [case[:2] for case in cases.select()]
    stored.rows.sort(key=lambda row: order.index((row["variant"], row["shape"])))
    return stored


@functools.cache
def _plots() -> dict[str, Picture]:
    plots = {key: overview(HEADLINE, key) for key in ("train_ms", "forward_ms", "peak_mib")}
    plots["caches"] = decoding(own=False)
    return plots | {"race": race(own=False), "based_race": race(backward=True, own=False, family="based")}


def _table(header: list[str], rows: list[list[str]], text_columns: int) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
    kind = "figures long" if text_columns > 1 and len(rows) > 12 else "figures"  # see reading.js
    return f'<div class="{kind}" tabindex="0" data-search-exclude markdown="1">\n\n{table}\n\n</div>'


def _summary(stored: results.Results) -> str:
    header = ["Operator", "Shape", "fla_edu, ms", "Floor, ms", "Times the floor", "Peak MiB"]
    header += ["fla-core, ms", "Its peak MiB", "Speed-up"]
    rows = []
    for row in stored.rows:
        if row["contender"] != "fla_edu" or "failed" in row or row["shape"] in (*cases.RACE, *cases.ILL_CONDITIONED):
            continue
        if row["variant"] not in OPERATORS or row["shape"] in cases.DECODE:
            continue
        key = results.time_key(row)
        best = functools.partial(stored.best, row["variant"], row["shape"])
        floor = best("floor", key)
        cells = [row["variant"], row["shape"], f"{row[key]:.3f}", f"{floor:.3f}", f"{row[key] / floor:.1f}"]
        cells.append(f"{row['peak_mib']:.0f}")
        if peer := best("fla-core", key):
            cells += [f"{peer:.3f}", f"{best('fla-core', 'peak_mib'):.0f}", f"**{stored.speed_up(row, key):.2f}x**"]
        rows.append(cells + [""] * (len(header) - len(cells)))
    return _table(header, rows, 2)


def _figure(stored: results.Results, place: tuple[str, str, str], key: str, form: str, times: float = 1) -> str:
    value = stored.best(*place, key)
    return "" if value is None else format(times * value, form)


def _decoding(stored: results.Results) -> str:
    header = ["Operator", "Batch 1, µs", "fla-core", "Speed-up", "As a graph, µs", "fla-core"]
    header += ["Batch 256, µs", "fla-core", "Share of copy rate"]
    rows = []
    for variant in (name for name, found in cases.VARIANTS.items() if found.shapes == cases.DECODE):
        cells = [
            _figure(stored, (variant, shape, contender), key, ".1f" if key == "replay_ms" else ".0f", 1e3)
            for shape, key in [("decode1", "forward_ms"), ("decode1", "replay_ms"), ("decode256", "forward_ms")]
            for contender in ("fla_edu", "fla-core")
        ]
        one, many = (stored.best(variant, shape, "fla_edu", "forward_ms") for shape in cases.DECODE)
        assert one and many
        speed_up = _figure(stored, (variant, "decode1", "fla-core"), "forward_ms", ".2f", 1 / one)
        share = _figure(stored, (variant, "decode256", "floor"), "forward_ms", ".0%", 1 / many)
        rows.append([variant.removesuffix("_decode"), *cells[:2], speed_up and f"**{speed_up}x**", *cells[2:], share])
    return _table(header, rows, 1)


def _models(stored: results.Results) -> str:
    columns = {
        "Parameters, millions": ("step", "fla_edu", "parameters", ".0f", 1e-6),
        "8 x 4,096, tokens/s": ("step", "fla_edu", "tokens_per_s", ",.0f", 1),
        "Compiled": ("step", "compiled", "tokens_per_s", ",.0f", 1),
        "1 x 32,768, tokens/s": ("long_step", "fla_edu", "tokens_per_s", ",.0f", 1),
        "A new token, ms": ("token", "fla_edu", "forward_ms", ".1f", 1),
        "As a graph": ("token", "fla_edu", "replay_ms", ".2f", 1),
    }
    rows = [
        [name, *(_figure(stored, (f"{name}_model", *how[:2]), *how[2:]) for how in columns.values())] for name in MIXERS
    ]
    return _table(["Layer", *columns], rows, 1)


def _beside_the_peer(stored: results.Results, variants: Collection[str], first: str) -> str:
    header = [first, "Shape", "Forward, ms", "With backward", "Peak MiB", "Beside", "Its ms", "Its MiB", "Speed-up"]
    rows = []
    for row in (row for row in stored.rows if row["variant"] in variants and row["contender"] == "fla_edu"):
        place = row["variant"], row["shape"]
        cells = [*place, f"{row['forward_ms']:.2f}", f"{row['train_ms']:.2f}", f"{row['peak_mib']:,.0f}"]
        for other in "fla-core", "unpacked", "unpatched":
            if time := stored.best(*place, other, "train_ms"):
                memory = _figure(stored, (*place, other), "peak_mib", ",.0f")
                cells += [other, f"{time:.2f}", memory, f"**{time / row['train_ms']:.2f}x**"]
        rows.append(cells + [""] * (len(header) - len(cells)))
    return _table(header, rows, 2)


def _rivals(stored: results.Results) -> str:
    """Forward, and with the backward. The fastest of each is in bold."""
    places = dict.fromkeys((row["variant"], row["shape"]) for row in stored.rows if row["contender"] in RIVALS)
    contenders, keys = ["fla_edu", "fla-core", *RIVALS], ("forward_ms", "train_ms")

    def cell(place: tuple[str, str], contender: str, key: str) -> str:
        times = {name: stored.best(*place, name, key) or math.inf for name in contenders}
        text = _figure(stored, (*place, contender), key, ".2f")
        return f"**{text}**" if times[contender] == min(times.values()) else text

    rows = [
        [*place, *(" / ".join(filter(None, (cell(place, name, key) for key in keys))) for name in contenders)]
        for place in sorted(places, key=lambda place: place[0])
    ]
    return _table(["Operator", "Shape", *contenders], rows, 2)


def _both_passes(stored: results.Results, place: tuple[str, str, str]) -> list[float]:
    return [ms for key in ("forward_ms", "train_ms") if (ms := stored.best(*place, key))]


def _places(stored: results.Results, contender: str) -> list[tuple[str, str]]:
    return [(row["variant"], row["shape"]) for row in stored.rows if row["contender"] == contender]


def _pair(numbers: Iterable[float], unit: str = "") -> str:
    return " / ".join(f"{number:.2f}{unit}" for number in numbers)


def _float16(stored: results.Results) -> str:
    rows = []
    for variant in (row["variant"] for row in stored.rows if (row["shape"], row["contender"]) == ("half", "fla_edu")):
        places = ("train", "fla_edu"), ("half", "fla_edu"), ("half", "fla-core")
        usual, half, peer = (_both_passes(stored, (variant, *place)) for place in places)
        rows.append([variant, _pair(usual), _pair(half), _pair(map(truediv, half, usual), "x"), _pair(peer)])
    return _table(["Operator", "bfloat16, ms", "float16, ms", "Ratio", "fla-core in float16, ms"], rows, 1)


def _releases(stored: results.Results) -> str:
    rows, oldest = [], _stored(results.STORED)
    for place in _places(stored, "fla_edu"):
        times, before = (_both_passes(run, (*place, "fla_edu")) for run in (stored, oldest))
        rows.append([*place, _pair(times), _pair(map(truediv, times, before), "x")])
    return _table(["Operator", "Shape", "ms", f"Over its time with Triton {oldest.versions['triton']}"], rows, 2)


def _beside(stored: results.Results, variants: Collection[str], others: list[str]) -> str:
    rows, places, shapes = [], _places(stored, "fla_edu"), ("train", "long", "wide", "sharp")
    for place in (place for place in places if place[0] in variants and place[1] in shapes):
        ours, *theirs = (_both_passes(stored, (*place, name)) for name in ("fla_edu", "fla-core", *others))
        if theirs[0]:
            rows.append([*place, _pair(ours), *map(_pair, theirs), f"**{_pair(map(truediv, theirs[0], ours), 'x')}**"])
    return _table(["Operator", "Shape", "fla_edu", "fla-core", *others, "Speed-up over fla-core"], rows, 2)


def _portable(stored: results.Results) -> str:
    rows = []
    for place in _places(stored, "portable"):
        ours, portable = (_both_passes(stored, (*place, name)) for name in ("fla_edu", "portable"))
        rows.append([*place, _pair(ours), _pair(portable), _pair(map(truediv, portable, ours), "x")])
    return _table(["Operator", "Shape", "Hopper's own", "Portable", "Speed-up"], rows, 2)


def _pools(stored: results.Results) -> str:
    rows = []
    for row in (row for row in stored.rows if (row["shape"], row["contender"]) == ("decode256", "pooled")):
        plain = _figure(stored, (row["variant"], row["shape"], "fla_edu"), "forward_ms", ".0f", 1e3)
        share = f"{stored.of_the_floor(row, 'forward_ms'):.0%}"
        rows.append([row["variant"].removesuffix("_decode"), plain, f"{1e3 * row['forward_ms']:.0f}", share])
    return _table(["Operator", "To a new state, µs", "On a pool, µs", "Share of copy rate"], rows, 1)


def _shards(stored: results.Results) -> str:
    header = ["Operator", "Forward, ms", "As a middle rank", "With backward, ms", "As a middle rank"]
    columns = [(who, key) for key in ("forward_ms", "train_ms") for who in ("fla_edu", "sharded")]
    rows = [
        [variant.shard_of, *(_figure(stored, (name, "long", who), key, ".2f") for who, key in columns)]
        for name, variant in cases.VARIANTS.items()
        if variant.shard_of
    ]
    return _table(header, rows, 1)


def _errors(stored: results.Results, shapes: Collection[str], names: list[str]) -> str:
    rows = [
        [row["variant"], row["shape"], row["contender"]]
        + [f"{errors[name]:.1e}" if name in errors else "" for name in names]
        for row in stored.rows
        if row["shape"] in shapes and (errors := {n.replace("gv", "g"): e for n, e in row.get("errors", {}).items()})
    ]
    return _table(["Operator", "Shape", "Contender", *names], rows, 3)


def _fill(what: str) -> str:
    stored = _stored(results.STORED_NEWEST if what.startswith("newest_") else results.STORED)
    what = what.removeprefix("newest_")
    if what in BESIDE_THE_PEER:
        return _beside_the_peer(stored, *BESIDE_THE_PEER[what])
    if what == "machine":
        rates = (
            f"{stored.ceilings['bytes_per_s'] / 1e12:.2f} TB/s and {stored.ceilings['flops_per_s'] / 1e12:.0f} TFLOP/s"
        )
        notes = "".join(f"\n\n**Note.** {note}" for note in stored.notes)
        return f"{stored.describe()}; measured on {stored.date}. The card reached {rates}.{notes}"
    own = {"summary": _summary, "decoding": _decoding, "models": _models, "shards": _shards}
    own |= {"pools": _pools, "rivals": _rivals, "float16": _float16, "releases": _releases}
    own["portable"] = _portable
    own["path"] = functools.partial(_beside, variants=["path"], others=["softmax"])
    own["dplr"] = functools.partial(_beside, variants=["dplr", "gdn2", "comba"], others=[])
    if what in own:
        return own[what](stored)
    if what == "sweep":
        sweep = sweeps.load()
        tables = {task: sweeps.table(sweep, task) for task in sweep.settings["tasks"]}
        parts = [f"### {task.title()}\n\n{_table(header, rows, 1)}" for task, (header, *rows) in tables.items()]
        return "\n\n".join([f"{sweep.describe()}; measured on {sweep.date}.", *parts])
    if what == "keys":
        return _errors(stored, cases.ALIKE, ["o", "dq", "dk", "dv", "dg", "dbeta"])
    if what == "reflections":
        return _errors(stored, [what], ["o", "dq", "dk", "dv", "dw", "dg", "dbeta"])
    if what == "table":
        rows = [row[:-3] for row in results.table(stored) if row[1] not in cases.RACE]
        return _table(results.HEADER[:-3], rows, 3)  # the last three columns are for a few rows only
    picture = _plots()[what]
    return f'[![{picture.alt}](plots/{what}.png){{ .figure width="{picture.width}" }}](plots/{what}.png)'


def figures_of(function: str) -> str:
    """The address of the stored figures for a function of `fla_edu.ops`, or "" if there are none."""
    named = [name for name, x in cases.VARIANTS.items() if function in (peer.split(".")[-1] for peer in x.peers)]
    stored = {row["variant"] for row in _stored(results.STORED).rows}
    found = [name for name in (*named, UNLIKE_THE_PEERS.get(function)) if name in stored]
    return f"benchmarks.md?operator={found[0]}#all-figures" if found else ""


def files() -> dict[str, bytes]:
    return {f"plots/{name}.png": picture.png for name, picture in _plots().items()}


def fill(markdown: str) -> str:
    return re.sub(r"<!-- results: (\w+) -->", lambda match: _fill(match[1]), markdown)
