import os
import sys

import pytest
import torch

from fla_edu.ops.engine.hopper import choice
from fla_edu.runtime import hardware, replay

pytest.register_assert_rewrite("support")

sys.modules["fla"] = None  # or transformers, the reference for the patch, would run fla-core's kernels

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


# These run the kernels of another row of the catalogue, with other fixed arguments or flags. Without a GPU,
# `make test` gives them the basic cases. The first get the rest in `make test-full`, and the others only on a GPU.
LATER = {"retention", "retention_parallel", "lightning_causal", "based_sums", "oja_l2_decode", "gdn2", "comba"}
ALIKE = LATER | {"linear", "lightning", "based_fused", "delta", "gated_delta_l2", "gla", "kda", "kda_l2", "oja"}
ALIKE |= {"path_ungated"} | {f"{name}_decode" for name in (*ALIKE, "gamma_gla", "linear_normalised", "dplr")}
# Raw gates change only how a kernel loads its gates. One row of each family gets the tests that bear on that.
RAW = {"gated_delta_raw", "gated_delta_raw_decode", "kda_raw", "kda_raw_decode"}
ABOUT_LOADS = {"test_any_length", "test_packed", "test_nothing_crosses_a_boundary", "test_split_sequences"}
QUICK = "test_contract_mistakes", "test_contract_transforms"  # they launch little or nothing


def is_alike(item):
    """Under other releases of Triton and PyTorch, one dtype will do for such a row."""
    op = item.callspec.params.get("op") if hasattr(item, "callspec") else None
    return getattr(op, "name", None) in ALIKE or (getattr(op, "raw", False) and op.name not in RAW)


def interprets_again(item):
    """Whether a test only puts such a row through the interpreter once more."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    name, on_kernels = getattr(given.get("op"), "name", None), given.get("backend", "triton") == "triton"
    if getattr(given.get("op"), "raw", False) and item.path.stem.startswith("test_contract"):
        alike = name not in RAW or not (item.originalname in ABOUT_LOADS or given.get("layout") == "fused")
    else:
        alike = name in ALIKE and on_kernels
    return alike and item.originalname != "test_outputs_and_gradients" and item.path.stem not in QUICK


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if torch.cuda.is_available():
        return
    for item in items:
        if is_alike(item) and item.callspec.params.get("dtype", torch.bfloat16) != torch.bfloat16:
            item.own_markers[:] = [mark for mark in item.own_markers if mark.name != "oldest"]
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif interprets_again(item):
            later = item.callspec.params["op"].name in LATER
            item.add_marker(pytest.mark.full if later else pytest.mark.skip(reason="its kernels are tested elsewhere"))


@pytest.fixture(autouse=True)
def the_rows_own_kernels(request):
    """A plain row is about the portable kernels at any size, and a row for Hopper about the dtypes that it takes."""
    given = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    kernel = getattr(given.get("op"), "kernel", None)
    for_hopper = kernel in ("hopper_forward_kernel", "channel_forward_kernel", "path_hopper_leaves_kernel")
    if kernel in ("scan_kernel", "channel_prepare_kernel", "path_attention_kernel") or "card" in given:
        request.getfixturevalue("monkeypatch").setattr(choice, "PASSED", frozenset())
    elif for_hopper and (given.get("dtype") == torch.float32 or given.get("backend") == "torch"):
        pytest.skip("the plain row has this case")


@pytest.fixture
def unreplayed(monkeypatch):
    """For a test that watches launches, or changes a setting.

    A replay leaves out the launches that only compile, and on a GPU has addresses for arguments.
    """
    monkeypatch.setattr(replay, "MOST", 0)
    monkeypatch.setattr(replay.Recordings, "get", lambda *_: None)  # an earlier test may have left one


@pytest.fixture(params=["portable", "hopper"])
def portable_or_hopper(request, monkeypatch, unreplayed):
    """Runs a test on each kind of PaTH's kernels."""
    from support import DEVICE, in_teams  # after its assertions are registered for rewriting

    if request.param == "portable":
        monkeypatch.setattr(choice, "untested", lambda device: "not wanted here")
        yield
    elif request.node.callspec.params.get("dtype") == torch.float32:
        pytest.skip("float32 has only the portable kernels")
    elif hardware.describe(torch.device(DEVICE)).is_hopper:
        with in_teams({"path_hopper_leaves_kernel"}):
            yield
    else:
        pytest.skip("needs Hopper, or no GPU")


@pytest.fixture
def short_segments():
    """Split sequences every 64 tokens, so that tiny inputs take the long-sequence path."""
    card = hardware.describe(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    with hardware.posing_as(card._replace(shortest_segment=64)):
        yield
