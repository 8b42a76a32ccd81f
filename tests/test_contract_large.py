"""The contract at sizes that only a GPU can run. Under pytest-xdist, pass `--dist loadgroup`: some need 60 GiB."""

import os

import pytest
import sanitised
import shipped
import torch
from support import (
    BY_CHANNEL,
    DEVICE,
    HOPPER,
    assert_close,
    assert_same,
    check,
    draw,
    dtypes,
    everything,
    operators,
    packing,
    running_on,
    segments_of,
    with_stronger_gates,
)

from fla_edu.bench import measure
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.runtime import hardware

pytestmark = pytest.mark.gpu
LONG = Shape(1, 32768, 4, 128, 64)
# The other rows of the catalogue run the kernels of these.
DISTINCT = "retention", "retention_parallel", "simple_gla", "linear_normalised", "lightning_noncausal", "based"
DISTINCT += "based_parallel", "delta", "gated_delta_l2", "gla", "kda_l2", "oja", "path"
DISTINCT += "gated_delta_raw", "kda_raw"
distinct = operators(lambda op: op.name.removesuffix("_decode") in DISTINCT)
chunked = operators(lambda op: op.name in DISTINCT)


@pytest.fixture(autouse=True)
def release_memory():
    yield
    torch.cuda.empty_cache()


@operators(lambda op: not op.decodes)
@dtypes
def test_long(op, dtype):
    x = draw(op, LONG._replace(T=8192) if op.reflects else LONG, dtype)
    if (op.bare or op.name == "based_sums") and dtype == torch.float16:  # plain sums of 32,768 terms can pass 65,504
        x |= {name: x[name] / 4 for name in "qkv"}
    check(op, x, "triton")


@operators(lambda op: op.extras.keys() - {"beta"} and op.stateful and not op.decodes)
@dtypes
@pytest.mark.parametrize("strength", [0.01, 1, 40])
def test_long_and_not_split_for_parallelism(op, dtype, strength):
    """As at a large batch. The gates' gradient then has its longest running sums."""
    x = draw(op, LONG, dtype)
    with segments_of(10**9):
        check(op, with_stronger_gates(op, x, strength), "triton")


@pytest.mark.parametrize(("name", "dtype", "card", "K", "V"), list(shipped.calls()), ids=str)
def test_every_shipped_tile(name, dtype, card, K, V, monkeypatch):
    """Long enough for four segments. With weak gates and steps, the states then pass through their transitions."""
    if card == "hopper" and not hardware.describe(torch.device(DEVICE)).is_hopper:
        pytest.skip("these tiles are for Hopper")
    if card == "smaller":
        monkeypatch.setenv("DISABLE_MMA_V3", "1")  # Hopper then uses the tensor-core instructions of Ampere
    op = OPERATORS[name]
    x = inputs.draw(op, Shape(2, 2100, 2, K, V), dtype, DEVICE)
    with hardware.posing_as(shipped.CARDS[card]):
        check(op, x, "triton")
        if op.reflects:
            check(op, inputs.with_sharp_scores(x), "triton")
        if op.stateful and op.extras:
            check(op, x | {extra: x[extra] / 16 for extra in op.extras}, "triton")


@operators(lambda op: op.name in ("linear_normalised", "based", "based_parallel"))
def test_a_normaliser_over_values_with_a_mean(op):
    """The gradients of numerator and denominator then cancel to a few parts in a thousand."""
    x = draw(op, LONG, state=False)
    check(op, x | {"v": x["v"] + 2}, "triton")


@operators(lambda op: op.name == "linear_normalised")
@pytest.mark.parametrize("V", [128, 300])
def test_a_normaliser_over_keys_that_are_nearly_equal(op, V):
    """As `elu + 1` makes them at the start of training."""
    x = draw(op, Shape(2, 1100, 2, 128, V), state=False)
    check(op, x | {"k": 1 + x["k"] / 16}, "triton")


@distinct
def test_packed_and_repeatable_on_a_full_gpu(op):
    shape = Shape(1, 8192, 16, 128, 128, offsets=(0, 4500, 4537, 6600, 6601, 7251, 8000))
    x = draw(op, shape)
    check(op, x, "triton", **packing(op, shape))
    first = everything(op, x, "triton", **packing(op, shape))
    for _ in range(49):
        assert_same(everything(op, x, "triton", **packing(op, shape)), first)


def usual_and_tenfold(op):
    """A long input, and one ten times as long that begins with it."""
    T = 8192 if op.reflects else LONG.T
    x = draw(op, LONG._replace(T=10 * T))
    return {name: t if name in ("S", "z") or t.ndim == 1 else t[:, :T].clone() for name, t in x.items()}, x


