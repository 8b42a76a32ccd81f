"""The `fla-edu` command."""

import argparse
import importlib.metadata
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import fla_edu
from fla_edu import files, lab, stopping
from fla_edu.bench import cases, results
from fla_edu.classroom import grading
from fla_edu.contract import self_check
from fla_edu.experiments import results as sweeps
from fla_edu.experiments import sweep
from fla_edu.ops.engine.hopper.choice import why_portable
from fla_edu.runtime import hardware
from fla_edu.runtime.backend import obstacle

GUARDED = "simple_gla", "gated_delta", "gated_delta_l2", "gated_delta_layer"  # where a guard of the peer's is lifted


def _line(cells: Sequence[str], widths: Sequence[int]) -> None:
    print("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), flush=True)


def _table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        _line(row, widths)


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch sees no GPU")
    return device


def _report(found: results.Results | sweeps.Sweep, args: argparse.Namespace, show: Callable[..., None]) -> int:
    """Save and print a finished run. Returns the exit status; a peer's failure does not count."""
    stopped = any(row.get("failed") == results.INTERRUPTED for row in found.rows)
    try:
        if args.json is not None:
            files.save_results(args.json, found.to_json())
    finally:  # the figures are not lost with the file
        try:
            show(found, args)
            sys.stdout.flush()
        except OSError:
            if not stopped:
                raise
            # The terminal or the pipe has closed with the run. Python would try to write to it again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if stopped:
        return 130
    return int(any("failed" in row and row.get("contender", "fla_edu") == "fla_edu" for row in found.rows))


def _fitting(asked: list[str] | None, sizes: self_check.Sizes) -> tuple[list[str], list[str]]:
    """The operators to check, and those that are left out, unless asked for by name, as the sizes are beyond them."""
    names: list[str] = []
    skipped: list[str] = []
    for name in asked or self_check.LIMITS:
        K, V = self_check.LIMITS[name]
        fits = sizes is None or (1 <= sizes[0] <= K and 1 <= sizes[1] <= V)
        (names if fits else skipped).append(name)
    if sizes and skipped and (asked or not names):
        K, V = self_check.LIMITS[skipped[0]]
        raise ValueError(f"--head-size is {sizes[0]} {sizes[1]}; {skipped[0]} expects K from 1 to {K} and V to {V}")
    return names, skipped


def _check(args: argparse.Namespace) -> int:
    device = _device(args.device)
    reason = obstacle(device)
    backend = args.backend or ("torch" if reason else "triton")
    if backend != "torch" and reason:
        raise ValueError(f"--backend {backend}: {reason}")
    sizes = args.head_size and tuple(args.head_size)
    names, skipped = _fitting(args.operator, sizes)

    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    if backend != "torch":
        what = f"Triton {importlib.metadata.version('triton')}" + ", interpreted" * (device.type == "cpu")
    else:
        what = "the PyTorch back end" + (f" ({reason})" if reason else "")
    print(f"Checking {what} on {where}, with torch {torch.__version__}.")
    if backend == "triton" and device.type == "cuda" and hardware.describe(device).is_hopper:
        k, v = (torch.empty(size, dtype=torch.bfloat16, device=device) for size in sizes or (128, 128))
        for rules, g in ("the delta rules", None), ("GLA, KDA and Oja's rule", k[None, None, None]):
            why = why_portable(k, v, g)
            print(f"In bfloat16, {rules} {'do not ' * bool(why)}take Hopper's own kernels{f': {why}' * bool(why)}.")
    print()
    widths = [max(map(len, [*names, "operator"])), 8, 8, 15, 22, 7, 0]
    _line(["operator", "K, V", "dtype", "worst output", "worst gradient", "done", "result"], widths)
    dtypes, failed = args.dtype or self_check.usual_dtypes(device, backend), []
    for done, outcome in enumerate(self_check.run(names, dtypes, device, backend, sizes), 1):
        verdict = "ok" if outcome.passed else f"FAILED {outcome.failure}"
        K, V = self_check.sizes_of(outcome.operator, device, sizes)
        errors = outcome.worst(False), outcome.worst(True)
        progress = f"{done}/{len(names) * len(dtypes)}"
        _line([outcome.operator, f"{K}, {V}", outcome.dtype, *errors, progress, verdict], widths)
        if not outcome.passed:
            failed.append(f"{outcome.operator} in {outcome.dtype}")
    if skipped:
        print(f"\nLeft out, as their head sizes do not go so far: {', '.join(skipped)}.")
    if not args.dtype and (others := [name for name in self_check.DTYPES if name not in dtypes]):
        print(f"\nEach dtype has its own kernels. For the others, pass --dtype {' '.join(others)}.")
    if failed:
        advice = " Try another Triton release, or pass backend='torch'." if backend != "torch" else ""
        print(f"\n{len(failed)} did not match the float64 definition: {', '.join(failed)}.{advice}")
        return 1
    print("\nAll match the float64 definition: within 1e-4 in float32, and 1e-2 in 16 bits.")
    return 0


def _asked_for(found: results.Results, args: argparse.Namespace) -> list[list[str]]:
    return [
        row
        for row in results.table(found)
        if (not args.operator or row[0] in args.operator) and (not args.shape or row[1] in args.shape)
    ]


def _show(found: results.Results, args: argparse.Namespace) -> None:
    rows = _asked_for(found, args)
    print(found.describe(), end="\n\n")
    _table([results.HEADER, *rows])
    if not rows:
        print("\nThese results have no row with that operator and that shape.")
    notes = [
        f"{row['variant']}, {row['shape']}, {row['contender']}: {row['failed']}"
        for row in found.rows
        if row.get("failed", results.INTERRUPTED) != results.INTERRUPTED
    ]
    if any(row[0] in GUARDED and row[2].startswith("fla-core") and row[4] for row in rows):
        notes.append("fla-core's refusal of a gated backward on Hopper before Triton 3.7.1 is lifted here.")
    for note in found.notes + notes:
        print(f"\n{note}")


@stopping.stoppable
def _bench(args: argparse.Namespace) -> int:
    if args.show is not None:
        paths = results.EVERY_STORED if args.show is results.STORED else [args.show]
        runs = [results.load(path) for path in paths]
        for n, found in enumerate([run for run in runs if _asked_for(run, args)] or runs[:1]):
            print(end="\n" * bool(n))
            _show(found, args)
        return 0
    chosen = cases.select(args.operator or (), args.shape or (), peer=cases.has_peer() and not args.no_peer)
    files.check_new(args.json)
    if reason := obstacle(torch.device("cuda")) if torch.cuda.is_available() else "PyTorch sees no GPU":
        raise ValueError(f"{reason}. `fla-edu bench --show` prints the stored results")
    if not cases.has_peer() and not args.no_peer:
        print("fla-core is not installed. To compare with it, install the `bench` extra.", file=sys.stderr)
    others = [case for case in chosen if case.contender not in cases.RIVALS]  # a missing rival is not worth a message
    missing = {case.variant: names for case in others if (names := cases.lacking(case))}
    chosen = [case for case in chosen if not cases.lacking(case)]
    for variant, names in missing.items():
        lack = "has no peer in" if any(case.variant == variant for case in chosen) else "is left out of"
        print(f"{variant} {lack} this run. To compare it, install {' and '.join(names)}.", file=sys.stderr)
    if not chosen:
        raise ValueError("no case is left to measure")

    from fla_edu.bench.run import run

    return _report(run(chosen, first_call=not args.no_first_call, cache=args.cache), args, _show)


def _chosen(args: argparse.Namespace) -> list[str]:
    return [*(args.variant or ()), *(args.layer or ())]


def _show_sweep(found: sweeps.Sweep, args: argparse.Namespace) -> None:
    print(found.describe())
    for task, trial in found.settings["tasks"].items():
        if not args.task or task in args.task:
            header, *rows = sweeps.table(found, task)
            level = "pairs" if task == "recall" else "length"
            print(f"\n{task}, after {trial['steps']} steps: % right by {level}, the seeds' median (and range)\n")
            _table([header, *(row for row in rows if row[0] in (_chosen(args) or row[:1]))])
    failures = [row for row in found.rows if row.get("failed", results.INTERRUPTED) != results.INTERRUPTED]
    for line in dict.fromkeys(f"{row['task']}, {row['variant']}: {row['failed']}" for row in failures):
        print(f"\n{line}")


@stopping.stoppable
def _sweep(args: argparse.Namespace) -> int:
    if args.show is not None:
        _show_sweep(sweeps.load(args.show), args)
        return 0
    device, cores, chosen = _device(args.device), os.cpu_count() or 1, _chosen(args)
    jobs = max(1, min(cores // 2, 4)) if args.jobs is None else args.jobs
    for flag, value in ("steps", args.steps), ("seeds", args.seeds), ("jobs", jobs), *(("rate", r) for r in args.rate):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"--{flag} is {value}; expected a positive number")
    files.check_new(args.json)
    for name in args.layer or ():
        sweep.own_layer(name)
    if device.type == "cpu" and not (args.task and chosen):
        print("On a CPU the whole sweep takes days. --task, --variant and --steps make it smaller.", file=sys.stderr)
    tasks, variants = list(dict.fromkeys(args.task or sweep.TASKS)), list(dict.fromkeys(chosen or sweep.VARIANTS))
    rates = list(dict.fromkeys(args.rate))
    return _report(sweep.run(tasks, variants, args.steps, args.seeds, rates, device, jobs), args, _show_sweep)


@stopping.stoppable
def _lab(args: argparse.Namespace) -> int:
    copied = lab.copy_lessons(args.folder, solutions=not args.no_solutions)
    for path in copied.kept:
        warning = ", WHICH HAS SOLUTIONS" if args.no_solutions and lab.has_solutions(path) else ""
        print(f"Kept your {path.relative_to(args.folder)}{warning}. For a fresh copy, rename it and run this again.")
    print(f"The lessons are in {args.folder.resolve()}", flush=True)
    return 0 if args.no_open else lab.open_in_jupyter(copied.lessons[0])


def _printable(text: object) -> str:
    """A learner chose it, and it must not move the cursor or start a row."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


@stopping.stoppable
def _grade(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < math.inf:
        raise ValueError(f"--timeout is {args.timeout}; expected a positive number of seconds")
    paths = grading.notebooks(args.paths)
    grading.check_the_machine()
    widths = [max(len("notebook"), *(len(_printable(path)) for path in paths)), 8, 0]
    _line(["notebook", "solved", "exercises"], widths)
    grades = []
    for path in paths:
        grades.append(found := grading.grade(path, args.timeout))
        lists = {"solved": found.solved, "not solved": found.unsolved}
        parts = [f"{name}: {' '.join(numbers)}" for name, numbers in lists.items() if numbers] or ["none; not run"]
        remark = "; ".join([f"FAILED, {found.failure}", *parts] if found.failure else parts)
        _line([_printable(path), f"{len(found.solved)} of {sum(map(len, lists.values()))}", _printable(remark)], widths)
    solved, unsolved = sum(len(x.solved) for x in grades), sum(len(x.unsolved) for x in grades)
    print(f"\n{solved} of {solved + unsolved} solved in these notebooks.")
    return int(any(found.failure for found in grades))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fla-edu", description=fla_edu.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=fla_edu.__version__)
    commands = parser.add_subparsers(required=True, dest="command")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    def some_of(parser: argparse.ArgumentParser, flag: str, names: Sequence[str]) -> None:
        parser.add_argument(flag, nargs="+", action="extend", choices=names, metavar="NAME", help=", ".join(names))

    def saved(parser: argparse.ArgumentParser, stored: Path) -> None:
        group = parser.add_mutually_exclusive_group()
        group.add_argument("--json", type=Path, metavar="FILE", help="also write the results to a new file")
        group.add_argument(
            "--show", nargs="?", type=Path, const=stored, metavar="FILE", help="print saved results (default: ours)"
        )

    sub = command("lab", "copy the lessons to a folder, keeping any edits, and open JupyterLab")
    sub.add_argument("folder", nargs="?", type=Path, default=Path("fla_edu_lessons"), help="default: %(default)s")
    sub.add_argument("--no-open", action="store_true", help="only copy")
    sub.add_argument("--no-solutions", action="store_true", help="an edition for a class: hints, but no solutions")
    sub.set_defaults(run=_lab)

    sub = command("grade", "run a learner's notebooks, without changing them, and list the exercises that they solve")
    sub.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a folder of notebooks, or a notebook")
    sub.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for each; default: %(default)s")
    sub.set_defaults(run=_grade)

    sub = command("check", "compare every operator with its float64 definition, forward and backward")
    some_of(sub, "--operator", list(self_check.LIMITS))
    some_of(sub, "--dtype", list(self_check.DTYPES))
    sub.add_argument("--head-size", nargs=2, type=int, metavar=("K", "V"), help="default: those of a usual model")
    sub.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    sub.add_argument("--backend", choices=["triton", "portable", "torch"], help="default: triton, where it can run")
    sub.set_defaults(run=_check)

    sub = command("bench", "time the kernels and the layers beside fla's, softmax attention and the roofline floor")
    some_of(sub, "--operator", list(cases.VARIANTS))
    some_of(sub, "--shape", list(cases.SHAPES))
    sub.add_argument("--no-peer", action="store_true", help="leave fla-core out")
    caches = sub.add_mutually_exclusive_group()
    caches.add_argument("--cache", type=Path, metavar="DIR", help="keep what is compiled, so that a rerun can skip it")
    caches.add_argument("--no-first-call", action="store_true", help="use Triton's usual cache; do not time compiling")
    saved(sub, results.STORED)
    sub.set_defaults(run=_bench)

    sub = command("sweep", "train small models of each variant on recall and on state tracking")
    some_of(sub, "--task", list(sweep.TASKS))
    some_of(sub, "--variant", list(sweep.VARIANTS))
    sub.add_argument("--layer", nargs="+", action="extend", metavar="MODULE:NAME", help="layers of your own")
    sub.add_argument("--steps", type=int, metavar="N", help="for each model; default: 1000 to 3000, by the task")
    sub.add_argument("--seeds", type=int, default=sweep.SEEDS, metavar="N", help="default: %(default)s")
    sub.add_argument("--rate", nargs="+", type=float, default=sweep.RATES, help="learning rates; default: %(default)s")
    sub.add_argument("--jobs", type=int, metavar="N", help="processes; default: half the cores, up to 4")
    sub.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    saved(sub, sweeps.STORED)
    sub.set_defaults(run=_sweep)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 for success, 1 for a mismatch or a failure, 2 for bad usage, 128 + N after signal N."""
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (ValueError, OSError) as error:
        print(f"fla-edu {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
