"""The contract's rows on gradients, accuracy, lengths, head sizes, gates and float16."""

import math

import pytest
import torch
from support import (
    DEVICE,
    LARGE,
    ON_HOPPER,
    PAIRS,
    SMALL,
    assert_close,
    backends,
    check,
    check_beside_a_huge_token,
    check_with_uneven_channels,
    draw,
    dtypes,
    fit,
    got_and_wanted,
    has_own_kernels,
    operators,
    running_on,
    segments_of,
)

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import TOLERANCE
from fla_edu.ops.common import checks


def one_per_kernel(op):
    """Operators that differ only in their fixed gates run the same binaries. The costlier cases take one of them."""
    alike = "linear", "lightning", "linear_normalised", "based_fused", "based_sums"
    return op.name.removesuffix("_decode") not in alike and "ed" not in op.extras


def divides(op, dtype):
    return op.name == "linear_normalised" and dtype != torch.float32


@pytest.mark.oldest
@operators()
@backends
@dtypes
def test_outputs_and_gradients(op, backend, dtype):
    kernels = check(op, draw(op, SMALL._replace(B=2), dtype), backend)
    assert backend == "torch" or ("quotient_kernel" if divides(op, dtype) else op.kernel) in kernels


@operators()
def test_float64_runs_on_pytorch(op):
    x = draw(op, dtype=torch.float64)
    with running_on("torch"):
        assert max(compare.errors(op, x, "auto").values()) < TOLERANCE[torch.float64]


@operators()
@backends
def test_result_dtypes(op, backend):
    x = draw(op)
    got = compare.with_gradients(lambda x: op(x, backend=backend), x)
    assert got["o"].dtype == torch.bfloat16
    assert all(y.dtype == torch.float32 for name, y in got.items() if name.startswith("final"))
    assert all(got[f"d{name}"].dtype == t.dtype for name, t in x.items())


@operators(lambda op: op.stateful)
@backends
def test_without_states(op, backend):
    x = draw(op, state=False)
    with running_on(backend):
        got = compare.with_gradients(lambda x: op(x, backend=backend, output_final_state=False), x)
    exact = {name: t.double() for name, t in x.items()}
    want = compare.with_gradients(
        lambda x: {"o": compare.expected(op, x)["o"]}, exact, compare.weights_for({"o": got["o"]})
    )
    assert_close(got, want, TOLERANCE[torch.bfloat16])


@operators(lambda op: op.stateful)
@backends
def test_loss_on_the_final_state_alone(op, backend):
    check(op, draw(op), backend, loss_on=("final_S", "final_z"))


@operators(lambda op: not op.bare and one_per_kernel(op))
@backends
@pytest.mark.parametrize("scale", [1, 0, -0.3])
def test_any_scale(op, backend, scale):
    check(op, draw(op), backend, scale=scale)


@operators()
@backends
@pytest.mark.parametrize("T", [0, 1, 64, 129])
def test_any_length(op, backend, T):
    check(op, draw(op, SMALL._replace(T=T)), backend)


@operators()
@backends
def test_empty_batch(op, backend):
    check(op, draw(op, SMALL._replace(B=0)), backend)


@operators(lambda op: op.decodes)
def test_decode_hands_a_prompt_to_the_chunk_kernels(op):
    x = inputs.draw(op, fit(op, SMALL)._replace(T=72), torch.bfloat16, DEVICE)
    assert op.kernel not in check(op, x, "triton")


@operators(lambda op: not op.decodes and not op.reflects)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_split_sequences(op, dtype, short_segments):
    kernels = check(op, draw(op, SMALL._replace(T=200, B=2 if op.extras and not op.erases else 1), dtype), "triton")
    summary = "quotient_summarise_kernel" if divides(op, dtype) else "decay_summarise_kernel"
    assert op.kernel != "decay_scan_kernel" or {summary, "decay_combine_kernel"} <= kernels
    summary = op.kernel if op.kernel in ON_HOPPER.values() else "summarise_kernel"
    assert ({summary, "combine_kernel"} <= kernels) == (op.erases or op.per_channel)
    assert ({"moments_kernel", "prefix_kernel"} <= kernels) == (op.taylor and op.entry != "parallel_based")


