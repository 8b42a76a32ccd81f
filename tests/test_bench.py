"""The benchmark's bookkeeping, and its stored results. Nothing here is timed."""

import dataclasses
import json
import math
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from fla_edu import cli, ops
from fla_edu.bench import cases, first_call, floor, results, rivals, run
from fla_edu.contract import inputs

FORMAT_1 = Path(__file__).with_name("results_format_1.json")


def test_floors():
    train, ceilings = ("retention", "train"), {"bytes_per_s": 2**30 * 1e3, "flops_per_s": 1e15}
    assert floor.milliseconds(*train, False, ceilings) == pytest.approx(4 / 8)  # four tensors of 1/8 GiB, at 1 GiB/ms
    assert floor.milliseconds(*train, True, ceilings) == pytest.approx(11 / 8)
    assert floor.milliseconds(*train, False, ceilings | {"flops_per_s": 2**35}) == pytest.approx(1e3)
    assert floor.least_bytes("retention", cases.SHAPES["decode1"], False) == 16 * (128 + 1) * 1024
    assert floor.least_bytes("based", cases.shape_of("based", "decode1"), False) == 16 * (8 * 153 * 65 + 4 * 80)
    assert floor.least_flops("path", inputs.Shape(1, 3, 1, 2, 5, offsets=(0, 1, 3)), False) == (1 + 3) * 2 * (2 + 5)


def test_a_rival_that_takes_one_row_gets_a_batch_as_one():
    x, rival = torch.randn(2, 3, 4, 5), rivals.Rival(entry="a:b", shapes=(), one_row=True, options=(("plan", "p"),))
    function = mock.Mock(side_effect=lambda v, **_: (2 * v, None))
    with mock.patch.object(rivals.pkgutil, "resolve_name", return_value=function):
        assert torch.equal(rivals.function_of(rival)(q=x, v=x, flag=True), 2 * x)
    given = function.call_args.kwargs
    assert given["q"].shape == (6, 4, 5) and given["cu_seqlens"].tolist() == [0, 3, 6]
    assert (given["plan"], given["flag"]) == ("p", True)


def test_filters():
    chosen = cases.select(["simple_gla"], ["small"], peer=True)
    assert [case.entry or case.contender for case in chosen] == [
        "fla_edu",
        "chunk_simple_gla",
        "fused_chunk_simple_gla",
    ]
    chosen = cases.select(["based"], ["long", "packed"], peer=True)
    assert [case.entry or case.shape for case in chosen] == ["long", "fused_chunk_based", "parallel_based", "packed"]
    assert "fla-core" not in {case.contender for case in cases.select()}


def test_a_failure_or_an_interruption_keeps_the_other_rows(monkeypatch):
    outcomes = iter([{"forward_ms": 1.0}, RuntimeError("out of memory"), {"forward_ms": 3.0}, KeyboardInterrupt()])
    monkeypatch.setattr(run.measure, "measure", mock.Mock(side_effect=outcomes))
    rows = run._measured(cases.select(["simple_gla"], ["train", "long"], peer=True), {})
    assert [row.get("forward_ms") or row["failed"] for row in rows] == [
        1,
        3,
        "RuntimeError: out of memory",
        "interrupted",
    ]


def test_the_stored_runs():
    """None of their rows failed. They lack two of the peer's layers."""
    stored, newest = map(results.load, results.EVERY_STORED)
    assert "H100" in stored.card == newest.card and newest.versions["triton"] != stored.versions["triton"]
    rows = {cases.Case(*(row[key] for key in cases.Case._fields)): row for row in stored.rows}
    assert len(rows) == len(stored.rows)
    lacking = set(cases.select(peer=True)) - set(rows)
    assert {case.entry for case in lacking} == {"Mamba2", "Attention"}
    every = stored.rows + newest.rows
    assert [row for row in every if "failed" in row] == []
    ours = [row for row in every if row["contender"] == "fla_edu" and row["shape"] not in cases.ILL_CONDITIONED]
    assert 0 < max(error for row in ours for error in row.get("errors", {}).values()) < 1e-2
    for variant, name, *_ in rows:
        shape = stored.shapes.get(f"{variant}/{name}", stored.shapes[name])
        assert [shape[axis] for axis in "BTHKV"] == list(cases.shape_of(variant, name)[:5])


def errors_beside_the_peers(variant, shape):
    rows = {row["contender"]: row for row in STORED.rows if (row["variant"], row["shape"]) == (variant, shape)}
    assert all(map(math.isfinite, rows["fla_edu"]["errors"].values()))
    return rows["fla_edu"]["errors"], rows["fla-core"]["errors"]


STORED = results.load()
BESIDE = [row for row in STORED.rows if row["contender"] == "fla_edu" and STORED.speed_up(row, "forward_ms")]
NEWEST = [row for row in results.load(results.STORED_NEWEST).rows if row["contender"] == "fla_edu"]


