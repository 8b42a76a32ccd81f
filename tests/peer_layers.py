"""flash-linear-attention's layers with and without the patch. `test_patch_fla.py` runs this in a process of its own.

The peer's kernels take their first settings. Without a GPU they run in Triton's interpreter, and ours are PyTorch.
"""

import contextlib
import importlib
import warnings
from unittest import mock

import pytest
import torch
from triton.runtime import Autotuner

import fla_edu
from fla_edu.bench.measure import peers_guard_lifted
from fla_edu.contract import inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.compare import error
from fla_edu.ops.common import checks
from fla_edu.runtime.interpreter import patches

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
# Between two layers, each of which rounds in several places.
TOLERANCE = {torch.bfloat16: 4e-2, torch.float16: 1e-2, torch.float32: 1e-4}
T, HEADS, SIZE = (300, 2, 64) if GPU else (66, 1, 16)  # up to 64 tokens, some layers take their decode operator
WIDTH = HEADS * SIZE
CONV = {"use_short_conv": GPU}  # it is slow to interpret, and the patch leaves it alone
SIZED = {"num_heads": HEADS, "head_dim": SIZE, "expand_v": 2, **CONV}
POSITIVE = {"num_heads": HEADS, "feature_map": "elu"}
FEATURES = {"num_heads": HEADS, "num_key_value_heads": HEADS, "feature_dim": 16}

LAYERS = {
    "gated_deltanet": ("GatedDeltaNet", SIZED | {"num_v_heads": 2 * HEADS, "allow_neg_eigval": True}),
    "kda": ("KimiDeltaAttention", SIZED),
    "kda bounded": ("KimiDeltaAttention", SIZED | {"safe_gate": True, "lower_bound": -5.0}),
    "gla": ("GatedLinearAttention", {"num_heads": HEADS, "expand_k": 1, "expand_v": 2}),
    "simple_gla": ("SimpleGatedLinearAttention", {"num_heads": HEADS, "expand_v": 2, **CONV}),
    "delta_net": ("DeltaNet", {"num_heads": HEADS, **CONV}),
    "hgrn2": ("HGRN2Attention", {"num_heads": HEADS, "expand_ratio": None}),
    "linear_attn": ("LinearAttention", POSITIVE),
    "linear_attn normalised": ("LinearAttention", POSITIVE | {"do_feature_map_norm": True}),
    "multiscale_retention": ("MultiScaleRetention", {"num_heads": HEADS}),
    "multiscale_retention parallel": ("MultiScaleRetention", {"num_heads": HEADS, "mode": "parallel"}),
    "based": ("BasedLinearAttention", FEATURES),
    "based chunk": ("BasedLinearAttention", FEATURES | {"mode": "chunk", "feature_dim": 4}),
    "rebased": ("ReBasedLinearAttention", FEATURES | {"mode": "fused_chunk", "feature_dim": 4}),
    "rodimus": ("RodimusAttention", {"expand_ratio": 16, **CONV}),
    "yoco": ("YOCOGatedRetention", {"num_heads": HEADS}),
    "mom": ("MomAttention", SIZED | {"num_memories": 2, "topk": 1, "shared_mem": True, "use_short_conv": True}),
    "gated_deltaproduct": ("GatedDeltaProduct", SIZED),
    "path_attn": ("PaTHAttention", {"num_heads": HEADS, "use_forget_gate": True}),
}
WITHOUT_A_CACHE = "based", "rebased"
WITHOUT_FLOAT32 = "delta_net", "gated_deltaproduct", "path_attn"  # the peer refuses it, or computes in 16 bits


def tensor_range(*bounds):
    """As on a GPU, where a loop's index has `.to`. The interpreter's is a Python int."""
    return (patches.private.interpreter_semantic.to_tensor(i) for i in range(*bounds))


@pytest.fixture(scope="module", autouse=True)
def interpreted():
    def with_tensor_range(fn, current=patches._current):
        copy = current(fn)
        copy.__globals__["range"] = tensor_range
        return copy

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Autotuner, "prune_configs", lambda tuner, _: tuner.configs[:1]))
        stack.enter_context(mock.patch.object(Autotuner, "_bench", return_value=[0]))
        if GPU:
            stack.enter_context(peers_guard_lifted())
        else:
            stack.enter_context(patches.interpreting())
            stack.enter_context(mock.patch.object(patches, "_current", with_tensor_range))
        yield


