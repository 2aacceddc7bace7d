"""Grade one learner's notebooks."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from ampcourse._install import command
from ampcourse.course.catalog import Exercise, Lesson
from ampcourse.course.grading.kernels.launching import Launcher
from ampcourse.course.grading.kernels.runner import NotebookRunner
from ampcourse.course.grading.kernels.workers import Workers
from ampcourse.course.grading.planning import plan_run
from ampcourse.course.grading.submissions.gathering import gather
from ampcourse.course.grading.submissions.reading import (
    Notebook,
    UnreadableNotebookError,
    is_untouched,
    notebooks_in,
    read_notebook,
)
from ampcourse.course.verdict import State, Verdict

_MOST_NAMED = 5


@dataclass(frozen=True)
class LessonGrade:
    """One learner's verdicts for one lesson.

    `name` is the notebook's, and None for a lesson that counts but has no notebook.
    """

    lesson: Lesson
    name: str | None
    verdicts: dict[Exercise, Verdict]
    notes: list[str]

    def points_for(self, exercise: Exercise) -> int:
        return exercise.points if self.verdicts[exercise].state is State.RIGHT else 0

    @property
    def is_attempted(self) -> bool:
        return any(verdict.state is not State.NOT_ATTEMPTED for verdict in self.verdicts.values())

    @property
    def unchecked(self) -> list[Exercise]:
        return [e for e, verdict in self.verdicts.items() if verdict.state is State.NOT_CHECKED]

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

    @property
    def exit_status(self) -> int:
        return 2 if self.errors else int(self.points < self.possible)

    def add(self, grade: LessonGrade) -> None:
        """Keep the grade, unless another notebook of that lesson has a better one."""
        if unchecked := grade.unchecked:
            self.errors.append(
                f"{grade.name} may deserve more points, since {', '.join(e.id for e in unchecked)} "
                f"could not be checked. {grade.verdicts[unchecked[0]].message}"
            )
        if rival := self.grades.get(grade.lesson.id):
            grade, rival = sorted((rival, grade), key=_merit, reverse=True)
            self.notes.append(
                f"{rival.name} is also lesson {grade.lesson.number}, and earns {rival.points} "
                f"points. {grade.name} counts instead."
            )
        self.grades = dict(sorted((self.grades | {grade.lesson.id: grade}).items()))

    def add_zeros(self, lessons: Iterable[Lesson]) -> None:
        """Give zero points to each of these lessons that has no grade yet."""
        for lesson in lessons:
            if lesson.id not in self.grades:
                why = f"There is no readable notebook of lesson {lesson.number}."
                verdicts = dict.fromkeys(lesson.exercises, Verdict(State.NOT_ATTEMPTED, why))
                self.add(LessonGrade(lesson, None, verdicts, []))


def _merit(grade: LessonGrade) -> tuple[int, int]:
    return grade.points, sum(verdict.state is State.WRONG for verdict in grade.verdicts.values())


def grade_notebook(
    notebook: Notebook, lesson: Lesson, timeout: float, launcher: Launcher
) -> LessonGrade:
    if is_untouched(notebook, lesson):
        # Most of a beginner's folder is like this, and the first kernel takes seconds to start.
        verdicts = dict.fromkeys(lesson.exercises, Verdict(State.NOT_ATTEMPTED))
        return LessonGrade(lesson, notebook.name, verdicts, [])
    plan, ids = plan_run(notebook, lesson), [exercise.id for exercise in lesson.exercises]
    with tempfile.TemporaryDirectory(prefix="amp", ignore_cleanup_errors=True) as scratch:
        runner = NotebookRunner(plan, ids, notebook.path.parent, Path(scratch), timeout, launcher)
        with closing(runner):
            runner.run_cells()
            verdicts = {exercise: runner.verdict(exercise.id) for exercise in lesson.exercises}
    return LessonGrade(lesson, notebook.name, verdicts, runner.notes)


def grade_submission(
    paths: Iterable[Path],
    timeout: float,
    lessons: Sequence[Lesson] = (),
    jobs: int | None = None,
    on_start: Callable[[str], object] = lambda name: None,
    seed: int = 0,
) -> Submission:
    """Grade notebooks and those directly in folders, several at a time.

    If `lessons` are given, exactly those count. Otherwise all that are there do.
    """
    submission = Submission()
    found = [
        (notebook, lesson)
        for notebook, lesson in _lesson_notebooks(paths, submission)
        if not lessons or lesson in lessons
    ]
    # Later lessons take longer, and one that started last would leave the other cores idle.
    found.sort(key=lambda pair: -pair[1].number)
    with Workers(jobs, seed) as workers:

        def grade(pair: tuple[Notebook, Lesson]) -> LessonGrade:
            on_start(pair[0].name)
            return grade_notebook(*pair, timeout, workers.launcher)

        for result in workers.map(grade, found):
            submission.add(result)
    submission.add_zeros(lessons)
    return submission


def grade_hand_in(
    hand_in: Path, lessons: Sequence[Lesson], timeout: float, launcher: Launcher
) -> Submission:
    """Grade the folder or zip that a student handed in, one notebook after another.

    If `lessons` are given, exactly those count. Otherwise those that were handed in do.
    """
    unused = []
    with gather(hand_in) as gathered:
        submission = Submission(errors=gathered.errors, notes=gathered.notes)
        for path, name in gathered.notebooks.items():
            launcher.raise_if_cancelled()
            try:
                notebook = read_notebook(path, name)
            except UnreadableNotebookError as error:
                submission.errors.append(str(error))
                continue
            if not notebook.lessons:
                submission.notes.append(_not_a_lesson(name))
                unused.append(name)
            for lesson in notebook.lessons:
                if not lessons or lesson in lessons:
                    submission.add(grade_notebook(notebook, lesson, timeout, launcher))
                elif not is_untouched(notebook, lesson):
                    unused.append(f"{name} (lesson {lesson.number})")
    if not lessons and len(submission.grades) > 1:
        # Students hand in whole course folders, with all the lessons that are still to come.
        submission.grades = {id: g for id, g in submission.grades.items() if g.is_attempted}
    if len(submission.grades) < (len(lessons) or 1):
        submission.errors += _clues([*unused, *gathered.other_files])
    if not (lessons or submission.grades or submission.errors):
        submission.errors.append("Nothing that was handed in answers an exercise.")
    submission.add_zeros(lessons)
    return submission


def _clues(unused: list[str]) -> list[str]:
    """Name the files that were not graded, since a missing lesson may be one of them."""
    if not unused:
        return []
    more = f" and {len(unused) - _MOST_NAMED} more" if len(unused) > _MOST_NAMED else ""
    return [f"Handed in, but not graded: {', '.join(unused[:_MOST_NAMED])}{more}."]


def _not_a_lesson(name: object) -> str:
    return f"{name} is not graded: it has no exercise of any lesson."


def _lesson_notebooks(
    paths: Iterable[Path], submission: Submission
) -> Iterator[tuple[Notebook, Lesson]]:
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
            if notebook.lessons:
                yield from ((notebook, lesson) for lesson in notebook.lessons)
            else:
                strangers += 1
                problems = submission.notes if given.is_dir() else submission.errors
                problems.append(_not_a_lesson(path))
        if given.is_dir() and strangers == len(files):
            submission.errors.append(
                f"There are no lessons directly in {given.resolve()}. Name the folder that has "
                f"them, or get them with: {command('start')}"
            )
