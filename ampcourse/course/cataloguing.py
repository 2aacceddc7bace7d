"""Work out the catalog from the lessons' sources and checks, and write it to catalog.json."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from ampcourse._install import bundled
from ampcourse.course.catalog import CATALOG_FILE, Lesson

_HEADING = re.compile(r"^# # (?P<number>\d+)\. (?P<title>.+)$", re.MULTILINE)
_STATEMENT = re.compile(r'^# %% \[markdown\].* exercise="(\w+)"', re.MULTILINE)


class LessonError(ValueError):
    """A lesson's source and checks do not fit each other, or do not fit the course."""


def collect_lessons() -> tuple[Lesson, ...]:
    sources = sorted(bundled("notebooks", "source").glob("[0-9][0-9]_*.py"))
    lessons = tuple(map(read_lesson, sources))
    require_one_course(lessons)
    return lessons


def read_lesson(source: Path) -> Lesson:
    """Take the title and the order of the exercises from the source, and the rest from checks."""
    text, number, topic = source.read_text(encoding="utf-8"), int(source.stem[:2]), source.stem[3:]
    heading = _HEADING.search(text)
    if not heading or int(heading["number"]) != number:
        raise LessonError(f"The first cell of {source.name} needs the line '# # {number}. TITLE'.")
    module, file = f"ampcourse.course.exercises.{topic}", f"ampcourse/course/exercises/{topic}.py"
    if not find_spec(module):
        raise LessonError(f"{source.name} has no checks. Write them in {file}.")
    checks, asked = import_module(module).CHECKS, _STATEMENT.findall(text)
    if sorted(asked) != sorted(checks):
        raise LessonError(
            f"{source.name} asks for {asked}, but {file} checks {list(checks)}. Each exercise "
            """needs one cell '# %% [markdown] exercise="ID"' and one check."""
        )
    return Lesson(source.stem, heading["title"], tuple(checks[name].exercise for name in asked))


def require_one_course(lessons: Sequence[Lesson]) -> None:
    """Raise unless the lessons are numbered from 0 without a gap, and no exercise id repeats."""
    owners: dict[str, Lesson] = {}
    for position, lesson in enumerate(lessons):
        if lesson.number != position:
            raise LessonError(f"{lesson.id} should have the next free number, {position:02}.")
        for exercise in lesson.exercises:
            if (owner := owners.setdefault(exercise.id, lesson)) != lesson:
                raise LessonError(
                    f"{owner.id} and {lesson.id} both have an exercise {exercise.id}. "
                    "Give the new one another name."
                )


def require_only_additions(recorded: Sequence[Lesson], lessons: Sequence[Lesson]) -> None:
    """Raise if a change would break the notebooks and gradebooks that people already have."""

    def graded(lesson: Lesson) -> list[tuple[str, int]]:
        return [(exercise.id, exercise.points) for exercise in lesson.exercises]

    now = {lesson.id: graded(lesson) for lesson in lessons}
    for lesson in recorded:
        if now.get(lesson.id, [])[: len(lesson.exercises)] != graded(lesson):
            raise LessonError(
                f"{lesson.id} had the exercises and points {graded(lesson)}. Learners' notebooks "
                "hold these, so they must stay, in this order. If the lesson has not been "
                "released yet, build with --draft."
            )


def write_catalog(lessons: Sequence[Lesson]) -> None:
    text = json.dumps([asdict(lesson) for lesson in lessons], indent=2)
    CATALOG_FILE.write_text(f"{text}\n", encoding="utf-8", newline="\n")
