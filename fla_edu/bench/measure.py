"""One case on the GPU: its time, memory and error."""

import contextlib
import importlib
import os
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from fla_edu.bench.cases import ALIKE, BOUNDED, DECODE, GATES, HALF, RACE, VARIANTS, Case, shape_of
from fla_edu.bench.rivals import RIVALS, function_of
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS, Inputs, Usage
from fla_edu.distributed import context_parallel, exchange
from fla_edu.runtime import hardware
from fla_edu.steps import recurrence

OWN_KERNELS = {"FLA_FLASH_QLA": "0", "FLA_FLASH_KDA": "0"}  # or the peer calls those packages, if they are installed
MOST_ROWS = 2**19  # tokens times heads, for which an 80 GB card can differentiate a definition
PROJECTED = "erasing", "writing"  # GDN-2's, which a layer has in 16 bits, and the peer takes in no other way


def milliseconds(step: Callable[[], object]) -> float:
    """The median time on the GPU, with the L2 cache emptied before each run."""
    from triton.testing import do_bench

    for _ in range(3):  # to compile, and to settle whatever a contender caches
        step()
    return do_bench(step, warmup=25, rep=100, return_mode="median")


def wall_milliseconds(step: Callable[[], object], calls: int = 200) -> float:
    """The time per call of an eager loop, host included: what a decoder waits for."""
    rounds = []
    for _ in range(7):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(rounds)


def replay_milliseconds(step: Callable[[], object], calls: int = 200) -> float:
    """`wall_milliseconds` of the step as a CUDA graph."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return wall_milliseconds(graph.replay, calls)


def ceilings() -> dict[str, float]:
    """What this card reaches on a plain copy and on a large bfloat16 product."""
    source, a = torch.randn(2**28, device="cuda"), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    target = torch.empty_like(source)
    return {
        "bytes_per_s": 2 * source.nbytes / milliseconds(lambda: target.copy_(source)) * 1e3,
        "flops_per_s": 2 * 8192**3 / milliseconds(lambda: a @ a) * 1e3,
    }


def _operator(case: Case) -> Usage:
    subject = VARIANTS[case.variant]
    return OPERATORS[subject.shard_of or subject.step_of or case.variant]


@contextlib.contextmanager
def _replaced(module: ModuleType, name: str, value: object) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, usual)


@contextlib.contextmanager
def _in_the_environment(settings: dict[str, str]) -> Iterator[None]:
    usual = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(usual)


# What `exchange` asks of `torch.distributed`, as the middle rank of three would answer.
MIDDLE_RANK = SimpleNamespace(
    is_available=lambda: True, is_initialized=lambda: True, get_rank=lambda *_: 1, get_world_size=lambda *_: 3
)


@contextlib.contextmanager
def peers_guard_lifted() -> Iterator[None]:
    """It refuses a gated backward on Hopper before Triton 3.7.1. The measured errors show whether it was right to.

    It is also kept to its own kernels.
    """
    module, guard = importlib.import_module("fla.ops.common.chunk_o"), "TRITON_ABOVE_3_7_1"
    lifted = _replaced(module, guard, True) if hasattr(module, guard) else contextlib.nullcontext()
    with lifted, _in_the_environment(OWN_KERNELS):
        yield


@recurrence
def gated_delta_step(S: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Any:
    S = S.decay(g)
    S = S.write(k, beta * (v - S.read(k)))
    return S, S.read(q) * q.shape[-1] ** -0.5


@contextlib.contextmanager
def contender(case: Case) -> Iterator[Callable[..., Any]]:
    """The function to time, called like the variant's operator."""
    ours = _operator(case).function
    if case.contender == "fla-core":
        with peers_guard_lifted():
            yield pkgutil.resolve_name(f"fla.ops.{case.entry}")
    elif case.contender == "softmax":

        def softmax(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, None]:
            o = scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True)
            return o.transpose(1, 2), None

        yield softmax
    elif case.contender in RIVALS:
        yield function_of(RIVALS[case.contender])
    elif case.contender in ("torch", "portable"):
        yield lambda **arguments: ours(**arguments, backend=case.contender)
    elif case.contender == "step":
        yield gated_delta_step
    elif case.contender == "pooled":
        slots = torch.randperm(shape_of(case.variant, case.shape).B, device="cuda")
        yield lambda **arguments: ours(**arguments, ssm_state_indices=slots, inplace_final_state=True)
    elif case.contender == "unsplit":
        with hardware.posing_as(hardware.describe(torch.device("cuda"))._replace(shortest_segment=2**40)):
            yield ours
    elif case.contender == "sharded":  # the middle rank of three, whose neighbours send what it sends, in no time
        with _replaced(exchange, "dist", MIDDLE_RANK), _replaced(exchange, "gather", lambda x, _: torch.stack([x] * 3)):
            yield context_parallel(ours)
    else:
        yield ours


