"""The stored profiles of lessons 18 and 20: that they are of the notebooks' own code, and bear out what those say."""

import pytest

from fla_edu.bench import profiles, results
from fla_edu.classroom.editions import originals

(LESSON,) = (path for path in originals() if path.name.startswith("18_"))
STORED = profiles.load(profiles.STORED.with_name("gated_delta.json"))
ROWS = STORED["rows"]


def test_the_stored_profile_is_that_of_the_lessons_kernels_and_settings():
    source = profiles.script(LESSON)
    assert (profiles.digest(source), profiles.script_digest(source)) == (STORED["digest"], STORED["script_digest"])
    assert "H100" in STORED["card"]


def test_every_version_that_fits_was_right():
    assert [name for name, row in ROWS.items() if "failed" in row] == ["0 lessons 06, 07"]
    for row in ROWS.values():
        if "failed" not in row:
            assert len(row["errors"]) == (8 if "train_ms" in row else 2) and max(row["errors"].values()) < 5e-3


@pytest.mark.parametrize(
    ("key", "version", "against", "least", "most"),
    [
        ("forward_ms", "2 bfloat16", "1 fit", 0, 0.25),
        ("forward_ms", "3 float16", "2 bfloat16", 1.1, 1.25),
        ("forward_ms", "4 prepare", "3 float16", 0.9, 1),
        ("forward_ms", "one kernel", "3 float16", 1.1, 2),
        ("forward_ms", "5 transpose", "4 prepare", 0.97, 1.03),
        ("forward_ms", "6 prefetch", "4, 2 stages", 0, 0.75),
        ("forward_ms", "6 prefetch", "2, 2 stages", 1, 1.1),
        ("forward_ms", "7 plus", "6 prefetch", 1.2, 2),
        ("forward_ms", "8 whole head", "no plus", 0.87, 0.93),
        ("forward_ms", "8 whole head", "the package", 0.95, 1.05),
        ("train_ms", "B3 interval 128", "B2 32 channels", 0.97, 1.03),
        ("train_ms", "B3 interval 128", "the package", 0.95, 1.05),
    ],
)
def test_the_times_are_as_the_prose_says(key, version, against, least, most):
    assert least < ROWS[version][key] / ROWS[against][key] < most


TEAMS = profiles.load(results.STORED_H200 / "profiles" / "teams.json")


def test_lesson_20s_times_are_those_of_its_kernels():
    source = profiles.script(LESSON.with_name("20_warps_with_jobs.ipynb"))
    assert (profiles.digest(source), profiles.script_digest(source)) == (TEAMS["digest"], TEAMS["script_digest"])
    assert all(max(row["errors"].values()) < 5e-3 for row in TEAMS["rows"].values())


@pytest.mark.parametrize(
    ("version", "against", "least", "most"),
    [
        ("1 in turn", "portable", 1, 1.3),
        ("2 TMA", "1 in turn", 0.7, 0.8),
        ("2 TMA", "portable", 0, 1),
        ("3 overlap", "2 TMA", 0.95, 1),
        ("4 two teams", "3 overlap", 1.1, 2),
        ("5 one solver", "4 two teams", 0.6, 0.8),
        ("6 a mover", "5 one solver", 0, 0.9),
        ("6 a mover", "6, 2 stages", 0, 0.95),
        ("6 a mover", "portable", 0, 1 / 1.5),
        ("6 a mover", "the package", 0.95, 1.05),
    ],
)
def test_lesson_20s_times_are_as_its_prose_says(version, against, least, most):
    assert least < TEAMS["rows"][version]["forward_ms"] / TEAMS["rows"][against]["forward_ms"] < most