@pytest.mark.parametrize(("variant", "shape"), [(row["variant"], row["shape"]) for row in BESIDE if "errors" in row])
def test_each_error_beside_the_peers(variant, shape):
    ours, peers = errors_beside_the_peers(variant, shape)
    assert ours
    assert [name for name, error in ours.items() if not error <= 1.5 * peers[name]] == []


@pytest.mark.parametrize("row", NEWEST, ids=lambda row: f"{row['variant']}-{row['shape']}")
def test_each_error_under_the_newest_triton(row):
    """The inputs are seeded, so errors from two runs can be compared."""
    _, peers = errors_beside_the_peers(row["variant"], row["shape"])
    assert [name for name, error in row["errors"].items() if not error <= 1.5 * peers[name]] == []


def test_no_row_is_slower_than_the_peers():
    assert len(BESIDE) > 100 and min(STORED.speed_up(row, results.time_key(row)) for row in BESIDE) > 1


def test_no_forward_is_slower_than_the_peers():
    assert min(STORED.speed_up(row, "forward_ms") for row in BESIDE) > 1


def test_float16_keeps_its_digits():
    """Rounding a result to bfloat16 would alone give 1.7e-3."""
    rows = [row for row in BESIDE if row["shape"] == "half"]
    assert len(rows) == 13 and max(error for row in rows for error in row["errors"].values()) < 1e-3


def test_thousands_of_reflections_beside_the_peer():
    ours, peers = errors_beside_the_peers("path", "reflections")
    assert ours.keys() == {"o", "dq", "dk", "dv", "dw", "dbeta", "dg"}
    assert [name for name, error in ours.items() if not error <= min(1e-2, peers[name])] == []


def test_a_folder_joins_runs_that_agree(tmp_path):
    first = results.load(FORMAT_1)
    second = dataclasses.replace(first, rows=[first.rows[0] | {"variant": "delta"}])
    with pytest.raises(ValueError, match="no .json file"):
        results.load(tmp_path)
    (tmp_path / "1.json").write_text(first.to_json())
    for other, reason in (first, "more than one of its runs"), (dataclasses.replace(second, card="Other"), "differ"):
        (tmp_path / "2.json").write_text(other.to_json())
        with pytest.raises(ValueError, match=reason):
            results.load(tmp_path)
    (tmp_path / "2.json").write_text(dataclasses.replace(second, versions={"torch": "1.0"}).to_json())
    with pytest.raises(ValueError, match="differ"):
        results.load(tmp_path)
    for versions in first.versions, {"torch": first.versions["torch"]}:  # a run without the peer has no version of it
        (tmp_path / "2.json").write_text(dataclasses.replace(second, versions=versions).to_json())
        assert results.load(tmp_path) == dataclasses.replace(first, rows=first.rows + second.rows)


def test_a_cache_keeps_kernels_and_first_call_times(tmp_path, monkeypatch):
    """With a stand-in for the compiling process, which leaves what Triton would."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    program = """
