"""Hopper's kernels for GLA, KDA and Oja's rule. They run compiled on such a GPU, and interpreted anywhere else."""

import functools
import math
from unittest import mock

import pytest
import torch
from descriptors import disassemble, suspects
from lifetimes import given_away_too_soon
from offline import compiling, names_binaries, needed
from support import (
    BY_CHANNEL,
    DEVICE,
    LARGE,
    PAIRS,
    admitted,
    assert_close,
    assert_same,
    assert_within,
    check,
    check_beside_a_huge_token,
    check_with_uneven_channels,
    draw,
    everything,
    in_teams,
    needs_hopper,
    packing,
    segments_of,
    with_stronger_gates,
)

from fla_edu import why_portable
from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.ops.channel.hopper import backward, forward, gradients, pairs, previews
from fla_edu.ops.channel.hopper.kept import KeptChunks
from fla_edu.runtime import hardware
from fla_edu.runtime.interpreter import teams

GLA, KDA, RAW = map(OPERATORS.get, ("gla", "kda", "kda_raw"))
OURS = {BY_CHANNEL, "channel_backward_kernel"}
SHORT = Shape(B=1, T=70, H=2 if DEVICE == "cuda" else 1, K=128, V=128)
MANY = SHORT._replace(H=4)  # the gradient of `A_log` is one sum for each head, and steep gates make `dbeta` one too

pytestmark = needs_hopper
on_hopper = functools.partial(in_teams, OURS)
rules = pytest.mark.parametrize("rule", ["gla", "kda", "oja"])
later = functools.partial(pytest.param, marks=pytest.mark.full)
sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, later(torch.float16)], ids=["bf16", "fp16"])


def with_gradients(op, x, **options):
    return compare.with_gradients(lambda x: op(x, backend="triton", **options), x)


def levels_taken(launches):
    """The finest of each of two chunks, in the first head."""
    kept = KeptChunks(*next(arguments[2] for name, _, arguments in launches if name == "channel_backward_kernel"))
    return kept.finest[:-2].view(2, -1)[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("kda", MANY._replace(T=330)),  # each ring is used more than once
        ("gla", SHORT._replace(B=2, T=130)),
        ("oja", SHORT._replace(T=200)),
        ("oja_l2", SHORT),
        ("kda_raw", Shape(1, 90, 2, 128, 128, group=2, offsets=(0, 1, 1, 80))),
        ("kda_bounded", MANY),
        ("oja_raw", MANY),
    ],
    ids=str,
)
@pytest.mark.parametrize("strength", [1, 60])
def test_outputs_and_gradients(name, shape, strength):
    op = OPERATORS[name]
    with on_hopper(last_first=strength > 1):
        check(op, with_stronger_gates(op, draw(op, shape), strength), "triton", **packing(op, shape))


@rules
@sixteen_bits
def test_channels_that_never_decay_beside_ones_that_are_reset(rule, dtype):
    op = OPERATORS[rule]
    x = draw(op, SHORT, dtype)
    g = x[op.gate]
    g[..., 0::4], g[..., 1::4], g[..., 2::8], g[:, 3::17, :, 3::4] = 0, -30, -math.inf, -math.inf
    with on_hopper():
        check(op, x, "triton")
        assert not with_gradients(op, x)[f"d{op.gate}"][g == -math.inf].any()


@pytest.mark.parametrize(("finest", "rule"), list(enumerate(["oja", "kda", "gla"] * 2)))
def test_a_chunk_takes_only_the_levels_that_it_needs(rule, finest, unreplayed):
    """One channel, whose factors reach 2 ** 58 on that level. The next chunk stays gentle."""
    op = OPERATORS[rule]
    x = draw(op, SHORT)
    x[op.gate][:, :64, :, 70] = -58 * math.log(2) / 2**finest
    with on_hopper() as launches:
        check(op, x, "triton")
    assert levels_taken(launches) == [finest, 5]


@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_the_factors_leave_range_for_the_inputs(factor):
    x = draw(GLA, SHORT, state=False)
    x["g"][:] = -58 * math.log(2) / 32
    with on_hopper():
        got, want = with_gradients(GLA, x | {"k": x["k"] * factor}), with_gradients(GLA, x)
    assert_close({name: y if name == "dk" else y / factor for name, y in got.items()}, want, 1e-6)


