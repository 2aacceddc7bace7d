"""Grade a class."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from ampcourse._names import did_you_mean
from ampcourse.course.catalog import LESSONS, Lesson
from ampcourse.course.grading.grader import Submission, grade_hand_in
from ampcourse.course.grading.kernels.launching import KernelStartError
from ampcourse.course.grading.kernels.workers import Workers
from ampcourse.course.grading.submissions.downloads import LayoutError
from ampcourse.course.grading.submissions.gathering import gather
from ampcourse.course.grading.submissions.likeness import Answers, answers_in, flags_for
from ampcourse.course.grading.submissions.reading import (
    UnreadableNotebookError,
    is_untouched,
    read_notebook,
)
from ampcourse.course.grading.submissions.students import Student


@dataclass
class Overview:
    """What reading everybody's notebooks shows, before any of them runs."""

    # An untouched notebook does not count, since students hand in whole course folders.
    work: dict[Student, list[tuple[Lesson, Answers]]]
    # Those whose "hand-in" has several copies of a lesson, each in another folder
    crowded: list[Student]

    def worked_on(self) -> list[Lesson]:
        found = {lesson for notebooks in self.work.values() for lesson, _ in notebooks}
        return [lesson for lesson in LESSONS if lesson in found]

    def flags(self, lessons: Sequence[Lesson]) -> dict[Student, list[str]]:
        counted = {
            s: [pair for pair in work if pair[0] in lessons] for s, work in self.work.items()
        }
        flags = flags_for(counted)
        for student in self.crowded:
            flags[student].append(
                "Several folders in it hold the same lesson, and the best counts. If they are "
                "several students', unpack them into the class's folder."
            )
        with_an_id = {student.name.casefold() for student in self.work if student.person.id}
        for student in self.work:
            if not student.person.id and student.name.casefold() in with_an_id:
                flags[student].append("The download has a student of this name too.")
        return flags


def look_over(students: Sequence[Student]) -> Overview:
    overview = Overview({student: [] for student in students}, [])
    for student, work in overview.work.items():
        folders = defaultdict(set)
        # Grading reports what cannot be read, for that student alone.
        with suppress(Exception), gather(student.hand_in) as gathered:
            for path, name in gathered.notebooks.items():
                with suppress(UnreadableNotebookError):
                    notebook = read_notebook(path)
                    for lesson in notebook.lessons:
                        if not is_untouched(notebook, lesson):
                            work.append((lesson, answers_in(notebook, lesson)))
                        folders[lesson].add(PurePosixPath(name).parent)
        if any(len(places) > 1 for places in folders.values()):
            overview.crowded.append(student)
    return overview


def chosen(students: Sequence[Student], wanted: Sequence[str]) -> list[Student]:
    """Return the students with these names or ids, or everybody if none are given."""
    known = {word for student in students for word in (student.name, student.person.id) if word}
    for word in set(wanted) - known:
        raise LayoutError(f'The class has no student "{word}".{did_you_mean(word, known)}')
    return [s for s in students if not wanted or {s.name, s.person.id} & set(wanted)]


def grade_students(
    students: Sequence[Student], lessons: Sequence[Lesson], timeout: float, workers: Workers
) -> Iterator[tuple[Student, Submission]]:
    """Grade the students, and yield each with their results as soon as they are finished.

    A submission without any grades means that the grader itself has failed.
    """

    def grade(student: Student) -> tuple[Student, Submission]:
        try:
            submission = grade_hand_in(student.hand_in, lessons, timeout, workers.launcher)
        except Exception as error:
            if isinstance(error, KernelStartError) and not workers.launcher.has_worked:
                raise  # It would be the same for everybody.
            cause = f"{type(error).__name__}: {error}"
            submission = Submission(errors=[f"Not graded, since the grader failed with {cause}"])
        submission.errors += student.problems
        return student, submission

    return workers.as_they_finish(grade, students)
