"""Hopper's kernels for the delta rules. They run compiled on such a GPU, and interpreted anywhere else."""

import functools
import math
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
from descriptors import disassemble, suspects
from lifetimes import given_away_too_soon
from offline import compiling, names_binaries, needed
from support import (
    DEVICE,
    HOPPER,
    TOLERANCE,
    admitted,
    assert_close,
    assert_same,
    assert_within,
    check,
    draw,
    everything,
    in_teams,
    needs_hopper,
    packing,
    recording,
    running_on,
    segments_of,
)
from triton.experimental import gluon
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fla_edu import why_portable
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.ops.delta.hopper import backward, forward, gradients, mover, solver
from fla_edu.ops.engine.hopper import machine
from fla_edu.runtime import hardware, occupancy
from fla_edu.runtime.gluon import gl, mbarrier, tma_load
from fla_edu.runtime.interpreter import interpreting, teams

PLAIN, GATED, NORMALISING, RAW = map(OPERATORS.get, ("delta", "gated_delta", "gated_delta_l2", "gated_delta_raw"))
OURS = {"hopper_forward_kernel", "hopper_backward_kernel"}
SHORT = Shape(B=1, T=70, H=1, K=64, V=64)
LAPS = SHORT._replace(T=270)  # each ring is used more than once

pytestmark = needs_hopper
on_the_model = pytest.mark.skipif(DEVICE == "cuda", reason="it is about the model")
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


on_hopper = functools.partial(in_teams, OURS)


def large(*case):
    return pytest.param(*case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("gated_delta", Shape(1, 270, 1, 128, 128)),
        ("delta", Shape(2, 64, 1, 64, 128)),
        ("gated_delta_raw", Shape(1, 90, 1, 64, 64, group=2, offsets=(0, 1, 1, 80))),
        large("gated_delta", Shape(2, 1000, 4, 128, 128)),
        large("gated_delta", Shape(1, 8192, 2, 128, 256)),
        large("delta", Shape(1, 4099, 3, 64, 64)),
        large("gated_delta_l2", Shape(3, 1, 2, 64, 256)),
        large("gated_delta_raw", Shape(1, 5000, 2, 128, 128, group=2, offsets=(0, 1, 1, 64, 700, 4000, 4990))),
    ],
    ids=str,
)
@sixteen_bits
def test_outputs_and_gradients(name, shape, dtype):
    op = OPERATORS[name]
    with on_hopper(last_first=shape.K == 64):
        check(op, draw(op, shape, dtype), "triton", **packing(op, shape))


@pytest.mark.parametrize("offsets", [None, pytest.param((0, 30, 250, 256), marks=pytest.mark.full)])
def test_states_pass_through_whole_segments(offsets):
    """Small steps and weak gates, so that what a segment's transition lets through matters."""
    shape = SHORT._replace(T=192 if offsets is None else 256, offsets=offsets)
    x = draw(GATED, shape)
    with on_hopper(), segments_of(64):
        ran = check(GATED, x | {"g": x["g"] / 32, "beta": x["beta"] / 32}, "triton", **packing(GATED, shape))
    assert "combine_kernel" in ran


@pytest.mark.parametrize("gate", [0, -30, -math.inf])
@sixteen_bits
def test_extreme_gates_and_steps(gate, dtype):
    """A gradient that is one number is among the documented limits. An initial state that never decays would make `dg`
    one, and with a single head, a state that lasts for one token would make `dbeta` one."""
    x = draw(GATED, SHORT._replace(H=8 if DEVICE == "cuda" else 1), dtype, state=gate != 0)
    x["g"][:, slice(5, None, 20) if gate == -math.inf else slice(None)] = gate
    x["beta"][:, ::3], x["beta"][:, 1::9], x["beta"][:, 2::9] = 0, 1e-20, 2
    with on_hopper():
        check(GATED, x, "triton")


@sixteen_bits
def test_rows_of_any_length_are_normalised(dtype):
    x = draw(NORMALISING, SHORT, dtype)
    x["q"][:, 3] *= 1e-3
    x["k"][:, 4] *= 1e4
    x["q"][:, 7] = x["k"][:, 8] = 0
    with on_hopper():
        check(NORMALISING, x, "triton")


def test_bfloat16_keeps_its_range():
    x = draw(GATED, SHORT, state=False)
    weights = compare.weights_for({"o": x["v"]})

    def run(factor):
        scaled = x | {"v": x["v"] * factor}, {"o": weights["o"] / factor}
        got = compare.with_gradients(lambda x: GATED(x, backend="triton"), *scaled)
        return got | {"o": got["o"] / factor, "final_S": got["final_S"] / factor, "dv": got["dv"] * factor}

    with on_hopper():
        assert_close(run(2.0**40), run(1), 1e-6)


