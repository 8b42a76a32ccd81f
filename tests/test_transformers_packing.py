"""In a patched model, each packed document gets what it gets alone in the unpatched one."""

import functools
import itertools

import pytest
import torch
from small_models import (
    build,
    each_alone,
    exact_convolutions,
    left_padded,
    models,
    packed,
    transformers,
    with_gradients,
)
from support import DEVICE, assert_close, running_on

import fla_edu
from fla_edu.contract import compare
from fla_edu.integrations import documents

pytestmark = pytest.mark.usefixtures(exact_convolutions.__name__)

ROWS = [[7, 1, 2, 6], [5, 11]]  # some documents are shorter than the convolution
OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
WAYS = {
    "positions": ("position_ids",), "numbers": ("seq_idx",), "offsets": ("cu_seq_lens_q",),
    "all": ("position_ids", "seq_idx", *OFFSETS),
}


@functools.cache
def reference(name):
    return each_alone(build(name), ROWS)


def check(model, name, **batch):
    assert_close(with_gradients(model, model(**batch).logits.flatten(0, 1)), reference(name), 1e-4)


@models
@pytest.mark.parametrize("way", WAYS)
def test_logits_and_gradients(name, way):
    """In one row and in two, with and without a cache. Rotary attention sees only differences of positions."""
    model, _ = build(name), reference(name)
    with fla_edu.patch_transformers():
        check(model, name, **packed(ROWS, *WAYS[way]), use_cache=False)
        check(model, name, **packed([sum(ROWS, [])], *WAYS[way]), use_cache=True)


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_on_the_kernels(name):
    model, _ = build(name), reference(name)
    with fla_edu.patch_transformers("triton"), running_on("triton") as launches:
        check(model, name, **packed(ROWS, "position_ids"))
    assert {"conv_kernel", "conv_backward_kernel"} <= {kernel for kernel, *_ in launches}


@models
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, reentrant):
    """A batch with other documents comes between the forward and its backward."""
    model, want = build(name).train(), reference(name)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fla_edu.patch_transformers():
        logits = model(**packed(ROWS, "position_ids")).logits.flatten(0, 1)
        late = model(**packed([[8, 8], [3, 13]], "position_ids")).logits
        logits.backward(compare.weights_for({"o": logits})["o"])
    assert_close({"logits": logits} | {key: p.grad for key, p in model.named_parameters()}, want, 1e-4)
    with pytest.raises(RuntimeError, match="undone before the backward"):
        late.sum().backward()


@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_rows_of_documents(side):
    model, want = build("qwen3_5", attn_implementation="eager"), reference("qwen3_5")
    batch = packed(ROWS, "position_ids")
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch = {key: torch.nn.functional.pad(x, (3, 0) if side == "left" else (0, 3)) for key, x in batch.items()}
    real = batch["attention_mask"].bool()
    batch["input_ids"][~real] = 7  # the embedding of 0 is zero, and would hide a leak
    with fla_edu.patch_transformers():
        assert_close(with_gradients(model, model(**batch).logits[real]), want, 1e-4)


def test_documents_in_a_four_dimensional_mask():
    model, batch, _ = build("qwen3_5"), packed(ROWS, "seq_idx"), reference("qwen3_5")
    numbers = batch.pop("seq_idx")
    with fla_edu.patch_transformers():
        check(model, "qwen3_5", **batch, attention_mask=(numbers[:, None, :, None] == numbers[:, None, None]).tril())


def test_an_activation_that_our_convolution_lacks():
    model = build("qwen3_5", hidden_act="gelu")
    if hasattr(model.model.layers[0].linear_attn, "causal_conv1d_fn"):
        pytest.skip("this release's layers ignore the activation")
    want = each_alone(model, ROWS)
    with fla_edu.patch_transformers():
        assert_close(with_gradients(model, model(**packed(ROWS, "position_ids")).logits.flatten(0, 1)), want, 1e-4)


def test_flash_attention_is_given_the_offsets():
    def stand_in(module, q, k, v, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **_):
        assert mask is None and cu_seq_lens_q is cu_seq_lens_k and max_length_q == max_length_k == 11
        pieces = (x.transpose(0, 1).flatten(1, 2)[None].split(cu_seq_lens_q.diff().tolist(), 2) for x in (q, k, v))
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
        o = torch.cat(list(itertools.starmap(attend, zip(*pieces, strict=True))), 2)
        return o[0].transpose(0, 1).unflatten(0, (len(q), -1)), None

    model, _ = build("qwen3_5"), reference("qwen3_5")
    for kind in "flash_stand_in", "stand_in":
        transformers.AttentionInterface.register(kind, stand_in)
    with fla_edu.patch_transformers():
        model.config._attn_implementation = "flash_stand_in"
        check(model, "qwen3_5", **packed(ROWS, "position_ids"))
        model.config._attn_implementation = "stand_in"
        with pytest.raises(ValueError, match="attn_implementation is 'stand_in'"):
            model(**packed(ROWS, "position_ids"))


