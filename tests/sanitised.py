"""What runs under compute-sanitizer: operators by name, on ragged and packed inputs."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from support import draw, everything, packing, running_on, segments_of, with_stronger_gates

from fla_edu.contract import compare, inputs, prefill
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape

RAGGED = Shape(2, 1093, 3, 33, 20)
PACKED = Shape(1, 2100, 16, 128, 128, offsets=(0, 0, 1100, 1137, 1138, 1138, 2100))


@triton.jit
def stray_kernel(x):
    tl.store(x + tl.arange(0, 16), 0.0)


def on_hopper(name, dtype, how):
    """A packed row that is split, or else one binary of each kernel. Oja's backward is KDA's, with a second forward."""
    op = OPERATORS[name]
    shape = Shape(1, 600, 1, 128, 128, offsets=(0, 1, 1, 70, 590)) if how == "packed" else Shape(1, 330, 1, 128, 128)
    x = draw(op, shape, getattr(torch, dtype))
    if op.per_channel:
        x = with_stronger_gates(op, x, 60)  # for several levels
    if how == "packed":
        with segments_of(256):
            everything(op, x, "triton", **packing(op, shape))
    elif op.mirrored:
        op(x, backend="triton")
    else:
        compare.with_gradients(lambda x: op(x, backend="triton"), x)


def run(name):
    if name == "stray":
        stray_kernel[(1,)](torch.empty(15, device="cuda"))
        return
    if "," in name:
        on_hopper(*name.split(","))
        return
    op = OPERATORS[name]
    with running_on("triton"):
        everything(op, draw(op, RAGGED), "triton")
        x, options = draw(op, PACKED), packing(op, PACKED)
        everything(op, x, "triton", **options)
        if op.reflects:
            everything(op, inputs.with_sharp_scores(draw(op, RAGGED)), "triton")
            everything(op, inputs.with_sharp_scores(x), "triton", **options)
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
