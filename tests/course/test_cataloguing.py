"""The catalog follows from the lessons' sources and checks, and only ever grows."""

import re
from dataclasses import replace

import pytest

from ampcourse._install import bundled
from ampcourse.course import build
from ampcourse.course.catalog import LESSONS, Exercise
from ampcourse.course.cataloguing import (
    LessonError,
    collect_lessons,
    read_lesson,
    require_one_course,
    require_only_additions,
)

OPENER, FLOATS = LESSONS[:2]
FIRST, SECOND, *REST = FLOATS.exercises
NEW = Exercise("new_task", "A new task", points=2, minutes=5)


def test_the_catalog_is_what_the_sources_and_checks_give():
    assert collect_lessons() == LESSONS, "Run: python -m ampcourse.course.build"


def test_the_readme_has_a_row_for_each_lesson():
    readme = bundled("README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| \[\d+\. .*?\]\(notebooks/(\w+)\.ipynb\)", readme, re.M)
    assert rows == [lesson.id for lesson in LESSONS]


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("00_why.py", "# # 0. ", "# # 1. ", "needs the line '# # 0. TITLE'"),
        ("00_why.py", 'exercise="mixed_step"', 'exercise="step"', r"\['step'\].*\['mixed_step'\]"),
        ("00_how.py", "", "", "Write them in ampcourse/course/exercises/how.py"),
    ],
)
def test_a_source_that_does_not_fit_its_checks_is_refused(name, old, new, words, tmp_path):
    text = build.source_of(OPENER).read_text(encoding="utf-8")
    (tmp_path / name).write_text(text.replace(old, new), encoding="utf-8")
    with pytest.raises(LessonError, match=words):
        read_lesson(tmp_path / name)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (LESSONS[2], "next free number, 01"),
        (replace(FLOATS, exercises=OPENER.exercises), "both have an exercise mixed_step"),
    ],
)
def test_a_gap_in_the_numbers_or_a_repeated_id_is_refused(second, words):
    with pytest.raises(LessonError, match=words):
        require_one_course([OPENER, second])


@pytest.mark.parametrize(
    "change",
    [
        {"id": "01_renamed"},
        {"exercises": (SECOND, FIRST, *REST)},
        {"exercises": (FIRST, SECOND)},
        {"exercises": (NEW, *FLOATS.exercises)},
        {"exercises": (replace(FIRST, points=9), SECOND, *REST)},
    ],
)
def test_recorded_ids_points_and_order_may_not_change(change):
    with pytest.raises(LessonError, match="--draft"):
        require_only_additions([FLOATS], [replace(FLOATS, **change)])


def test_titles_and_minutes_may_change_and_more_may_follow():
    exercises = (replace(FIRST, title="Other", minutes=1), SECOND, *REST, NEW)
    require_only_additions([FLOATS], [replace(FLOATS, exercises=exercises), LESSONS[2]])


def test_the_last_lesson_links_to_a_new_one_without_an_edit(monkeypatch):
    new = replace(FLOATS, id=f"{len(LESSONS)}_new", title="New")
    monkeypatch.setattr(build, "LESSONS", (*LESSONS, new))
    cells = build.with_stored_outputs(LESSONS[-1]).cells
    closing = [cell.source for cell in cells if cell.cell_type == "markdown"][-1]
    assert closing.endswith(f"**Next:** [{new.number}. New](../{new.file_name})")


def test_stored_outputs_are_not_kept_for_other_code(monkeypatch):
    monkeypatch.setattr(build, "_LOADING", "import math\n")
    assert build.with_stored_outputs(OPENER) is None