@pytest.mark.parametrize("backend", ["triton", "portable"])
@pytest.mark.parametrize("strength", [16, 400])
def test_glas_gradients_with_steep_gates(strength, backend):
    """The bounds are 1.5 times the peer's errors in the benchmark."""
    x = with_stronger_gates(GLA, draw(GLA, SHORT._replace(T=192), state=False), strength)
    with in_teams(OURS if backend == "triton" else {"channel_gradients_kernel"}):
        errors = compare.errors(GLA, x, backend, ("o",))
    assert errors["dg"] < 6.9e-4
    assert errors["dv"] < 2.49e-3 or backend == "portable"  # that one is at the bound, which 192 tokens cannot resolve


@pytest.mark.parametrize("name", ["gla", "kda", "kda_raw", "oja_l2"])
@pytest.mark.parametrize("strength", [later(1), 16, later(400)])
def test_float16_keeps_its_digits(name, strength):
    """Rounding the output to bfloat16 would alone be above this bound."""
    op = OPERATORS[name]
    x = with_stronger_gates(op, draw(op, SHORT._replace(T=100), torch.float16), strength)
    with on_hopper(last_first=strength > 1):
        errors = compare.errors(op, x, "triton")
    assert_within({name: error for name, error in errors.items() if name != "dA_log"}, 1.2e-3)


@pytest.mark.parametrize("rule", [later("gla"), "kda", later("oja")])
@pytest.mark.parametrize(
    ("factors", "gate"),
    [
        ({"q": 2**-8, "k": 2**-8, "v": 512, "beta": 65536, "S": 1e5, "o": 2**-8}, 1),
        ({"q": 2**12, "k": 2**10, "v": 2**-3, "beta": 2**-20, "S": 2**-13, "o": 2**-12}, 4),
        ({"q": 2**-10, "k": 2**-4, "v": 2**11, "o": 2**11, "beta": 2**-4}, 60),
        ({"beta": 0, "v": 0}, 1),
        ({"q": 0, "k": 0}, 400),
    ],
    ids=["states and updates", "scores", "gradients of the scores", "no writes", "no keys"],
)
def test_float16_keeps_its_range(rule, factors, gate):
    """Tiles far beyond 65,504, or far below 1, where the results that are compared fit."""
    op, other = OPERATORS[rule], {"k": "v", "v": "k"} if rule == "oja" else {}
    x = with_stronger_gates(op, draw(op, SHORT, torch.float16), gate)
    x = {name: t * factors.get(other.get(name, name), 1) for name, t in x.items()}
    weights = {"o": draw(op, SHORT, torch.float16, seed=1)["q"] * factors.get("o", 1)}
    with on_hopper():
        got = compare.with_gradients(lambda x: op(x, backend="triton"), x, weights)
    want = compare.with_gradients(lambda x: compare.expected(op, x), compare.leaves(x, torch.float64), weights)
    fits = [name for name, t in want.items() if got[name].dtype != torch.float16 or t.abs().max() < 65504]
    assert len(fits) >= 5 and not any(t.isnan().any() for t in got.values())
    assert_close(*({name: y[name] for name in fits} for y in (got, want)), 2e-3)


@pytest.mark.parametrize("rule", [later("gla"), "kda", later("oja")])
@pytest.mark.parametrize("large", LARGE)
def test_a_huge_token_costs_the_others_no_digits(rule, large):
    with on_hopper():
        check_beside_a_huge_token(OPERATORS[rule], large, SHORT)


@rules
@pytest.mark.parametrize("pair", PAIRS)
def test_channels_of_very_different_sizes(rule, pair):
    with on_hopper():
        check_with_uneven_channels(OPERATORS[rule], pair, SHORT)


