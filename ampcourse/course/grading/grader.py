"""Grade notebooks and folders of notebooks."""

import tempfile
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from ampcourse.course.catalog import Exercise, Lesson
from ampcourse.course.grading.planning import plan_run
from ampcourse.course.grading.reading import (
    Notebook,
    UnreadableNotebookError,
    notebooks_in,
    read_notebook,
)
from ampcourse.course.grading.runner import NotebookRunner
from ampcourse.course.verdict import State, Verdict


@dataclass(frozen=True)
class LessonGrade:
    lesson: Lesson
    path: Path
    verdicts: dict[Exercise, Verdict]
    notes: list[str]

    def points_for(self, exercise: Exercise) -> int:
        return exercise.points if self.verdicts[exercise].state is State.RIGHT else 0

    @property
    def points(self) -> int:
        return sum(map(self.points_for, self.verdicts))

    @property
    def possible(self) -> int:
        return sum(exercise.points for exercise in self.verdicts)


@dataclass
class Submission:
    """One learner's grades by lesson id, and the files that got none."""

    grades: dict[str, LessonGrade] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def points(self) -> int:
        return sum(grade.points for grade in self.grades.values())

    @property
    def possible(self) -> int:
        return sum(grade.possible for grade in self.grades.values())


def grade_notebook(notebook: Notebook, lesson: Lesson, timeout: float) -> LessonGrade:
    untouched = [cell.source for cell in read_notebook(lesson.notebook).cells]
    if [cell.source for cell in notebook.cells] == untouched:
        # Most of a beginner's folder is like this, and a kernel takes seconds to start.
        verdicts = dict.fromkeys(lesson.exercises, Verdict(State.NOT_ATTEMPTED))
        return LessonGrade(lesson, notebook.path, verdicts, [])
    plan, ids = plan_run(notebook, lesson), [exercise.id for exercise in lesson.exercises]
    with (
        tempfile.TemporaryDirectory(prefix="amp", ignore_cleanup_errors=True) as scratch,
        closing(NotebookRunner(plan, ids, notebook.path.parent, Path(scratch), timeout)) as runner,
    ):
        runner.run_cells()
        verdicts = {exercise: runner.verdict(exercise.id) for exercise in lesson.exercises}
    return LessonGrade(lesson, notebook.path, verdicts, runner.notes)


def grade_submission(
    paths: Iterable[Path], timeout: float, on_start: Callable[[Path], object] = lambda path: None
) -> Submission:
    """Grade one learner's notebooks and folders. Of a lesson's notebooks, the best counts."""
    submission = Submission()
    for notebook, lesson in _lesson_notebooks(paths, submission):
        on_start(notebook.path)
        grade = grade_notebook(notebook, lesson, timeout)
        if rival := submission.grades.get(lesson.id):
            grade, rival = sorted((rival, grade), key=_merit, reverse=True)
            submission.notes.append(
                f"{rival.path.name} is also lesson {lesson.number}, and earns {rival.points} "
                f"points. {grade.path.name} counts instead."
            )
        submission.grades[lesson.id] = grade
    submission.grades = dict(sorted(submission.grades.items()))
    return submission


def _merit(grade: LessonGrade) -> tuple[int, int]:
    return grade.points, sum(verdict.state is State.WRONG for verdict in grade.verdicts.values())


def _lesson_notebooks(
    paths: Iterable[Path], submission: Submission
) -> Iterable[tuple[Notebook, Lesson]]:
    seen = set()
    for given in paths:
        try:
            files = notebooks_in(given) if given.is_dir() else [given]
        except OSError as error:
            submission.errors.append(f"Cannot read {given}: {error.strerror}.")
            continue
        strangers = 0
        for path in files:
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            try:
                notebook = read_notebook(path)
            except UnreadableNotebookError as error:
                submission.errors.append(str(error))
                continue
            if notebook.lesson:
                yield notebook, notebook.lesson
            else:
                strangers += 1
                problems = submission.notes if given.is_dir() else submission.errors
                problems.append(f"{path} is not graded: it has no exercise of any lesson.")
        if given.is_dir() and strangers == len(files):
            submission.errors.append(
                f"There are no lessons directly in {given.resolve()}. Name the folder that has "
                "them, or get them with: ampcourse start"
            )
