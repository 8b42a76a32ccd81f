"""The benchmark's whole layers, convolution and gated norm, at tiny sizes. Only the GPU's test times anything."""

import itertools
import json
import statistics
from pathlib import Path

import pytest
import torch
from support import in_a_new_process

from fla_edu import cli
from fla_edu.bench import cases, fused, hosted, layers, measure, results
from fla_edu.contract.inputs import Shape
from fla_edu.layers import MIXERS
from fla_edu.ops.common import torch_loop

ROOT = Path(__file__).parents[1]
PEER = ROOT / ".cache" / "fla-core"


@pytest.fixture
def tiny(monkeypatch):
    """A whole run on the CPU, with a clock that always says 2 ms."""
    offsets = {"documents": (0, 1, 6), "equal": (0, 3, 6)}
    for name in cases.LAYER:
        B, T = (1, 6) if name in offsets else (2, 3)
        monkeypatch.setitem(cases.SHAPES, name, Shape(B, T, 2, 8, 8, offsets=offsets.get(name)))
    for name, subject in cases.LAYERS.items():
        monkeypatch.setitem(cases.VARIANTS, name, subject._replace(sizes=None))
    for module in layers, fused:
        monkeypatch.setattr(module.measure, "__defaults__", ("cpu",))
    monkeypatch.setattr(measure, "milliseconds", lambda step: step() is not None and 2.0)
    monkeypatch.setattr(measure.Steps, "peak_mib", lambda self: 1.0)
    monkeypatch.setattr(measure, "ceilings", lambda: {"bytes_per_s": 1e6, "flops_per_s": 1e12})
    monkeypatch.setattr(cli, "obstacle", lambda device: "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A Card")


def test_the_documents():
    lengths = [end - start for start, end in itertools.pairwise(cases.SHAPES["documents"].offsets)]
    assert (sum(lengths), statistics.median(lengths)) == (32768, 600) and lengths != sorted(lengths)
    assert 0.9 < torch.tensor(lengths).log().std() < 1.1


def test_every_layer_has_a_case_of_the_same_size():
    assert list(cases.LAYERS) == [f"{name}_layer" for name in MIXERS]
    for case in cases.select(list(cases.LAYERS)):
        B, T, H, _, V = cases.shape_of(case.variant, case.shape)[:5]
        assert (B * T, H, H * V) == (32768, 16, 2048)
    packed = {case.variant for case in cases.select(list(cases.LAYERS), ["documents"], peer=True) if case.entry}
    assert "kda_layer" in packed and not packed & {"based_layer", "simple_gla_layer"}  # these would ignore the offsets


def test_a_whole_run(tiny, tmp_path, capsys):
    path = tmp_path / "run.json"
    assert cli.main(["bench", "--shape", *cases.LAYER, "--no-peer", "--no-first-call", "--json", str(path)]) == 0
    found, printed = results.load(path), capsys.readouterr().out
    assert [row["train_ms"] for row in found.rows if row["contender"] != "floor"] == [2] * (2 * len(MIXERS) + 4 + 4)
    assert found.best("softmax_layer", "equal", "unpacked", "parameters") == 4 * 16 * 16
    assert all(0 < max(row["errors"].values()) < 1e-2 for row in found.rows if "errors" in row)
    # A tensor of 6 x 48 entries takes 0.576 ms, and the convolution moves 2 and 5. The norm moves 3 and 8 of 6 x 16.
    shares = {tuple(line[:3]): line[-1] for line in results.table(found) if line[-1]}
    assert shares["conv", "documents", "fla_edu"] == "58% / 144%" and len(shares) == 4
    assert shares["norm_gate", "batch", "fla_edu"] == "29% / 77%" and "29% / 77%" in printed


@pytest.mark.parametrize(("shape", "argument"), [("equal", "cu_seqlens"), ("masked", "attention_mask")])
def test_the_unpacked_contender_does_the_same_work(tiny, shape, argument):
    ours, plain = (layers.Layer(case, "cpu") for case in cases.select(["softmax_layer"], [shape]))
    assert list(ours.packing) == [argument] and not plain.packing
    torch.testing.assert_close(ours.forward().view(2, 3, 16), plain.forward(), atol=1e-3, rtol=2e-2)


