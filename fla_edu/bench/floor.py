"""The roofline: the least that any kernel must move and compute."""

import itertools

from fla_edu.bench.cases import shape_of
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.contract.inputs import Shape
from fla_edu.ops.based.naive import feature_count


def state_entries(variant: str, shape: Shape) -> int:
    """For one head."""
    return feature_count(shape.K) * (shape.V + 1) if OPERATORS[variant].taylor else shape.K * shape.V


def least_bytes(variant: str, shape: Shape, backward: bool) -> int:
    """Each of `q`, `k`, `v` and `o` is read or written once per pass. A single token also moves the state."""
    B, T, H, K, V = shape[:5]
    V *= shape.group
    forward = 2 * B * T * H * (2 * K + 2 * V)  # q, k, v in; o out
    if T == 1:
        forward += 2 * 4 * B * H * state_entries(variant, shape)
    return forward + (2 * B * T * H * (4 * K + 3 * V) if backward else 0)  # q, k, v, do in; dq, dk, dv out


def least_flops(variant: str, shape: Shape, backward: bool) -> int:
    """The recurrence writes and reads its state once per token. A delta rule reads it twice; DPLR also writes
    it twice.

    PaTH has two products for each pair of tokens, as any softmax has. The backward is twice that again.
    """
    if OPERATORS[variant].reflects:
        lengths = [end - start for start, end in itertools.pairwise(shape.offsets or (0, shape.T))]
        return shape.B * shape.H * sum(T * (T + 1) for T in lengths) * (shape.K + shape.V) * (3 if backward else 1)
    passes = 4 if variant == "dplr" else 3 if OPERATORS[variant].variant.transition in ("dense", "mirrored") else 2
    heads = shape.H * shape.group
    return 2 * passes * shape.B * shape.T * heads * state_entries(variant, shape) * (3 if backward else 1)


def milliseconds(variant: str, name: str, backward: bool, ceilings: dict[str, float]) -> float:
    shape = shape_of(variant, name)
    moving = least_bytes(variant, shape, backward) / ceilings["bytes_per_s"]
    return 1e3 * max(moving, least_flops(variant, shape, backward) / ceilings["flops_per_s"])
