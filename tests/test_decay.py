"""What is particular to the decay family's operators."""

import inspect

import pytest
import torch
from support import DEVICE, SMALL, assert_within, backends, check, draw, running_on

from fla_edu import ops
from fla_edu.contract import compare
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.decay import schedules


def qkv(shape=SMALL):
    return list(draw(OPERATORS["linear_normalised"], shape, torch.float32, state=False).values())


def test_every_public_operator_is_in_the_catalogue():
    apart = {ops.path_attn_step, ops.PathCache}  # their contract is in `test_path_cache.py`
    apart |= {ops.parallel_simple_gla}  # it returns what `chunk_simple_gla` does: `test_state_options.py`
    apart |= {getattr(ops, name) for name in ops.__all__ if name.endswith(("rwkv7", "product"))}  # `test_dplr.py`
    apart |= {ops.causal_conv1d, ops.causal_conv1d_update, ops.rms_norm_gated}  # and theirs in `test_fused_*.py`
    assert {getattr(ops, name) for name in ops.__all__} == {op.function for op in OPERATORS.values()} | apart


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.startswith("chunk_")])
def test_decoding_has_the_same_signature(name):
    decode = getattr(ops, name.replace("chunk_", "fused_recurrent_"))
    got, want = (dict(inspect.signature(function).parameters) for function in (decode, getattr(ops, name)))
    if name == "chunk_gla":  # its gate has a second name, and so a default
        del got["gk"]
        got["g"] = want["g"]
    if name == "chunk_linear_attn":  # decoding does not guess whether to normalise
        assert got["normalize"].default is None
        got["normalize"] = got["normalize"].replace(default=True, annotation=bool)
    if name == "chunk_rwkv7":  # these two would be misread, as fla-core's own two forms differ
        got["scale"] = got["scale"].replace(default=1.0)
    if name == "chunk_comba":
        got = {key: x.replace(kind=want[key].kind) for key, x in got.items()}
    assert list(got.values()) == list(want.values())


@pytest.mark.parametrize("name", [name for name in ops.__all__ if name.endswith("retention")])
def test_head_first(name):
    function, x = getattr(ops, name), qkv()
    got, _ = function(*(t.transpose(1, 2) for t in x), head_first=True)
    assert torch.equal(got.transpose(1, 2), function(*x)[0])


def test_head_first_is_refused_elsewhere():
    with pytest.raises(TypeError, match="head_first"):
        ops.chunk_simple_gla(*qkv(), head_first=True)


def test_retention_with_many_heads_still_decays():
    """`1 - 2 ** (-5 - h)` rounds to 1 in float32 from head 20 on."""
    gates = schedules.gates("retention", torch.empty(1, 1, 32, 1, device=DEVICE))
    torch.testing.assert_close(gates[20:].cpu(), -(2.0 ** -torch.arange(25.0, 37)), rtol=1e-6, atol=0)


def test_no_gates_mean_no_decay():
    q, k, v = qkv()
    want, _ = ops.chunk_linear_attn(q, k, v, 1.0, normalize=False)
    assert torch.equal(ops.chunk_simple_gla(q, k, v, scale=1)[0], want)
    for ed in (None, q.new_empty(0), q.new_zeros(2), q.new_zeros(2, 1, 1)):
        got = ops.lightning_attention(*(t.transpose(1, 2) for t in (q, k, v)), True, ed)
        assert torch.equal(got.transpose(1, 2), want)


def test_non_causal_ignores_the_slopes():
    x = qkv()
    assert torch.equal(ops.lightning_attention(*x, False, torch.ones(7)), ops.lightning_attention(*x, False, None))


@pytest.mark.parametrize("function", [ops.chunk_linear_attn, ops.fused_recurrent_linear_attn])
def test_a_bare_state_is_refused_by_the_normaliser(function):
    x, S = qkv(), torch.randn(1, 2, 16, 16, device=DEVICE)
    with pytest.raises(TypeError, match=r"initial_state is a Tensor; expected the pair \(S, z\)"):
        function(*x, initial_state=S, normalize=True)
    assert function(*x, initial_state=S, normalize=False)[0].isfinite().all()


def test_decoding_linear_attention_needs_normalize_unless_the_state_is_a_pair():
    x = qkv()
    _, (S, z) = ops.chunk_linear_attn(*x, output_final_state=True)
    for state in (None, S):
        with pytest.raises(TypeError, match="needs normalize"):
            ops.fused_recurrent_linear_attn(*x, initial_state=state)
    want, _ = ops.fused_recurrent_linear_attn(*x, initial_state=(S, z), normalize=True)
    assert torch.equal(ops.fused_recurrent_linear_attn(*x, initial_state=(S, z))[0], want)


