"""The reader's kernels on a GPU that the package's are not for."""

from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support import in_a_new_process
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from fla_edu import ops, teach
from fla_edu.runtime.commuting import commuting
from fla_edu.runtime.interpreter import interpreting


@triton.jit
def add_kernel(x, y, stride, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(x + i, tl.load(x + i) + 1)
    tl.debug_barrier()
    tl.store(y + i * stride, 2 * tl.load(y + i * stride))


@pytest.fixture
def gpu(monkeypatch):
    """A stand-in for one, which notes its builds and launches, and has no room for `N = 8`."""
    seen = SimpleNamespace(builds=[], launches=[])

    def run(kernel, *args, grid, warmup, **options):
        def load():
            if args[3] == 8:
                raise OutOfResources(2, 1, "shared memory")

        (seen.builds if warmup else seen.launches).append(args)
        if not warmup:
            with interpreting():
                kernel[grid](*args, **options)
        return SimpleNamespace(_init_handles=load)

    monkeypatch.setattr(JITFunction, "run", run)
    with commuting("cpu"):
        yield seen


def test_tensors_that_overlap_go_there_and_come_back(gpu):
    x = torch.zeros(9)
    add_kernel[1,](x[1:], x[2:], 2, 4)
    assert x.tolist() == [0, 1, 2, 1, 2, 0, 0, 0, 0]
    assert [args[0].data_ptr() != x[1:].data_ptr() for args in gpu.launches] == [True]


def test_a_kernel_that_does_not_fit_is_built_once_and_interpreted(gpu):
    x = torch.zeros(8)
    for _ in range(2):
        add_kernel[1,](x, x, 1, 8)
    assert x.tolist() == [6] * 8 and len(gpu.builds) == 1 and gpu.launches == []


def test_the_packages_kernels_stay_behind(gpu):
    q = torch.randn(1, 20, 1, 16)
    teach.close(*(ops.chunk_retention(q, q, q, backend=backend)[0] for backend in ("triton", "torch")))
    assert gpu.builds == gpu.launches == []


START = """
import torch
torch.cuda.is_available, torch.cuda.get_device_name = lambda: True, lambda *_: "Tesla T4"
torch.cuda.get_device_capability = lambda *_: (7, 5)
from fla_edu import teach
print(teach.start())
"""


def test_a_lesson_says_what_runs_where():
    said, device = in_a_new_process(START).splitlines()
    assert said.startswith("Kernels run on the GPU, Tesla T4, if") and "this GPU is sm_75" in said and device == "cpu"


@pytest.mark.gpu
def test_on_a_real_gpu():
    x = torch.zeros(9)
    with commuting():
        binary = add_kernel[1,](x[1:], x[2:], 2, 4)
    assert binary.asm["cubin"] and x.tolist() == [0, 1, 2, 1, 2, 0, 0, 0, 0]
