"""What passes between `api.py`, the host code and the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

if TYPE_CHECKING:  # this file is also used without Triton
    from fla_edu.ops.common.tiles import Buffer


class Inputs(NamedTuple):
    """A call's checked tensors. The backward returns their gradients in the same record."""

    q: Tensor
    k: Tensor
    v: Tensor
    w: Tensor
    beta: Tensor
    g: Tensor | None
    cu_seqlens: Tensor | None


class Options(NamedTuple):
    scale: float
    want_cache: bool


class Saved(NamedTuple):
    """What the forward's kernels fill in for each other, and leave for the backward.

    `index` and `shared` count chunks and heads, as in `chunks.py`. Gates and `lse` are in base 2, and include `scale`.
    """

    spans: Buffer  # of the rows of `q` and `k`; see `spans.py`
    inverses: Buffer  # [shared, CHUNK, CHUNK]: X
    queries: Buffer  # [index, CHUNK, BK]: carried to the start of their chunk
    keys: Buffer  # [shared, CHUNK, BK]: carried to its end
    from_start: Buffer  # [index, CHUNK]
    to_end: Buffer  # [index, CHUNK]
    products: Buffer  # [2 * shared, BK, BK]: the `P` of each block of the tree; see `chunks.node`
    totals: Buffer  # [2 * index]: and the sum of its gates
    # [index, CHUNK, BV]: the softmax over the keys met so far. It is float32, as `do . o` must cancel against `do . v`.
    # Otherwise an attention sink, or values with a mean, would break the contract.
    o: Buffer
    lse: Buffer  # [index, CHUNK]
    lse_rest: Buffer  # [index, CHUNK], in marked heads: their `lse` is the highest score alone, and lacks this
    beyond: Buffer  # [index, CHUNK]: a row's highest score with a key of another chunk


class WholeRows(NamedTuple):
    """What a tile of `ds` needs to know of the rest of its rows, besides `lse`."""

    units: Buffer  # [N, H], from `measuring.py`. `ds`, and all `BlockSums` but `dv`, have `LOWER` times it for a unit
    means: Buffer  # [index, CHUNK]: `do . o`, in that unit
    spans: Buffer  # of the rows of `do`, and later of the gradients, for `refusing.py`


class CacheTensors(NamedTuple):
    """What a decode step changes in place. `PathCache` documents them."""

    k: Tensor
    v: Tensor
    gates: Tensor | None
    lengths: Tensor
