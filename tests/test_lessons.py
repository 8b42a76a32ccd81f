"""What nbval cannot see: that lessons were executed, that solutions solve, and that stubs and planted bugs do not."""

import itertools
import json
import re
import subprocess
import sys

import pytest

from fla_edu.classroom.editions import originals
from fla_edu.teach.exercises import EXERCISES

lessons = pytest.mark.parametrize("path", originals(), ids=lambda path: path.stem)


def cells_of(path):
    return [cell | {"source": "".join(cell["source"])} for cell in json.loads(path.read_text())["cells"]]


def is_exercise(cell):
    return "exercise" in cell["metadata"].get("tags", ())


def exercises_of(cells):
    """Each exercise's number, with its spec, its stub, its hint and its solution."""
    return {
        re.search(r'teach\.check\("(.*?)"', cell["source"])[1]: [c["source"] for c in cells[n - 1 : n + 3]]
        for n, cell in enumerate(cells)
        if is_exercise(cell)
    }


@lessons
def test_executed_from_top_to_bottom(path):
    code = [cell for cell in cells_of(path) if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [o for o in outputs if o["output_type"] == "error" or o.get("name") == "stderr"]
    kinds = [[output["output_type"] for output in cell["outputs"]] for cell in code]
    assert not any(("stream", "stream") in itertools.pairwise(row) for row in kinds), "the site would show two blocks"
    pictures = [output for output in outputs if "image/png" in output.get("data", ())]
    assert len(pictures) >= 3
    assert "widget-" not in path.read_text(), "a stored widget hides its picture: run `make lessons`"
    assert all(len(picture["metadata"]["image/png"]["alt"]) > 30 for picture in pictures)


@lessons
def test_exercises_are_complete(path):
    exercises = exercises_of(cells_of(path))
    assert len(exercises) >= 3
    for number, (spec, _, hint, answer) in exercises.items():
        assert spec.count(f"### Exercise {number}:") == 1
        folded = [re.findall("<summary>(.*)</summary>", cell) for cell in (hint, answer)]
        assert folded == [["Hint"], ["Solution"]], "in one cell, a double click on the hint would show the solution"
    assert any("hunt the bug" in spec for spec, *_ in exercises.values())
    assert any(re.search("@(triton|gluon).jit", stub) and "your code" in stub for _, stub, *_ in exercises.values())


def test_every_exercise_is_in_a_lesson():
    """Once, and in order. A lesson's lettered puzzles come before its numbered exercises."""
    in_order = sorted(EXERCISES, key=lambda number: [(1, int(x)) if x.isdigit() else (0, x) for x in number.split(".")])
    assert [number for path in originals() for number in exercises_of(cells_of(path))] == in_order


@lessons
@pytest.mark.full
def test_the_checker_accepts_each_solution_and_nothing_less(path, tmp_path):
    """The lesson as a script, since Triton wants a kernel's source in a file. Plots of timings are left out."""
    cells = cells_of(path)
    script = [
        cell["source"]
        for cell in cells
        if cell["cell_type"] == "code"
        and not is_exercise(cell)
        and not re.match(r"teach\.(timings|race|decoding|generation|tuning)", cell["source"])
    ]
    exercises = exercises_of(cells)
    for number, (spec, stub, _, answer) in exercises.items():
        given, check = stub.rsplit("\n", 1)
        (solution,) = re.findall(r"```python\n(.*?)```", answer, re.DOTALL)
        unsolved = f"assert verdict.state == {'wrong' if 'hunt the bug' in spec else 'unsolved'!r}, verdict"
        if any(case.budget for case in EXERCISES[number]()):  # its stub may be right, and too costly
            unsolved = "assert not verdict.passed, verdict"
        elif "hunt the bug" in spec:
            unsolved += "\nassert verdict.picture or 'a GPU' in verdict.text or '\\nline ' in verdict.text, verdict"
            unsolved += "\nassert verdict.text.startswith('Passed for'), verdict"
        script += [given, f"verdict = {check}", unsolved, solution, f"verdict = {check}", "print(verdict)"]
    (tmp_path / "lesson.py").write_text("\n\n".join(script))
    done = subprocess.run(
        [sys.executable, "-c", f"import runpy; runpy.run_path({str(tmp_path / 'lesson.py')!r})"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Solved: all") == len(exercises), done.stdout


def test_the_route_has_every_lesson_after_those_that_it_needs():
    root = originals()[0].parents[1]
    rows = re.findall(r"(?m)^\| \[.*?\(lessons/(\w+)\.md\).*\|(.*)\|$", (root / "docs" / "index.md").read_text())
    route = [name for name, _ in rows]
    assert sorted(route) == [path.stem for path in originals()]
    assert route == re.findall(r"lessons/(\w+)\.md", (root / "mkdocs.yml").read_text())
    for n, (_, needs) in enumerate(rows[1:], 1):
        assert set() < set(re.findall(r"\d\d", needs)) <= {name[:2] for name in route[:n]}
