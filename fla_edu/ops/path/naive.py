"""PaTH in plain PyTorch: from the definition, through a key cache, to a tree of blocks and its backward.

    H_t = I - beta_t w_t w_t^T        s_ij = scale * (q_i^T H_i ... H_(j+1) k_j + g_(j+1) + ... + g_i)
    o_i = sum over j <= i of softmax(s_i)_j v_j

The method is that of Yang et al., "PaTH Attention" (2025). `definition`, `recurrent`, `chunked`, `blockwise` and
`blockwise_backward` take `[B, T, H, D]` tensors, and `[B, T, H]` for `beta` and `g`, all with the same heads. The rest
work on matrices with a row per token, `[..., T, D]`, whose `q` and `g` have been multiplied by `scale`. The kernels'
comments use the step numbers below.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, einsum
from torch.nn.functional import pad

from fla_edu.ops.delta.naive import householder_product, inverse


def above_minus_infinity(x: Tensor) -> Tensor:
    """`-inf` would make NaNs, times a `scale` of 0 or in a block that has no other score. This is as good a reset."""
    return x.clamp(min=torch.finfo(x.dtype).min)


def definition(q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float) -> Tensor:
    """Every pair of tokens, with its own product of `K x K` matrices."""
    B, T, H, _ = q.shape
    scores = q.new_full((B, H, T, T), -torch.inf)
    for i in range(T):
        for j in range(i + 1):
            between = slice(j + 1, i + 1)
            path = householder_product(w[:, between], beta[:, between])
            scores[..., i, j] = scale * (einsum("bhk,bhkl,bhl->bh", q[:, i], path, k[:, j]) + g[:, between].sum(1))
    return einsum("bhij,bjhv->bihv", scores.softmax(-1), v)


def reflect(keys: Tensor, w: Tensor, beta: Tensor) -> Tensor:
    """One token's `H`, applied to `[B, T, H, K]` keys. `w` is `[B, 1, H, K]`."""
    return keys - beta[..., None] * (keys * w).sum(-1, keepdim=True) * w


