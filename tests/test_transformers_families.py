"""The patch's other families, each beside transformers' own PyTorch code."""

import pytest
import torch
from small_models import (
    CONFIGS,
    OTHERS,
    build,
    each_alone,
    exact_convolutions,
    left_padded,
    logits_and_gradients,
    packed,
    transformers,
    with_gradients,
)
from support import DEVICE, assert_close, running_on

import fla_edu
from fla_edu.contract import compare
from fla_edu.integrations import choice, families, norms

pytestmark = pytest.mark.usefixtures(exact_convolutions.__name__)
others = pytest.mark.parametrize("name", OTHERS)
ROWS = [[7, 1, 2, 6], [5, 11]]


def in_pieces(model, tokens):
    """A prompt, a continuation, a decode step and another continuation."""
    cache, logits, name = None, [], "cache_params" if hasattr(model, "backbone") else "past_key_values"
    for piece in tokens.split([5, 4, 1, 2], 1):
        output = model(piece, use_cache=True, **{name: cache})
        cache, logits = getattr(output, name), [*logits, output.logits]
    return torch.cat(logits, 1)


def test_every_family_has_a_small_model():
    assert {*CONFIGS, *OTHERS} == {*families.FAMILIES}
    if tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 27):
        assert [*families.modules()] == [*families.FAMILIES]


@others
def test_padded_rows_and_a_cache(name):
    model, batch = build(name), left_padded(300 if DEVICE == "cuda" and "indexed" not in str(OTHERS[name]) else 12)
    want, tokens = logits_and_gradients(model, batch), batch["input_ids"][:1, :12]
    with torch.no_grad():
        steps = in_pieces(model, tokens)
    backend = "triton" if DEVICE == "cuda" or name in ("mamba2", "minimax") else "torch"
    with fla_edu.patch_transformers(backend):
        with running_on(backend):
            assert_close(logits_and_gradients(model, batch), want, 1e-4)
        with torch.no_grad():
            assert compare.error(in_pieces(model, tokens), steps) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "olmo_hybrid", "bamba", "zamba2"])
@torch.no_grad()
def test_the_convolution_the_norm_and_the_step_are_ours_too(name):
    model, tokens = build(name), left_padded(4)["input_ids"][:1]
    output = model(tokens[:, :3], use_cache=True)
    want = torch.cat([output.logits, model(tokens[:, 3:], past_key_values=output.past_key_values).logits], 1)
    with fla_edu.patch_transformers("triton"):
        with running_on("triton") as prompt:
            output = model(tokens[:, :3], use_cache=True)
        with running_on("triton") as step:
            last = model(tokens[:, 3:], past_key_values=output.past_key_values, use_cache=True).logits
    assert compare.error(torch.cat([output.logits, last], 1), want) < 1e-4
    assert {"conv_kernel", "norm_gate_kernel"} <= {kernel for kernel, *_ in prompt}
    assert {"conv_step_kernel", "norm_gate_kernel"} < {kernel for kernel, *_ in step}


def test_a_norm_of_a_form_that_we_lack_stays():
    def theirs(norm, x, gate):
        return torch.nn.functional.rms_norm(x, [4], 1 + norm.weight, norm.variance_epsilon) * gate.sigmoid()

    norm, x = torch.nn.RMSNorm(4, device=DEVICE), torch.randn(2, 4, device=DEVICE)
    norm.variance_epsilon = 1e-6
    assert torch.equal(norms.gated(theirs, "triton")(norm, x, x), theirs(norm, x, x))


@others
def test_packed_documents(name):
    """Packed input is refused unless our recurrence ran."""
    model = build(name)
    want = each_alone(model, ROWS)
    batch = packed(ROWS, "position_ids")
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch = {key: torch.nn.functional.pad(x, (2, 1), value=7 * (key == "input_ids")) for key, x in batch.items()}
    with fla_edu.patch_transformers():
        assert_close(with_gradients(model, model(**batch).logits[:, 2:-1].flatten(0, 1)), want, 1e-4)
        model.train().gradient_checkpointing_enable()
        logits = model(**packed([sum(ROWS, [])], "cu_seq_lens_q")).logits[0]
        assert_close(with_gradients(model, logits), want, 1e-4)


@pytest.mark.parametrize("name", ["mamba2", "minimax"])
def test_backward_through_the_cache(name):
    model, tokens = build(name), left_padded(12)["input_ids"][:1]
    want = with_gradients(model, model(tokens, use_cache=False).logits)
    with fla_edu.patch_transformers():
        assert_close(with_gradients(model, in_pieces(model, tokens)), want, 1e-4)


@pytest.mark.parametrize("name", ["qwen4_moe", "bamba"])
def test_one_document_from_the_collator(name):
    model, batch = build(name), packed([[9]], "position_ids", "seq_idx", "cu_seq_lens_q")
    want = model(batch["input_ids"]).logits
    with fla_edu.patch_transformers():
        assert compare.error(model(**batch).logits, want) < 1e-4


def test_blocks_that_drop_the_documents_are_refused():
    model = build("mamba2")
    model.backbone.layers[0].register_forward_pre_hook(lambda _, args, kwargs: (args, {}), with_kwargs=True)
    with fla_edu.patch_transformers(), pytest.raises(RuntimeError, match="did not pass the packed documents on"):
        model(**packed(ROWS, "position_ids"))


def test_a_family_that_was_rebuilt_does_not_stop_the_others(monkeypatch):
    model = build("bamba")
    monkeypatch.delattr(families.modules()["bamba"], "mamba2_selective_state_update")
    monkeypatch.setattr(choice, "said", set())
    with pytest.warns(UserWarning, match="BambaModel stays as it is"), fla_edu.patch_transformers() as patch:
        assert set(patch.models) == set(families.modules()) - {"bamba"}
        with pytest.raises(RuntimeError, match="did not pass the packed documents on"):
            model(**packed(ROWS, "position_ids"))


def test_a_fused_kernel_for_mamba_stays_unless_documents_are_packed_or_a_back_end_is_named(monkeypatch):
    model, calls = build("mamba2").train(), []

    def fused(projected, *args, **kwargs):
        calls.append(None)
        return projected[:, :, :32]

    monkeypatch.setattr(families.modules()["mamba2"], "mamba2_split_conv1d_scan_combined", fused)
    monkeypatch.setattr(choice, "said", set())
    with fla_edu.patch_transformers():
        with pytest.warns(UserWarning, match="own fused kernel"):
            model(**packed(ROWS), use_cache=False)
        model(**packed(ROWS, "position_ids"), use_cache=False)
    with fla_edu.patch_transformers("torch"):
        model(**packed(ROWS), use_cache=False)
    assert len(calls) == 1
