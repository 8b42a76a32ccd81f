"""Published rules as steps, with the kinds of their inputs and the operator that each should get."""

import functools

import torch
from support import DEVICE
from torch.nn.functional import logsigmoid, normalize

import fla_edu
from fla_edu import layers
from fla_edu.contract import own


@fla_edu.recurrence
def linear(S, q, k, v):
    S = S.write(k, v)
    return S, S.read(q)


@fla_edu.recurrence
def decaying(S, q, k, v, g):
    S = S.decay(g).write(k, v)
    return S, S.read(q)


@fla_edu.recurrence
def mamba2(S, q, k, v, dt, A_log, D):
    S = S.decay(-A_log.exp() * dt).write(k, dt * v)
    return S, S.read(q) + D * v


@fla_edu.recurrence
def rwkv6(S, q, k, v, g, bonus):
    o = S.read(q) + (q * bonus * k).sum(-1, keepdim=True) * v
    return S.decay(g).write(k, v), o


@fla_edu.recurrence
def delta(S, q, k, v, beta):
    S = S.write(k, beta * (v - S.read(k)))
    return S, S.read(q)


@fla_edu.recurrence
def gated_delta(S, q, k, v, g, beta):
    S = S.decay(g)
    S = S.write(k, beta * (v - S.read(k)))
    return S, S.read(q) * 0.25


@fla_edu.recurrence
def decay_last(S, q, k, v, g, beta):
    S = S.write(k, (S.read(k) - v) * -beta / 2).decay(g)
    return S, S.read(q)


@fla_edu.recurrence
def delta_product(S, q, k, v, k2, v2, g, beta, beta2):
    S = S.decay(g)
    for key, value, size in (k, v, beta), (normalize(k2, dim=-1), v2, beta2):
        S = S.write(key, 2 * size * (value - S.read(key)))
    return S, S.read(q)


@fla_edu.recurrence
def rwkv7(S, q, k, v, g, kk, rate):
    kk = normalize(kk, dim=-1)
    u = S.read(-kk)
    S = S.decay(g).write(k, v).write(kk * rate.sigmoid(), u)
    return S, S.read(q)


@fla_edu.recurrence
def gdn2(S, q, k, v, g, b, w):
    S = S.decay(g)
    S = S.write(k, w.sigmoid() * v - S.read(b.sigmoid() * k))
    return S, S.read(q)


@fla_edu.recurrence
def comba(S, q, k, v, g, beta, feedback):
    """The guess is read before the decay."""
    S = S.decay(g).write(k, beta * (v - S.read(feedback * k)))
    return S, S.read(q)


GATED = {"g": "gate", "beta": "step_size"}
TWICE = GATED | {"k2": "key", "v2": "value", "beta2": "step_size"}
RULES = {  # the step, its other inputs, the operator, and the kernel's tokens for each of the caller's
    "linear": (linear, {}, "chunk_simple_gla", 1),
    "simple_gla": (decaying, {"g": "gate"}, "chunk_simple_gla", 1),
    "retention": (decaying, {"g": "head_gate"}, "chunk_simple_gla", 1),
    "gla": (decaying, {"g": "key_gate"}, "chunk_gla", 1),
    "mamba2": (mamba2, {"dt": "step_size", "A_log": "head", "D": "head"}, "chunk_simple_gla", 1),
    "rwkv6": (rwkv6, {"g": "key_gate", "bonus": "head_key"}, "chunk_gla", 2),
    "delta": (delta, {"beta": "step_size"}, "chunk_delta_rule", 1),
    "gated_delta": (gated_delta, GATED, "chunk_gated_delta_rule", 1),
    "decay_last": (decay_last, GATED, "chunk_gated_delta_rule", 1),
    "kda": (gated_delta, GATED | {"g": "key_gate"}, "chunk_kda", 1),
    "delta_product": (delta_product, TWICE, "chunk_gated_delta_rule", 2),
    "rwkv7": (rwkv7, {"g": "key_gate", "kk": "key", "rate": "key"}, "chunk_dplr_delta_rule", 1),
    "gdn2": (gdn2, {"g": "key_gate", "b": "key", "w": "value"}, "chunk_dplr_delta_rule", 1),
    "comba": (comba, GATED | {"feedback": "step_size"}, "chunk_dplr_delta_rule", 1),
}
Comba = functools.partial(layers.Recurrent, rule=comba, inputs=RULES["comba"][1])  # for a sweep to import


def draw(kinds, B, T, H, K, V, dtype=torch.float32, device="cpu", N=None):
    generator = torch.Generator().manual_seed(0)

    def normal(*size):
        return torch.randn(size, generator=generator, dtype=torch.float64, device="cpu")

    sizes = {"key": (B, T, H, K), "value": (B, T, H, V), "head": (H,), "head_key": (H, K), "step_size": (B, T, H)}
    sizes |= {"gate": (B, T, H), "key_gate": (B, T, H, K), "head_gate": (H,)}
    x = {"q": normal(B, T, H, K), "k": normalize(normal(B, T, H, K), dim=-1), "v": normal(B, T, H, V)}
    for name, kind in kinds.items():
        t = normal(*sizes[kind])
        x[name] = logsigmoid(t) / 8 if kind.endswith("gate") else t.sigmoid() if kind == "step_size" else t
    x["initial_state"], wide = normal(N or B, H, K, V), torch.promote_types(dtype, torch.float32)
    narrow = {*"qkv", *(name for name, kind in kinds.items() if kind in ("key", "value"))}
    return {name: t.to(device, dtype if name in narrow else wide) for name, t in x.items()}


def drawn(name, T=7, dtype=torch.float64, B=2, H=2, K=5, V=3, **more):
    return RULES[name][0], draw(RULES[name][1], B, T, H, K, V, dtype, DEVICE, **more)


def errors(rule, x, backend="torch", **options):
    run = functools.partial(rule, output_final_state=True, backend=backend, **options)
    return own.errors(run, functools.partial(rule.naive, **options), x)