def recurrent(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """A token at a time: move every cached key and gate on by one factor, append, attend. Returns `o` and the keys."""
    keys, gates, outputs = k[:, :0], g[:, :0], [v[:, :0]]
    for t in range(q.shape[1]):
        now = slice(t, t + 1)
        keys = torch.cat([reflect(keys, w[:, now], beta[:, now]), k[:, now]], 1)
        gates = pad(gates + g[:, now], (0, 0, 0, 1))
        weights = (scale * ((q[:, now] * keys).sum(-1) + gates)).softmax(1)
        outputs.append((weights[..., None] * v[:, : t + 1]).sum(1, keepdim=True))
    return torch.cat(outputs, 1), keys


class Block(NamedTuple):
    """All that the tokens outside a block need to know of it, values aside. Any run of tokens has such a summary."""

    q: Tensor  # [..., T, K]: each query, carried back to the start
    k: Tensor  # [..., T, K]: each key, carried on to the end
    P: Tensor  # [..., K, K]: the product of all its factors, the last on the left
    from_start: Tensor  # [..., T]: the sum of the gates up to each token, its own included
    to_end: Tensor  # [..., T]: the sum of those after it
    total: Tensor  # [..., 1]


class Softmax(NamedTuple):
    """Attention over some of the keys."""

    o: Tensor  # [..., T, V]
    lse: Tensor  # [..., T, 1]: the logarithm of the sum of its exponentials


def _factors(q: Tensor, k: Tensor, w: Tensor, beta: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A chunk's factors take a multiple of each `w_t` from a vector. `U` and `Y` say how much, and `E` who notices."""
    # 1. The WY inverse, as in the delta rule.
    X = inverse(beta[..., None] * (w @ w.mT).tril(-1))
    # 2. Key j loses `U[t, j] w_t`, for t > j only. A vector x from before the chunk loses `(Y x)[t] w_t`.
    U = X @ (beta[..., None] * (w @ k.mT).tril(-1))
    Y = X @ (beta[..., None] * w)
    # 3. Query i sees what the factors up to its own have taken.
    E = (q @ w.mT).tril()
    return X, U, Y, E


def prepare(q: Tensor, k: Tensor, w: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Block]:
    """One chunk: the scores among its own tokens, and its `Block`."""
    _, U, Y, E = _factors(q, k, w, beta)
    T, K = q.shape[-2:]
    causal = torch.ones(T, T, dtype=torch.bool, device=q.device).tril()
    between = torch.where(causal.tril(-1), g[..., None], 0).cumsum(-2)  # g_(j+1) + ... + g_i, with no subtraction
    # 4. The scores inside the chunk.
    scores = torch.where(causal, q @ k.mT - E @ U + between, -torch.inf)
    # 5. Queries to its start, keys to its end, and the product of all its factors.
    P = torch.eye(K, dtype=q.dtype, device=q.device) - w.mT @ Y
    return scores, Block(
        q=q - E @ Y, k=k - U.mT @ w, P=P, from_start=g.cumsum(-1), to_end=between[..., -1, :],
        total=g.sum(-1, keepdim=True),
    )


def scores_across(left: Block, right: Block, keys: slice = slice(None)) -> Tensor:
    """6. Between neighbours, queries and keys have met in the middle: their scores are plain dot products."""
    return right.q @ left.k[..., keys, :].mT + right.from_start[..., None] + left.to_end[..., None, keys]


def join(left: Block, right: Block) -> Block:
    """7. Two neighbours as one block: the queries of the right cross the left, and the keys of the left the right."""
    return Block(
        q=torch.cat([left.q, right.q @ left.P], -2),
        k=torch.cat([left.k @ right.P.mT, right.k], -2),
        P=right.P @ left.P,
        from_start=torch.cat([left.from_start, right.from_start + left.total], -1),
        to_end=torch.cat([left.to_end + right.total, right.to_end], -1),
        total=left.total + right.total,
    )


def attend(scores: Tensor, v: Tensor) -> Softmax:
    scores = above_minus_infinity(scores)
    return Softmax(o=scores.softmax(-1) @ v, lse=scores.logsumexp(-1, keepdim=True))


def merge(a: Softmax, b: Softmax) -> Softmax:
    """8. The online softmax: two sets of keys, each weighted by its fraction of the sum."""
    o = (a.lse - b.lse).sigmoid() * a.o + (b.lse - a.lse).sigmoid() * b.o
    return Softmax(o=o, lse=torch.logaddexp(a.lse, b.lse))


def as_matrices(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float
) -> tuple[Tensor, ...]:
    """`q, k, w, beta, g` and then `v`, with the heads before the tokens, and `scale` multiplied in."""
    return tuple(x.transpose(1, 2) for x in (scale * q, k, w, beta, scale * above_minus_infinity(g), v))


def one_chunk(past: Block, v: Tensor, *chunk: Tensor) -> tuple[Tensor, Block]:
    """One chunk's output, and the block of all the tokens so far. `v` has the values of all of them."""
    scores, block = prepare(*chunk)
    return torch.cat([scores_across(past, block), scores], -1).softmax(-1) @ v, join(past, block)


def chunked(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float, chunk: int = 64,
    advance: Callable[..., tuple[Tensor, Block]] = one_chunk,
) -> tuple[Tensor, Tensor]:
    """`recurrent`, a chunk at a time. Its backward needs every version of the keys: `T / chunk` of them."""
    *inputs, v = as_matrices(q, k, v, w, beta, g, scale)
    scores, past = prepare(*(x[:, :, :chunk] for x in inputs))
    outputs = [attend(scores, v[:, :, :chunk]).o]
    for start in range(chunk, v.shape[2], chunk):
        o, past = advance(past, v[:, :, : start + chunk], *(x[:, :, start : start + chunk] for x in inputs))
        outputs.append(o)
    return torch.cat(outputs, 2).transpose(1, 2), past.k.transpose(1, 2)


def halves(tensors: tuple[Tensor, ...], chunk: int) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Split `[B, H, T, ...]` tensors after the largest power of two of chunks that leaves some tokens over."""
    middle = chunk << ((tensors[0].shape[2] - 1) // chunk).bit_length() - 1
    return tuple(x[:, :, :middle] for x in tensors), tuple(x[:, :, middle:] for x in tensors)


def block_of(inputs: tuple[Tensor, ...], chunk: int) -> Block:
    """Of any stretch of `as_matrices`."""
    q, k, w, beta, g, *_ = inputs
    if q.shape[2] <= chunk:
        return prepare(q, k, w, beta, g)[1]
    return join(*(block_of(half, chunk) for half in halves(inputs, chunk)))


def tree(inputs: tuple[Tensor, ...], chunk: int) -> tuple[Softmax, Block]:
    """Attention inside a stretch of `as_matrices`: inside each half, and then from the right half to the left."""
    q, k, w, beta, g, v = inputs
    if q.shape[2] <= chunk:
        scores, block = prepare(q, k, w, beta, g)
        return attend(scores, v), block
    (early, left), (late, right) = (tree(half, chunk) for half in halves(inputs, chunk))
    for start in range(0, left.k.shape[2], chunk):
        keys = slice(start, start + chunk)
        late = merge(late, attend(scores_across(left, right, keys), v[:, :, keys]))
    return Softmax(o=torch.cat([early.o, late.o], 2), lse=torch.cat([early.lse, late.lse], 2)), join(left, right)


def blockwise(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float, chunk: int = 64
) -> tuple[Tensor, Tensor]:
    """The form that the kernels take, for `T >= 1`. Returns the output and the key cache."""
    softmax, block = tree(as_matrices(q, k, v, w, beta, g, scale), chunk)
    return softmax.o.transpose(1, 2), block.k.transpose(1, 2)


def attend_backward(scores: Tensor, v: Tensor, do: Tensor, lse: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """9. The gradients of some scores and their values. `lse` and `mean = do . o` are those of whole rows."""
    weights = (scores - lse).exp()
    return weights * (do @ v.mT - mean), weights.mT @ do


def join_backward(left: Block, right: Block, d: Block) -> tuple[Block, Block]:
    """10. From the gradient of `join(left, right)` to those of its halves."""
    sizes = [left.q.shape[-2], right.q.shape[-2]]
    dq, dk = d.q.split(sizes, -2), d.k.split(sizes, -2)
    dfrom, dto = d.from_start.split(sizes, -1), d.to_end.split(sizes, -1)
    dP = right.P.mT @ d.P + right.q.mT @ dq[1], d.P @ left.P.mT + dk[0].mT @ left.k
    dtotal = d.total + dfrom[1].sum(-1, keepdim=True), d.total + dto[0].sum(-1, keepdim=True)
    return (
        Block(q=dq[0], k=dk[0] @ right.P, P=dP[0], from_start=dfrom[0], to_end=dto[0], total=dtotal[0]),
        Block(q=dq[1] @ left.P.mT, k=dk[1], P=dP[1], from_start=dfrom[1], to_end=dto[1], total=dtotal[1]),
    )


def prepare_backward(q: Tensor, k: Tensor, w: Tensor, beta: Tensor, ds: Tensor, d: Block) -> tuple[Tensor, ...]:
    """The gradients of `prepare`'s `q, k, w, beta, g`, from those of its scores and its block."""
    X, U, Y, E = _factors(q, k, w, beta)
    # 11. Back through steps 4 and 5.
    dE = -(ds @ U.mT + d.q @ Y.mT).tril()
    dU = -(E.mT @ ds + w @ d.k.mT)
    dY = -(E.mT @ d.q + w @ d.P)
    dq = d.q + ds @ k + dE @ w
    # 12. Back through the inverse: U and Y solve a system, so their right-hand sides' gradients solve its transpose.
    FU, FY = (X.mT @ dU).tril(-1), X.mT @ dY
    dA = -(FU @ U.mT + FY @ Y.mT).tril(-1)
    # 13. Row t of `A` and of both right-hand sides is `beta_t w_t` times something. This is that vector's gradient.
    dscaled = FU @ k + FY + dA @ w
    scaled = beta[..., None] * w
    dk = d.k + ds.mT @ q + FU.mT @ scaled
    dw = beta[..., None] * dscaled + dA.mT @ scaled + dE.mT @ q - U @ d.k - Y @ d.P.mT
    # 14. A gate is in the score of every pair that it separates.
    inside = ds.flip(-2).cumsum(-2).flip(-2).tril(-1).sum(-1)
    dg = inside + d.from_start.flip(-1).cumsum(-1).flip(-1) + pad(d.to_end.cumsum(-1), (1, -1)) + d.total
    return dq, dk, dw, (dscaled * w).sum(-1), dg


def tree_backward(tensors: tuple[Tensor, ...], d: Block, chunk: int) -> list[Tensor]:
    """The gradients of a stretch of `as_matrices`, which `do, lse, mean` follow. `d` is that of its block."""
    q, k, w, beta, g, v, do, lse, mean = tensors
    if q.shape[2] <= chunk:
        scores, _ = prepare(q, k, w, beta, g)
        ds, dv = attend_backward(scores, v, do, lse, mean)
        return [*prepare_backward(q, k, w, beta, ds, d), dv]
    early, late = halves(tensors, chunk)
    *_, do, lse, mean = late  # the rows that attend to the left half
    left, right = block_of(early, chunk), block_of(late, chunk)  # found again, not saved
    dleft, dright = (Block(*(x.clone() for x in half)) for half in join_backward(left, right, d))
    dv = torch.zeros_like(v)
    for start in range(0, left.k.shape[2], chunk):
        keys = slice(start, start + chunk)
        ds, dv[:, :, keys] = attend_backward(scores_across(left, right, keys), v[:, :, keys], do, lse, mean)
        dright.q.add_(ds @ left.k[:, :, keys])
        dright.from_start.add_(ds.sum(-1))
        dleft.k[:, :, keys] += ds.mT @ right.q
        dleft.to_end[:, :, keys] += ds.sum(-2)
    parts = zip(tree_backward(early, dleft, chunk), tree_backward(late, dright, chunk), strict=True)
    *gradients, dv_inside = (torch.cat(pair, 2) for pair in parts)
    return [*gradients, dv + dv_inside]


def blockwise_backward(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor, scale: float, do: Tensor, chunk: int = 64
) -> tuple[Tensor, ...]:
    """The gradients of `blockwise`'s `q, k, v, w, beta, g`: from the root of the tree down."""
    inputs, do = as_matrices(q, k, v, w, beta, g, scale), do.transpose(1, 2)
    (o, lse), root = tree(inputs, chunk)
    nothing = Block(*map(torch.zeros_like, root))  # no token lies outside the root
    dq, dk, dw, dbeta, dg, dv = tree_backward((*inputs, do, lse, (do * o).sum(-1, keepdim=True)), nothing, chunk)
    return tuple(x.transpose(1, 2) for x in (scale * dq, dk, dv, dw, dbeta, scale * dg))
