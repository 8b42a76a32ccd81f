"""Compile the cases in parallel processes, each on an empty Triton cache, and time their first calls."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import torch
from tqdm import tqdm

from fla_edu import files, stopping
from fla_edu.bench.cases import HALF, VARIANTS, Case, shape_of
from fla_edu.workers import PROCESS_BYTES

PROGRAM = """
import json, sys
from fla_edu.bench import cases, measure
print(measure.first_call_seconds(cases.Case(*json.loads(sys.argv[1]))))
"""
# Nothing is written to its standard input, which closes when the parent ends, even by SIGKILL.
END_WITH_THE_PARENT = """
import os, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
"""


def _record(case: Case, cache: Path) -> Path:
    return cache / f"{'-'.join(filter(None, case))}.seconds"


def _recorded(case: Case, cache: Path) -> float | None:
    try:
        return float(_record(case, cache).read_text())
    except (FileNotFoundError, ValueError):
        return None


class Compilation:
    """A process that makes one case's first call."""

    def __init__(self, case: Case, cache: Path, scratch: Path) -> None:
        self.case, self.cache = case, cache
        self.kernels = scratch / _record(case, cache).stem
        self.printed = scratch / _record(case, cache).name
        self.kernels.mkdir()
        # The peer must not keep the settings that it picks now, while other processes share the GPU.
        settings = {"TRITON_CACHE_DIR": str(self.kernels), "FLA_CACHE_RESULTS": "0"}
        with self.printed.open("wb") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", END_WITH_THE_PARENT + PROGRAM, json.dumps(case)],
                env=os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.DEVNULL,
            )

    def end(self) -> None:
        self.process.kill()
        self.process.communicate()

    def keep(self) -> None:
        """Add the kernels to the cache, and then the time. A failure has no time, and shows when the case is timed."""
        for index in self.kernels.glob("*/__grp__*"):  # these list a kernel's files by their full paths
            index.write_text(index.read_text().replace(_in_json(self.kernels), _in_json(self.cache)))
        for entry in list(self.kernels.iterdir()):
            try:
                entry.rename(self.cache / entry.name)
            except OSError:
                if not (self.cache / entry.name).exists():  # or another case has the same kernel
                    raise
        if self.process.returncode == 0 and _recorded(self.case, self.cache) is None:
            record = _record(self.case, self.cache)
            record.unlink(missing_ok=True)  # one that holds no time
            with contextlib.suppress(FileExistsError):  # from another run that shares the cache
                files.write_new(record, self.printed.read_bytes().split()[-1])


def _in_json(path: Path) -> str:
    return json.dumps(str(path))[1:-1]


def _compile(cases: list[Case], cache: Path, workers: int, title: str) -> None:
    """However this ends, it leaves no process behind."""
    waiting = deque(cases)
    running: list[Compilation] = []
    with files.scratch(cache) as scratch, tqdm(desc=title, total=len(cases), disable=None, leave=False) as bar:
        try:
            while waiting or running:
                stopping.raise_if_asked()
                while waiting and len(running) < workers:
                    running.append(Compilation(waiting.popleft(), cache, scratch))
                time.sleep(0.05)
                for done in [one for one in running if one.process.poll() is not None]:
                    done.end()
                    done.keep()
                    running.remove(done)
                    bar.update()
        finally:
            for one in running:
                one.end()


def distinct(cases: list[Case]) -> list[Case]:
    """One case of each set that shares its kernels. Most of the peer's are compiled for each batch size."""
    chosen: dict[object, Case] = {}
    for case in cases:
        shape, kernels = shape_of(case.variant, case.shape), VARIANTS[case.variant].kernels_of or case.variant
        if case.contender == "fla-core" and not case.entry.startswith("chunk"):
            kernels = f"{case.entry}, batch {shape.B}"
        chosen.setdefault((kernels, case.contender, shape.K, shape.V, shape.offsets, case.shape in HALF), case)
    return list(chosen.values())


def compile_all(cases: list[Case], cache: Path) -> dict[Case, float | None]:
    """Our processes get four cores each, as their time is a target. The peer's get one, as they take minutes."""
    cores, room = len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // PROCESS_BYTES
    seconds: dict[Case, float | None] = {}
    for contender, workers in ("fla_edu", cores // 4), ("fla-core", cores):
        chosen = [case for case in distinct(cases) if case.contender == contender]
        missing = [case for case in chosen if _recorded(case, cache) is None]
        _compile(missing, cache, max(1, min(workers, room)), f"compiling {contender}")
        seconds |= {case: _recorded(case, cache) for case in chosen}
    return seconds
