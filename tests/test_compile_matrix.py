"""Every kernel compiles for each card that we admit, and fits its shared and tensor memory. No GPU is needed."""

import importlib
import pkgutil

import pytest
import shipped
import torch
import triton
import triton.language as tl
from descriptors import disassemble, suspects
from lifetimes import given_away_too_soon
from offline import CARDS, compiling
from rings import refilled_too_soon
from support import everything

from fla_edu import ops
from fla_edu.contract import inputs, pooled, prefill
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.layers import reuse_kernels
from fla_edu.ops.common import l2norm
from fla_edu.ops.engine.hopper import machine
from fla_edu.ops.engine.hopper.inverse import SQUARE
from fla_edu.ops.fused.conv import convolve
from fla_edu.ops.fused.rotary import rotate
from fla_edu.runtime.backend import OLDEST_WITH_TENSOR_MEMORY, triton_release
from fla_edu.runtime.gluon import gl, jit
from fla_edu.runtime.launch import launch

pytestmark = pytest.mark.full
TENSOR_MEMORY = 512  # columns


def all_kernels():
    """But for Hopper's own, which `test_hopper.py` compiles."""
    names = [m.name for m in pkgutil.walk_packages(ops.__path__, "fla_edu.ops.") if ".hopper" not in m.name]
    modules = list(map(importlib.import_module, names))
    modules.append(reuse_kernels)
    compiled = {name for module in modules for name, x in vars(module).items() if isinstance(x, triton.JITFunction)}
    return {name for name in compiled if name.endswith("_kernel")}


def run_the_fused_functions(dtype):
    """The widest rows have the largest buffers."""
    x, state = torch.ones(1, 2, 8192, dtype=dtype, requires_grad=True), torch.ones(1, 8192, 4, requires_grad=True)
    weight = torch.ones(8192, 4, requires_grad=True)
    ops.rms_norm_gated(x, x, weight[:, 0], norm_before_gate=False, backend="triton").sum().backward()
    heads = x.view(1, 2, 32, 256)
    rotate(heads, heads, torch.arange(2)[None], backend="triton")[0].sum().backward()
    convolve(x, weight, None, None, None, "triton", unit=256)[0].sum().backward()
    ops.causal_conv1d(x, weight, None, None, state, True, backend="triton")[1].sum().backward()
    with torch.no_grad():
        l2norm.normalised(heads, dtype)
        ops.causal_conv1d_update(x[:, 0], state, None, weight, None, "silu", backend="triton")


def compile_and_check(architecture, names, shape, dtype, fused=False):
    with compiling(architecture) as binaries:
        x, weight = torch.ones(1, shape.T, shape.K, dtype=dtype, requires_grad=True), torch.ones(shape.K, 4)
        convolve(x, weight, weight[:, 0], torch.ones(1, 3, shape.K), None, "triton")[0].sum().backward()
        cache, lengths = torch.ones(1, 1, 2, 128, dtype=dtype), torch.ones(1, dtype=torch.int32)
        reuse_kernels.restart(cache, lengths, lengths)
        reuse_kernels.forget(cache, cache, lengths, False)
        if fused:
            run_the_fused_functions(dtype)
        for name in names:
            op = OPERATORS[name]
            size = shape._replace(K=min(shape.K, op.limits[0]), V=min(shape.V, op.limits[1]))
            size = size._replace(offsets=shape.offsets if op.packs else None)
            size = size._replace(T=2) if op.decodes else size
            size = size._replace(offsets=size.offsets and (0, 1, size.T))
            x = inputs.draw(op, size, dtype, "cpu")
            if op.decodes:
                op(x, backend="triton", **size.cu_seqlens("cpu"))
                slots = torch.arange(2 * len(x["S"])).view(-1, 2)
                x["S"] = x["S"].repeat(2, 1, 1, 1)
                pooled.step(op, x, slots, slots[:, 0] * 0 + 1, backend="triton", **size.cu_seqlens("cpu"))
            else:
                everything(op, x, "triton", **size.cu_seqlens("cpu"))
            if op.reflects:
                prefill.then_steps(x, 1, "triton")
    assert binaries
    assert all(binary.metadata.target.arch == architecture and binary.asm["cubin"] for binary in binaries)
    assert [
        (b.name, b.metadata.shared) for b in binaries if b.metadata.shared > CARDS[architecture].shared_memory
    ] == []
    assert [(b.name, b.metadata.tmem_size) for b in binaries if (b.metadata.tmem_size or 0) > TENSOR_MEMORY] == []
    at_risk = {binary.hash: binary for binary in binaries if "wgmma" in binary.asm["ptx"]}  # disassembling is slow
    assert bool(at_risk) == (architecture == 90)
    assert [binary.name for binary in at_risk.values() if suspects(disassemble(binary))] == []
    assert [binary.name for binary in at_risk.values() if refilled_too_soon(binary.asm["ttgir"])] == []
    return binaries


NAMES = ["retention", "simple_gla", "simple_gla_decode", "retention_parallel", "lightning_noncausal"]
SLOW_TO_COMPILE = ["based", "based_decode", "linear_normalised", "gated_delta_l2", "gated_delta_l2_decode"]
SLOW_TO_COMPILE += ["oja_l2", "oja_l2_decode", "dplr", "dplr_decode", "gdn2", "comba", "path"]


# Each target takes minutes, so the two Tritons of `make test-full` share them out. Both compile Hopper's bfloat16.
# sm_86 and sm_120 have the same settings and the least shared memory. The rest is left to `make test-cards`.
OLDEST = [(90, torch.bfloat16), (86, torch.bfloat16)]
NEWEST = [(90, torch.bfloat16), (100, torch.bfloat16), (120, torch.float32)]
RAW = (86, torch.bfloat16) if triton.__version__ == "3.6.0" else (90, torch.bfloat16)  # this one takes raw gates


