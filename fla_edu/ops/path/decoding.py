"""Decode steps on a cache's tensors: the checks of its lengths, the choice of back end, and the PyTorch one."""

from typing import Any

import torch
from torch import Tensor

from fla_edu.ops.common import checks
from fla_edu.ops.path import ends
from fla_edu.ops.path.naive import above_minus_infinity
from fla_edu.ops.path.records import CacheTensors, Inputs
from fla_edu.runtime.backend import no_autocast, uses_kernels
from fla_edu.runtime.operator import opaque


def _capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def reserve(tokens: int, lengths: Tensor, longest: Tensor, capacity: int) -> None:
    """`longest` counts tokens on the host. The lengths themselves are read, which waits, only if it reaches the end."""
    if int(longest) + tokens > capacity and not _capturing(lengths):
        longest.fill_(max(lengths.tolist(), default=0))
        if int(longest) + tokens > capacity:
            raise ValueError(
                f"cache holds a sequence of {int(longest)} tokens, and its capacity is {capacity}; "
                f"expected room for {tokens} more"
            )
    longest += tokens


def check_ends(keys: Tensor, values: Tensor, lengths: Tensor) -> None:
    """This waits for the GPU, and so does nothing while a CUDA graph is captured."""
    if not _capturing(lengths):
        ends.refuse(lengths, ends.wrong(keys, values, lengths))


def _keep_ends(cache: CacheTensors) -> None:
    """Clear the rows of new sequences. One with a wrong length gives NaN, and counts as full."""
    capacity, wrong, new = cache.k.shape[2], ends.wrong(cache.k, cache.v, cache.lengths), cache.lengths == 0
    if not new.is_cpu or new.any():
        ends.clear(cache.k, cache.v, new[:, None])
    cache.v[:, :, 0].masked_fill_(wrong[:, None, None], torch.nan)
    cache.lengths.masked_fill_(wrong, capacity)


def torch_step(x: Inputs, cache: CacheTensors, scale: float, keeps_ends: bool) -> Tensor:
    """One turn of `naive.recurrent`, for sequences of different lengths."""
    (N, H, capacity, K), wide, lengths = cache.k.shape, cache.k.dtype, cache.lengths
    if keeps_ends:
        _keep_ends(cache)
        x = x._replace(v=ends.marked(x.v))
    used = min(int(lengths.max()) + 1, capacity) if lengths.is_cpu else capacity
    keys, values = cache.k[:, :, :used], cache.v[:, :, :used]
    position = torch.where(lengths < capacity, lengths, -1).view(N, 1, 1)  # a full sequence has none, and gives NaN
    t = torch.arange(used, device=x.q.device)
    old, new = t < position, t == position  # [N, 1, used]

    # 7. The old keys cross the new token, and then the new token is appended.
    w = x.w.to(wide).transpose(1, 2)  # [N, H, 1, K]
    moved = keys - x.beta.to(wide).mT[..., None] * (keys * w).sum(-1, keepdim=True) * w
    keys.copy_(torch.where(old[..., None], moved, torch.where(new[..., None], x.k.transpose(1, 2), keys)))
    values.copy_(torch.where(new[..., None], x.v.transpose(1, 2), values))
    lengths += lengths < capacity

    # 6. The scores, and their softmax.
    scores = (x.q.to(wide).reshape(N, H, -1, K) @ keys.mT).flatten(1, 2)
    if cache.gates is not None and x.g is not None:
        gates = cache.gates[:, :, :used]
        gates.copy_(torch.where(old, above_minus_infinity(gates + x.g.to(wide).mT), torch.where(new, 0, gates)))
        scores += gates
    weights = torch.where(old | new, scale * scores, -torch.inf).softmax(-1).unflatten(1, (H, -1))
    o = weights @ torch.where((old | new)[..., None], values, 0).to(wide)
    return o.flatten(1, 2)[:, None].to(x.v.dtype)


def _one_token(x: Inputs, cache: CacheTensors, scale: float, kernels: bool, keeps_ends: bool) -> Tensor:
    if not kernels:
        with no_autocast(x.q):
            return torch_step(x, cache, scale, keeps_ends)
    from fla_edu.ops.path.decode import decode

    return decode(x, cache, scale, keeps_ends)


def _shape(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Tensor:
    return v.new_empty((*q.shape[:3], v.shape[3]))


@opaque("path_steps", _shape, mutates=("keys", "values", "gates", "lengths", "longest"))
def steps(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, keys: Tensor, values: Tensor,
    gates: Tensor | None, lengths: Tensor, longest: Tensor, scale: float, backend: str, keeps_ends: bool,
) -> Tensor:
    """The outputs of the new tokens. `keeps_ends` applies `ends.py`; a caller with its own check goes without."""
    kernels, T = uses_kernels(backend, q.device, q.dtype), q.shape[1]
    if not q.numel():
        return _shape(q, k, v)
    checks.gates("g", g, None)
    reserve(T, lengths, longest, keys.shape[2])
    x = Inputs(q=q, k=k, v=v, w=w, beta=beta, g=g, cu_seqlens=None)
    cache = CacheTensors(k=keys, v=values, gates=gates, lengths=lengths)
    if T == 1:
        return _one_token(x, cache, scale, kernels, keeps_ends)
    tokens = (Inputs._make(tensor if tensor is None else tensor[:, t : t + 1] for tensor in x) for t in range(T))
    return torch.cat([_one_token(token, cache, scale, kernels, keeps_ends) for token in tokens], 1)