@pytest.mark.parametrize("part", [(9, slice(None)), (slice(64), 9)], ids=["row", "channel"])
@pytest.mark.parametrize(("factor", "finest"), [(1, 5), (2**-5, 5), (0, 5), (2**-9, 0)])
def test_only_a_far_smaller_part_takes_every_level_in_float16(part, factor, finest, unreplayed):
    x = draw(GLA, SHORT, torch.float16)
    x["k"][:, part[0], :, part[1]] *= factor
    with on_hopper() as launches:
        check(GLA, x, "triton")
    assert levels_taken(launches) == [finest, 5]


@sixteen_bits
@pytest.mark.parametrize("rule", ["kda", "oja"])
def test_steps_from_nothing_to_a_reflection(rule, dtype):
    x = draw(OPERATORS[rule], SHORT, dtype)
    x["beta"][:, ::3], x["beta"][:, 1::9], x["beta"][:, 2::9] = 0, 1e-20, 2
    with on_hopper():
        check(OPERATORS[rule], x, "triton")


@pytest.mark.parametrize("name", ["kda_raw", "kda_bounded"])
def test_a_raw_gate_may_be_anything(name):
    """The definition gets finite numbers, or its gradients would be NaN."""
    op, x = OPERATORS[name], draw(OPERATORS[name], MANY)
    for n, value in enumerate([math.inf, -math.inf, 1e30, -1e30, 20, -20]):
        x["g"][:, n::11, :, n::7] = value
    finite = x | {"g": x["g"].clamp(-1e9, 1e9)}
    with on_hopper():
        check(op, finite, "triton")
        assert_same(with_gradients(op, x), with_gradients(op, finite))


def test_rows_of_any_length_are_normalised():
    op = OPERATORS["kda_l2"]
    x = draw(op, SHORT)
    x["q"][:, 3] *= 1e-3
    x["k"][:, 4] *= 1e4
    x["q"][:, 7] = x["k"][:, 8] = 0
    with on_hopper():
        assert "gather_kernel" not in check(op, x, "triton")


@rules
@sixteen_bits
def test_states_pass_through_whole_segments(rule, dtype):
    op = OPERATORS[rule]
    x = draw(op, SHORT._replace(T=192), dtype)
    with on_hopper(), segments_of(64):
        assert "combine_kernel" in check(op, x | {name: x[name] / 32 for name in op.extras}, "triton")


@pytest.mark.parametrize("offsets", [None, pytest.param((0, 150, 570), marks=pytest.mark.full)])
def test_a_preview_tells_a_head_that_forgets_from_one_that_does_not(offsets, monkeypatch, unreplayed):
    """In the second head one channel alone remembers."""
    monkeypatch.setattr(forward, "WORTH_A_PREVIEW", 192)
    shape = Shape(1, 576, 2, 128, 128, offsets=offsets)
    x = draw(KDA, shape)
    x["g"] *= 80
    x["g"][:, :, 1, 5], x["S"][:, 1, 5] = 0, 100
    with on_hopper() as launches, segments_of(192):
        check(KDA, x, "triton", **packing(KDA, shape))
    forgets = next(given[4] for name, _, given in launches if name == BY_CHANNEL and given[5] == previews.PREVIEW.value)
    assert forgets[-1].tolist() == [1, 0]


def test_keys_alike_lose_no_more_than_in_the_portable_kernels():
    x = inputs.with_keys_alike(draw(KDA, SHORT._replace(T=270 if DEVICE == "cpu" else 4096), state=False), 0)
    portable = compare.errors(KDA, x, "portable")
    with on_hopper():
        found = compare.errors(KDA, x, "triton")
    assert_within({name: found[name] / portable[name] for name in found}, 1.5)


@rules
@sixteen_bits
def test_a_nan_stays_in_its_document(rule, dtype):
    op, shape = OPERATORS[rule], SHORT._replace(T=30, offsets=(0, 9, 20, 28))
    x = draw(op, shape, dtype)
    spoilt = {name: t.clone() for name, t in x.items()}
    for name in x.keys() - {"S"}:
        spoilt[name][:, 9:20] = spoilt[name][:, 28:] = math.nan

    def of_the_others(x):
        found, tokens = with_gradients(op, x, **packing(op, shape)), [*range(9), *range(20, 30)]
        return {name: t[::2] if name in ("final_S", "dS") else t[:, tokens] for name, t in found.items()}

    with on_hopper():
        assert_same(of_the_others(spoilt), of_the_others(x))


