"""What replaces the functions of a Mamba-2 layer. Its scan is simple GLA, with `C` as `q` and `B` as `k`:

    v = dt x,    g = dt A,    y = o + D x

transformers keeps a state as `[N, H, V, K]`, the transpose of ours.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fla_edu import ops
from fla_edu.integrations import choice
from fla_edu.integrations.documents import Documents
from fla_edu.integrations.functions import Function, Packed, decaying
from fla_edu.ops.common.sizes import state_dtype
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import needs_gradient

NO_LIMIT = 0.0, math.inf


def _around(
    recur: Function, x: Tensor, dt: Tensor, A: Tensor, D: Tensor | None, dt_bias: Tensor | None, dt_softplus: bool,
    dt_limit: tuple[float, float], z: Tensor | None,
) -> tuple[Tensor, Any]:
    """The equations above. `recur` takes `v` and `g`, and gives `o` and the final states."""
    dt = dt.to(state_dtype(x)) if dt_bias is None else dt.to(state_dtype(x)) + dt_bias
    dt = (softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    y, final = recur((x * dt[..., None]).to(x.dtype), dt * A)
    if D is not None:
        y = torch.addcmul(y, x, D.reshape(x.shape[2], -1).to(x.dtype))
    return y if z is None else y * silu(z), final


def _scan(
    documents: Documents | None, backend: Backend, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
    chunk_size: int | None = None, D: Tensor | None = None, dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None, dt_softplus: bool = False, dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False, z: Tensor | None = None, **of_the_model: Any,
) -> Any:
    initial = None if initial_states is None else initial_states.mT.clone(memory_format=torch.contiguous_format)

    def recur(v: Tensor, g: Tensor) -> Any:
        return decaying(ops.chunk_simple_gla, C, B, v, g, documents, initial, return_final_states, backend)

    y, final = _around(recur, x, dt, A, D, dt_bias, dt_softplus, dt_limit, z)
    return (y, final.mT.contiguous()) if return_final_states else y


def scan(theirs: Function, backend: Backend) -> Function:
    """For `mamba2_chunk_scan`, whose `x` is `[B, T, H, V]`."""

    def call(x: Tensor, *args: Any, seq_idx: Any = None, **kwargs: Any) -> Any:
        if isinstance(seq_idx, Packed):
            seq_idx.scanned = True
            return _scan(seq_idx.documents, backend, x, *args, **kwargs)
        if seq_idx is not None or kwargs.get("cu_seqlens") is not None or choice.stands_aside(backend, x.device):
            return theirs(x, *args, seq_idx=seq_idx, **kwargs)
        return _scan(None, backend, x, *args, **kwargs)

    return call


def step(theirs: Function, backend: Backend) -> Function:
    """For `mamba2_selective_state_update`, whose own kernel has no backward and would drop the gradient without a word.

    A head's `dt`, `A` and `dt_bias` come repeated for each of its channels.
    """

    def call(
        state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None, **of_the_model: Any,
    ) -> Tensor:
        training = needs_gradient(state, x, dt, A, B, C, D, dt_bias, z)
        if not training and (transforms.intercepted((state, x, D)) or not choice.on_our_kernels(backend, x)):
            return theirs(state, x, dt, A, B, C, D, dt_bias=dt_bias, dt_softplus=dt_softplus, z=z, **of_the_model)
        recur = functools.partial(
            ops.fused_recurrent_simple_gla, C[:, None], B[:, None], scale=1.0, state_v_first=True, backend=backend,
            initial_state=state.clone() if training else state, output_final_state=True,
            inplace_final_state=not training,
        )
        dt_bias, z = None if dt_bias is None else dt_bias[:, 0], None if z is None else z[:, None]
        y, final = _around(recur, x[:, None], dt[:, None, :, 0], A[:, 0, 0], D, dt_bias, dt_softplus, NO_LIMIT, z)
        if training:
            state.copy_(final)
        return y[:, 0]

    return call


def whole_layer(theirs: Function, backend: Backend) -> Function:
    """For `mamba2_split_conv1d_scan_combined`. A layer goes on to its convolution and its scan if this gives None."""

    def call(*args: Any, **kwargs: Any) -> Tensor | None:
        if backend != "auto" or isinstance(kwargs.get("seq_idx"), Packed):
            return None
        if (y := theirs(*args, **kwargs)) is not None:
            choice.say_once("Mamba-2 layers train on their own fused kernel; backend='triton' replaces that one too")
        return y

    return call
