"""The `fla-edu` command."""

import multiprocessing

import pytest
import torch
from support import recording

from fla_edu import cli, ops
from fla_edu.bench import results
from fla_edu.classroom.editions import lesson, originals
from fla_edu.contract import self_check


def test_check_runs_the_kernels(capsys):
    with recording() as launches:
        assert cli.main(["check", "--operator", "simple_gla", "retention_decode", "--dtype", "bfloat16"]) == 0
    assert {"decay_scan_kernel", "decay_summarise_kernel", "decay_decode_kernel"} <= {name for name, *_ in launches}
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")]
    assert [row[0] for row in rows] == ["simple_gla", "retention_decode"]
    assert all(0 < float(row[4]) < 1e-2 and 0 < float(row[6]) < 1e-2 for row in rows)


def test_check_in_several_processes_finds_what_one_does(capsys, monkeypatch):
    found, arguments = [], ["check", "--operator", "gla", "delta_decode", "kda", "--dtype", "bfloat16", "float32"]
    for count in 1, 2:
        monkeypatch.setattr(self_check, "processes", lambda *_, count=count: count)
        assert cli.main([*arguments, "--backend", "torch"]) == 0
        rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")]
        assert [row[-2] for row in rows] == [f"{n}/6" for n in range(1, 7)]
        found.append(sorted((row[0], row[3]) for row in rows))
    assert found[0] == found[1] and multiprocessing.active_children() == []


def test_only_compiled_kernels_are_checked_in_one_dtype():
    places = ("cuda", "triton"), ("cuda", "torch"), ("cpu", "triton")
    found = [self_check.usual_dtypes(torch.device(device), backend) for device, backend in places]
    assert found == [["bfloat16"], *[["bfloat16", "float16", "float32"]] * 2]


def test_long_rows_go_first_and_those_that_share_kernels_take_turns():
    jobs = [self_check.Job(name, "float16") for name in ("kda", "kda_decode", "kda_l2", "gla", "conv")]
    assert [job.name for job in self_check.spread(jobs)] == ["kda", "gla", "kda_l2", "conv", "kda_decode"]


def test_check_says_what_it_leaves_out(capsys):
    assert cli.main(["check", "--head-size", "40", "4", "--dtype", "float32", "--backend", "torch"]) == 0
    table, _, rest = capsys.readouterr().out.partition("Left out")
    assert "retention" in table and "based" not in table and "based_parallel" in rest


def with_a_wrong_gradient(q, k, v, original=ops.chunk_retention, **options):
    return original(q, k + 0.1 * (k - k.detach()), v, **options)


def refusing_to_compile(*args, **options):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(("fault", "shown"), [(with_a_wrong_gradient, "dk"), (refusing_to_compile, "shared memory")])
def test_check_reports_a_fault_and_goes_on(fault, shown, capsys, monkeypatch):
    monkeypatch.setattr(ops, "chunk_retention", fault)
    assert cli.main(["check", "--operator", "retention", "linear", "--dtype", "float32", "--backend", "torch"]) == 1
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert "FAILED" in lines["retention"] and shown in lines["retention"]
    assert lines["linear"].endswith("ok")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--head-size", "0", "16"], "expects K from 1 to 512"),
        (["check", "--operator", "linear", "based", "--head-size", "33", "16"], "based expects K from 1 to 32"),
        (["check", "--device", "cuda"], "no GPU"),
        (["bench"], "no GPU"),
        (["bench", "--operator", "lightning", "--shape", "long"], "lightning: train"),
        (["bench", "--json", "nowhere/results.json"], "does not exist"),
        (["bench", "--show", "missing.json"], "missing.json"),
    ],
)
def test_bad_usage(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_bench_overwrites_nothing(tmp_path, capsys):
    path = tmp_path / "mine.json"
    path.write_text("mine")
    assert cli.main(["bench", "--json", str(path)]) == 2
    assert "exists" in capsys.readouterr().err and path.read_text() == "mine"


def test_bench_shows_the_stored_results(capsys):
    assert cli.main(["bench", "--show", "--operator", "retention", "--shape", "train"]) == 0
    printed = capsys.readouterr().out
    assert "H100" in printed and "fla-core" in printed and "floor" in printed
    rows = printed.split("\n\n")[1].splitlines()[1:]
    assert {tuple(row.split()[:2]) for row in rows} == {("retention", "train")}


@pytest.mark.gpu
def test_bench_measures(tmp_path):
    path = tmp_path / "run.json"
    assert cli.main(["bench", "--operator", "retention", "--shape", "small", "--no-peer", "--json", str(path)]) == 0
    row = results.load(path).rows[0]
    assert row["train_ms"] > 0 and row["first_call_s"] > 0 and 0 < row["errors"]["dq"] < 1e-2


def test_lab_never_overwrites(tmp_path, capsys):
    folder = tmp_path / "my lessons"
    assert cli.main(["lab", str(folder), "--no-open"]) == 0
    first, second, *_ = copies = sorted(folder.glob("*.ipynb"))
    assert [path.read_bytes() for path in copies] == [lesson(path) for path in originals()]
    first.write_text("my answers")
    second.unlink()
    assert cli.main(["lab", str(folder), "--no-open"]) == 0
    assert first.read_text() == "my answers" and second.read_bytes() == lesson(originals()[1])
    assert capsys.readouterr().out.count("Kept your") == 1


def test_lab_on_a_file(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file")]) == 2
    assert "is a file" in capsys.readouterr().err
