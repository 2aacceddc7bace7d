"""Add a run's results to the gradebook, which the teacher or another run may save meanwhile."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TypeVar

from filelock import FileLock

from ampcourse._files import replacing
from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.gradebook.feedback import add_feedback
from ampcourse.course.grading.gradebook.matching import (
    has_namesake,
    is_garbled_form,
    name_key,
    rows_of,
)
from ampcourse.course.grading.gradebook.row import Row
from ampcourse.course.grading.gradebook.shared_file import SavedMeanwhileError, SharedFile
from ampcourse.course.grading.gradebook.table import FEEDBACK_FOLDER, FILE_NAME, Marks, read_marks
from ampcourse.course.grading.grader import Submission
from ampcourse.course.grading.report import feedback_text
from ampcourse.course.grading.spreadsheets import TableError, as_text
from ampcourse.course.grading.submissions.downloads import LayoutError, Person

T = TypeVar("T")
_NAMESAKE = "An earlier row has this name too, and nothing says whether it is the same student's."


@dataclass(frozen=True)
class _Entry:
    """What this run has entered for a student, and the row's points before and after."""

    person: Person
    submission: Submission
    flags: Sequence[str]
    before: list[str]
    after: list[str]
    remarks: list[str]
    feedback_name: str


class Gradebook:
    """The term's gradebook file and its feedback, as one grading run adds to them.

    Each student's results are saved at once, into the file as it is at that moment.
    """

    def __init__(
        self,
        folder: Path,
        submissions: Iterable[Path],
        people: Sequence[Person],
        lessons: Sequence[Lesson],
    ) -> None:
        """Fail now, and not after the grading, if `folder` or its gradebook is of no use."""
        self.path, self.feedback_folder = folder / FILE_NAME, folder / FEEDBACK_FOLDER
        self.backups: list[Path] = []
        self.status = 0  # That of the worst submission
        self._people, self._lessons = people, lessons
        self._entries: list[_Entry] = []
        self._last_written = b""
        self._is_backed_up = True  # Whether all that others have saved is in a backup
        for protected in submissions:
            for written in (folder, self.feedback_folder):
                if written.resolve().is_relative_to(protected.resolve()):
                    raise LayoutError(
                        f"The results would go into {written}, among the submissions in "
                        f"{protected}. Name another folder with --out."
                    )
        self.feedback_folder.mkdir(parents=True, exist_ok=True)
        # Windows does not let us replace a file that a spreadsheet has open.
        with self.path.open("r+b") if self.path.exists() else tempfile.TemporaryFile(dir=folder):
            pass
        self._lock, self._file = FileLock(folder / ".gradebook.lock"), SharedFile(self.path)
        self._graded_before = {path.stem for path in self.feedback_folder.iterdir()}
        self._earlier_rows = len(self._read(self._file.read())[0].students)

    def add(self, person: Person, submission: Submission, flags: Sequence[str]) -> list[str]:
        """Save a student's results, and return what the teacher should hear about them."""
        with self._lock:
            entry = self._change(partial(self._enter, person, submission, flags))
            self._entries.append(entry)
            text = feedback_text(person.name, entry.submission)
            add_feedback(self.feedback_folder, entry.feedback_name, text)
        self.status = max(self.status, entry.submission.exit_status, int(not submission.grades))
        return [*submission.errors, *entry.flags, *entry.remarks]

    def finish(self) -> str:
        """Return a summary of the run."""
        with self._lock:
            kept = self._change(lambda marks, _: len(marks.students)) - len(self._entries)
        graded = [entry.submission for entry in self._entries if entry.submission.grades]
        text = f"Graded {len(graded)} of {len(self._entries)} students"
        if graded:
            points = sum(submission.points for submission in graded) / len(graded)
            possible = sum(submission.possible for submission in graded) / len(graded)
            perfect = sum(submission.points == submission.possible for submission in graded)
            text += (
                f": mean {points:.1f} of {round(possible, 1):g} points, {perfect} with full marks"
            )
        return f"{text}." + f" Rows kept from the earlier grading: {kept}." * (kept > 0)

    def _enter(
        self,
        person: Person,
        submission: Submission,
        flags: Sequence[str],
        marks: Marks,
        rows: dict[Person, Row],
    ) -> _Entry:
        remarks = []
        if person not in rows:
            if has_namesake(person, set(marks.students) - set(rows.values())):
                flags = [*flags, _NAMESAKE]
            if self._earlier_rows:
                remarks.append("This student is new in the gradebook.")
        row = _row_for(person, marks, rows)
        grades = {id: grade for id, grade in submission.grades.items() if row.takes(grade)}
        kept = [
            f"Lesson {grade.lesson.number} keeps its earlier mark, {row[id]}."
            for id, grade in submission.grades.items()
            if id not in grades
        ]
        submission = replace(submission, grades=grades, notes=submission.notes + kept)
        before = _points(row, submission)
        remarks += row.record(person, submission, flags)
        name = self._feedback_name(person, [other for other in marks.students if other is not row])
        return _Entry(person, submission, flags, before, _points(row, submission), remarks, name)

    def _change(self, edit: Callable[[Marks, dict[Person, Row]], T]) -> T:
        """Apply `edit` to the file as it is now, and again if someone saves it meanwhile."""
        while True:
            with suppress(SavedMeanwhileError):
                return self._try_to_change(edit)

    def _try_to_change(self, edit: Callable[[Marks, dict[Person, Row]], T]) -> T:
        content = self._file.read()
        marks, rows = self._read(content)
        before = [(row, row.points_in(row.marked), row.marked) for row in marks.students]
        if content != self._last_written:
            self._is_backed_up = not content
            self._enter_again(marks, rows)
        outcome = edit(marks, rows)
        if (changed := marks.as_bytes()) != content:
            replaces_points = any(row.points_in(those) != old for row, old, those in before)
            if not self._is_backed_up and (replaces_points or not self.backups):
                self._back_up(content)
            self._file.write(changed)
        self._last_written = changed
        return outcome

    def _read(self, content: bytes) -> tuple[Marks, dict[Person, Row]]:
        marks = read_marks(self.path, content, (person.name for person in self._people))
        rows = rows_of(self._people, marks.students, self._lessons)
        others = set(marks.students) - set(rows.values())
        for person in (p for p in self._people if p not in rows and not p.name.isascii()):
            for row in others:
                if is_garbled_form(row.name, person.name, person.name in self._graded_before):
                    raise TableError(
                        f'In {self.path}, "{row.name}" looks like "{person.name}" after a '
                        "spreadsheet has saved it in another code page. Correct that name, or add "
                        'a row if they are two students. Then save the file as "CSV UTF-8".'
                    )
        return marks, rows

    def _enter_again(self, marks: Marks, rows: dict[Person, Row]) -> None:
        """Enter again those of this run's marks that have gone from the file.

        A spreadsheet saves the file as it was when opened, without what we have added since.
        """
        for entry in self._entries:
            is_gone = entry.person not in rows
            row = _row_for(entry.person, marks, rows)
            if is_gone or _points(row, entry.submission) == entry.before != entry.after:
                row.record(entry.person, entry.submission, entry.flags)

    def _back_up(self, content: bytes) -> None:
        names = (self.path.with_name(f"gradebook-earlier-{n}.csv") for n in count(1))
        self.backups.append(next(path for path in names if not path.exists()))
        with replacing(self.backups[-1]) as file:
            file.write(content)
        self._is_backed_up = True

    def _feedback_name(self, person: Person, other_rows: list[Row]) -> str:
        others = [p.name for p in self._people if p != person] + [row.name for row in other_rows]
        is_shared = name_key(person.name) in map(name_key, others)
        return f"{person.name} {person.id}".strip() if is_shared else person.name.strip()


def _row_for(person: Person, marks: Marks, rows: dict[Person, Row]) -> Row:
    if person not in rows:
        rows[person] = Row({"student": as_text(person.name)})
        marks.rows.append(rows[person])
    return rows[person]


def _points(row: Row, submission: Submission) -> list[str]:
    return row.points_in([grade.lesson for grade in submission.grades.values()])
