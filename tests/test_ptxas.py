"""The guard against ptxas's fault. `make test-full` also runs this file with the oldest supported Triton."""

import runpy

import pytest
import torch
import triton
from descriptors import disassemble, suspects
from offline import compiling
from support import everything

from fla_edu.bench import profiles
from fla_edu.classroom.editions import originals
from fla_edu.contract import inputs, own
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.decay import quadratic, settings
from fla_edu.runtime import descriptors, ptxas
from fla_edu.runtime.guard import gpu, guarding

PTX = """
cvt.u64.u32 \t%rd1, %r1;
add.s64 \t%rd2, %rd1, -4611685949707911136;
add.s64 \t%rd3, %rd1, -4611685949707911136;
add.s64 \t%rd4, %rd9, -4611685949707911136;
wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r2}, %rd4, %rd2, 0, 1, 1, 1;
"""


def test_only_descriptors_are_rewritten():
    before, after = PTX.splitlines(), ptxas.split_descriptors(PTX).splitlines()
    assert [n for n, line in enumerate(after) if line != before[n]] == [2]
    assert f"lower, 32; mov.b64 %rd2, {{lower, {0xC0000010}}};" in after[2]


def test_so_is_a_descriptor_without_a_swizzle():
    """Its highest bits are clear, so the constant is a short one."""
    after = ptxas.split_descriptors(PTX.replace("-4611685949707911136", str(0x80_0008_0020)))
    assert f"lower, {0x8_0020}; mov.b64 %rd2, {{lower, {0x80}}};" in after


NEWEST = """.entry NAME(
.reg .b32 \t%r<10>;
bfe.u32 \t%r1, %r9, 4, 15;
add.s32 \t%r2, %r1, 518;
cvt.u64.u32 \t%rd1, %r2;
or.b64 \t%rd2, %rd1, -4611685949707911136;
wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%r3}, %rd22, %rd2, 0, 1, 1, 1;
"""


@pytest.mark.parametrize("joined", ["or.b64", "add.s64"])
def test_a_descriptor_is_built_beside_its_product(joined):
    after = descriptors.beside_their_products(NEWEST.replace("or.b64", joined))
    _, registers, *_, zero, _, product = after.splitlines()
    assert ".reg .b32 %zero" in registers and "mul.lo.u32 %zero" in zero
    assert f"%r1, %zero; add.u32 lower1, lower1, {518 + 32}; mov.b64 whole1, {{lower1, {0xC0000010}}}; wg" in product
    assert "%rd22, whole1, 0" in product


@pytest.mark.parametrize("again", ["mov.b32 %r1, %r7;", "{ ld.shared.v2.b32 {%r7, %r1}, [%r8]; }"])
def test_an_address_that_changes_is_not_read_again(again):
    assert "%r2, %zero; add.u32 lower1, lower1, 32;" in descriptors.beside_their_products(NEWEST + again)


def test_any_other_operand_is_left_alone():
    for ptx in NEWEST + "mov.b64 %rd2, %rd7;", NEWEST.replace("or.b", "@%p1 or.b"):
        assert "%rd22, %rd2, 0" in descriptors.beside_their_products(ptx)


@pytest.mark.parametrize(
    ("release", "kernel", "switch", "moved"),
    [((3, 9), "any", "1", True), ((3, 9), "any", "0", False), ((3, 6), "any", "1", False), ((3, 6), "busy", "1", True)],
)
def test_which_kernels_descriptors_are_moved(release, kernel, switch, moved, monkeypatch):
    monkeypatch.setattr(ptxas, "triton_release", lambda: release)
    monkeypatch.setattr(descriptors, "CROWDED", {"busy"})
    monkeypatch.setenv("FLA_EDU_DESCRIPTORS", switch)
    assert ("%zero" in ptxas.rewritten(NEWEST.replace("NAME", kernel))) == moved


def test_a_hook_of_the_users_still_runs_and_is_put_back(monkeypatch):
    def theirs(*arguments):
        if not arguments:
            return "their key", "their hash"
        arguments[1]["ptx"] = lambda source, metadata: PTX

    monkeypatch.setattr(ptxas, "is_needed", lambda for_speed: True)
    monkeypatch.setattr(ptxas, "triton_release", lambda: (3, 6))
    monkeypatch.setattr(triton.knobs.runtime, "add_stages_inspection_hook", theirs)
    stages = {}
    with pytest.raises(KeyError), ptxas.guarded():
        hook = triton.knobs.runtime.add_stages_inspection_hook
        raise KeyError
    hook(None, stages, None, None, 90)
    assert stages["ptx"](None, None) == ptxas.split_descriptors(PTX) != PTX
    assert hook()[0].startswith("their key") and triton.knobs.runtime.add_stages_inspection_hook is theirs


