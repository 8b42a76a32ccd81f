"""Argument checks. Each error names the argument, what came and what was expected, before anything is launched."""

import math
import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla_edu.ops.common import fla_options, state_options
from fla_edu.ops.common.sizes import sequences, state_dtype
from fla_edu.ops.common.state_options import PLAIN, Asked
from fla_edu.ops.variants import MoreHeads, Variant
from fla_edu.runtime import transforms
from fla_edu.runtime.backend import check as check_backend
from fla_edu.runtime.operator import opaque
from fla_edu.runtime.replay import recorded

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
MIXED = {torch.float32, torch.bfloat16}, {torch.float32, torch.float16}  # in q, k and v, these are computed in float32


def flag(name: str, value: Any) -> bool:
    """Anything else has usually come in the wrong position."""
    if not isinstance(value, bool):
        came = repr(value) if value is None or isinstance(value, (int, float, str)) else f"a {type(value).__name__}"
        raise TypeError(f"{name} is {came}; expected True or False")
    return value


def floating(name: str, x: Any) -> None:
    if type(x) is not Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a tensor")
        transforms.refuse_sharded(name, x)
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {x.dtype}; expected bfloat16, float16, float32 or float64")


def tensor(name: str, x: Any, axes: str, shape: tuple[int, ...], device: torch.device, owner: str = "q") -> None:
    """`x` is a floating-point tensor of this shape, on the device of `owner`."""
    floating(name, x)
    if x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected {axes} = {list(shape)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}; expected {device}, where {owner} is")


def qkv(
    q: Tensor, k: Tensor, v: Tensor, limits: tuple[int, int], head_first: bool = False, more_heads: MoreHeads = "v"
) -> tuple[Tensor, Tensor, Tensor]:
    """Check the three main inputs. Returns them as `[B, T, H, D]` views, in autocast's dtype if it is on."""
    axes = "[B, H, T, {}]" if head_first else "[B, T, H, {}]"
    shapes = []  # each of a tensor's attributes is read once: a short call's time is all on the host
    for name, x, width, limit in (("q", q, "K", limits[0]), ("k", k, "K", limits[0]), ("v", v, "V", limits[1])):
        floating(name, x)
        shapes.append(shape := x.shape)
        if len(shape) != 4:
            raise ValueError(f"{name} has shape {list(shape)}; expected four axes, {axes.format(width)}")
        if not 1 <= shape[3] <= limit:
            raise ValueError(f"{name} has head size {width} = {shape[3]}; expected 1 to {limit}")
    (shape, k_shape, v_shape), device = shapes, q.device
    time, head = (2, 1) if head_first else (1, 2)
    H, HV = k_shape[head], v_shape[head]
    if shape[head] == 0:
        raise ValueError(f"q has shape {list(shape)}; expected {axes.format('K')} with at least one head")
    if k_shape != shape and (more_heads != "q" or H == 0 or shape[head] % H or k_shape != (*shape[:2], H, shape[3])):
        fewer = ", or that with a divisor of its heads" if more_heads == "q" else ""
        raise ValueError(f"k has shape {list(k.shape)}; expected that of q, {axes.format('K')} = {list(shape)}{fewer}")
    if v_shape[0] != shape[0] or v_shape[time] != shape[time] or HV == 0 or (HV % H if more_heads == "v" else HV != H):
        heads = f"a multiple of its {H} heads" if more_heads == "v" else f"its {H} heads"
        raise ValueError(
            f"v has shape {list(v_shape)}; expected {axes.format('V')} with k's B = {shape[0]} and "
            f"T = {shape[time]}, and {heads}"
        )
    kind, dtype = device.type, q.dtype
    if kind != "meta" and torch.is_autocast_enabled(kind) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    for name, x in (("k", k), ("v", v)):
        if x.dtype != dtype and {q.dtype, k.dtype, v.dtype} not in MIXED:
            raise TypeError(f"{name} has dtype {x.dtype}; expected {q.dtype}, that of q, or float32 beside 16 bits")
        if x.device != device:
            raise ValueError(f"{name} is on {x.device}; expected {device}, where q is")
    return (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) if head_first else (q, k, v)


