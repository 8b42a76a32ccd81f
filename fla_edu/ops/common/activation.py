"""`activation_naive.py` in Triton: a gate or a step size as the caller gave it, how to load it, and its backward.

A raw one is activated in registers, by each kernel that needs it. For one that is not raw, all of this compiles to the
plain load.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fla_edu.ops.common.activation_naive import Activation, ParameterGradients, added_up
from fla_edu.ops.common.gates import FLOOR, LOG2_E, in_base_two
from fla_edu.ops.common.tiles import Buffer, Constant, Rows, fetch_tokens, optional_view
from fla_edu.runtime.launch import constant
from fla_edu.runtime.replay import contiguous, recorded


class Gate(NamedTuple):
    """A gate or a step size with its `Activation`, as one kernel argument."""

    given: Any  # a `View`; None if the rule has no such input, as Triton 3.6 cannot ask that of this whole record
    A_log: Buffer  # [H], or None
    dt_bias: Buffer  # [H, WIDTH], or None. `WIDTH` is 1 unless there is a gate for each channel
    RAW: Constant
    SOFTPLUS: Constant  # or else a sigmoid
    BOUND: Constant


def gate_of(given: Tensor | None, how: Activation, heads: int) -> Gate:
    return Gate(
        given=optional_view(given, heads), A_log=contiguous(how.A_log), dt_bias=contiguous(how.dt_bias),
        RAW=constant(how.form != "given"), SOFTPLUS=constant(how.form == "softplus"), BOUND=constant(how.bound),
    )


@triton.jit
def softplus(z: tl.tensor) -> tl.tensor:
    """`max(z, 0) + log(1 + e)` for `e = exp(-|z|)`, to float32's digits for every `z`.

    Forming `1 + e` would lose those of a small `e`. So the logarithm is `2 atanh(s)` for `s = e / (2 + e)`, which is at
    most 1/3: seven terms of `s + s^3 / 3 + s^5 / 5 + ...` are enough.
    """
    e = tl.exp(-tl.abs(z))
    s = e / (2 + e)
    s2 = s * s
    series = 2 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7 + s2 * (2 / 9 + s2 * (2 / 11 + s2 * (2 / 13))))))
    return tl.maximum(z, 0.0) + s * series


@triton.jit
def sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """It and its slope. As `sigmoid (1 - sigmoid)`, the slope would lose its digits for a large `z`."""
    e = tl.exp(-tl.abs(z))
    larger = 1 / (1 + e)
    return tl.where(z < 0, e * larger, larger), e * larger * larger


@triton.jit
def quick_sigmoid(z: tl.tensor) -> tl.tensor:
    """Half the instructions of `tl.sigmoid`, whose exponential and division both take care of subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(z * -LOG2_E))
    return root * root


