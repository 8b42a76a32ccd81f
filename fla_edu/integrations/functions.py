"""What replaces the functions that a layer calls. Each is given the function that it replaces, as `theirs`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from fla_edu import ops
from fla_edu.integrations import choice
from fla_edu.integrations.documents import KEY, Documents
from fla_edu.ops.fused.arguments import WIDEST_WINDOW
from fla_edu.ops.fused.conv import convolve, taps
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import Backend
from fla_edu.runtime.operator import needs_gradient

Function = Callable[..., Any]


class Packed:
    """Goes through a layer as `seq_idx` and `cu_seq_lens_q`, which every release hands on, and notes who used it."""

    def __init__(self, documents: Documents) -> None:
        self.documents, self.convolved, self.scanned = documents, False, False


def _one_row(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]


def _activate(y: Tensor, activation: str | None) -> Tensor:
    from transformers.activations import ACT2FN

    return y if activation is None else ACT2FN[activation](y)


def _with_resets(g: Tensor, documents: Documents) -> Tensor:
    """A decay of 0 empties the state, whatever the number of documents."""
    starts = documents.starts.to(g.device)
    return g.masked_fill(starts[:, :, None] if g.ndim == 3 else starts[:, :, None, None], -torch.inf)


def decaying(
    operator: Function, q: Tensor, k: Tensor, v: Tensor, g: Tensor, documents: Documents | None,
    initial: Tensor | None, want_final: bool, backend: Backend,
) -> Any:
    """Simple GLA without a scale: on whole rows, or on documents, which have no states."""
    if documents is None:
        return operator(q, k, v, g, scale=1.0, initial_state=initial, output_final_state=want_final, backend=backend)
    if documents.offsets is None:
        return operator(q, k, v, _with_resets(g, documents), scale=1.0, backend=backend)
    o, _ = operator(*map(_one_row, (q, k, v, g)), scale=1.0, cu_seqlens=documents.offsets.to(q.device), backend=backend)
    return o.reshape(v.shape), None


def _scan_documents(
    ours: Function, theirs: Function, backend: Backend, inputs: list[Tensor], documents: Documents, **options: Any
) -> Tensor:
    q, k, v, g, beta = inputs
    if documents.offsets is None:
        return ours(q, k, v, _with_resets(g, documents), beta, backend=backend, **options)[0]
    row = [_one_row(x) for x in inputs]
    if documents.lengths is not None and choice.stands_aside(backend, q.device):
        # One at a time: some of transformers' choices ignore offsets, and nothing tells us which it has made.
        pieces = zip(*(x.split([n for n in documents.lengths if n], 1) for x in row), strict=True)
        o = torch.cat([theirs(*piece[:3], g=piece[3], beta=piece[4], **options)[0] for piece in pieces], 1)
    else:
        o, _ = ours(*row, cu_seqlens=documents.offsets.to(q.device), backend=backend, **options)
    return o.reshape(v.shape)


def recurrence(ours: Function, theirs: Function, backend: Backend) -> Function:
    def call(
        query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, *, initial_state: Tensor | None = None,
        output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Any = None,
        **of_the_model: Any,  # a layer passes on all that the model was called with, such as `use_cache`
    ) -> Any:
        options: dict[str, Any] = {"use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        if cu_seqlens is None:  # Qwen renames it, and Kimi does not
            cu_seqlens = of_the_model.get("cu_seq_lens_q")
        if isinstance(cu_seqlens, Packed):
            cu_seqlens.scanned = True
            inputs = [query, key, value, g, beta]
            return _scan_documents(ours, theirs, backend, inputs, cu_seqlens.documents, **options), None
        if cu_seqlens is None and of_the_model.get("seq_idx") is not None:
            raise ValueError("seq_idx came without cu_seq_lens_q; expected both, to keep packed sequences apart")
        if initial_state is not None and needs_gradient(query, key, value, g, beta, initial_state):
            initial_state = initial_state.clone()  # the cache overwrites its own before the backward reads it
        options |= {"initial_state": initial_state, "output_final_state": output_final_state}
        if cu_seqlens is None and choice.stands_aside(backend, query.device):
            return theirs(query, key, value, g=g, beta=beta, **options)
        return ours(query, key, value, g, beta, cu_seqlens=cu_seqlens, backend=backend, **options)

    return call


def _masked_taps(x: Tensor, weight: Tensor, starts: Tensor, dilation: int) -> Tensor:
    """The convolution of `[B, T, D]` without offsets: a tap counts only if it lies in the reader's document."""
    T, W, numbers = x.shape[1], weight.shape[1], starts.cumsum(1)
    y = x * weight[:, -1]
    for tap in range(1, W):
        back = tap * dilation
        same = pad(numbers, (back, 0))[:, :T] == numbers
        y = y + torch.where(same[:, :, None], pad(x, (0, 0, back, 0))[:, :T], 0) * weight[:, -1 - tap]
    return y


