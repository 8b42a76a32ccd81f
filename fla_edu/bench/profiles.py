"""Times and hardware counters for the versions of a kernel in a notebook. `docs/benchmarks.md` has the method.

    python -m fla_edu.bench.profiles NOTEBOOK FILE
"""

import argparse
import ast
import contextlib
import csv
import datetime
import os
import re
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fla_edu import files, stopping
from fla_edu.bench import measure, results
from fla_edu.contract import compare, own
from fla_edu.contract.catalogue import Inputs

FORMAT = 1
STORED = results.STORED / "profiles" / "momentum.json"
TAG = "profiled"  # on the cells that define `VERSIONS`, and all that it needs
MARKER = "bitwise_not"  # in the name of the kernel that stands between two steps
CHECKED = 208  # tokens. Triton compiles apart for multiples of 16, so this checks the binary that is timed
MOST_PROCESSES = 16  # each holds one version's tensors on the GPU

_SHARE = "avg.pct_of_peak_sustained_elapsed"
COUNTERS = {
    "ns": "gpu__time_duration.sum",
    "read": "dram__bytes_read.sum",
    "written": "dram__bytes_write.sum",
    "memory_busy": f"gpu__dram_throughput.{_SHARE}",
    "shared_busy": f"l1tex__throughput.{_SHARE}",
    "tensor_busy": f"sm__pipe_tensor_cycles_active.{_SHARE}",
    "issue_busy": f"sm__issue_active.{_SHARE}",
    "instructions": "smsp__inst_executed.sum",
    "spill_loads": "smsp__sass_inst_executed_op_local_ld.sum",
    "spill_stores": "smsp__sass_inst_executed_op_local_st.sum",
    "registers": "launch__registers_per_thread",
    "shared": "launch__shared_mem_per_block_dynamic",
    "fit_by_registers": "launch__occupancy_limit_registers",
    "fit_by_shared": "launch__occupancy_limit_shared_mem",
    "memory_wait": "smsp__average_warps_issue_stalled_long_scoreboard_per_issue_active.ratio",
    "barrier_wait": "smsp__average_warps_issue_stalled_barrier_per_issue_active.ratio",
}


class Version(NamedTuple):
    """One way to run an operator on one shape. The three functions are those that `teach.contract` takes."""

    name: str
    operator: own.Function
    definition: own.Function
    extras: own.Extras
    shape: tuple[int, ...]  # B, T, H, K, V
    backward: bool = False  # also time the forward and the backward together
    arrange: Callable[[Inputs], Inputs] = dict  # lays the inputs out in memory, before the clock starts

    def inputs(self, shape: tuple[int, ...] = ()) -> Inputs:
        """In bfloat16, on the GPU."""
        return self.arrange(own.draw(self.extras, shape or self.shape, torch.bfloat16, "cuda"))

    def forward(self) -> Callable[[], object]:
        x = self.inputs()
        return lambda: self.operator(**x)

    def train(self) -> Callable[[], object]:
        """A call, and the gradients of all its inputs from those of both its results."""
        x = compare.leaves(self.inputs())
        given = [torch.randn_like(y) for y in self.operator(**x)]

        def step() -> object:
            with torch.autograd.set_multithreading_enabled(False):  # as in `measure.Workload.train`
                return torch.autograd.grad(self.operator(**x), list(x.values()), given)

        return step

    def steps(self) -> list[Callable[[], object]]:
        return [self.forward(), self.train()] if self.backward else [self.forward()]


def script(notebook: Path) -> str:
    from fla_edu.bench import formats

    cells = formats.cells(notebook)
    tagged = ["".join(cell["source"]) for cell in cells if TAG in cell["metadata"].get("tags", ())]
    if not tagged:
        raise ValueError(f"{notebook} has no cell with the tag {TAG!r}")
    return "\n\n".join(tagged)


def digest(source: str) -> str:
    """Changes with the Triton functions in `source`, but not with their comments, docstrings or line breaks."""
    code = "".join(
        node.name + "".join(map(ast.unparse, [node.args, *node.body[bool(ast.get_docstring(node)) :]]))
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and ast.unparse(node).startswith(("@triton.jit", "@gluon.jit"))
    )
    return _checksum(code)


def script_digest(source: str) -> str:
    """Like `digest`, but of all the code besides its imports: so also of the grids, tiles, warps and stages."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)) and ast.get_docstring(node):
            del node.body[0]
    code = (ast.unparse(node) for node in tree.body if not isinstance(node, (ast.Import, ast.ImportFrom)))
    return _checksum(re.sub("['\"]", "", "".join(code)))  # Pythons differ in the quotes of an f-string


def _checksum(code: str) -> str:
    return f"{zlib.crc32(''.join(c for c in code if c not in '() ').encode()):08x}"  # Pythons differ in brackets


def kernels_by_version(report: str) -> list[list[results.Row]]:
    """From Nsight Compute's CSV, in which a marker comes before the kernels of each step."""
    _units, *rows = csv.DictReader(line for line in report.splitlines() if line.startswith('"'))
    versions: list[list[results.Row]] = []
    for row in rows:
        if MARKER in row["Kernel Name"]:
            versions.append([])
        else:
            counters = {key: float(row[metric].replace(",", "")) for key, metric in COUNTERS.items()}
            versions[-1].append({"name": row["Kernel Name"].removeprefix("void ").partition("<")[0], **counters})
    return versions