def scale_of(value: Any, K: int) -> float:
    """Always a float: Triton would compile the integer 1 in as a constant, and has then miscompiled."""
    if value is None:
        return 1 / math.sqrt(K)
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"scale is a {type(value).__name__}; expected a number or None")
    return float(value)


def offset_tensor(name: str, x: Any, device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; expected an int32 or int64 tensor")
    transforms.refuse_sharded(name, x)
    if x.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {x.dtype}; expected int32 or int64")
    if x.ndim != 1 or x.shape[0] < 2:
        raise ValueError(f"{name} has shape {list(x.shape)}; expected [N + 1] for N >= 1 sequences")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}; expected {device}")


def offset_values(name: str, values: list[int], T: int) -> None:
    if values[0] != 0 or values[-1] > T or values != sorted(values):
        raise ValueError(f"{name} is {values}; expected offsets that start at 0, never fall and stay within T = {T}")


@opaque("check_offsets", lambda x, *_: x.new_empty(x.shape))
def _offset_values(x: Tensor, host: Tensor, name: str, T: int) -> Tensor:
    """Returns a copy of `x`, so that a compiled graph cannot drop the check as unused."""
    values = host.tolist()
    offset_values(name, values, T)
    if x.is_cpu and x.tolist() != values:
        raise ValueError(f"{name} is {values}; expected a copy of cu_seqlens, {x.tolist()}")
    return x.clone(memory_format=torch.contiguous_format)


def offsets(cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, q: Tensor, name: str = "q") -> Tensor | None:
    """Check a packing of `q`, and its values where they are on the host."""
    if cu_seqlens is None:
        if cu_seqlens_cpu is not None:
            raise ValueError("cu_seqlens_cpu came without cu_seqlens; expected both, or cu_seqlens alone")
        return None
    offset_tensor("cu_seqlens", cu_seqlens, q.device)
    B, T = q.shape[:2]
    if B != 1:
        raise ValueError(f"{name} has batch size {B}; expected 1 with cu_seqlens, the sequences laid end to end")
    if cu_seqlens_cpu is not None:
        offset_tensor("cu_seqlens_cpu", cu_seqlens_cpu, torch.device("cpu"))
        if cu_seqlens_cpu.shape != cu_seqlens.shape:
            raise ValueError(
                f"cu_seqlens_cpu has shape {list(cu_seqlens_cpu.shape)}; expected {list(cu_seqlens.shape)}, "
                "that of cu_seqlens"
            )
        cu_seqlens = _offset_values(cu_seqlens, cu_seqlens_cpu, "cu_seqlens_cpu", T)
    elif cu_seqlens.is_cpu:
        cu_seqlens = _offset_values(cu_seqlens, cu_seqlens, "cu_seqlens", T)
    return cu_seqlens.contiguous()


def extras_fit(extras: dict[str, Any], variant: Variant, q: Tensor, k: Tensor, v: Tensor) -> None:
    """The inputs besides `q`, `k` and `v`."""
    (B, T, H, K), (_, _, heads, V), device = k.shape, (q if variant.more_heads == "q" else v).shape, q.device
    for name, x in extras.items():
        axes, of_k = (kind := variant.inputs[name]).axes, kind.heads_of_k
        shape: tuple[int, ...] = (heads,) if axes == "[H]" else (B, T, H if of_k else heads)
        if axes in ("[B, T, H, K]", "[B, T, H, V]"):
            shape += (K if axes == "[B, T, H, K]" else V,)
        tensor(name, x, axes + " with the heads of k" if of_k else axes, shape, device)


def state(x: Any, variant: Variant, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, asked: Asked = PLAIN) -> Tensor:
    """Check an `initial_state`. Returns it as `[N, H, K, V]`; unless it is a pool, in the dtype of states."""
    N, size, axes = sequences(q, cu_seqlens), variant.state(q.shape[3], v.shape[3]), variant.state_axes
    if asked.v_first:
        size, axes = size[::-1], f"{axes} with its last two axes exchanged"
    N, what = state_options.rows_for(x, asked.slots, N)
    tensor("initial_state", x, f"{what}, {axes}", (N, v.shape[2], *size), q.device)
    if asked.slots is not None:
        state_options.separate("initial_state", x)
    elif x.dtype != state_dtype(q):
        x = x.to(state_dtype(q))
    return state_options.transposed(x) if asked.v_first else x


