"""MiniMax's lightning attention. Its layer calls no function for the recurrence, so its whole forward is replaced."""

from typing import Any

from torch import Tensor

from fla_edu import ops
from fla_edu.integrations import choice
from fla_edu.integrations.functions import Function, Packed, decaying
from fla_edu.runtime.backend import Backend


def forward(theirs: Function, backend: Backend) -> Function:
    def call(
        layer: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor | None, cache: Any = None,
        **of_the_model: Any,
    ) -> tuple[Tensor, Tensor | None]:
        packed, documents = of_the_model.get("seq_idx"), None
        if isinstance(packed, Packed):
            packed.convolved, packed.scanned, documents = True, True, packed.documents
        elif choice.stands_aside(backend, hidden_states.device):
            return theirs(layer, hidden_states, position_embeddings, attention_mask, cache, **of_the_model)
        qkv = layer.act_fn(layer.qkv_proj(hidden_states))
        if attention_mask is not None:
            qkv = qkv * attention_mask[:, :, None].to(qkv.dtype)
        q, k, v = qkv.unflatten(2, (layer.num_attention_heads, 3, -1)).unbind(3)
        g = -layer.slope_rate.flatten().expand(q.shape[:3])
        initial = None if cache is None else cache.get_linear_cache(layer.layer_idx)
        operator = ops.chunk_simple_gla if initial is None else ops.fused_recurrent_simple_gla
        o, state = decaying(operator, q, k, v, g, documents, initial, documents is None, backend)
        state = None if state is None else state.to(v.dtype)  # as the unpatched layer needs it
        if cache is not None:
            cache.set_linear_cache(layer.layer_idx, state)
        return layer.out_proj(layer.norm(o.flatten(2)) * layer.output_gate(hidden_states).sigmoid()), state

    return call