def test_a_peer_that_lacks_a_package_is_named_and_left_out(tiny, monkeypatch, capsys):
    monkeypatch.setattr(cases, "has_peer", lambda: True)
    needs = cases.VARIANTS["delta_layer"]._replace(peer_needs=("torch", "no-such-layers"))
    monkeypatch.setitem(cases.VARIANTS, "delta_layer", needs)
    assert cli.main(["bench", "--operator", "delta_layer", "--no-first-call"]) == 0
    printed = capsys.readouterr()
    assert "delta_layer has no peer in this run. To compare it, install no-such-layers." in printed.err
    assert "fla_edu" in printed.out and "fla-core" not in printed.out


def test_a_model_of_transformers_is_left_out_without_it(tiny, monkeypatch, capsys):
    monkeypatch.setitem(cases.VARIANTS, "bamba", cases.VARIANTS["bamba"]._replace(needs=("no-such-models",)))
    assert cli.main(["bench", "--operator", "bamba"]) != 0
    assert "bamba is left out of this run. To compare it, install no-such-models." in capsys.readouterr().err


@pytest.mark.parametrize("name", cases.HOSTED)
def test_a_model_of_transformers_is_patched_only_for_our_row(tiny, monkeypatch, name):
    from small_models import COMMON, CONFIGS, OTHERS

    monkeypatch.setitem(cases.OWN_SHAPES, (name, "hosted"), Shape(1, 6, 1, 1, 1))
    sizes = {key: x for key, x in (COMMON | (CONFIGS | OTHERS)[name][1]).items() if x is not None}
    calls, start = [], torch_loop.Loop.__init__
    monkeypatch.setattr(torch_loop.Loop, "__init__", lambda *args, **more: calls.append(1) or start(*args, **more))
    for contender in "unpatched", "fla_edu":
        row = hosted.measure(cases.Case(name, "hosted", contender), "cpu", **sizes)
        assert row["tokens_per_s"] == 3000 and bool(calls) == (contender == "fla_edu")


@pytest.mark.full
def test_the_peers_layers_have_our_sizes_and_its_functions_take_our_arguments():
    assert (PEER / "fla" / "layers").exists(), "remove .cache/fla-core, and run `make .cache/fla-core`"
    source = """
import inspect, json, torch
import fla.layers.attn
from fla_edu.bench import cases, fused, layers

fla.layers.attn.flash_attn_func = print  # it is not built without one
counts = {}
for case in cases.select([*cases.LAYERS], ["batch"], peer=True):
    shape, name = cases.shape_of(case.variant, "batch"), case.variant.removesuffix("_layer")
    with torch.device("meta"):
        layer = layers.peers(case.entry, shape) if case.entry else layers.ours(name, shape)
    counts.setdefault(name, []).append(sum(parameter.numel() for parameter in layer.parameters()))
cases.SHAPES["batch"] = cases.Shape(1, 1, 1, 1, 1)
for case in cases.select([*cases.FUSED], ["batch"], peer=True):
    work = fused.Function(case, "cpu")
    inspect.signature(work.function).bind(**work.arguments)
print(json.dumps(counts))
"""
    counts = json.loads(in_a_new_process(source, PYTHONPATH=f"{PEER}:{ROOT}").splitlines()[-1])
    assert sum(len(found) > 1 for found in counts.values()) == 10
    assert {name: found for name, found in counts.items() if max(found) > 1.001 * min(found)} == {}


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    arguments = ["bench", "--operator", "gated_delta_layer", "softmax_layer", *cases.FUSED, "--no-peer"]
    assert cli.main([*arguments, "--json", str(tmp_path / "run.json")]) == 0
    found = results.load(tmp_path / "run.json")
    for row in found.rows:
        assert 0 < row["forward_ms"] < row["train_ms"] and max(row.get("errors", {"": 0}).values()) < 1e-2
        assert row["variant"] not in cases.FUSED or 0 < found.of_the_floor(row, "train_ms") < 1.1