@pytest.mark.oldest
@pytest.mark.parametrize(("architecture", "dtype"), OLDEST if triton.__version__ == "3.6.0" else NEWEST, ids=str)
def test_every_kernel_with_its_largest_tiles(architecture, dtype):
    shape = inputs.Shape(1, 1024, 1, 256, 256, offsets=(0, 1, 1024))
    slow = [name.replace("_l2", "_raw") if (architecture, dtype) == RAW else name for name in SLOW_TO_COMPILE]
    binaries = compile_and_check(architecture, NAMES + slow, shape, dtype, fused=True)
    prefixes = "quotient_", "shift_", "path_refuse_", "path_review_"
    in_16_bits = {name for name in all_kernels() if name.startswith(prefixes)}
    absent = {"bounds_kernel"} | (in_16_bits if dtype == torch.float32 else set())
    assert {binary.name for binary in binaries} == all_kernels() - absent


def test_the_kernel_that_only_float16_has():
    binaries = compile_and_check(86, ["based"], inputs.Shape(1, 70, 1, 16, 64), torch.float16)
    assert "bounds_kernel" in {binary.name for binary in binaries}


@pytest.mark.parametrize(("architecture", "K", "V"), [(86, 128, 128), (90, 7, 33)])
def test_other_head_sizes(architecture, K, V):
    binaries = compile_and_check(architecture, [*NAMES, "gamma_gla"], inputs.Shape(2, 70, 2, K, V), torch.bfloat16)
    assert "decay_scan_kernel" in {binary.name for binary in binaries}


@pytest.mark.oldest
def test_two_scans_fit_on_a_hopper_multiprocessor():
    """It has 228 KiB of shared memory, and keeps 1 KiB for each program. One alone is far slower."""
    binaries = compile_and_check(90, ["retention", "simple_gla"], inputs.Shape(1, 70, 16, 128, 128), torch.bfloat16)
    assert max(binary.metadata.shared for binary in binaries) <= 113 * 1024


@pytest.mark.parametrize("architecture", [90, 100])
def test_the_delta_rule_at_the_head_size_of_models(architecture):
    """With these tiles it needs the most shared memory, and with Hopper's it would outgrow sm_100's tensor memory."""
    if architecture == 100 and triton_release() < OLDEST_WITH_TENSOR_MEMORY:
        pytest.skip("this Triton is not used on sm_100")
    binaries = compile_and_check(architecture, ["gated_delta"], inputs.Shape(1, 70, 16, 128, 128), torch.bfloat16)
    assert sum(binary.name == "scan_kernel" for binary in binaries) == 4


@pytest.mark.cards
@pytest.mark.parametrize("architecture", [86, 100, 120])
@pytest.mark.parametrize(("name", "dtype", "K", "V"), list(shipped.calls_of_other_cards()), ids=str)
def test_every_setting(architecture, name, dtype, K, V):
    """Hopper's are run, in `test_contract_large.py`."""
    compile_and_check(architecture, [name], inputs.Shape(1, 1024, 2, K, V), dtype)


@pytest.mark.cards
@pytest.mark.parametrize("architecture", sorted(CARDS))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_kernel_on_every_card(architecture, dtype):
    test_every_kernel_with_its_largest_tiles(architecture, dtype)


@triton.jit
def two_readers(x, y, out, T):
    t, c = tl.arange(0, 64), tl.arange(0, 128)
    total, sums = tl.zeros((128, 64), tl.float32), tl.zeros((128,), tl.float32)
    for n in range(T):
        tile = tl.load(x + (64 * n + t[:, None]) * 128 + c[None, :])
        sums += tl.sum(tile.to(tl.float32), 0)
        total = tl.dot(tl.trans(tile), tl.load(y + (64 * n + t[:, None]) * 64 + t[None, :]), total)
    tl.store(out + c[:, None] * 64 + t[None, :], total + sums[:, None])


@pytest.mark.skipif(not triton.__version__.startswith("3.9"), reason="only this release is known to have the race")
def test_the_search_finds_a_ring_that_is_refilled_too_soon():
    x = torch.empty(8192, dtype=torch.bfloat16)
    with compiling(90) as binaries:
        launch(two_readers, 1, x.device, x, x, x.float(), 3, num_warps=4, num_stages=3)
    assert len(refilled_too_soon(binaries[0].asm["ttgir"])) == 1


@jit
def named_for_the_last_time(x, out):
    t, c = gl.arange(0, 64, gl.SliceLayout(1, SQUARE))[:, None], gl.arange(0, 64, gl.SliceLayout(0, SQUARE))[None, :]
    first = machine.tiles(1, 64, 64, gl.float16).index(0)
    first.store(gl.load(x + 64 * t + c))
    machine.publish()
    product = machine.start(first, first, SQUARE)
    second = machine.tiles(1, 64, 64, gl.float16).index(0)
    second.store(gl.load(x + 64 * c + t))
    machine.publish()
    gl.store(out + 64 * t + c, machine.finish(machine.start_adding(second, second, product)))


@pytest.mark.oldest
def test_the_search_finds_a_tile_that_is_given_away_too_soon():
    x = torch.empty(4096, dtype=torch.float16)
    with compiling(90) as binaries:
        launch(named_for_the_last_time, 1, x.device, x, x.float(), num_warps=4)
    assert len(given_away_too_soon(binaries[0])) == 1
