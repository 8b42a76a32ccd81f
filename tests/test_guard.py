"""The address check of the reader's kernels: interpreted, as a probe that NumPy runs, and on a GPU."""

import contextlib
import json
import linecache
import re
import runpy
import threading

import offline
import pytest
import torch
import triton
import triton.language as tl
import ttir
from support import in_a_new_process
from triton.tools.tensor_descriptor import TensorDescriptor

from fla_edu import ops, teach
from fla_edu.classroom.editions import originals
from fla_edu.runtime import ptxas
from fla_edu.runtime.guard import StrayAccess, gpu, guarding
from fla_edu.runtime.interpreter import interpreting, watch
from fla_edu.teach import diagnosis

pytestmark = pytest.mark.oldest
ON_A_GPU = pytest.param("gpu", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("device", ["interpreted", "simulated", ON_A_GPU], indirect=True)
probed = pytest.mark.parametrize("device", ["simulated", ON_A_GPU], indirect=True)
on_a_gpu = pytest.mark.parametrize("device", [ON_A_GPU], indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Guards the test. When "simulated", probes are compiled for an H100 and run by NumPy, and kernels interpreted."""
    with contextlib.ExitStack() as stack:
        if request.param == "simulated":
            stack.enter_context(simulating(monkeypatch))
        stack.enter_context(guarding(diagnosis.stray))
        if request.param == "interpreted":
            stack.enter_context(interpreting())
        yield "cuda" if request.param == "gpu" else "cpu"


@contextlib.contextmanager
def simulating(monkeypatch):
    build, compile_probe = triton.JITFunction.run, gpu.compile_probe

    def run(kernel, *args, warmup, **kwargs):
        with offline.compiling(90) if warmup else interpreting():
            return (build if warmup else triton.JITFunction.run)(kernel, *args, warmup=warmup, **kwargs)

    def simulated(binary):
        return (compiled := compile_probe(binary)) and compiled._replace(binary=ttir.Binary(compiled.probe.ir))

    monkeypatch.setattr(triton.JITFunction, "run", run)
    monkeypatch.setattr(gpu, "compile_probe", simulated)
    monkeypatch.setattr(ptxas, "is_needed", lambda for_speed: False)  # it would ask a driver for the card
    monkeypatch.setattr(gpu, "_device", lambda: torch.device("cpu"))
    monkeypatch.setattr("fla_edu.runtime.guard._interpreted", lambda *_: contextlib.nullcontext())  # the probe alone
    yield


@pytest.fixture
def searches(monkeypatch):
    """The list that each launch of a probe is added to."""
    seen, search = [], gpu._search
    monkeypatch.setattr(gpu, "_search", lambda *args: seen.append(args[1]) or search(*args))
    return seen


@triton.jit
def put(y, at, tile):
    tl.store(y + at, tile)


@triton.jit
def touch(x, y, shift, HOW: tl.constexpr):
    at = (tl.program_id(0) * 2 + tl.program_id(1)) * 8 + tl.arange(0, 8)
    if HOW == "load":
        tl.store(y + at, tl.load(x + shift + at))
    elif HOW == "store":
        put(y, at + shift, tl.load(x + at))
    elif HOW == "add":
        tl.atomic_add(y + shift + at, tl.load(x + at))
    elif HOW == "swap":
        tl.atomic_cas(y + shift + at, tl.zeros((8,), tl.int32), tl.load(x + at))


@everywhere
@pytest.mark.parametrize(
    ("how", "verb", "name", "lines"),
    [
        ("load", "loads", "x", ["tl.load(x + shift"]),
        ("store", "stores", "y", ["put(y, at + shift", "tl.store(y + at, tile)"]),
        ("add", "updates", "y", ["tl.atomic_add"]),
        ("swap", "updates", "y", ["tl.atomic_cas"]),
    ],
)
def test_a_stray_access_raises_and_the_next_launch_works(device, how, verb, name, lines):
    x = torch.arange(32, dtype=torch.int32, device=device)
    for shift, program, entries in (8, "(1, 1, 0)", "32 to 39"), (-8, "0", "-8 to -1"):
        with pytest.raises(IndexError) as error:
            touch[(2, 2)](x, torch.zeros_like(x), shift, how)
        first, *rest = str(error.value).splitlines()
        assert first.startswith(f"program {program} of touch {verb} entries {entries} of `{name}`, which has 32.")
        assert all(part in line for part, line in zip(lines, rest, strict=True))
    touch[(2, 2)](x, y := torch.zeros_like(x), 0, how)
    assert torch.equal(y, x)  # added once


MOVING = """import triton
import triton.language as tl


@triton.jit
def moving(x):
    tl.store(x + 4, 1.0)
"""


@probed
def test_a_cached_kernel_whose_file_has_gone_still_shows_its_line(device, tmp_path, monkeypatch):
    """As after the restart of a notebook."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for path in tmp_path / "before.py", tmp_path / "after.py":
        path.write_text(MOVING)
        with guarding(diagnosis.stray), pytest.raises(IndexError, match=r"line 7: tl.store\(x \+ 4"):
            runpy.run_path(str(path))["moving"][1,](torch.zeros(4, device=device))
        path.unlink()
        linecache.clearcache()


@everywhere
def test_an_overrun_inside_one_buffer_stays(device):
    x, memory = torch.ones(32, dtype=torch.int32, device=device), torch.zeros(44, dtype=torch.int32, device=device)
    touch[(2, 2)](x, memory[4:31], 8, "store")
    assert memory[31:].sum() == 13
    with pytest.raises(StrayAccess, match="to 39 of `y`, which has 27"):
        touch[(2, 2)](x, memory[8:35], 8, "store")


@everywhere
def test_an_overrun_that_lands_in_another_argument(device):
    x, y = torch.ones(32, dtype=torch.int32, device=device), torch.zeros(32, dtype=torch.int32, device=device)
    with pytest.raises(StrayAccess, match="stores entries .* of `y`"):
        touch[(2, 2)](x, y, (x.data_ptr() - y.data_ptr()) // 4, "store")


@triton.jit(noinline=True)
def fill(y, at):
    tl.store(y + at, 1.0)


@triton.jit
def varied(pair, n, scale=2.0, ROWS: tl.constexpr = 2):
    at = tl.arange(0, ROWS)[:, None] * 4 + tl.arange(0, 4)[None, :]
    for start in range(0, n, 4 * ROWS):
        either = tl.where(at < 4, pair[0] + at, pair[1] + at)
        tl.store(pair[1] + 8 + start + at, scale * tl.load(either), start + at < n)
    fill(pair[0], n)


@everywhere
def test_tuples_defaults_loops_masks_mixed_pointers_and_calls(device):
    x, y = torch.full((12,), 3.0, device=device), torch.ones(19, device=device)
    varied[lambda given: (given["ROWS"] // 2,)]((x, y, None), n=11)
    assert y[8:].tolist() == [6] * 4 + [2] * 4 + [6] * 3 and x[11] == 1
    with pytest.raises(StrayAccess, match="to 19 of `pair`, which has 19"):
        varied[(1,)]((torch.ones(13, device=device), y, None), n=12)
    with pytest.raises(StrayAccess, match=r"entries 12 to 12 of `pair`, which has 12(.|\n)*tl.store\(y \+ at, 1.0\)"):
        varied[(1,)]((x, torch.ones(20, device=device), None), n=12)


@triton.jit
def through_a_descriptor(descriptor, y, n):
    made = tl.make_tensor_descriptor(y, [n], [1], [16])
    made.store([16], descriptor.load([16]))


@everywhere
def test_tensor_descriptors(device):
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device=device))
    x, y = torch.arange(20.0, device=device), torch.zeros(20, device=device)
    through_a_descriptor[(1,)](TensorDescriptor(x, [20], [1], [16]), y, 20)
    assert torch.equal(y[16:], x[16:])
    for length, n, words in (32, 20, "loads .* to 31 of `descriptor`"), (20, 32, "stores .* to 31 of `y`"):
        with pytest.raises(StrayAccess, match=words):
            through_a_descriptor[(1,)](TensorDescriptor(x, [length], [1], [16]), y, n)


@triton.jit
def through_a_block(y, n):
    tl.store(tl.make_block_ptr(y, (n,), (1,), (16,), (16,), (0,)), tl.full((16,), 1, tl.float32), boundary_check=(0,))


@everywhere
@pytest.mark.skipif("removed" in tl.make_block_ptr.__doc__, reason="this Triton has no block pointers")
def test_block_pointers(device):
    through_a_block[(1,)](y := torch.zeros(20, device=device), 20)
    assert y.sum() == 4
    with pytest.raises(StrayAccess, match="stores .* to 31 of `y`"):
        through_a_block[(1,)](y, 32)


@triton.jit
def scatter(places, y):
    tl.store(y + tl.load(places + tl.arange(0, 2)).to(tl.int32), 1.0)


@triton.jit
def advance(places):
    tl.store(places + 1, 9)


@everywhere
@pytest.mark.parametrize("change", ["in place", "another tensor", "by a kernel", "floats", "inference"])
def test_offsets_that_change_are_checked_again(device, change):
    with torch.inference_mode(change == "inference"):
        places = torch.tensor([0, 3], dtype=torch.float32 if change == "floats" else torch.int32, device=device)
        scatter[(1,)](places, y := torch.zeros(4, device=device))
        if change == "another tensor":
            places = places * 3
        elif change == "by a kernel":
            advance[(1,)](places)
        else:
            places[1] = 9
        with pytest.raises(StrayAccess, match="to 9 of `y`"):
            scatter[(1,)](places, y)


@triton.jit
def append(length, y):
    tl.store(length, tl.load(length) + 1)
    tl.debug_barrier()
    tl.store(y + tl.load(length), 1.0)


@everywhere
def test_an_offset_that_the_kernel_itself_stores(device):
    length, y = torch.zeros(1, dtype=torch.int32, device=device), torch.zeros(3, device=device)
    for _ in range(2):
        append[(1,)](length, y, num_warps=1)
    assert length == 2 and y.tolist() == [0, 1, 1]
    with pytest.raises(StrayAccess, match="entries 3 to 3 of `y`"):
        append[(1,)](length, y, num_warps=1)


@triton.jit
def rectify(x, y, MASKED: tl.constexpr):
    tile = tl.load(x + tl.arange(0, 8))
    tl.store(y + tl.arange(0, 8), tl.where(tile > 0, tile, 0.0), tile > 0 if MASKED else None)


@probed
def test_a_launch_that_repeats_is_not_probed_again(device, searches):
    places = torch.tensor([0, 3], dtype=torch.int32, device=device)
    for _ in range(3):
        rectify[(1,)](torch.randn(8, device=device), torch.empty(8, device=device), False)
        scatter[(1,)](places, torch.zeros(4, device=device))
    assert len(searches) == 2


@everywhere
def test_a_mask_made_from_floats(device):
    x, y = 3.5 - torch.arange(8.0, device=device), torch.zeros(4, device=device)
    rectify[(1,)](x, y, True)
    with pytest.raises(StrayAccess, match="entries 4 to 7 of `y`"):
        rectify[(1,)](x.neg_(), y, True)


@pytest.mark.parametrize("device", ["interpreted", ON_A_GPU], indirect=True)
def test_the_packages_kernels_are_not_checked(device, searches, monkeypatch):
    monkeypatch.setattr(watch, "spying", lambda *args, **kwargs: pytest.fail("watched"))
    q = torch.ones(1, 4, 1, 16, device=device)
    assert ops.chunk_retention(q, q, q, backend="triton")[0].isfinite().all() and not searches


def test_a_picture_of_a_stray_access_is_refused():
    x = torch.ones(32, dtype=torch.int32)
    with pytest.raises(Exception, match="stores entries 32 to 39 of `y`"):
        teach.accesses(lambda: touch[(2, 2)](x, x.clone(), 8, "store"), {"x": x}, "alt")


@on_a_gpu
def test_graphs_threads_and_the_autotuner(device):
    x, y = torch.ones(32, dtype=torch.int32, device=device), torch.zeros(32, dtype=torch.int32, device=device)
    thread = threading.Thread(target=lambda: touch[(2, 2)](x, y, 0, "add"))
    thread.start()
    thread.join()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        touch[(2, 2)](x, y, 0, "add")
        with pytest.raises(RuntimeError, match="launch it once before the capture"):
            touch[(2, 2)](x, y, 8, "add")
    graph.replay()
    assert torch.equal(y, 2 * x)
    tuned = triton.autotune([triton.Config({}, num_warps=n) for n in (1, 2)], key=[])(touch)
    with pytest.raises(StrayAccess):
        tuned[(2, 2)](x, y, 8, "store")
    tuned[(2, 2)](x, y, 0, "store")
    assert torch.equal(y, x)


MISTAKES = {  # in `retention_kernel`: what is replaced, by what, and the message
    "store(o, rows, T, V, ": (
        "tl.store(o + (tl.program_id(0) * T + rows[:, None]) * V + tl.arange(0, V)[None, :], ",
        r"program 1 of retention_kernel stores entries \d+ to 1423 of `o`, which has 1312.*\nline \d+: tl.store\(o \+",
    ),
    "store(final, tl.arange(0, K), K,": (
        "store(final, tl.arange(0, K), T,",
        r"program 1 of retention_kernel stores entries 656 to 911 of `final`.*\n.*: store\(final.*\n.*: tl.store",
    ),
}


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_lesson_02_survives_its_commonest_mistakes(where, tmp_path):
    (path,) = [path for path in originals() if path.stem.startswith("02")]
    cells = ["".join(cell["source"]) for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]
    last = next(n for n, cell in enumerate(cells) if "def retention_kernel" in cell)
    script = [cell for cell in cells[:last] if "alt=" not in cell] + [f"assert DEVICE == {where!r}"]
    for right, (wrong, _) in MISTAKES.items():
        kernel, _, launch = cells[last].replace(right, wrong).rpartition("\n")
        script += [kernel, f"try:\n    {launch}\nexcept IndexError as error:\n    print(error)"]
    (tmp_path / "lesson.py").write_text("\n\n".join([*script, cells[last]]))
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if where == "cpu" else {}
    printed = in_a_new_process(f"import runpy; runpy.run_path({str(tmp_path / 'lesson.py')!r})", **hidden)
    assert all(re.search(message, printed) for _, message in MISTAKES.values()) and printed.endswith("close\n"), printed