def test_rows_that_start_anywhere_are_not_copied():
    x = draw(RAW, SHORT)
    odd = {name: torch.nn.functional.pad(x[name], (1, 2))[..., 1:-2] for name in "qkvg"}
    with on_hopper() as launches:
        got, want = with_gradients(RAW, x | odd), with_gradients(RAW, x)
    assert_same(got, want)
    assert launches[0][2][0].q.data.data_ptr() == odd["q"].data_ptr()


@pytest.mark.gpu
@sixteen_bits
@pytest.mark.parametrize("name", ["kda_raw", "gla", "oja"])
def test_it_is_repeatable_under_load(name, dtype):
    op, shape = OPERATORS[name], Shape(1, 16384, 16, 128, 128, offsets=(0, 77, 3000, 3001, 9000, 16384))
    x = with_stronger_gates(op, draw(op, shape, dtype), 30)
    busy, beside = torch.ones(2**26, device=DEVICE), torch.cuda.Stream()
    with on_hopper():
        first = everything(op, x, "triton", **packing(op, shape))
    with admitted():  # a record of the launches would keep all their tensors
        for _ in range(200):
            with torch.cuda.stream(beside):
                busy.mul_(1)
            assert_same(everything(op, x, "triton", **packing(op, shape)), first)


@pytest.mark.parametrize(("dtype", "K", "reason"), [(torch.float32, 128, "float32"), (torch.float16, 64, "64 and")])
def test_it_says_why_it_declines(dtype, K, reason):
    k, v = (torch.empty(1, 1, 1, width, dtype=dtype) for width in (K, 128))
    with admitted():
        assert why_portable(v.half(), v.half(), g=v) == "" and reason in why_portable(k, v, g=k)


@pytest.mark.skipif(DEVICE == "cuda", reason="it is about the interpreter")
@pytest.mark.parametrize(
    ("module", "left_out", "found"),
    [(pairs, "publish", "without a fence"), (gradients, "barrier", "still in use"), (backward, "send", "deadlock")],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_the_interpreter_finds_what_is_left_out(module, left_out, found):
    with pytest.raises(Exception, match=found) as caught, mock.patch.object(module, left_out, lambda *_: None):
        with on_hopper(last_first=True):
            with_gradients(KDA, draw(KDA, SHORT))
    assert isinstance(caught.value.__cause__, teams.Hazard)


@names_binaries
def test_new_sizes_compile_nothing(unreplayed):

    def binaries(B, T):
        with admitted(), needed(90) as names:
            everything(RAW, inputs.draw(RAW, Shape(B, T, 1, 128, 128), torch.bfloat16, "cpu"), "triton")
        return names

    known = binaries(2, 3) | binaries(3, 1024)
    assert any(BY_CHANNEL in str(name) for name in known)
    for B, T in [(1, 1), (16, 33), (3, 1500), (17, 640), (1, 4096)]:
        assert binaries(B, T) <= known, (B, T)


@pytest.mark.full
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("name", "dtype"), [("kda_raw", torch.bfloat16), ("kda", torch.float16), ("oja", torch.float16)], ids=str
)
def test_they_compile_and_their_products_overlap(name, dtype):
    op, shape = OPERATORS[name], Shape(1, 70, 2, 128, 128, offsets=(0, 1, 70))
    x = inputs.draw(op, shape, dtype, "cpu")
    with admitted(), compiling(90) as binaries:
        if op.mirrored:  # its backward is KDA's
            op(x, backend="triton", **shape.cu_seqlens("cpu"))
        else:
            with_gradients(op, x, **shape.cu_seqlens("cpu"))
    ours = [binary for binary in binaries if binary.name in OURS]
    assert len(ours) == (1 if op.mirrored else 2)
    for binary in ours:
        code = disassemble(binary)
        assert binary.metadata.shared <= hardware.H100.shared_memory
        assert 0 < 2 * code.count("WARPGROUP.DEPBAR") < code.count("HGMMA") and "LDGSTS.E.BYPASS.128" in code
        assert not suspects(code) and not given_away_too_soon(binary)