def build(name):
    kind, options = LAYERS[name]
    torch.manual_seed(0)
    cls = getattr(importlib.import_module(f"fla.layers.{name.split()[0]}"), kind)
    cached = {} if name.startswith(WITHOUT_A_CACHE) else {"layer_idx": 0}
    dtype = torch.bfloat16 if GPU else torch.float16 if name in WITHOUT_FLOAT32 else torch.float32
    layer, x = cls(hidden_size=WIDTH, **options, **cached), torch.randn(1, T + 2, WIDTH)
    return layer.to(DEVICE, dtype), x.to(DEVICE, dtype)


def output(layer, x, **options):
    y = layer(x, **options)
    return y[0] if isinstance(y, tuple) else y


def trained(layer, x, **options):
    leaves = {"x": x[:, :T].clone().requires_grad_(), **dict(layer.named_parameters())}
    y = output(layer, leaves["x"], **options)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    layer.zero_grad()
    y.backward(upstream)
    return {"y": y} | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


@torch.no_grad()
def generated(layer, x, contexts):
    """A prompt and two tokens, each in its own context."""
    from fla.models.utils import Cache

    cache, found = Cache(), {}
    for part, (tokens, context) in enumerate(zip(x.split([T, 1, 1], 1), contexts, strict=True)):
        with context():
            found[f"part {part}"] = output(layer.eval(), tokens, past_key_values=cache, use_cache=True)
    return found


@contextlib.contextmanager
def patched():
    """Fails unless our operators took a call, and refused none."""
    with fla_edu.patch_fla(), mock.patch.object(checks, "call", wraps=checks.call) as ours, warnings.catch_warnings():
        warnings.filterwarnings("error", "patch_fla")
        yield
    assert ours.called


def assert_agree(got, want):
    assert got.keys() == want.keys()
    tolerance = TOLERANCE[next(iter(want.values())).dtype]
    assert {name: found for name in want if not (found := error(got[name], want[name])) <= tolerance} == {}
    assert [got[name].dtype for name in want] == [x.dtype for x in want.values()]


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "gated_deltaproduct"])  # it trains on its own
def test_training(name):
    layer, x = build(name)
    want = trained(layer, x)
    with patched():
        assert_agree(trained(layer, x), want)


@pytest.mark.parametrize("name", ["gated_deltanet", "gla"])
def test_packed_training(name):
    layer, x = build(name)
    offsets = torch.tensor([0, 20, T], dtype=torch.int32, device=DEVICE)
    want = trained(layer, x, cu_seqlens=offsets)
    with patched():
        assert_agree(trained(layer, x, cu_seqlens=offsets), want)


@pytest.mark.parametrize("name", [name for name in LAYERS if not name.startswith(WITHOUT_A_CACHE)])
def test_a_cache_goes_back_and_forth(name):
    (layer, x), theirs = build(name), contextlib.nullcontext
    contexts = {"path_attn": [patched, theirs, theirs], "gated_deltaproduct": [theirs, patched, theirs]}
    want = generated(layer, x, [theirs] * 3)
    assert_agree(generated(layer, x, contexts.get(name, [patched, theirs, patched])), want)


def test_a_model_trains_and_generates_the_same():
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

    unfused = {"fuse_swiglu": False, "fuse_cross_entropy": False}
    config = GatedDeltaNetConfig(hidden_size=WIDTH, num_hidden_layers=2, vocab_size=50, **SIZED, **unfused)
    torch.manual_seed(0)
    model = GatedDeltaNetForCausalLM(config).to(DEVICE, torch.bfloat16 if GPU else torch.float32)
    tokens = torch.randint(3, 50, (1, 9), device=DEVICE)

    def run():
        result = model.train()(tokens, labels=tokens)
        (gradient,) = torch.autograd.grad(result.loss, model.model.embeddings.weight)
        found = {"logits": result.logits, "gradient": gradient}
        options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return found | {"generated": torch.stack(model.eval().generate(tokens, **options).logits)}

    want = run()
    with patched():
        assert_agree(run(), want)


def test_it_says_what_it_replaced_and_puts_it_back():
    import fla.layers.gla
    import fla.ops

    before = fla.ops.chunk_gla
    fla_edu.patch_fla()
    with fla_edu.patch_fla() as patch:  # in place of the first
        held = fla.ops.chunk_gla
        assert before is not held is fla.ops.gla.chunk_gla is fla.layers.gla.chunk_gla
    assert before is fla.ops.chunk_gla is fla.ops.gla.chunk_gla is fla.layers.gla.chunk_gla
    assert {name.split()[0] for name in LAYERS} <= set(patch.models) and "chunk_kda" in patch.operators
    assert "chunk_kda" in repr(patch)
    with mock.patch.object(checks, "call", side_effect=AssertionError("ours ran")):
        assert held(**drawn("gla"))[0].isfinite().all()