import json, os, pathlib, sys
folder = pathlib.Path(os.environ["TRITON_CACHE_DIR"], json.loads(sys.argv[1])[1])
folder.mkdir()
(folder / "__grp__kernel.json").write_text(str(folder / "kernel.cubin"))
print(1.5)
sys.exit(folder.name == "packed")
"""
    chosen = cases.select(["simple_gla"], ["train", "long", "packed"])
    monkeypatch.setattr(first_call, "PROGRAM", program)
    assert first_call.compile_all(chosen, tmp_path) == {chosen[0]: 1.5, chosen[2]: None}  # long shares train's kernels
    assert (tmp_path / "train" / "__grp__kernel.json").read_text() == str(tmp_path / "train" / "kernel.cubin")
    monkeypatch.setattr(first_call, "PROGRAM", "print(9)")
    assert first_call.compile_all(chosen, tmp_path) == {chosen[0]: 1.5, chosen[2]: 9}  # only the failed one ran again
    (tmp_path / "simple_gla-train-fla_edu.seconds").write_text("")
    assert first_call.compile_all(chosen, tmp_path) == {chosen[0]: 9, chosen[2]: 9}
    assert not list(tmp_path.glob(".*"))


def test_a_whole_run_without_a_gpu(tmp_path, monkeypatch, capsys):
    """Everything but the clock and the card: the workloads run, on the PyTorch back end and a tiny shape."""
    draw = inputs.draw
    monkeypatch.setitem(cases.SHAPES, "train", inputs.Shape(2, 20, 2, 8, 8))
    monkeypatch.setattr(inputs, "draw", lambda op, shape, dtype, _, state: draw(op, shape, dtype, "cpu", state))
    monkeypatch.setattr(run.measure, "milliseconds", lambda step: step() is not None and 2.0)
    caches, usual = [], os.environ.get("TRITON_CACHE_DIR")
    ceilings = {"bytes_per_s": 1e9, "flops_per_s": 1e12}
    monkeypatch.setattr(run.measure, "ceilings", lambda: caches.append(os.environ["TRITON_CACHE_DIR"]) or ceilings)
    monkeypatch.setattr(run.measure.Workload, "peak_mib", lambda self: 1.0)
    monkeypatch.setattr(run, "compile_all", lambda chosen, folder: {chosen[0]: 7.0} if folder.is_dir() else {})
    monkeypatch.setattr(cli, "obstacle", lambda device: "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A Card")
    arguments = ["bench", "--operator", "retention", "simple_gla", "--shape", "train", "--no-peer"]
    assert cli.main([*arguments, "--cache", str(tmp_path / "cache"), "--json", str(tmp_path / "run.json")]) == 0
    found = results.load(tmp_path / "run.json")
    assert [row["contender"] for row in found.rows] == ["fla_edu", "softmax", "torch", "fla_edu", "floor", "floor"]
    assert found.rows[0]["first_call_s"] == 7 and 0 < found.rows[3]["errors"]["dg"] < 1e-2
    assert "A Card" in capsys.readouterr().out and caches == list(map(str, (tmp_path / "cache").glob("A_Card_*")))
    assert os.environ.get("TRITON_CACHE_DIR") == usual
    assert cli.main([*arguments, "--cache", str(tmp_path / "run.json")]) == 2 and len(caches) == 1
    assert f"cannot write in {tmp_path / 'run.json'}" in capsys.readouterr().err


def test_whole_models_without_a_gpu(monkeypatch):
    """The steps run, at a tiny size and with a clock that always says 2 ms."""
    monkeypatch.setitem(cases.SHAPES, "step", inputs.Shape(2, 5, 2, 8, 8))
    monkeypatch.setitem(cases.SHAPES, "token", inputs.Shape(1, 1, 2, 8, 8))
    monkeypatch.setattr(run.model, "BLOCKS", 1)
    for clock in "wall_milliseconds", "replay_milliseconds":
        monkeypatch.setattr(run.measure, clock, lambda step, calls: (step(), 2.0)[1])
    for counter in "reset_peak_memory_stats", "max_memory_allocated":
        monkeypatch.setattr(torch.cuda, counter, int)
    step, token = (run.model.measure(cases.Case("softmax_model", name, "fla_edu"), "cpu") for name in ("step", "token"))
    assert step["tokens_per_s"] == 5000 and token["replay_ms"] == 2
    assert step["parameters"] == 2 * 32_000 * 16 + 4 * 16 * 16 + 3 * 16 * 64 + 3 * 16


def test_the_sharded_contender_is_a_middle_rank():
    """Its neighbour is its twin, so its tokens come second."""
    q, k, v = torch.randn(3, 1, 5, 2, 4, dtype=torch.float64)
    with run.measure.contender(cases.Case("retention_shard", "long", "sharded")) as function:
        o = function(q, k, v)[0]
    torch.testing.assert_close(o, ops.chunk_retention(*(x.repeat(1, 2, 1, 1) for x in (q, k, v)))[0][:, 5:])


def test_format_1_still_opens_whole():
    loaded = results.load(FORMAT_1)
    assert (
        dataclasses.asdict(loaded) == json.loads(FORMAT_1.read_text()) | {"notes": []} == json.loads(loaded.to_json())
    )


def test_the_speed_up_is_over_the_peers_best():
    place = {"variant": "retention", "shape": "train", "entry": ""}
    rows = [
        place | {"contender": "fla_edu", "forward_ms": 1, "train_ms": 2},
        place | {"contender": "fla-core", "forward_ms": 2, "train_ms": 9},
        place | {"contender": "fla-core", "forward_ms": 5, "train_ms": 6},
        place | {"contender": "fla-core", "failed": "out of memory"},
    ]
    found = dataclasses.replace(results.load(FORMAT_1), rows=rows)
    assert [found.speed_up(rows[0], key) for key in ("forward_ms", "train_ms")] == [2, 3]
    assert [line[3:6] for line in results.table(found)[::3]] == [["1.000", "2.000", "3.00x"], ["failed", "", ""]]


def test_the_table_keeps_an_operators_shapes_together():
    places = [("gla", "train"), ("kda", "train"), ("gla", "long")]
    rows = [cases.Case(*place, "fla_edu")._asdict() | {"forward_ms": 1} for place in places]
    lines = results.table(dataclasses.replace(results.load(FORMAT_1), rows=rows))
    assert [tuple(line[:2]) for line in lines] == [places[0], places[2], places[1]]