@triton.jit
def z_and_rate(
    gate: Gate, raw: tl.tensor, head: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`raw + dt_bias` and `exp(A_log)`, in float32. Both are fetched before anything is widened: see `fetch_row`."""
    A_log = tl.cast(0.0, tl.float32) if gate.A_log is None else tl.load(gate.A_log + head)
    if gate.dt_bias is not None:
        dt_bias = tl.load(gate.dt_bias + head * WIDTH + channels, channels < WIDTH, other=0.0)
        raw = raw.to(tl.float32) + dt_bias.to(tl.float32)
    return raw.to(tl.float32), tl.exp(A_log.to(tl.float32))


@triton.jit
def activated(
    gate: Gate, given: tl.tensor, inside: tl.tensor, head: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """What a tile of `gate.given` stands for. Its last axis has the `channels`; without any, pass 0 and a `WIDTH` of 1.

    What is not `inside` the tensor was loaded as 0, and stays 0: it neither decays nor writes.
    """
    if not gate.RAW:
        return given
    else:
        z, rate = z_and_rate(gate, given, head, channels, WIDTH)
        value = softplus(z) * -rate if gate.SOFTPLUS else sigmoid(z * rate)[0] * gate.BOUND
        return tl.where(inside, value, 0.0)


@triton.jit
def activated_backward(
    gate: Gate, raw: tl.tensor, dgate: tl.tensor, inside: tl.tensor, head: tl.tensor, channels: tl.tensor,
    WIDTH: tl.constexpr, dparameters: tl.tensor, share: tl.tensor,
) -> tl.tensor:
    """The gradient of a raw tile, whose rows are tokens. Their part of the parameters' goes to `dparameters[share]`."""
    z, rate = z_and_rate(gate, raw, head, channels, WIDTH)
    if gate.SOFTPLUS:
        value = softplus(z) * -rate
        by_z, by_A_log = sigmoid(z)[0] * -rate, value
    else:
        level, slope = sigmoid(z * rate)
        value, by_z = level * gate.BOUND, slope * (rate * gate.BOUND)
        by_A_log = tl.where(by_z == 0, 0.0, by_z * z)  # `z` may be infinite
    idle = ~inside | (value < FLOOR)  # a reset has no gradient
    dz, dA_log = dgate * tl.where(idle, 0.0, by_z), dgate * tl.where(idle, 0.0, by_A_log)
    if gate.A_log is not None:
        tl.store(dparameters + 2 * (share * WIDTH + channels), tl.sum(dA_log, 0), channels < WIDTH)
    if gate.dt_bias is not None:
        tl.store(dparameters + 2 * (share * WIDTH + channels) + 1, tl.sum(dz, 0), channels < WIDTH)
    return dz


@triton.jit
def fetch_gate(gate: Gate, batch: tl.tensor, head: tl.tensor, rows: Rows) -> tl.tensor:
    """Some rows of a `[B, T, H]` gate or step size. Unless it is raw, they have its own dtype."""
    return activated(gate, fetch_tokens(gate.given, batch, head, rows), rows.t < rows.size, head, 0, 1)


@triton.jit
def load_gate(gate: Gate, batch: tl.tensor, head: tl.tensor, rows: Rows) -> tl.tensor:
    """The same in float32."""
    return fetch_gate(gate, batch, head, rows).to(tl.float32)


@triton.jit
def running_gates(
    g: Gate, batch: tl.tensor, head: tl.tensor, rows: Rows, PRECISION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`gates.summed_gates` of a `[B, T, H]` gate, or zeros if none was given. The decays then fold away."""
    if g.given is None:
        return tl.zeros(rows.t.shape, tl.float32), tl.zeros((), tl.float32)
    else:
        gates = in_base_two(fetch_gate(g, batch, head, rows), PRECISION)
        return tl.cumsum(gates, 0), tl.sum(gates, 0)


@triton.jit
def load_gate_backward(
    gate: Gate, dgate: tl.tensor, batch: tl.tensor, head: tl.tensor, rows: Rows, dparameters: tl.tensor
) -> tl.tensor:
    """The gradient of a raw `[B, T, H]` input, from that of `load_gate`. Each program has a share of `dparameters`."""
    raw, share = fetch_tokens(gate.given, batch, head, rows), tl.program_id(0).to(tl.int64)
    return activated_backward(gate, raw, dgate, rows.t < rows.size, head, 0, 1, dparameters, share)


@recorded
def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=torch.float32)


def new_dparameters(gate: Gate, slots: int, H: int, width: int) -> Tensor | None:
    """`[slots, H, width, 2]` shares of the gradients of `A_log` and `dt_bias`. Those of an empty slot stay zeros."""
    if gate.A_log is None and gate.dt_bias is None:
        return None
    return _zeros(gate.given.data, (slots, H, width, 2))


@recorded
def _add_shares(dparameters: Tensor, which: int, parameter: Tensor) -> Tensor:
    return added_up(dparameters[..., which], parameter)


def parameter_gradients(dparameters: Tensor | None, A_log: Tensor | None, dt_bias: Tensor | None) -> ParameterGradients:
    """Add up the shares, in a fixed order: no atomics."""
    if dparameters is None:
        return ParameterGradients()
    return ParameterGradients(
        dA_log=None if A_log is None else _add_shares(dparameters, 0, A_log),
        ddt_bias=None if dt_bias is None else _add_shares(dparameters, 1, dt_bias),
    )