@contextlib.contextmanager
def _versions(path: str) -> Iterator[list[Version]]:
    """Inside the block their kernels are kept clear of the fault in ptxas, as they are in a lesson."""
    from fla_edu.runtime import ptxas

    with ptxas.guarding_readers():
        yield runpy.run_path(path)["VERSIONS"]


def _call(function: str, *arguments: object) -> list[str]:
    """The command that calls one of this module's functions in a new process."""
    return [sys.executable, "-c", f"from fla_edu.bench import profiles; profiles.{function}(*{arguments!r})"]


def compile_one(path: str, place: int) -> None:
    """Leave a version's kernels in Triton's cache on the disk."""
    with _versions(path) as versions:
        for step in versions[place].steps():
            step()


def _compile_all(path: Path, count: int) -> None:
    """A version that fails here will fail again when it is timed, and is reported then."""
    commands = [_call("compile_one", str(path), place) for place in range(count)]
    with ThreadPoolExecutor(min(MOST_PROCESSES, os.cpu_count() or 1)) as threads:
        list(threads.map(lambda command: subprocess.run(command, capture_output=True), commands))


def launch_each(path: str, places: Sequence[int]) -> None:
    """What runs under Nsight Compute: each step of the versions at these `places`, once."""
    with _versions(path) as versions:
        marker = torch.zeros(1, dtype=torch.int32, device="cuda")
        for step in (step for place in places for step in versions[place].steps()):
            step()
            torch.cuda.profiler.start()
            marker.bitwise_not_()
            step()
            torch.cuda.synchronize()
            torch.cuda.profiler.stop()


def _counters(path: Path, places: list[int]) -> list[list[results.Row]]:
    command = ["ncu", "--clock-control=none", "--profile-from-start=off", "--csv", "--page=raw", "--print-units=base"]
    command += [f"--metrics={','.join(COUNTERS.values())}", *_call("launch_each", str(path), places)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"ncu failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return kernels_by_version(done.stdout)


def milliseconds(step: Callable[[], object], runs: int = 40) -> float:
    """The median time on the GPU, without the host's: a step is queued while the GPU is still emptying its L2 cache."""
    filler = torch.empty(2**26, dtype=torch.int32, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    for _ in range(3):
        step()
    for start, end in events:
        for _ in range(24):  # once would empty it; this takes an H100 longer than a slow host needs for a step
            filler.zero_()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events)


def timed(version: Version) -> results.Row:
    """A row without its counters. Gradients are checked if the operator has any."""
    from triton.errors import TritonError

    try:
        short = version.inputs((1, CHECKED, *version.shape[2:]))
        loss_on = ("o", "final_state") if version.operator(**compare.leaves(short))[0].requires_grad else ()
        errors = own.errors(version.operator, version.definition, short, loss_on)
        times = dict(zip(("forward_ms", "train_ms"), map(milliseconds, version.steps()), strict=False))
    except TritonError as error:  # it does not compile, or asks for more than a multiprocessor has
        return {"name": version.name, "failed": f"{type(error).__name__}: {str(error)[-300:]}"}
    return {"name": version.name, "errors": errors, **times}


def run(source: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "versions.py")  # Triton reads a kernel's source from its file
        unwatched = re.sub(r"teach\.start\(.*?\)", "'cuda'", source)  # its address check takes time
        path.write_text(unwatched, encoding="utf-8")
        with _versions(str(path)) as versions:
            _compile_all(path, len(versions))
            rows = [timed(version) for version in versions]
        places = [place for place, row in enumerate(rows) if "failed" not in row]
        steps = [(n, key) for n in places for key in ("kernels", "train_kernels")[: 1 + versions[n].backward]]
        for (place, key), kernels in zip(steps, _counters(path, places) if places else [], strict=True):
            rows[place][key] = kernels
    return {
        "format": FORMAT,
        "card": torch.cuda.get_device_name(),
        "date": datetime.date.today().isoformat(),
        "versions": results.versions("torch", "triton"),
        "ceilings": measure.ceilings(),
        "digest": digest(source),
        "script_digest": script_digest(source),
        "rows": rows,
    }


def load(path: Path = STORED) -> dict[str, Any]:
    """A file that this module wrote, with its rows by name; by default lesson 15's, from an H100."""
    from fla_edu.bench import formats

    try:
        content = formats.read(path, formats.Profile, FORMAT)
    except ValueError as error:
        raise ValueError(f"{path} is not a profile that can be read here: {error}") from error
    return content | {"rows": {row["name"]: row for row in content["rows"]}}


@stopping.stoppable
def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fla_edu.bench.profiles", description="Profile a notebook's VERSIONS.")
    parser.add_argument("notebook", type=Path)
    parser.add_argument("file", type=Path, help="the JSON file to write, which must be new")
    given = parser.parse_args(arguments)
    try:
        files.check_new(given.file)
    except OSError as error:
        parser.error(str(error))
    try:
        source = script(given.notebook)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the notebook: {error}")
    if not torch.cuda.is_available() or not shutil.which("ncu"):
        parser.error("this needs a GPU, and Nsight Compute's `ncu` on the PATH")
    text = results.dumps(run(source))
    stopping.postpone()
    try:
        files.save_results(given.file, text)
    except OSError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