@operators(lambda op: op.stateful)
@backends
def test_pieces_through_the_state_equal_one_call(op, backend):
    x = draw(op, dtype=torch.float32)
    T = x["q"].shape[1]

    def in_pieces(x):
        states, outputs = {name: x[name] for name in ("S", "z") if name in x}, []
        for rows in (slice(0, 1), slice(1, 1), slice(1, T // 2), slice(T // 2, T)):
            piece = op({name: t[:, rows] if t.ndim > 1 else t for name, t in x.items()} | states, backend=backend)
            states = {name: piece[f"final_{name}"] for name in states}
            outputs.append(piece["o"])
        return piece | {"o": torch.cat(outputs, 1)}

    with running_on(backend):
        whole = compare.with_gradients(lambda x: op(x, backend=backend), x)
        assert_close(compare.with_gradients(in_pieces, x), whole, TOLERANCE[torch.float32])
        with torch.no_grad():
            assert_close(in_pieces(x), op(x, backend=backend), TOLERANCE[torch.float32])


@operators(one_per_kernel)
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [(1, 1, torch.bfloat16), (33, 7, torch.float16), (130, 72, torch.bfloat16), (67, 80, torch.float32)],
    ids=str,
)
def test_any_head_size(op, K, V, dtype):
    H = 8 if K * V == 1 else 2  # a relative error needs more than two numbers
    check(op, draw(op, SMALL._replace(H=H, K=K, V=V), dtype), "triton")


@operators(one_per_kernel)
@pytest.mark.parametrize("wide", ["K", "V"])
def test_the_largest_head_size(op, wide):
    check(op, draw(op, SMALL._replace(**{wide: op.limits[wide == "V"], "H": 1 if op.taylor else 2})), "triton")


@operators(lambda op: op.shares_heads)
@backends
def test_shared_query_and_key_heads(op, backend, short_segments):
    check(op, draw(op, SMALL._replace(T=130, H=2, group=2)), backend)


def with_resets(value):
    def change(g):
        g[:, [0, 5, g.shape[1] // 2 - 1, -2]] = value

    return change


GATES = {
    "zero": lambda g: g.zero_(),
    "strong": lambda g: g.fill_(-30),
    "slightly positive": lambda g: g.fill_(0.01),  # refused on the host, but a GPU checks only a first call
    "moderate": lambda g: g.fill_(-8),  # the paths are small beside the diagonal, but not yet negligible
    "huge resets": with_resets(-1e9),
    "infinite resets": with_resets(-math.inf),
}


@operators(lambda op: op.gate)
@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("gates", GATES)
def test_extreme_gates(op, backend, dtype, gates, short_segments, monkeypatch):
    if gates == "slightly positive":
        monkeypatch.setattr(checks, "_has_positive", lambda g, cu_seqlens: g.new_zeros((), dtype=torch.bool))
    # Each head has nearly one number in `dg` without decay, and in `dbeta` with a steep one.
    H = 4 if op.erases and dtype == torch.bfloat16 else 2
    x = draw(op, SMALL._replace(T=130, H=1 if op.per_channel and not op.decodes and DEVICE == "cpu" else H), dtype)
    GATES[gates](x[op.gate])
    check(op, x, backend)


@operators(lambda op: op.gate and not op.decodes)
@pytest.mark.parametrize("gate", [-7, -10])
def test_small_paths_beside_large_ones_that_cross_no_gate(op, gate):
    """Those from a token to its own output, and from the last token to the final state. They grow with the head."""
    x = draw(op, SMALL._replace(T=64, H=1, K=128, V=64), torch.float32)
    check(op, x | {op.gate: torch.full_like(x[op.gate], gate)}, "triton")


@operators(lambda op: op.gate)
@backends
def test_a_reset_has_no_gradient(op, backend):
    x = draw(op)
    x[op.gate][:, 5] = -math.inf
    assert not compare.with_gradients(lambda x: op(x, backend=backend), x)[f"d{op.gate}"][:, 5].any()


@operators(lambda op: {"head_gate", "slope"} & set(op.extras.values()))
@backends
@pytest.mark.parametrize("slopes", [(0, 0.5), (30, 2), (1e9, math.inf)], ids=str)
def test_extreme_slopes(op, backend, slopes):
    x = draw(op, dtype=torch.float32)
    for name, kind in op.extras.items():
        x[name] = x[name].new_tensor(slopes * 2) * (1 if kind == "slope" else -1)
    check(op, x, backend)


@operators(lambda op: op.extras or op.name == "based")
@backends
def test_sixteen_bit_gates_and_states(op, backend):
    check(op, {name: t.bfloat16() for name, t in draw(op).items()}, backend)


@operators(lambda op: not op.normalised and not op.taylor and not op.erases and not op.reflects)
@backends
def test_a_state_beyond_float16(op, backend):
    """Based, the delta rules and PaTH, whose results are not linear in `k`, have cases in their own files."""
    x = draw(op, dtype=torch.float16)
    x |= {"q": x["q"] / 1024, "k": x["k"] * 256, "v": x["v"] * 256}
    weights = {"o": torch.randn_like(x["v"]) / 1024}
    got, want = got_and_wanted(op, x, weights, backend)
    assert torch.einsum("bthk,bthv->bhkv", x["k"].double(), x["v"].double()).abs().max() > 65504
    assert_close(got, want, TOLERANCE[torch.float16])


@operators(lambda op: not (op.taylor or op.reflects or op.stateful) or op.name in ("retention", "simple_gla"))
@pytest.mark.parametrize("large", [("q", "k"), ("v", "o")], ids=["forward", "backward"])
def test_scores_beyond_float16(op, large):
    """`q . k` or `do . v` passes 65,504, although every input and result fits."""
    x = draw(op, dtype=torch.float16, state=False)
    x = {name: t * (384 if name in large else 2**-10) if name in "qkv" else t for name, t in x.items()}
    weights = {"o": draw(op, dtype=torch.float16, seed=1)["v"] * (384 if "o" in large else 2**-10)}
    got, want = got_and_wanted(op, x, weights)
    fitting = [name for name in ("o", "dq", "dk", "dv") if want[name].abs().max() < 65504]
    assert {"o", "dv"} <= set(fitting) if "q" in large else {"dq", "dk"} <= set(fitting)
    assert_close(*({name: y[name] for name in fitting} for y in (got, want)), TOLERANCE[torch.float16])


def can_overshadow(op):
    return has_own_kernels(op) and not (op.decodes or op.raw or op.reflects or op.bare)


@operators(lambda op: can_overshadow(op) or op.name == "path")
@pytest.mark.parametrize("large", LARGE)
def test_a_huge_token_costs_the_others_no_digits(op, large):
    check_beside_a_huge_token(op, large)


@operators(lambda op: can_overshadow(op) and not any("l2norm" in name for name in op.fixed))
@pytest.mark.parametrize("pair", PAIRS)
def test_channels_of_very_different_sizes(op, pair, short_segments):
    """Under an L2 norm the products would not be the usual ones, but too small for a float16 result."""
    check_with_uneven_channels(op, pair)


@operators(lambda op: op.reflects and not op.decodes)
def test_value_channels_of_very_different_sizes_in_path(op):
    """Its factors mix the channels of `q` and `k`, so only `v` and `do` can have opposite sizes."""
    check_with_uneven_channels(op, "vo")


@operators(lambda op: op.extras and not op.decodes and op.stateful and op.variant.transition in ("scalar", "diagonal"))
def test_the_gates_gradient_does_not_drift(op):
    """Unsplit, so the running sum is long. With plain 16-bit roundings it would be far outside this bound."""
    with segments_of(10**9):
        errors = compare.errors(op, draw(op, fit(op, SMALL._replace(T=1024))), "triton")
    assert max(errors[f"d{name}"] for name in op.extras) < 3e-3
