"""What runs under compute-sanitizer: operators by name, on ragged and packed inputs."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from support import draw, everything, packing, running_on, segments_of

from fla_edu.contract import compare, prefill
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape

RAGGED = Shape(2, 1093, 3, 33, 20)
PACKED = Shape(1, 2100, 16, 128, 128, offsets=(0, 0, 1100, 1137, 1138, 1138, 2100))


@triton.jit
def stray_kernel(x):
    tl.store(x + tl.arange(0, 16), 0.0)


def run(name):
    if name == "stray":
        stray_kernel[(1,)](torch.empty(15, device="cuda"))
        return
    if name == "hopper":
        op, shape = OPERATORS["gated_delta_raw"], Shape(1, 600, 1, 128, 128, offsets=(0, 1, 1, 70, 590))
        for dtype in torch.bfloat16, torch.float16:
            with segments_of(256):
                everything(op, draw(op, shape, dtype), "triton", **packing(op, shape))
        return
    if name.startswith("torch."):  # one binary of each of Hopper's kernels, in that dtype
        op, shape = OPERATORS["gated_delta_raw"], Shape(1, 330, 1, 128, 128)
        x = draw(op, shape, getattr(torch, name.removeprefix("torch.")))
        compare.with_gradients(lambda x: op(x, backend="triton"), x)
        return
    op = OPERATORS[name]
    with running_on("triton"):
        everything(op, draw(op, RAGGED), "triton")
        x, options = draw(op, PACKED), packing(op, PACKED)
        everything(op, x, "triton", **options)
        if op.reflects:
            prefill.then_steps(draw(op, RAGGED), 3, "triton")


def under(tool, *names):
    """Without PyTorch's cache, each tensor is an allocation of its own. Only Triton's kernels have such plain names."""
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    command = ["compute-sanitizer", f"--tool={tool}", "--padding=4096", "--error-exitcode=9", "--print-limit=0"]
    command += ["--launch-timeout=0"]  # importing PyTorch can outlast the default
    command += ["--report-api-errors=no"]  # Triton 3.9 tries an attribute that Hopper lacks, and then does without
    command += ["--kernel-name", "regex=^[a-z][a-z_]*_kernel$", sys.executable, __file__]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run([*command, *names], env=environment, capture_output=True, text=True, timeout=900)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(name)
    torch.cuda.synchronize()
