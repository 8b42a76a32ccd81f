"""Calls that between them use every entry of the families' `settings.py`, worked out from the tables themselves."""

import functools
import itertools

import torch

from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.based import settings as based
from fla_edu.ops.channel import settings as channel
from fla_edu.ops.decay import settings as decay
from fla_edu.ops.delta import settings as delta
from fla_edu.ops.dplr import settings as dplr
from fla_edu.ops.dplr.comba import settings as comba
from fla_edu.ops.path import settings as path
from fla_edu.runtime import hardware

CARDS = {"hopper": hardware.H100, "smaller": hardware.CARDS["A40"]}
DTYPES = torch.bfloat16, torch.float16, torch.float32
SIZES = 16, 32, 64, 128, 256
CPU = torch.device("cpu")


def of_scans(flows, dtype, K, V):
    """The backward exchanges K and V."""
    card = hardware.describe(CPU)
    exchanged = decay.for_scan(card, dtype, V, K, flows=flows)
    return {decay.for_scan(card, dtype, K, V), ("flows", exchanged) if flows else exchanged}


def of_quadratic(dtype, K, V):
    card = hardware.describe(CPU)
    return {decay.for_quadratic(card, dtype, K, V), decay.for_quadratic(card, dtype, V, K)}


def of_based(dtype, K, V):
    chosen = based.choose(hardware.describe(CPU), dtype, K, V)
    return {*chosen._asdict().items(), (K > 16, V > 64)}


def of_rules(choose, mirrored, dtype, K, V):
    K, V = (V, K) if mirrored else (K, V)
    chosen = choose(hardware.describe(CPU), dtype, K, V)
    kernels = "prepare", "scan", "gradients"
    return {(kernel, chosen.chunk, chosen.interval, getattr(chosen, kernel)) for kernel in kernels}


def of_path(dtype, K, V):
    chosen = path.choose(hardware.describe(CPU), dtype, path.padded(K, dtype), path.padded(V, dtype))
    return {chosen, (K > 64, V > 64)}


ENTRIES = {
    "retention": functools.partial(of_scans, False),
    "simple_gla": functools.partial(of_scans, True),
    "lightning_noncausal": functools.partial(of_scans, False),
    "linear_normalised": functools.partial(of_scans, False),
    "retention_parallel": of_quadratic,
    "based": of_based,
    "based_parallel": of_based,
    "gated_delta_l2": functools.partial(of_rules, delta.choose, False),
    "gla": functools.partial(of_rules, functools.partial(channel.choose, erases=False), False),
    "kda": functools.partial(of_rules, functools.partial(channel.choose, erases=True), False),
    "oja": functools.partial(of_rules, functools.partial(channel.choose, erases=True), True),
    "dplr": functools.partial(of_rules, dplr.choose, False),
    "comba": functools.partial(of_rules, comba.choose, False),
    "path": of_path,
}


def cover(name, dtype, seen):
    """Head sizes, each with the most entries that are not yet `seen`, and at least one pair. Ties go to the largest."""
    keys, values = ([size for size in reversed(SIZES) if size <= limit] for limit in OPERATORS[name].limits)
    entries = {sizes: ENTRIES[name](dtype, *sizes) for sizes in itertools.product(keys, values)}
    chosen = []
    while not chosen or set().union(*entries.values()) - seen:
        chosen.append(max(entries, key=lambda sizes: len(entries[sizes] - seen)))
        seen |= entries[chosen[-1]]
    return chosen


def calls():
    """As (operator's name, dtype, card's name, K, V)."""
    for name, dtype in itertools.product(ENTRIES, DTYPES):
        seen = set()
        for card in CARDS:
            with hardware.posing_as(CARDS[card]):
                sizes = cover(name, dtype, seen)
            yield from ((name, dtype, card, K, V) for K, V in sizes)


def calls_of_other_cards():
    """Those for the cards that are not Hopper, as (operator's name, dtype, K, V)."""
    for name, dtype in itertools.product(ENTRIES, DTYPES):
        with hardware.posing_as(CARDS["smaller"]):
            sizes = cover(name, dtype, set())
        yield from ((name, dtype, K, V) for K, V in sizes)