@pytest.mark.parametrize(
    "factors",
    [
        {"q": 2**-8, "k": 2**-8, "v": 512, "beta": 65536, "S": 1e5, "o": 2**-8},
        {"q": 2**14, "k": 2**10, "v": 2**-3, "beta": 2**-20, "S": 2**-13, "o": 2**-12},
        {"q": 2**-10, "k": 2**-4, "v": 2**11, "o": 2**11, "beta": 2**-4, "S": 1},
        {"beta": 0},
        {"q": 0},
    ],
    ids=["states and updates", "scores", "gradients of the scores", "no writes", "no reads"],
)
def test_float16_keeps_its_range(factors):
    """Tiles far beyond 65,504, or far below 1, where the results that are compared fit."""
    x = {name: t * factors.get(name, 1) for name, t in draw(GATED, SHORT, torch.float16).items()}
    weights = {"o": draw(GATED, SHORT, torch.float16, seed=1)["v"] * factors.get("o", 1)}
    with on_hopper():
        got = compare.with_gradients(lambda x: GATED(x, backend="triton"), x, weights)
    want = compare.with_gradients(lambda x: compare.expected(GATED, x), compare.leaves(x, torch.float64), weights)
    fits = [name for name, t in want.items() if got[name].dtype != torch.float16 or 1e-3 < t.abs().max() < 65504]
    assert len(fits) >= 4 and not any(t.isnan().any() for t in got.values())
    assert_close(*({name: y[name] for name in fits} for y in (got, want)), TOLERANCE[torch.float16])


def test_the_paths_through_a_short_sequence_are_not_rounded():
    x = draw(GATED, SHORT._replace(T=9, V=128))
    with on_hopper():
        assert compare.errors(GATED, x | {"beta": 0 * x["beta"]}, "triton", ("final_S",))["dg"] < 1e-5


@pytest.mark.parametrize("spread", [0, pytest.param(0.05, marks=pytest.mark.full)])
def test_keys_alike_lose_no_more_than_in_the_portable_kernels(spread):
    shape = LAPS if DEVICE == "cpu" else Shape(1, 4096, 2, 128, 128)
    x = inputs.with_keys_alike(inputs.draw(PLAIN, shape, torch.bfloat16, DEVICE, state=False), spread)
    with admitted(), running_on("triton") as launches:
        portable = compare.errors(PLAIN, x, "portable")
    assert not OURS & {name for name, *_ in launches}
    with on_hopper():
        found = compare.errors(PLAIN, x, "triton")
    assert_within({name: found[name] / portable[name] for name in found}, 1.5)


def test_a_nan_stays_in_its_document():
    shape = SHORT._replace(T=30, offsets=(0, 9, 20, 28))
    x = draw(GATED, shape)
    spoilt = {name: t.clone() for name, t in x.items()}
    for name in "q", "k", "v", "beta":
        spoilt[name][:, 9:20] = spoilt[name][:, 28:] = math.nan

    def of_the_others(x):
        found = compare.with_gradients(lambda x: GATED(x, backend="triton", **packing(GATED, shape)), x)
        tokens = [*range(9), *range(20, 30)]
        return {name: t[::2] if name in ("final_S", "dS") else t[:, tokens] for name, t in found.items()}

    with on_hopper():
        assert_same(of_the_others(spoilt), of_the_others(x))


def test_rows_that_start_anywhere_are_not_copied():
    x = draw(GATED, SHORT)
    odd = {name: torch.nn.functional.pad(x[name], (1, 2))[..., 1:-2] for name in "qkv"}
    with on_hopper(), recording() as launches:
        got, want = (compare.with_gradients(lambda x: GATED(x, backend="triton"), y) for y in (x | odd, x))
    assert_same(got, want)
    assert launches[0][2][0].q.data.data_ptr() == odd["q"].data_ptr()


@pytest.mark.gpu
@sixteen_bits
def test_it_is_repeatable_under_load(dtype):
    shape = Shape(1, 16384, 16, 128, 128, offsets=(0, 77, 3000, 3001, 9000, 16384))
    x, busy, beside = draw(RAW, shape, dtype), torch.ones(2**26, device=DEVICE), torch.cuda.Stream()
    with on_hopper():
        first = everything(RAW, x, "triton", **packing(RAW, shape))
        for _ in range(200):
            with torch.cuda.stream(beside):
                busy.mul_(1)
            assert_same(everything(RAW, x, "triton", **packing(RAW, shape)), first)


