"""The convolution, its step and the gated norm under the contract's rows on PyTorch, transforms and scale."""

import functools

import pytest
import torch
from offline import needed
from support import DEVICE, assert_close, assert_same, backends, recording, running_on
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import checkpoint

from fla_edu import cli
from fla_edu.contract import compare, fused
from fla_edu.ops.fused import conv_kernels, conv_step_kernel, norm_gate_kernels

RUNS = {
    "conv": functools.partial(fused.convolved, activation="silu"),
    "step": functools.partial(fused.stepped, activation="silu"),
    "norm": functools.partial(fused.normed, group_size=4, eps=1e-5),
}
functions = pytest.mark.parametrize("name", RUNS)


def draw(name, T=2, B=2, D=8, dtype=torch.float32, device=DEVICE):
    if name == "norm":
        return fused.draw(dtype, device, x=(B, T, D), g=(B, T, D), weight=(D,))
    return fused.draw(dtype, device, x=(B, T, D), weight=(D, 2), bias=(D,), initial_state=(B, D, 2))


def everything(run, x, weights=None):
    with torch.no_grad():
        inference = {f"{name} (no grad)": y for name, y in run(x).items()}
    return inference | compare.with_gradients(run, x, weights)


@functions
def test_a_replay_repeats_the_first_call_on_new_values(name, monkeypatch):
    run, x = functools.partial(RUNS[name], backend="triton"), draw(name, T=1, B=1, D=12)
    other = {key: t.flip(-1) for key, t in x.items()}
    want = everything(run, x)
    everything(run, other)
    for host in conv_kernels, conv_step_kernel, norm_gate_kernels:
        monkeypatch.delattr(host, "launch")  # which a host function that ran again would need
    with running_on("triton"):
        assert_same(everything(run, x), want)


@functions
def test_compile_with_changing_sizes(name):
    """The graph is the same on both back ends."""
    torch.compiler.reset()
    run = functools.partial(RUNS[name], backend="triton")
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, B, T in ("default", 3, 5), ("fail_on_recompile", 4, 3):
        x = draw(name, 1 if name == "step" else T, B)
        with torch.compiler.set_stance(stance), running_on("triton"):
            got = everything(compiled, x)
        assert_close(got, everything(functools.partial(RUNS[name], backend="torch"), x), 1e-5)


@pytest.mark.full
def test_compile_a_packed_row():
    x = draw("conv", 6) | {"x": torch.randn(1, 6, 8, device=DEVICE), "residual": torch.randn(1, 6, 8, device=DEVICE)}
    run = functools.partial(RUNS["conv"], cu_seqlens=torch.tensor([0, 1, 5], device=DEVICE))
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_close(compare.with_gradients(compiled, x), compare.with_gradients(run, x), 1e-6)


@functions
def test_export_and_checkpointing(name):
    class Module(torch.nn.Module):
        def forward(self, x):
            return RUNS[name](x)

    x = draw(name)
    assert_same(torch.export.export(Module(), (x,)).module()(x), RUNS[name](x))
    got = compare.with_gradients(lambda x: checkpoint(RUNS[name], x, use_reentrant=False), x)
    assert_same(got, compare.with_gradients(RUNS[name], x))


@functions
@backends
def test_other_derivatives_are_refused(name, backend):
    x = draw(name, 1, 1)

    def function(t):
        return RUNS[name](x | {"x": t}, backend=backend)["o"]

    leaf = x["x"].clone().requires_grad_()
    (dx,) = torch.autograd.grad(function(leaf).sum() + leaf.pow(3).sum(), leaf, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(dx.sum(), leaf)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        function(forward_ad.make_dual(x["x"], x["x"]))
    for transformed, t in (torch.func.grad(lambda t: function(t).sum()), x["x"]), (torch.vmap(function), x["x"][None]):
        with pytest.raises(NotImplementedError, match="torch.func"):
            transformed(t)
    if hasattr(torch.jit, "trace"):
        with pytest.raises(NotImplementedError, match="jit.trace"), pytest.warns(Warning):
            torch.jit.trace(function, x["x"])


@functions
def test_subclasses_and_the_meta_device(name):
    run, x = functools.partial(RUNS[name], backend="triton"), draw(name, 1, 1)
    want = run(x)
    assert_same(run(x | {"x": AsyncCollectiveTensor(x["x"])}), want)
    with FakeTensorMode() as mode, recording() as launches:
        fake = run({key: mode.from_tensor(t) for key, t in x.items()})
    for got in fake, RUNS[name]({key: t.to("meta") for key, t in x.items()}):
        assert [(y.shape, y.dtype) for y in got.values()] == [(y.shape, y.dtype) for y in want.values()]
    assert not launches


def test_the_command_checks_them(capsys):
    with recording() as launches:
        assert cli.main(["check", "--operator", *fused.CHECKS, "--dtype", "bfloat16", "--head-size", "2", "8"]) == 0
    assert {"conv_backward_kernel", "conv_step_kernel", "norm_gate_backward_kernel"} <= {name for name, *_ in launches}
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")] == [*fused.CHECKS]


@pytest.mark.full
@functions
def test_new_sizes_compile_nothing(name, unreplayed):
    """On an H100 that need not be there. 24 channels make strides that are multiples of 16 for some T only."""
    run = functools.partial(RUNS[name], backend="triton")

    def binaries(B, T):
        x = draw(name, 1 if name == "step" else T, B, 24, torch.bfloat16, "cpu")
        with needed(90) as names:
            run(x) if name == "step" else everything(run, x)
        return names

    known = binaries(2, 1) | binaries(3, 1024)
    assert known
    for B, T in [(1, 1), (1, 16), (16, 33), (3, 1500), (17, 640)]:
        assert binaries(B, T) <= known, (B, T)


@pytest.mark.gpu
@functions
def test_repeatability_and_cuda_graphs(name):
    run = functools.partial(RUNS[name], backend="triton", **{"group_size": 128} if name == "norm" else {})
    x = draw(name, 3 if name == "step" else 4100, 2, 2048, torch.bfloat16)
    weights = compare.weights_for(run(x))
    assert_same(everything(run, x, weights), everything(run, x, weights))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = everything(run, x, weights)
    for t in x.values():
        t.normal_()
    graph.replay()
    assert_same(got, everything(run, x, weights))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["conv", "norm"])
def test_more_than_2_to_the_31_entries(name):
    """The last batch row lies beyond them, and gives what it gives alone."""
    run = functools.partial(RUNS[name], backend="triton", **{"group_size": 128} if name == "norm" else {})
    x = draw(name, 2**16, 1, 4096, torch.bfloat16)
    want = compare.with_gradients(run, x, {"o": x["x"]})
    large = {key: t.repeat(9, 1, 1) if t.ndim == 3 else t for key, t in x.items()}
    got = compare.with_gradients(run, large, {"o": large["x"]})
    assert_close({key: got[key][-1:] for key in ("o", "dx")}, {key: want[key] for key in ("o", "dx")}, 1e-3)
    assert compare.error(got["dweight"], 9 * want["dweight"]) < 1e-3