class Steps:
    """What is timed. A subclass has the tensors and the forward."""

    x: Inputs  # all that gets a gradient
    weights: Inputs  # the gradient of the output, "o"
    decodes = False
    trains = True  # if not, it has no backward

    def forward(self) -> torch.Tensor:
        raise NotImplementedError

    def gradients(self, o: torch.Tensor) -> Sequence[torch.Tensor]:
        return torch.autograd.grad(o, list(self.x.values()), self.weights["o"])

    def train(self) -> Inputs:
        o = self.forward()
        # A model hands its backward pass to autograd's worker thread once, not once for each operator. That handover
        # can take as long as these kernels do, so every contender is timed without it.
        with torch.autograd.set_multithreading_enabled(False):
            found = self.gradients(o)
        return {"o": o} | {f"d{name}": gradient for name, gradient in zip(self.x, found, strict=True)}

    def step(self) -> Inputs:
        return self.train() if self.trains else {"o": self.forward()}

    def peak_mib(self) -> float:
        """Above the inputs and the output's gradient."""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20


class Workload(Steps):
    """An operator's inputs, in 16 bits with float32 gates."""

    def __init__(self, case: Case, function: Callable[..., Any]) -> None:
        self.op, shape, self.function = _operator(case), shape_of(case.variant, case.shape), function
        self.decodes = case.shape in DECODE
        self.trains = RIVALS[case.contender].trains if case.contender in RIVALS else not self.decodes
        dtype = torch.float16 if case.shape in HALF else torch.bfloat16
        self.x = inputs.draw(self.op, shape, dtype, "cuda", state=self.decodes)
        self.x |= {name: self.x[name].to(dtype) for name, kind in self.op.extras.items() if kind in PROJECTED}
        if case.shape in ALIKE:
            self.x = inputs.with_keys_alike(self.x, ALIKE[case.shape])
        if case.shape == "reflections":
            self.x = inputs.with_full_reflections(self.x)
        if case.shape == "sharp":
            self.x = inputs.with_sharp_scores(self.x)
        if case.contender == "softmax":
            self.x = {name: self.x[name] for name in "qkv"}
        if case.shape in GATES:
            self.x[self.op.gate] *= GATES[case.shape]
        if case.shape in BOUNDED:  # `-5 sigmoid(normal)`, from `logsigmoid(normal) / 16`
            self.x[self.op.gate] = -5 * (16 * self.x[self.op.gate]).exp()
        self.packing: dict[str, Any] = shape.cu_seqlens("cuda")
        if self.decodes:
            names = {"S": "initial_state"} | ({"g": "gk"} if case.variant == "gla_decode" else {})  # the peer's too
            self.arguments = {names.get(name, name): t for name, t in self.x.items()}
            self.options: dict[str, Any] = {"output_final_state": True, **self.op.fixed}
        else:
            self.arguments = self.x = compare.leaves(self.x) if self.trains else self.x
            self.options = self.op.fixed | self.packing
            self.weights = compare.weights_for({"o": self.x["v"]})

    def forward(self) -> torch.Tensor:
        result = self.function(**self.arguments, **self.options)
        return result if isinstance(result, torch.Tensor) else result[0]

    def errors(self) -> dict[str, float]:
        """Of the first batch row, against the float64 definition; of some of its heads, if that would not fit."""
        parts = max(1, self.x["v"].shape[1] * self.x["v"].shape[2] // MOST_ROWS)

        def some(t: torch.Tensor) -> torch.Tensor:
            return t[:1] if parts == 1 else t[:1, :, : t.shape[2] // parts]

        exact = compare.leaves({name: some(t) for name, t in self.x.items()}, torch.float64)
        want = {"o": compare.expected(self.op, exact, **self.packing)["o"]}
        if self.trains:
            want |= compare.gradients(exact, want, {"o": some(self.weights["o"])})
        return {name: compare.error(some(y), want[name]) for name, y in self.step().items()}


def _take(work: Steps, key: str) -> float:
    if key == "forward_ms":
        with torch.no_grad():
            return (wall_milliseconds if work.decodes else milliseconds)(work.forward)
    if key == "replay_ms":
        with torch.no_grad():
            return replay_milliseconds(work.forward)
    return milliseconds(work.train) if key == "train_ms" else work.peak_mib()


def times_and_memory(work: Steps) -> dict[str, Any]:
    wanted = {"forward_ms": True, "replay_ms": work.decodes, "train_ms": work.trains, "peak_mib": True}
    return {key: _take(work, key) for key in wanted if wanted[key]}


def figure(case: Case, key: str) -> float:
    """One figure of `measure`'s."""
    with contender(case) as function:
        return _take(Workload(case, function), key)


def measure(case: Case) -> dict[str, Any]:
    with contender(case) as function:
        work = Workload(case, function)
        row = times_and_memory(work)
        if case.contender not in ("softmax", "sharded", "pooled") and case.shape not in RACE:
            row["errors"] = work.errors()
    return row


def first_call_seconds(case: Case) -> float:
    """The first step of a new process. Imports and starting CUDA are not counted."""
    with contender(case) as function:
        work = Workload(case, function)
        torch.cuda.synchronize()
        start = time.perf_counter()
        work.step()
        torch.cuda.synchronize()
        return time.perf_counter() - start