@chunked
def test_memory_at_ten_times_the_length(op):
    peaks, outputs = [], []
    for x in usual_and_tenfold(op):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        compare.with_gradients(op, x)  # not inside `running_on`, which keeps every launch's tensors alive
        peaks.append(torch.cuda.max_memory_allocated() - before)
        with running_on("triton"):
            got = compare.with_gradients(op, x)
        assert [name for name, y in got.items() if not y.isfinite().all()] == []
        outputs.append(got.pop("o").detach())
        del got
    assert peaks[1] <= 11 * peaks[0]
    if op.name != "lightning_noncausal":
        assert_close({"o": outputs[1][:, : outputs[0].shape[1]]}, {"o": outputs[0]}, 1e-2)


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself: run it without -n")
@chunked
def test_time_at_ten_times_the_length(op):
    """Only the order of growth, with a factor of two to spare. Speed itself is the benchmark's business."""
    usual, tenfold = (measure.milliseconds(lambda x=x: compare.with_gradients(op, x)) for x in usual_and_tenfold(op))
    quadratic = op.reflects or op.name.endswith("_parallel")
    assert tenfold <= 2 * (100 if quadratic else 10) * usual


@chunked
def test_memcheck(op):
    names = [name for name in (op.name, f"{op.name}_decode") if name in OPERATORS]
    for name in names:  # compiling is quicker here than under the sanitizer
        sanitised.run(name)
    done = sanitised.under("memcheck", *names)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:3000] + done.stderr


def test_memcheck_sees_a_store_one_past_the_end():
    assert "Invalid __global__ write" in sanitised.under("memcheck", "stray").stdout


@distinct
def test_more_than_65535_heads(op):
    if op.kernel == BY_CHANNEL:  # the definition's states would not fit, so the last rows are compared with themselves
        x = draw(op, Shape(33000, 3, 2, 128, 128), state=False)
        last = {name: t if t.ndim == 1 else t[-2:] for name, t in x.items()}
        got, want = (
            compare.with_gradients(lambda x: op(x, backend="triton", output_final_state=False), y, {"o": y["v"]})
            for y in (x, last)
        )
        assert_same(*({name: t[-2:] for name, t in y.items() if t.ndim > 1} for y in (got, want)))
        return
    size = 64 if op.kernel == HOPPER else 16  # the least that it takes: the definition's states fill the card
    check(op, draw(op, Shape(33000, 3, 2, size, size)), "triton")


@pytest.mark.xdist_group("huge")
@distinct
def test_more_than_two_to_the_31_elements(op):
    """In the inputs, or for a decode operator in the states. The last batch row lies past the 32-bit range."""
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a card of 80 GB")
    B, shape = (8200, Shape(1, 2, 16, 128, 128)) if op.decodes else (1030, Shape(1, 1024, 16, 128, 16))
    if op.reflects or (op.mirrored and not op.decodes):
        shape = shape._replace(K=16, V=128)
    if op.taylor:  # its K is small, so it is v that is large
        B, shape = (6900, shape) if op.decodes else (1030, shape._replace(V=128))
    last = draw(op, shape, state=op.decodes)
    x = {
        name: t if t.ndim == 1 else torch.cat([torch.zeros_like(t).expand(B - 1, *t.shape[1:]), t])
        for name, t in last.items()
    }
    assert max(t.numel() for t in x.values()) > 2**31
    if op.decodes:
        got, want = op(x, backend="triton"), op(last, backend="triton")
    else:
        weights = compare.weights_for({"o": last["v"]})
        got = compare.with_gradients(op, x, {"o": weights["o"].expand(B, -1, -1, -1)})
        want = compare.with_gradients(op, last, weights)
    assert_close({name: y if y.ndim == 1 else y[-1:] for name, y in got.items()}, want, 1e-2)


@pytest.mark.xdist_group("huge")
@operators(lambda op: op.name in ("retention", "simple_gla", "gated_delta", "kda"))
def test_more_than_two_to_the_31_elements_in_one_row(op):
    if torch.cuda.get_device_properties(0).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB")
    T, last = 2**20 + 2048, draw(op, Shape(1, 1024, 16, 128, 16), state=False)
    x = {
        name: torch.cat([torch.zeros_like(t[:, :1]).expand(1, T - 1024, *t.shape[2:]), t], 1)
        for name, t in last.items()
    }
    weights = compare.weights_for({"o": last["v"]})
    got = compare.with_gradients(op, x, {"o": weights["o"].repeat(1, T // 1024, 1, 1)})
    want = compare.with_gradients(op, last, weights)
    assert_close({name: y[:, -1024:] if name != "final_S" else y for name, y in got.items()}, want, 1e-2)
