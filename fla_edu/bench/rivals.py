"""Other libraries' hand-scheduled kernels for Hopper, called as our operators are."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rival(NamedTuple):
    entry: str  # its function
    shapes: tuple[str, ...]  # where it is timed, of those that an operator has
    one_row: bool = False  # it takes `[tokens, heads, ...]`, and always offsets
    options: tuple[tuple[str, str], ...] = ()
    trains: bool = True


_DELTA_SHAPES = "train", "long", "heads", "slow", "qwen", "qwen_packed"
RIVALS = {  # by distribution
    "flash-qla": Rival(entry="flash_qla:chunk_gated_delta_rule", shapes=_DELTA_SHAPES),
    "flashinfer-python": Rival(
        entry="flashinfer.gdn_prefill:chunk_gated_delta_rule", shapes=_DELTA_SHAPES, one_row=True,
        options=(("gate_domain", "log"),), trains=False,
    ),
    "nvidia-cudnn-frontend": Rival(  # it needs every gate to be above -5
        entry="cudnn.linear_attention.ops:kimi_delta_attention", shapes=("train", "long", "bounded", "bounded_long"),
        one_row=True, options=(("plan_name", "kda_hopper_cuda"),),
    ),
}


def function_of(rival: Rival) -> Callable[..., Any]:
    function = functools.partial(pkgutil.resolve_name(rival.entry), **dict(rival.options))
    if not rival.one_row:
        return function

    @functools.cache
    def offsets(B: int, T: int, device: torch.device) -> Tensor:
        return T * torch.arange(B + 1, dtype=torch.int32, device=device)

    def on_a_batch(v: Tensor, cu_seqlens: Tensor | None = None, **given: Any) -> Tensor:
        rows = {name: x.flatten(0, 1) if isinstance(x, Tensor) else x for name, x in (given | {"v": v}).items()}
        result = function(**rows, cu_seqlens=offsets(*v.shape[:2], v.device) if cu_seqlens is None else cu_seqlens)
        return (result if isinstance(result, Tensor) else result[0]).view_as(v)

    return on_a_batch