@pytest.mark.parametrize("with_text", [False, True])
def test_an_images_positions_are_not_documents(with_text):
    """Two words, an image of 2 by 2, and two words."""
    axes = [[0, 1, 2, 2, 2, 2, 4, 5], [0, 1, 2, 2, 3, 3, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]]
    positions = torch.tensor([list(range(8))] * with_text + axes, device=DEVICE)[:, None]
    model, tokens = build("qwen3_5"), left_padded(16)["input_ids"][:1]
    want = torch.cat([model(half, position_ids=positions).logits for half in tokens.split(8, 1)], 1)
    with fla_edu.patch_transformers():
        for shift in 0, 1:
            assert compare.error(model(tokens[:, :8], position_ids=positions - shift).logits, want[:, :8]) < 1e-4
        assert compare.error(model(tokens, position_ids=positions.repeat(1, 1, 2)).logits, want) < 1e-4


def test_positions_that_jump_ahead_mean_what_they_mean_to_attention():
    model, tokens = build("qwen3_5"), left_padded(6)["input_ids"][:1]
    batch = {"input_ids": tokens, "position_ids": torch.tensor([[0, 1, 2, 10, 11, 12]], device=DEVICE)}
    whole, alone = model(**batch, use_cache=True).logits, model(tokens[:, 3:]).logits
    with fla_edu.patch_transformers():
        assert compare.error(model(**batch, use_cache=True).logits, whole) < 1e-4
        assert compare.error(model(**batch, use_cache=False).logits[:, 3:], alone) < 1e-4


def test_one_document_from_the_collator_keeps_its_cache():
    model, batch = build("qwen3_5"), packed([[9]], *WAYS["all"])
    want = model(batch["input_ids"]).logits
    with fla_edu.patch_transformers():
        output = model(**batch, use_cache=True)
    assert compare.error(output.logits, want) < 1e-4 and output.past_key_values.has_previous_state()


def test_packed_documents_cannot_be_continued():
    model, batch = build("qwen3_5"), packed(ROWS, "position_ids")
    with fla_edu.patch_transformers():
        for cache in model(**batch).past_key_values, model.model(**batch, return_dict=False)[1]:
            with pytest.raises(ValueError, match="cache came from packed documents"):
                model(batch["input_ids"][:, :1], past_key_values=cache)
        with pytest.raises(ValueError, match="packed documents came with a cache"):
            model(**batch, past_key_values=transformers.DynamicCache(config=model.config))


@pytest.mark.parametrize("offsets", [[0, 7, 16], [0, 7, 32], [1, 16, 32], [0, 16, 9, 32], [0, 16, 33]])
def test_offsets_that_do_not_fit(offsets):
    """On the CPU: on a GPU the assertion would end the process's use of it."""
    model, tokens = build("qwen3_5").cpu(), packed(ROWS)["input_ids"].cpu()
    with fla_edu.patch_transformers(), pytest.raises(ValueError, match="cu_seq_lens_q does not fit"):
        model(tokens, cu_seq_lens_q=torch.tensor(offsets))


def test_positions_are_read_once_and_not_while_decoding(monkeypatch):
    reads, read = [], documents._read
    monkeypatch.setattr(documents, "_read", lambda *arguments: reads.append(None) or read(*arguments))
    model = build("qwen3_5", num_hidden_layers=3, layer_types=["linear_attention"] * 2 + ["full_attention"])
    with fla_edu.patch_transformers():
        model(**left_padded(5))
        model(**packed(ROWS, *WAYS["all"]))
        assert not reads
        model.generate(**left_padded(5), max_new_tokens=3)
        assert len(reads) <= 1
        reads.clear()
        model.train().gradient_checkpointing_enable()
        model(**packed(ROWS, "position_ids")).logits.sum().backward()
        assert len(reads) == 1


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("kimi_linear", marks=pytest.mark.full)])
def test_a_compiled_model_needs_no_offsets(name, monkeypatch):
    model, _ = build(name), reference(name)
    monkeypatch.delattr(documents, "_read")
    with fla_edu.patch_transformers():
        model.compile(backend="eager")
        check(model, name, **packed(ROWS, "position_ids"), use_cache=False)


def test_a_traced_model_refuses_documents_with_a_cache(monkeypatch):
    """On the CPU, as above."""
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    tokens, positions = packed(ROWS, "position_ids").values()
    with pytest.raises(RuntimeError, match="expected use_cache=False"):
        documents.find(tokens.cpu(), {"position_ids": positions.cpu()}, caching=True, needs_lengths=False)


@pytest.mark.gpu
def test_graph_capture_reads_nothing():
    model, rows = build("qwen3_5", attn_implementation="eager", layer_types=["linear_attention"] * 2), [[16], [16]]
    for batch in packed(rows, "position_ids"), packed(ROWS, "position_ids", *OFFSETS):
        graph = torch.cuda.CUDAGraph()
        batch |= {"use_cache": False, "attention_mask": {"full_attention": None, "linear_attention": None}}
        with fla_edu.patch_transformers(), torch.no_grad():
            want = model(**batch).logits
            with torch.cuda.graph(graph):
                got = model(**batch).logits
        graph.replay()
        assert compare.error(got, want) < 1e-4
