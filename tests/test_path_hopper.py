"""PaTH's kernels for Hopper. Without such a GPU they are interpreted."""

import contextlib
from unittest import mock

import pytest
import torch
from support import DEVICE, SMALL, assert_within, check, draw, in_teams, packing

from fla_edu.contract import compare, inputs
from fla_edu.contract.catalogue import OPERATORS
from fla_edu.ops.path import call, settings
from fla_edu.runtime import hardware
from fla_edu.runtime.gluon import async_copy
from fla_edu.runtime.interpreter import gluon
from fla_edu.runtime.interpreter.teams import team

PATH = OPERATORS["path"]
ONE = SMALL._replace(H=1)
BACKWARD = {"path_hopper_queries_kernel", "path_hopper_keys_kernel"}

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not hardware.describe(torch.device(DEVICE)).is_hopper, reason="needs Hopper, or no GPU"
)


@pytest.fixture(autouse=True)
def groups_of_copies(monkeypatch):
    """The interpreter can only wait for all copies. These kernels wait for some, so here it counts their groups."""

    def commit():
        for tile in team.get().copies:
            tile.commits = getattr(tile, "commits", 0) + 1

    def wait(later):
        for tile in [tile for tile in team.get().copies if getattr(tile, "commits", 0) > later]:
            tile.memory.arriving[tile.cells] = False
            team.get().copies.remove(tile)

    monkeypatch.setitem(gluon.MEMBERS, (async_copy, "commit_group"), commit)
    monkeypatch.setitem(gluon.MEMBERS, (async_copy, "wait_group"), wait)


def lasting(x):
    return inputs.with_full_reflections(x) | {"g": x["g"] / 16}


@contextlib.contextmanager
def changed(**changes):
    with mock.patch.object(call, "choose", lambda *given: settings.choose(*given)._replace(**changes)):
        yield

P=settings.PathTiles
@pytest.mark.parametrize("rows,trick,depth", [(64,0,6),(128,34,2),(128,1,1),(128,2,6)])
@pytest.mark.parametrize("shape", [ONE._replace(T=64*7-5), ONE._replace(T=400, K=80,V=128,group=2, offsets=(0, 70, 70, 270, 271, 390))])
def test_tmp(rows,trick,depth,shape):
    t=P(4,3,rows,64,None,trick+12)
    with in_teams(BACKWARD), changed(hopper_attention=t._replace(stages=4),hopper_queries=t,hopper_keys=t,forward_depth=depth,backward_depth=depth):
        e=compare.errors(PATH, lasting(draw(PATH,shape)), "triton", **packing(PATH,shape))
    print({k:round(v*1e3,1) for k,v in e.items()})
    assert_within(e,1e-2)
