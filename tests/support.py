"""What the contract tests share. The kernels run compiled where there is a GPU, and interpreted elsewhere."""

import contextlib
import math
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, TOLERANCE
from fla_edu.ops import variants
from fla_edu.ops.common import torch_loop
from fla_edu.ops.engine.hopper import choice
from fla_edu.ops.path import butterfly, decoding
from fla_edu.runtime import hardware, launch
from fla_edu.runtime.interpreter import teams
from fla_edu.teach.checker import poisoned

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HOPPER, BY_CHANNEL = "hopper_forward_kernel", "channel_forward_kernel"
ON_HOPPER = {  # in place of a portable kernel, or beside it
    "scan_kernel": HOPPER, "channel_prepare_kernel": BY_CHANNEL, "path_attention_kernel": "path_hopper_leaves_kernel",
}
SMALL = inputs.Shape(B=1, T=70, H=2, K=16, V=16)  # a whole chunk and a ragged one
needs_hopper = pytest.mark.skipif(
    not hardware.describe(torch.device(DEVICE)).is_hopper, reason="needs Hopper, or no GPU"
)

backends = pytest.mark.parametrize("backend", ["triton", "torch"])
path_kernels = pytest.mark.usefixtures("portable_or_hopper")
in_pytorch = pytest.mark.parametrize("backend", ["torch"])  # for what happens before a back end is chosen
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])


def operators(wanted=lambda op: True):
    """Where Hopper's own kernels run, a rule that has them has two rows. `conftest.py` keeps the first portable."""
    rows = {name: op for name, op in OPERATORS.items() if wanted(op)}
    if not choice.untested(torch.device(DEVICE)):
        twice = {name: op for name, op in rows.items() if op.kernel in ON_HOPPER}
        rows |= {f"{name}-hopper": replace(op, kernel=ON_HOPPER[op.kernel]) for name, op in twice.items()}
    return pytest.mark.parametrize("op", [pytest.param(op, id=name) for name, op in rows.items()])


def has_own_kernels(op):
    """One operator for each set of kernels. Those with extra inputs stand for those with fixed ones."""
    if op.variant in variants.REWRITTEN:
        return not op.decodes
    return bool(op.extras) or op.bare or op.name in ("based", "based_decode", "based_parallel")


