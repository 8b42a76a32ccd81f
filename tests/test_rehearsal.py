"""A rehearsal compiles what the call will launch, and does nothing else. It is tested on the oldest Triton too."""

import threading
import warnings

import pytest
import torch
import triton
import triton.language as tl
from offline import compiling
from support import DEVICE

from fla_edu.runtime import launch, ptxas, rehearsal, replay

pytestmark = [pytest.mark.full, pytest.mark.oldest]


def add_kernel(x, AMOUNT: tl.constexpr):
    tl.static_assert(AMOUNT > 0)
    tl.store(x, tl.load(x) + AMOUNT)


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The thread of each compilation that passes through the guard against ptxas."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ptxas, "is_needed", lambda for_speed: True)
    threads = []
    monkeypatch.setattr(ptxas, "rewritten", lambda ptx: threads.append(threading.current_thread()) or ptx)
    return threads


def adder(*amounts):
    kernel = triton.jit(add_kernel)
    return lambda x: [launch.launch(kernel, 1, x.device, x, amount) for amount in amounts] and None


def test_it_compiles_each_kernel_once_and_runs_none(compilations):
    function, x, filters = adder(1, 2, 1), torch.zeros(1), list(warnings.filters)
    with compiling(90) as binaries:
        rehearsal.rehearse(function, (x,))
        assert not binaries and len(compilations) == 2
        function(x)
    assert len(binaries) == 3 and len(compilations) == 2 and threading.current_thread() not in compilations
    assert x.item() == 0 and warnings.filters == filters


def test_the_real_call_reports_a_kernel_that_does_not_compile(compilations):
    function, x = adder(1, -1), torch.zeros(1)
    with compiling(90):
        rehearsal.rehearse(function, (x,))
        with pytest.raises(triton.CompilationError, match="static_assert"):
            function(x)


def test_an_interruption_leaves_nothing_switched_on(compilations):
    def interrupted(x):
        adder(1)(x)
        raise KeyboardInterrupt

    with compiling(90) as binaries:
        with pytest.raises(KeyboardInterrupt):
            rehearsal.rehearse(interrupted, (torch.zeros(1),))
        adder(2)(torch.zeros(1))
    assert len(binaries) == 1 and compilations[-1] is threading.current_thread()


@pytest.mark.gpu
def test_a_first_call_is_rehearsed_and_runs_once(compilations):
    function, x = replay.replayed(adder(1, 2)), torch.zeros(1, device=DEVICE)
    for calls in range(1, 4):
        function(x)
        assert x.item() == 3 * calls
    assert len(compilations) == 2 and threading.current_thread() not in compilations