@backends
@pytest.mark.parametrize("wanted", ["q", "k", "v", "g", "S"])
def test_a_gradient_for_one_input_alone(backend, wanted):
    op = OPERATORS["simple_gla"]
    x = draw(op, dtype=torch.float32)
    got = compare.with_gradients(lambda some: op(x | some, backend=backend), {wanted: x[wanted]})
    want = compare.with_gradients(lambda x: op(x, backend="torch"), x)
    assert compare.error(got[f"d{wanted}"], want[f"d{wanted}"]) < 1e-4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.chunk_simple_gla(*x, x[0][..., 0], x[0][0, 0, :, 0]), ValueError, "both g and g_gamma"),
        (lambda x: ops.chunk_lightning_attn(*x, 5, 4), ValueError, "layer_idx is 5; expected 0 to num_layers = 4"),
        (lambda x: ops.chunk_lightning_attn(*x, 0, 0), ValueError, "num_layers is 0"),
        (lambda x: ops.chunk_lightning_attn(*x, 0.5, 4), TypeError, "layer_idx is a float"),
        (lambda x: ops.lightning_attention(*x, x[0], None), TypeError, "causal is a Tensor"),
        (lambda x: ops.lightning_attention(*x, True, [0.1]), TypeError, "ed is a list"),
        (lambda x: ops.chunk_linear_attn(*x, initial_state=(x[0],)), ValueError, "expected the pair"),
        (
            lambda x: ops.chunk_linear_attn(*x, None, (x[0], x[0]), normalize=False),
            TypeError,
            "initial_state is a tuple",
        ),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(qkv())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gamma_gla", "retention_parallel"])
def test_tf32_is_used_only_when_allowed(name, monkeypatch):
    op = OPERATORS[name]
    x = draw(op, dtype=torch.float32)
    for _ in range(3):  # far enough for a replay
        assert_within(compare.errors(op, x, "triton"), 1e-4)
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    errors = compare.errors(op, x, "triton")
    assert errors["o"] > 1e-4
    assert_within(errors, 1e-2)


@backends
@pytest.mark.parametrize("layer_idx", [0, 2])
def test_minimax_layer_of_transformers(backend, layer_idx):
    """An outside implementation, on random weights: its layer, and the same layer around `lightning_attention`."""
    minimax = pytest.importorskip("transformers.models.minimax.modeling_minimax")
    config = minimax.MiniMaxConfig(
        hidden_size=32, num_attention_heads=4, num_key_value_heads=4, head_dim=16, num_hidden_layers=4, block_size=32
    )
    torch.manual_seed(0)
    layer = minimax.MiniMaxLightningAttention(config, layer_idx).to(DEVICE)
    x = torch.randn(2, 75, 32, device=DEVICE, requires_grad=True)
    want = layer(x, None, None)[0]

    with running_on(backend):
        q, k, v = layer.act_fn(layer.qkv_proj(x)).view(2, 75, 4, 48).transpose(1, 2).split(16, -1)
        o = ops.lightning_attention(q, k, v, True, layer.slope_rate, backend=backend).transpose(1, 2).flatten(2)
        got = layer.out_proj(layer.output_gate(x).sigmoid() * layer.norm(o))
        dy = torch.randn_like(got)
        gradients = [torch.autograd.grad(y, x, dy)[0] for y in (got, want)]
    assert compare.error(got, want) < 1e-4
    assert compare.error(*gradients) < 1e-4


@pytest.mark.parametrize("change", [{"v": lambda v: v + 8}, {"k": lambda k: 1 + k / 16}], ids=["values", "keys"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize(
    "shape",
    [
        SMALL._replace(T=200),
        SMALL._replace(T=130, H=1, K=260, V=264),  # a score then has shares
        pytest.param(SMALL._replace(T=32768, K=128, V=128), marks=pytest.mark.gpu),
    ],
    ids=["small", "wide", "long"],
)
def test_the_normaliser_survives_a_mean_in_16_bits(change, dtype, shape, short_segments):
    op = OPERATORS["linear_normalised"]
    x = draw(op, shape, dtype, state=False)
    check(op, x | {name: shift(x[name]) for name, shift in change.items()}, "triton", loss_on=("o",))


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_normaliser_gives_a_first_token_no_gradient(backend, dtype):
    op, shape = OPERATORS["linear_normalised"], SMALL._replace(T=4, V=64, offsets=(0, 1, 1, 2, 3, 3))
    x = draw(op, shape, dtype, state=False)
    check(op, x | {"v": x["v"] + 2}, backend, loss_on=("o",), **shape.cu_seqlens(DEVICE))