@pytest.mark.parametrize(
    ("dtype", "K", "V", "reason"),
    [(torch.float32, 128, 128, "float32"), (torch.bfloat16, 96, 96, "96"), (torch.bfloat16, 128, 64, "128 and 64")],
)
def test_it_says_why_it_declines(dtype, K, V, reason):
    k, v = (torch.empty(1, 1, 1, width, dtype=dtype) for width in (K, V))
    assert "Hopper" in why_portable(k, v)
    with admitted():
        assert reason in why_portable(k, v)


def nothing(*arguments):
    pass


@on_the_model
@pytest.mark.parametrize(
    ("module", "left_out", "found"),
    [
        (solver, "wait_for", "nobody has written|without waiting"),
        (forward, "send", "deadlock"),
        (mover, "land", "not landed|without a fence"),
        (backward, "publish", "without a fence"),
        (gradients, "barrier", "still in use"),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_the_model_finds_what_is_left_out(module, left_out, found):
    with pytest.raises(Exception, match=found) as caught, mock.patch.object(module, left_out, nothing), on_hopper(True):
        compare.with_gradients(lambda x: GATED(x, backend="triton"), draw(GATED, SHORT))
    assert isinstance(caught.value.__cause__, teams.Hazard)


@gluon.jit
def forgetful_kernel(X):
    tile, arrived = machine.tiles(1, 64, 64, gl.bfloat16).index(0), machine.signals(1).index(0)
    mbarrier.expect(arrived, 64 * 64 * 2)
    tma_load(X, [0, 0], arrived, tile)


def test_the_model_finds_a_copy_that_nobody_waits_for():
    x = TensorDescriptor.from_tensor(torch.ones(64, 64).bfloat16(), [64, 64], gl.NVMMASharedLayout(128, 16))
    with interpreting(), pytest.raises(teams.Hazard, match="still bringing"):
        forgetful_kernel[(1,)](x)


@names_binaries
@pytest.mark.parametrize("packed", [False, True])
def test_new_sizes_compile_nothing(packed, unreplayed):

    def binaries(B, T):
        shape = Shape(1, T, 1, 64, 64, offsets=(*range(B), T)) if packed else Shape(B, T, 1, 64, 64)
        with admitted(), needed(90) as names:
            everything(RAW, inputs.draw(RAW, shape, torch.bfloat16, "cpu"), "triton", **shape.cu_seqlens("cpu"))
        return names

    known = binaries(2, 3) | binaries(30, 1024)
    assert any(HOPPER in str(name) for name in known)
    for B, T in [(1, 1), (1, 16), (16, 33), (3, 1500), (1, 4096), (17, 640)]:
        assert binaries(B, T) <= known, (B, T)


@pytest.mark.full
def test_compiling_leaves_no_message_at_exit():
    source = """
import torch
from fla_edu import ops
from fla_edu.ops.engine.hopper import choice
from fla_edu.runtime import hardware, offline
choice.untested = lambda device: ""
x = torch.empty(1, 64, 1, 64, dtype=torch.bfloat16, device="meta")
with offline.compiling(hardware.H100) as binaries, offline.as_on_a_gpu():
    ops.chunk_delta_rule(x, x, x, x[..., 0])
print(binaries[0].name)
"""
    environment = os.environ | {"TRITON_ALWAYS_COMPILE": "1"}
    done = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert (done.stdout.strip(), done.stderr) == (HOPPER, "")


@pytest.mark.full
@pytest.mark.oldest
@sixteen_bits
def test_they_compile_and_their_products_overlap(dtype):
    """ptxas makes each product wait for the last, in the whole kernel, as soon as one team is short of registers."""
    shape = Shape(1, 70, 2, 128, 128, offsets=(0, 1, 70))
    x = inputs.draw(RAW, shape, dtype, "cpu")
    with admitted(), compiling(90) as binaries:
        compare.with_gradients(lambda x: RAW(x, backend="triton", **shape.cu_seqlens("cpu")), x)
    ours = {binary.name: binary for binary in binaries if binary.name in OURS}
    assert ours.keys() == OURS
    for binary in ours.values():
        code = disassemble(binary)
        assert binary.metadata.shared <= hardware.H100.shared_memory
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") and "LDGSTS.E.BYPASS.128" in code
        assert not suspects(code) and not given_away_too_soon(binary)
    spills = occupancy.usage(ours["hopper_forward_kernel"].asm["cubin"]).spills
    assert spills <= (64 if dtype == torch.bfloat16 else 192)
