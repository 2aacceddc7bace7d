"""One student's row, and how a grading changes it: only where it says something about a lesson."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ampcourse.course.catalog import LESSONS, Lesson
from ampcourse.course.grading.grader import LessonGrade, Submission
from ampcourse.course.grading.spreadsheets import (
    PLAIN_NUMBER,
    as_text,
    lasting_part,
    number_as_cell,
    number_in,
)
from ampcourse.course.grading.submissions.downloads import Person, System

# Each remark in a cell begins with what it is about, so that a later grading can replace its own.
_NO_LESSON = "Last hand-in"
_LABEL = re.compile(rf"(?:Lessons? \d+(?:, \d+)*|{_NO_LESSON}): ")
_MISSING = re.compile(r"Missing lessons: ([\d, ]+)\.")
_LONGEST_REMARK = 1000


@dataclass(eq=False)
class Row:
    """One student's line in the gradebook. `cells` has the teacher's own columns too."""

    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "").strip()

    @property
    def name(self) -> str:
        return self["student"].removeprefix("'")

    @property
    def id(self) -> str:
        return lasting_part(self["id"])

    @property
    def marked(self) -> list[Lesson]:
        return [lesson for lesson in LESSONS if self[lesson.id]]

    @property
    def system(self) -> System | None:
        return next((system for system in System if f": {system} " in self["hand_ins"]), None)

    def id_for(self, lesson: Lesson) -> str:
        """The id under which this lesson was handed in. In Moodle each assignment has another."""
        found = re.search(rf"Lesson {lesson.number}: (?:\w+ )?id (\S+)[,.]", self["hand_ins"])
        return lasting_part(found[1]) if found else ""

    def points_in(self, lessons: Sequence[Lesson]) -> list[str]:
        exercises = [self[exercise.id] for lesson in lessons for exercise in lesson.exercises]
        return [self[lesson.id] for lesson in lessons] + exercises

    def takes(self, grade: LessonGrade) -> bool:
        """Whether this grade may replace the row's mark.

        Points are replaced only by answers that were all checked, and never by an absence.
        """
        mark = self[grade.lesson.id]
        return (grade.is_attempted and not grade.unchecked) or not mark or number_in(mark) == 0

    def record(self, person: Person, submission: Submission, flags: Sequence[str]) -> list[str]:
        """Enter the grades, and return a sentence about each earlier mark that they meet."""
        grades = list(submission.grades.values())
        graded = {grade.lesson.number for grade in grades}
        missing = self._missing() - graded | {g.lesson.number for g in grades if g.name is None}
        self._renew("problems", graded, submission.errors)
        if missing:
            self.cells["problems"] = (
                f"{self['problems']} Missing lessons: {_list(missing)}.".strip()
            )
        self._renew("flags", graded, flags)
        self._renew("hand_ins", graded, _hand_ins(person, graded))
        if person.id:
            self.cells["id"] = (
                person.id if PLAIN_NUMBER.fullmatch(person.id) else as_text(person.id)
            )
        self.cells["late"] = {True: "yes", False: "no", None: ""}[person.late]
        self.cells["submitted"] = as_text(person.submitted)

        total = number_in(self["total"])
        exercises = [exercise for lesson in self.marked for exercise in lesson.exercises]
        sums = (self._sum_of(part.id for part in parts) for parts in (self.marked, exercises))
        is_total_by_hand = total is not None and total not in sums
        remarks = [remark for grade in grades if (remark := self._enter(grade))]
        if grades:
            counted = [lesson for lesson in self.marked if number_in(self[lesson.id]) is not None]
            self.cells["total"] = number_as_cell(self._sum_of(lesson.id for lesson in counted))
            self.cells["possible"] = str(sum(lesson.points for lesson in counted))
            if is_total_by_hand:
                remarks.append(
                    f"The total was {total:g}, and is the sum of the lessons again. To change it "
                    "for good, change a lesson's mark."
                )
        return remarks

    def note_earlier_hand_ins(self) -> None:
        """Fill in the column `hand_ins` for a row from an older gradebook.

        Version 1 of the gradebook had one hand-in a row, and so no column for them all.
        """
        late = {"yes": True, "no": False}.get(self["late"])
        submitted = self["submitted"].removeprefix("'")
        system = System.CANVAS if late is not None else System.GRADESCOPE if submitted else None
        person = Person(self.name, self.id, late, submitted, system)
        self.cells["hand_ins"] = " ".join(_hand_ins(person, self._handed_in()))

    def _enter(self, grade: LessonGrade) -> str:
        lesson, earlier = grade.lesson, self[grade.lesson.id]
        # An exercise that was not checked stays blank, since a zero would pass for the student's.
        points = {
            exercise.id: "" if exercise in grade.unchecked else str(grade.points_for(exercise))
            for exercise in lesson.exercises
        }
        is_same_work = all(number_in(self[id]) == number_in(cell) for id, cell in points.items())
        self.cells |= points
        if number_in(earlier) == grade.points:
            return ""
        if earlier and is_same_work:
            return f"Lesson {lesson.number} earns {grade.points} again, so your {earlier} stays."
        self.cells[lesson.id] = str(grade.points)
        return earlier and f"Lesson {lesson.number} goes from {earlier} to {grade.points}."

    def _sum_of(self, columns: Iterable[str]) -> float:
        return round(sum(number_in(self[column]) or 0 for column in columns), 2)

    def _missing(self) -> set[int]:
        return _numbers_in(" ".join(_MISSING.findall(self["problems"])))

    def _handed_in(self) -> set[int]:
        return {lesson.number for lesson in self.marked} - self._missing()

    def _renew(self, column: str, graded: set[int], sentences: Sequence[str]) -> None:
        """Replace the remarks on the graded lessons. One without a label is about all so far."""
        kept, so_far = [], self._handed_in() or self._missing()
        for remark in re.split(f"(?={_LABEL.pattern})", _MISSING.sub("", self[column])):
            label = _LABEL.match(remark)
            about = _numbers_in(label[0]) if label else so_far
            if not about <= graded:
                kept.append(remark.strip())
        ours = f"Lesson{'s' * (len(graded) > 1)} {_list(graded)}" if graded else _NO_LESSON
        general = " ".join(sentence for sentence in sentences if not _LABEL.match(sentence))
        new = [*filter(_LABEL.match, sentences), *[f"{ours}: {general}"] * bool(general)]
        # Where semicolons separate columns, what follows one could start a formula.
        new = [" ".join(remark.replace(";", ",").split())[:_LONGEST_REMARK] for remark in new]
        self.cells[column] = " ".join(dict.fromkeys(kept + new)).strip()


def _hand_ins(person: Person, lessons: set[int]) -> list[str]:
    who = person.id and f"{person.system or ''} id {person.id}".strip()
    facts = ", ".join(filter(None, [who, "late" * bool(person.late), person.submitted]))
    return [f"Lesson {number}: {facts}." for number in sorted(lessons) if facts]


def _numbers_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"\d+", text)))


def _list(numbers: set[int]) -> str:
    return ", ".join(map(str, sorted(numbers)))