def _suits(backend: Backend, x: Any, weight: Any, bias: Any, activation: str | None) -> bool:
    """Whether our convolution's kernels take this. Tensor parallelism hands over weights that they cannot read."""
    plain = x is not None and weight is not None and transforms.PLAIN.issuperset(map(type, (x, weight, bias)))
    usual = plain and activation in ("silu", "swish") and weight.shape[1] <= WIDEST_WINDOW
    return usual and choice.on_our_kernels(backend, x)


def convolution(theirs: Function, backend: Backend) -> Function:
    """For `causal_conv1d_fn`, whose `x` is `[B, D, T]`."""

    def of_rows(
        x: Any = None, weight: Any = None, bias: Tensor | None = None, activation: str | None = None, *later: Any,
        dilation: int = 1, seq_idx: Any = None, **of_the_model: Any,
    ) -> Tensor | None:
        """None for a call that is left to transformers."""
        if later or dilation != 1 or seq_idx is not None or not _suits(backend, x, weight, bias, activation):
            return None
        return convolve(x.transpose(1, 2), weight, bias, None, None, backend)[0].transpose(1, 2)

    def of_documents(
        documents: Documents, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
        dilation: int = 1, **of_the_model: Any,
    ) -> Tensor:
        x = x.transpose(1, 2)
        if documents.offsets is not None and activation in ("silu", "swish") and dilation == 1:
            y, _ = convolve(_one_row(x), weight, bias, None, documents.offsets.to(x.device), backend)
        else:
            wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
            y = _masked_taps(x, wide, documents.starts.to(x.device), dilation)
            y = _activate(y if bias is None else y + bias, activation).to(x.dtype)
        return y.reshape(x.shape).transpose(1, 2)

    def call(*args: Any, **kwargs: Any) -> Tensor:
        packed = kwargs.get("seq_idx")
        if isinstance(packed, Packed):
            packed.convolved = True
            return of_documents(packed.documents, *args, **kwargs)
        if KEY not in kwargs:
            y = of_rows(*args, **kwargs)
            return theirs(*args, **kwargs) if y is None else y
        if kwargs[KEY] is None:  # outside the linear attention layers, as after Qwen4's n-grams
            return theirs(*args, **kwargs | {"seq_idx": None})
        return of_documents(kwargs[KEY], *args, **kwargs)

    return call


def convolution_step(theirs: Function, backend: Backend) -> Function:
    """For `causal_conv1d_update`, whose kernels have no backward and would drop the gradient without a word."""

    def call(
        x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
    ) -> Tensor:
        if not needs_gradient(x, state, weight, bias):
            if x.shape[2] != 1 or state.shape[1:] != weight.shape or not _suits(backend, x, weight, bias, activation):
                return theirs(x, state, weight, bias, activation)
            return ops.causal_conv1d_update(x.mT, state, None, weight, bias, activation, backend=backend)[0].mT
        extended = torch.cat([state, x], 2)
        state.copy_(extended[:, :, -state.shape[2] :])
        wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
        y = taps(extended.transpose(1, 2), wide)[:, -x.shape[2] :]
        return _activate(y if bias is None else y + bias, activation).to(x.dtype).transpose(1, 2)

    return call
