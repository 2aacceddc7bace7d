"""The lessons and their exercises. Ids are stored in learners' notebooks, so they never change.

They are read from catalog.json, which `python -m ampcourse.course.build` generates from the
lessons' sources and checks. That way, listing the lessons does not import torch.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from ampcourse._install import bundled
from ampcourse._names import did_you_mean

CATALOG_FILE = Path(__file__).with_suffix(".json")


class UnknownNameError(ValueError):
    """Raised for a name that no lesson or exercise has."""


@dataclass(frozen=True)
class Exercise:
    """One graded task. Its `id` is the name of the function or class that the learner writes."""

    id: str
    title: str
    points: int
    minutes: int


@dataclass(frozen=True)
class Lesson:
    id: str
    title: str
    exercises: tuple[Exercise, ...]

    @property
    def number(self) -> int:
        return int(self.id[:2])

    @property
    def points(self) -> int:
        return sum(exercise.points for exercise in self.exercises)

    @property
    def topic(self) -> str:
        """The id without its number: the name of the module that has the checks and hints."""
        return self.id[3:]

    @property
    def file_name(self) -> str:
        return f"{self.id}.ipynb"

    @property
    def notebook(self) -> Path:
        return bundled("notebooks", self.file_name)

    @property
    def solution(self) -> Path:
        return bundled("notebooks", "solutions", self.file_name)


LESSONS = tuple(
    Lesson(entry["id"], entry["title"], tuple(Exercise(**each) for each in entry["exercises"]))
    for entry in json.loads(CATALOG_FILE.read_bytes())
)


def find_lesson(name: str) -> Lesson:
    """Find a lesson by "01_floats", "01", "1" or its notebook's file name."""
    for lesson in LESSONS:
        if name.strip().lower() in (lesson.id, lesson.id[:2], str(lesson.number), lesson.file_name):
            return lesson
    ids = [lesson.id for lesson in LESSONS]
    raise UnknownNameError(
        f'There is no lesson "{name}".{did_you_mean(name, ids)} '
        f"Use a number from 0 to {LESSONS[-1].number}, or one of: {', '.join(ids)}."
    )


def find_exercise(name: str) -> tuple[Lesson, Exercise]:
    """Find an exercise and its lesson, by its id or by the number in its heading, such as "1.2"."""
    for lesson in LESSONS:
        for position, exercise in enumerate(lesson.exercises, start=1):
            if name in (exercise.id, f"{lesson.number}.{position}"):
                return lesson, exercise
    ids = [exercise.id for lesson in LESSONS for exercise in lesson.exercises]
    raise UnknownNameError(
        f'There is no exercise "{name}".{did_you_mean(name, ids)} Use the name of the function '
        f'or class that the exercise asks for, such as "gap_at", or its number, such as "1.3".'
    )