def fit(op, shape):
    """Without what `op` does not offer. A decode operator hands long inputs to its chunk operator, so it gets none."""
    shape = shape._replace(group=shape.group if op.shares_heads else 1, offsets=shape.offsets if op.packs else None)
    if op.taylor:  # K counts squared, in the state and in the interpreter's time
        usual = 16 if DEVICE == "cuda" else 4
        shape = shape._replace(K={16: usual, 17: 5, 33: 13, 67: 20, 128: 16, 130: 19, 256: 32}.get(shape.K, shape.K))
    if op.reflects:
        shape = shape._replace(K={130: 100}.get(shape.K, min(shape.K, 128)), V=min(shape.V, 128))
    if op.kernel == HOPPER:
        K = 128 if shape.K > 64 or shape.K == 16 else 64
        shape = shape._replace(K=K, V=K * (1 + (shape.V > shape.K)))
    if op.kernel == BY_CHANNEL:
        shape = shape._replace(K=128, V=128)
    side = "V" if op.mirrored else "K"
    if (op.erases or op.per_channel) and getattr(shape, side) == 16:  # shorter keys do not get the bfloat16 tiles
        shape = shape._replace(**{side: 32})
    if shape.H == 2 and {"head_gate", "slope", "log_rate"} & set(op.extras.values()):
        shape = shape._replace(H=4)  # their gradient is one sum per head, and two sums are too often both near 0
    if not op.decodes or shape.T <= 9:
        return shape
    return shape._replace(T=9, offsets=shape.offsets and tuple(n * 9 // shape.T for n in shape.offsets))


def segments_of(shortest):
    """A context in which no segment is shorter than so many tokens, and sequences of twice as many may be split."""
    return hardware.posing_as(hardware.describe(torch.device(DEVICE))._replace(shortest_segment=shortest))


def draw(op, shape=SMALL, dtype=torch.bfloat16, **options):
    return inputs.draw(op, fit(op, shape), dtype, DEVICE, **options)


def with_stronger_gates(op, x, strength):
    """The gates times `strength`; raw ones about that, as for a very negative `z` both forms are exponentials."""
    if op.raw:
        return x | {name: t + math.log(strength) for name, t in x.items() if name == "dt_bias"}
    return x | {name: x[name] * strength for name, kind in op.extras.items() if kind.endswith(("gate", "slope"))}


def packing(op, shape, dtype=torch.int32):
    return fit(op, shape).cu_seqlens(DEVICE, dtype)


@contextlib.contextmanager
def recording():
    """Yields the list of the launches made inside the block, as (kernel name, programs, arguments)."""
    launches, run = [], launch.run

    def record(kernel, grid, device, args, *rest):
        launches.append((kernel.fn.__name__, grid[0], args))
        return run(kernel, grid, device, args, *rest)

    with mock.patch.object(launch, "run", record):
        yield launches


def admitted():
    """A context in which Hopper's own kernels are taken anywhere, and so are interpreted without such a GPU."""
    return mock.patch.object(choice, "untested", lambda device: "")


@contextlib.contextmanager
def in_teams(kernels, last_first=False):
    """The same, and proves that those `kernels` ran. `last_first` reverses the order of the interpreted teams."""
    token = teams.last_first.set(last_first)
    try:
        with admitted(), recording() as launches:
            yield launches
    finally:
        teams.last_first.reset(token)
    assert kernels <= {name for name, programs, _ in launches if programs}


@contextlib.contextmanager
def running_on(backend, empty=False):
    """Proves which back end ran. An `empty` input may need no launch at all."""
    with recording() as launches, poisoned(), contextlib.ExitStack() as stack:
        if backend == "triton":
            for place in (torch_loop.Loop, "__init__"), (butterfly.Chunks, "__init__"), (decoding, "torch_step"):
                stack.enter_context(mock.patch.object(*place, side_effect=AssertionError("PyTorch ran")))
        yield launches
    assert bool(launches) == (backend == "triton") or empty


def check(op, x, backend, **options):
    """Every output and gradient is within the contract's tolerance. Returns the names of the kernels that ran."""
    with running_on(backend, empty=x["q"].numel() == 0) as launches:
        errors = compare.errors(op, x, backend, **options)
    assert_within(errors, TOLERANCE[x["q"].dtype])
    return {name for name, programs, _ in launches if programs}


def got_and_wanted(op, x, weights, backend="triton", **options):
    """The outputs and gradients of a back end, and those of the definition."""
    with running_on(backend):
        got = compare.with_gradients(lambda x: op(x, backend=backend, **options), x, weights)
    exact = compare.leaves(x, torch.float64)
    return got, compare.with_gradients(lambda x: compare.expected(op, x, **options), exact, weights)


LARGE = "q", "k", "v", "o", "qkv"


def check_beside_a_huge_token(op, large, shape=SMALL, *, T=64, times=None):
    """In float16: one of its rows is as large as can be, or three are 1,000 times the usual. No other token needs it.

    The gates are as steep as one level allows, and the token writes nothing if `beta` can say so. Rows that are so many
    `times` the usual are bfloat16.
    """
    x = draw(op, shape._replace(T=T), torch.bfloat16 if times else torch.float16, state=False)
    x |= {op.gate: torch.full_like(x[op.gate], -0.2)} if op.gate else {}
    x["o"], token = compare.weights_for({"o": x["v"]})["o"], 0 if large in ("q", "o") else -1
    for name in large:
        row = x[name][:, token].float()
        x[name][:, token] = row * (times or (1000 if large == "qkv" else 60000 / row.abs().max()))
    weights = {"o": x.pop("o")}
    weights["o"][:, token] *= large == "o"
    if "beta" in x:
        x["beta"][:, -1] = 0
    got, want = got_and_wanted(op, x, weights)
    names = [name for name in want if want[name].shape[:2] == x["v"].shape[:2]]
    assert {"o", "dq", "dk", "dv"} <= set(names)
    assert_close(*({name: y[name][:, 1:-1] for name in names} for y in (got, want)), TOLERANCE[x["v"].dtype])


PAIRS = "qk", "vo"  # whose channels meet in a dot product


def check_with_uneven_channels(op, pair, shape=SMALL):
    """In float16: every other channel of one tensor is 4,096 times larger, and the rest as much smaller.

    Its partner has the opposite sizes, so their products are the usual ones. Each result is held to its own size.
    """
    x = draw(op, shape._replace(T=100), torch.float16, state=False)
    x["o"] = compare.weights_for({"o": x["v"]})["o"]
    sizes = 4096.0 ** (-1) ** torch.arange(x[pair[0]].shape[3], device=x["v"].device)
    readers, writers = {"qk": (("q", "a", "p"), ("k", "b")), "vo": (("v",), ("o",))}[pair]
    factors = dict.fromkeys(readers, sizes) | dict.fromkeys(writers, 1 / sizes)
    if pair == ("vo" if op.mirrored else "qk") and not {"a", "p"} & x.keys():  # a key that also reads
        factors |= dict.fromkeys(("beta", "b"), 4096.0**-2)
    x = {name: (t * factors.get(name, 1)).to(t.dtype) for name, t in x.items()}
    weights = {"o": x.pop("o")}
    got, want = got_and_wanted(op, x, weights)
    errors = {
        name: ((got[name] - y).norm() - (y.to(got[name].dtype) - y).norm()) / y.norm()
        for name, y in want.items()
        if y.to(got[name].dtype).isfinite().all()
    }
    assert len(errors) >= 2
    assert_within(errors, TOLERANCE[torch.float16] / 2)


def assert_within(errors, tolerance):
    assert errors
    assert {name: f"{error:.1e}" for name, error in errors.items() if not error <= tolerance} == {}


def assert_close(got, want, tolerance):
    assert got.keys() == want.keys()
    assert_within({name: compare.error(got[name], want[name]) for name in want}, tolerance)


def assert_same(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def everything(op, x, backend, weights=None, **options):
    """Outputs and gradients, and the outputs of a call that needs no gradient."""
    with torch.no_grad():
        inference = {f"{name} (no grad)": y for name, y in op(x, backend=backend, **options).items()}
    return inference | compare.with_gradients(lambda x: op(x, backend=backend, **options), x, weights)


def in_a_new_process(source, given=None, **environment):
    """What `source` prints, with `given` as its standard input."""
    command = [sys.executable, "-c", source]
    done = subprocess.run(command, input=given, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def leave_the_ranks():
    """End a rank's script. A mesh can keep gloo's threads alive, and one that frees a tensor while Python is shutting
    down aborts the process. So this skips the shutdown."""
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)


def torchrun(processes, *script):
    """Run a script as so many ranks, which meet on loopback."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--standalone"]
    command += ["--local-addr=127.0.0.1", *script]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