@pytest.mark.parametrize(
    ("architecture", "release", "for_speed", "needed"),
    [
        (90, (3, 6), False, True), (90, (3, 8), False, True), (90, (3, 9), False, False), (90, (3, 9), True, True),
        (90, (3, 10), True, False), (86, (3, 6), True, False),
    ],
)
def test_the_guard_is_on_only_where_it_is_needed(architecture, release, for_speed, needed, monkeypatch):
    monkeypatch.setattr(ptxas, "triton_release", lambda: release)
    with compiling(architecture), ptxas.guarded(for_speed):
        assert (triton.knobs.runtime.add_stages_inspection_hook is not None) == needed


@triton.jit
def readers_kernel():
    pass


def test_a_readers_launch_is_guarded_in_a_lesson(monkeypatch):
    hooks = []
    monkeypatch.setattr(ptxas, "is_needed", lambda for_speed: True)
    monkeypatch.setattr(gpu.Checks, "find", lambda *arguments: None)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *a, **k: hooks.append(triton.knobs.runtime.add_stages_inspection_hook)
    )
    with guarding(str):
        readers_kernel[(1,)]()
    readers_kernel[(1,)]()
    assert [hook is not None for hook in hooks] == [True, False]


PROFILED = """
import threading, types, triton

@triton.jit
def kernel():
    pass

def in_another_thread():  # as a backward runs on a GPU
    thread = threading.Thread(target=kernel[(1,)], daemon=True)
    thread.start()
    thread.join(10)

VERSIONS = [types.SimpleNamespace(steps=lambda: [kernel[(1,)], in_another_thread])]
"""


def test_a_profiled_kernel_is_guarded_in_any_thread(monkeypatch, tmp_path):
    hooks = []
    monkeypatch.setattr(ptxas, "is_needed", lambda for_speed: True)
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda *a, **k: hooks.append(triton.knobs.runtime.add_stages_inspection_hook)
    )
    (tmp_path / "versions.py").write_text(PROFILED)
    profiles.compile_one(str(tmp_path / "versions.py"), 0)
    readers_kernel[(1,)]()
    assert [hook is not None for hook in hooks] == [True, True, False]


def miscompiled(name, K, V):
    op = OPERATORS[name]
    with compiling(90) as binaries:
        everything(op, inputs.draw(op, inputs.Shape(1, 600, 16, K, V), torch.bfloat16, "cpu"), "triton")
    assert binaries
    return {binary.name for binary in binaries if suspects(disassemble(binary))}


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("guard", [True, False])
def test_tiles_that_gave_wrong_results_on_an_h100(guard, monkeypatch, tmp_path):
    if not guard and not triton.__version__.startswith("3.6"):
        pytest.skip("the fault has been seen with Triton 3.6")
    kernel = quadratic.quadratic_kernel
    fresh = triton.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(quadratic, "quadratic_kernel", fresh)
    monkeypatch.setattr(quadratic, "forward", quadratic.forward.__wrapped__)
    monkeypatch.setattr(quadratic, "backward", quadratic.backward.__wrapped__)
    monkeypatch.setattr(
        quadratic, "for_quadratic", lambda card, dtype, K, V: settings.Settings(rows=128, BK=K, BV=V, warps=8, stages=3)
    )
    if not guard:
        monkeypatch.setattr(ptxas, "split_descriptors", lambda ptx: ptx)
    assert miscompiled("retention_parallel", 128, 16) == (set() if guard else {"quadratic_kernel"})


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(("K", "V"), [(16, 64), (5, 70)])
def test_based_mixes_tile_widths_safely(K, V):
    assert miscompiled("based", K, V) == set()


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize("guard", [True, False])
def test_a_lessons_kernel_that_gave_wrong_results_on_an_h100(guard, monkeypatch, tmp_path):
    if not guard and not triton.__version__.startswith("3.6"):
        pytest.skip("the fault has been seen with Triton 3.6")
    (notebook,) = (path for path in originals() if path.name.startswith("18_"))
    (tmp_path / "lesson.py").write_text(profiles.script(notebook).replace("teach.start()", "'cpu'"), encoding="utf-8")
    lesson = runpy.run_path(str(tmp_path / "lesson.py"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    x = own.draw(lesson["extras"], (1, 75, 2, 32, 32), torch.bfloat16, "cpu")
    if not guard:
        monkeypatch.setattr(ptxas, "split_descriptors", lambda ptx: ptx)
    with compiling(90) as binaries:
        lesson["forward"](**x, rung=lesson["HALF"]._replace(prepare=None))
    assert [bool(suspects(disassemble(binary))) for binary in binaries] == [not guard]