def drawn(name, **sizes):
    shape = inputs.Shape(1, 70, 1, 32, 16)._replace(**sizes)
    return inputs.draw(OPERATORS[name], shape, torch.bfloat16 if GPU else torch.float32, DEVICE, state=False)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "reason"),
    [
        ("gla", {"V": 512}, {}, "V = 512"),
        ("retention_decode", {}, {"reverse": True}, "'reverse'"),
        ("gated_delta", {}, {"lower_bound": -5.0}, "'lower_bound'"),  # the peer ignores it, and ours would not
        ("oja_decode", {}, {"use_qk_l2norm_in_kernel": False}, "'use_qk_l2norm_in_kernel'"),
    ],
)
def test_a_call_that_ours_refuses_stays_with_the_peer(name, sizes, options, reason):
    import fla.ops.gated_oja_rule

    place = fla.ops.gated_oja_rule if name.startswith("oja") else fla.ops
    x, entry = drawn(name, T=3, **sizes), OPERATORS[name].entry
    want = getattr(place, entry)(**x, **options)[0]
    with fla_edu.patch_fla(), pytest.warns(UserWarning, match=f"own {entry} .*{reason}") as caught:
        assert all(torch.equal(getattr(place, entry)(**x, **options)[0], want) for _ in range(2))
    assert sum("patch_fla" in str(warning.message) for warning in caught) == 1


def test_the_peers_positions_and_defaults_hold():
    import fla.ops

    def run():
        q, k, v, g, beta = drawn("kda", T=3).values()
        return {
            "kda": fla.ops.fused_recurrent_kda(q, k, v, g, beta, None, None, 0.5)[0],
            "delta": fla.ops.fused_recurrent_gdn(q, k, v, g[..., 0], None, None, beta, 0.5)[0],
            "linear": fla.ops.fused_recurrent_linear_attn(q, k, v)[0],
        }

    want = run()
    with patched():
        assert_agree(run(), want)


def test_a_mode_that_the_peer_has_retired_runs():
    layer, x = build("gla")
    want = trained(layer, x)
    layer.mode = "fused_chunk"
    with patched():
        assert_agree(trained(layer, x), want)


@pytest.mark.parametrize("name", ["gated_delta", "gla", "kda"])
@pytest.mark.parametrize("packed", [False, True])
@torch.inference_mode()
def test_intermediate_states_are_the_peers(name, packed):
    import fla.ops

    x, entry = drawn(name), OPERATORS[name].entry
    options = {"output_final_state": True, "return_intermediate_states": True, "state_v_first": not packed}
    options |= {"cu_seqlens": torch.tensor([0, 3, 70], device=DEVICE)} if packed else {}
    got, want = (dict(enumerate(getattr(place, entry)(**x, **options))) for place in (fla_edu.ops, fla.ops))
    assert_agree(got, want)


@pytest.mark.parametrize("name", ["dplr_decode", "gdn2_decode", "comba_decode"])
@torch.no_grad()
def test_the_rules_that_rest_on_dplr_are_the_peers(name):
    import fla.ops.gdn2

    op, x = OPERATORS[name], drawn(name, T=5)
    place = {"dplr_decode": fla.ops.generalized_delta_rule, "gdn2_decode": fla.ops.gdn2}.get(name, fla.ops)
    options = {} if name == "dplr_decode" else {"use_qk_l2norm_in_kernel": True}
    got, want = (getattr(where, op.entry)(**x, **options, output_final_state=True) for where in (fla_edu.ops, place))
    assert_agree(dict(enumerate(got)), dict(enumerate(want)))


@torch.no_grad()
def test_delta_product_and_rwkv7_are_the_peers():
    import fla.ops.gated_delta_product

    x, y = ({name: t.half() for name, t in drawn(rule, T=6).items()} for rule in ("gated_delta", "dplr"))
    x |= {"q": x["q"][:, :3], "g": x["g"][:, :3], "num_householder": 2}
    y["r"], y["w"] = y.pop("q"), y.pop("gk")
    got = {"product": fla_edu.ops.chunk_gated_delta_product(**x)[0], "rwkv7": fla_edu.ops.chunk_rwkv7(**y)[0]}
    want = {"product": fla.ops.gated_delta_product.chunk_gated_delta_product(**x)[0]}
    assert_agree(got, want | {"rwkv7": fla.ops.fused_recurrent_rwkv7(**y, scale=1.0)[0]})
