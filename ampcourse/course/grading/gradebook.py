"""A class's results on disk: gradebook.csv, and a file of feedback for each student."""

import csv
import io
import re
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ampcourse._files import replacing
from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.classroom import ClassFolderError, Student
from ampcourse.course.grading.grader import Submission
from ampcourse.course.grading.report import feedback_text

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TRUTH_VALUE_OR_DATE = re.compile(rf"(true|false)\s*|{_MONTH}[\W\d]*\d\s*", re.IGNORECASE)


class Gradebook:
    """Feedback is written as it comes, and the table by `save`."""

    def __init__(self, folder: Path, lessons: Sequence[Lesson], submissions: list[Path]) -> None:
        """Fails now, not after the grading, if `folder` is of no use."""
        self.path, self.feedback_folder = folder / "gradebook.csv", folder / "feedback"
        self._lessons = lessons
        self._exercises = [(lesson, e) for lesson in lessons for e in lesson.exercises]
        self._rows: list[list[str | int]] = []
        self._feedback_names: set[str] = set()
        for written in (folder, self.feedback_folder):
            for protected in submissions:
                if written.resolve().is_relative_to(protected.resolve()):
                    raise ClassFolderError(
                        f"The results would go into {written}, among the submissions in "
                        f"{protected}. Name another folder with --out."
                    )
        self.feedback_folder.mkdir(parents=True, exist_ok=True)
        # Windows does not let us replace a file that a spreadsheet has open.
        with self.path.open("r+b") if self.path.exists() else tempfile.TemporaryFile(dir=folder):
            pass

    def add(self, student: Student, submission: Submission) -> None:
        with replacing(self._feedback_file(student.name)) as file:
            file.write(feedback_text(student.name, submission).encode(errors="backslashreplace"))
        grades, points = submission.grades, list[str | int]()
        if grades:
            points += [submission.points, submission.possible]
            points += [grades[lesson.id].points for lesson in self._lessons]
            for lesson, exercise in self._exercises:
                grade = grades[lesson.id]
                points.append("" if exercise in grade.unchecked else grade.points_for(exercise))
        else:  # A zero would pass for the student's.
            points += [""] * (2 + len(self._lessons) + len(self._exercises))
        missing = [str(grade.lesson.number) for grade in grades.values() if grade.name is None]
        problems = [*submission.errors]
        if missing:
            problems.append(f"Missing lessons: {', '.join(missing)}.")
        # Where semicolons separate columns, what follows one could start a formula.
        summary = " ".join(" ".join(problems).replace(";", ",").split())[:1000]
        self._rows.append([_as_text(student.name), *points, _as_text(summary)])

    def _feedback_file(self, student_name: str) -> Path:
        # The results may be copied to a file system that ignores case, or has shorter names.
        stem = re.sub(r'[\x00-\x1f<>:"/\\|?*]', "_", student_name)
        stem = stem.encode()[:200].decode(errors="ignore")
        names = (f"{stem} ({n}).txt" if n > 1 else f"{stem}.txt" for n in count(1))
        name = next(name for name in names if name.casefold() not in self._feedback_names)
        self._feedback_names.add(name.casefold())
        return self.feedback_folder / name

    def summary(self) -> str:
        totals = [row[1] for row in self._rows if isinstance(row[1], int)]
        counted = f"Graded {len(totals)} of {len(self._rows)} students"
        if not totals:
            return f"{counted}."
        possible = sum(exercise.points for _, exercise in self._exercises)
        return (
            f"{counted}: mean {sum(totals) / len(totals):.1f} of {possible} points, "
            f"{totals.count(possible)} with full marks."
        )

    def save(self) -> Path | None:
        """Return where an earlier gradebook that differs is kept. A teacher may have edited it."""
        header = ["student", "total", "possible", *(lesson.id for lesson in self._lessons)]
        header += [*(exercise.id for _, exercise in self._exercises), "problems"]
        table = io.StringIO()
        csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows([header, *self._rows])
        # Without the byte order mark, Excel does not take the file for UTF-8.
        content, backup = table.getvalue().encode("utf-8-sig", "backslashreplace"), None
        if self.path.exists() and (earlier := self.path.read_bytes()) != content:
            backups = (self.path.with_name(f"gradebook-earlier-{n}.csv") for n in count(1))
            backup = next(path for path in backups if not path.exists())
            with replacing(backup) as file:
                file.write(earlier)
        with replacing(self.path) as file:
            file.write(content)
        return backup


def _as_text(value: str) -> str:
    """Put an apostrophe before what a spreadsheet would take for a formula, number or date."""
    is_safe = not value or (value[0].isalpha() and not _TRUTH_VALUE_OR_DATE.fullmatch(value))
    return value if is_safe else f"'{value}"