def shared_options(variant: Variant, function: str, shared: dict[str, Any], N: int, device: torch.device) -> Asked:
    """Check the keywords that a public function does not name itself."""
    stateful = function in (variant.chunk, variant.decode)
    ours = state_options.NAMES if stateful else ()
    fla_options.refuse(function, {name: value for name, value in shared.items() if name not in ours})
    if not stateful:
        return PLAIN
    for name in state_options.FLAGS:
        flag(name, shared.get(name, False))
    return state_options.asked(shared, N, device, decoding=function == variant.decode)


class Checked(NamedTuple):
    q: Tensor  # [B, T, H, D], all three of one dtype
    k: Tensor
    v: Tensor
    scale: float
    initial: Tensor | None
    cu_seqlens: Tensor | None
    asked: Asked
    dtype: torch.dtype  # of the output


def call(
    variant: Variant, function: str, q: Tensor, k: Tensor, v: Tensor, *, extras: dict[str, Any], flags: dict[str, Any],
    scale: Any, initial_state: Any, cu_seqlens: Tensor | None, cu_seqlens_cpu: Tensor | None, backend: str,
    shared: dict[str, Any],
) -> Checked:
    """Check all that a public function was given. `extras` has some of the variant's inputs, and `flags` the bools."""
    check_backend(backend)
    for name, value in flags.items():
        if type(value) is not bool:
            flag(name, value)
    q, k, v = qkv(q, k, v, variant.limits, flags.get("head_first", False), variant.more_heads)
    scale, cu_seqlens = scale_of(scale, q.shape[3]), offsets(cu_seqlens, cu_seqlens_cpu, q)
    if extras:
        extras_fit(extras, variant, q, k, v)
    asked, dtype = PLAIN, v.dtype
    if shared:
        asked = shared_options(variant, function, shared, sequences(q, cu_seqlens), q.device)
    if not q.dtype == k.dtype == dtype:
        q, k, v = q.float(), k.float(), v.float()
    initial = None if initial_state is None else state(initial_state, variant, q, v, cu_seqlens, asked)
    return Checked(q=q, k=k, v=v, scale=scale, initial=initial, cu_seqlens=cu_seqlens, asked=asked, dtype=dtype)


def _has_positive(g: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    positive = g.detach() > 0
    if cu_seqlens is None or g.ndim == 1:
        return positive.any()
    return (positive[0].flatten(1).any(1) & (torch.arange(g.shape[1], device=g.device) < cu_seqlens[-1])).any()


@recorded
def _gates_on_the_host(message: str, g: Tensor, cu_seqlens: Tensor | None) -> None:
    if _has_positive(g, cu_seqlens):
        raise ValueError(message)


_seen_on_a_gpu: set[tuple[Any, ...]] = set()


def gates(name: str, g: Tensor | None, cu_seqlens: Tensor | None, negated: bool = False) -> None:
    """Log decays are at most 0. This reads values, so it belongs in a family's forward, which is never traced.

    On a GPU, a pass over the gates at every call would cost time. But decays in place of their logarithms show in the
    first call, so that one is checked, for each dtype and shape of the heads.
    """
    if g is None:
        return
    kind = name, g.dtype, *tuple(g.shape)[2:]
    if (kind in _seen_on_a_gpu and not g.is_cpu) or g.is_meta:
        return
    message = f"{name} has a positive entry; expected the logarithms of decays, which are at most 0"
    message = f"{name} has a negative entry; expected slopes of at least 0" if negated else message
    if g.is_cpu:
        _gates_on_the_host(message, g, cu_seqlens)
    elif g.numel():
        transforms.assert_on_device(~_has_positive(g, cu_seqlens), message)
        _seen_on_a_gpu.add(kind)
