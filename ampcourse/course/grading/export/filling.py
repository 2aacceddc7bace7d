"""Put the gradebook's marks into a sheet. A mark whose owner is in doubt is named, and left out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.export.sheets import Entry, Sheet
from ampcourse.course.grading.gradebook.matching import name_key
from ampcourse.course.grading.gradebook.row import Row
from ampcourse.course.grading.spreadsheets import TableError, number_as_cell, number_in, plain
from ampcourse.course.grading.submissions.downloads import System


@dataclass
class Outcome:
    """The result of filling in a sheet. Each of the `problems` is a mark that was not entered."""

    entered: int = 0
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class _NotEnteredError(Exception):
    """Raised for a mark that cannot go into the sheet.

    The message completes a sentence that begins with the student's name.
    """


def fill_in(sheet: Sheet, rows: Sequence[Row], lessons: Sequence[Lesson]) -> Outcome:
    """Enter the sum of the lessons' marks, scaled to the assignment's maximum."""
    if sheet.system is System.MOODLE:
        _require_the_right_worksheet(sheet, rows, lessons)
    outcome, possible = Outcome(), sum(lesson.points for lesson in lessons)
    if sheet.maximum and sheet.maximum != possible:
        outcome.notes.append(f"The {possible} points are scaled to the sheet's {sheet.maximum:g}.")
    # Lesson by lesson, since a student can be in a group's row in one week and alone in the next.
    sources: dict[Entry, dict[Lesson, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for lesson in lessons:
        for row in (row for row in rows if row[lesson.id]):
            try:
                for entry in _entries_of(row, lesson, sheet):
                    sources[entry][lesson].append(row)
                    outcome.notes += _doubts(row, lesson, entry)
            except _NotEnteredError as why:
                outcome.problems.append(f"{row.name} {row.id}".strip() + f" {why}.")
    for entry in sources:
        try:
            mark, earlier = _mark(entry, sources[entry], lessons, sheet), entry.cells[sheet.column]
        except _NotEnteredError as why:
            outcome.problems.append(f"{entry.name} {why}.")
            continue
        if earlier.strip() and number_in(earlier) != number_in(mark):
            outcome.notes.append(f"{entry.name} goes from {earlier} to {mark}.")
        entry.cells[sheet.column] = mark
        outcome.entered += 1
    if others := [entry.name for entry in sheet.entries if entry not in sources]:
        outcome.notes.append(f"No mark was found for: {'; '.join(others)}.")
    return Outcome(outcome.entered, *map(_once_each, (outcome.notes, outcome.problems)))


def _once_each(sentences: list[str]) -> list[str]:
    return list(dict.fromkeys(sentences))


def _require_the_right_worksheet(
    sheet: Sheet, rows: Sequence[Row], lessons: Sequence[Lesson]
) -> None:
    """Raise if the worksheet is that of another assignment.

    The worksheets of all weeks look alike, but for the participants' numbers.
    """
    numbers = {entry.id for entry in sheet.entries}
    met = Counter(lesson for row in rows for lesson in row.marked if row.id_for(lesson) in numbers)
    for other, count in met.most_common(1):
        if count > 2 * max(met[lesson] for lesson in lessons):
            raise TableError(
                f"This worksheet belongs to the assignment in which lesson {other.number} was "
                "handed in. Use another worksheet, or other --lessons."
            )


def _entries_of(row: Row, lesson: Lesson, sheet: Sheet) -> list[Entry]:
    if members := [entry for entry in sheet.entries if _is_group_of(row, entry)]:
        return members
    for found in filter(None, _candidates(row, lesson, sheet)):
        if len(found) > 1:
            raise _NotEnteredError(f"could be any of {len(found)} students on the sheet")
        return found
    raise _NotEnteredError("is not on the sheet")


def _candidates(row: Row, lesson: Lesson, sheet: Sheet) -> Iterator[list[Entry]]:
    """Yield those whom each sign points to, the surest sign first."""
    if row.id and row.system in (sheet.system, None):
        if sheet.system is System.CANVAS:
            yield [entry for entry in sheet.entries if entry.id == row.id]
            if row.system:
                return  # Anyone else of this name is a namesake.
        else:
            # The number alone is not enough, since it may be a group's.
            number, is_blind = row.id_for(lesson) or row.id, row.name.endswith("Participant")
            yield [e for e in sheet.entries if e.id == number and (is_blind or _is_named(row, e))]
    own_ids = {name_key(row.name), plain(row.id) if row.system is not System.MOODLE else ""}
    yield [entry for entry in sheet.entries if own_ids & entry.other_ids]
    yield [entry for entry in sheet.entries if _letters(row.name) in _spellings(entry.name)]


def _is_group_of(row: Row, entry: Entry) -> bool:
    return _letters(row.name) == _letters(entry.group) != ""


def _is_named(row: Row, entry: Entry) -> bool:
    """Whether a row has this entry's name.

    Moodle may put the name of a group before the student's.
    """
    return _letters(row.name).endswith(tuple(_spellings(entry.name)))


def _words(name: str) -> list[str]:
    """Split a name into its words, since each system drops punctuation in its own way."""
    return re.findall(r"[^\W_]+", plain(name))


def _letters(name: str) -> str:
    return "".join(_words(name))


def _spellings(name: str) -> set[str]:
    """Return the name's letters for each rotation of its words: a family name may come first."""
    words = _words(name)
    return {"".join(words[place:] + words[:place]) for place in range(len(words))}


def _doubts(row: Row, lesson: Lesson, entry: Entry) -> Iterator[str]:
    if row.system is System.CANVAS and not _is_named(row, entry):
        yield f"{entry.name} gets the mark of {row.name}, who has the same id."
    points = [number_in(row[exercise.id]) for exercise in lesson.exercises]
    known, mark = [number for number in points if number is not None], row[lesson.id]
    if known and (len(known) < len(points) or round(sum(known), 2) != number_in(mark)):
        yield (
            f"{row.name} gets the gradebook's {mark} for lesson {lesson.number}, where "
            f"{len(known)} of its {len(points)} exercises have points, {sum(known):g} in all."
        )


def _mark(
    entry: Entry, sources: dict[Lesson, list[Row]], lessons: Sequence[Lesson], sheet: Sheet
) -> str:
    if entry.obstacle:
        raise _NotEnteredError(entry.obstacle)
    cells = [_only_mark(sources[lesson], lesson) for lesson in lessons]
    if sheet.system is System.CANVAS and set(map(plain, cells)) <= {"ex", "excused"}:
        return "EX"
    points = 0.0
    for lesson, cell in zip(lessons, cells, strict=True):
        if (number := number_in(cell)) is None:
            raise _NotEnteredError(f'has "{cell}" for lesson {lesson.number}, which is no number')
        points += number
    possible = sum(lesson.points for lesson in lessons)
    if sheet.system is System.MOODLE and not 0 <= points <= possible:
        raise _NotEnteredError(f"has {points:g} of {possible} points, which Moodle would skip")
    return number_as_cell(points * (sheet.maximum or possible) / possible)


def _only_mark(rows: list[Row], lesson: Lesson) -> str:
    if not rows:
        raise _NotEnteredError(f"has no mark for lesson {lesson.number}. Give one, if only a 0")
    if len(rows) > 1:
        names = " and ".join(row.name for row in rows)
        raise _NotEnteredError(f"has marks for lesson {lesson.number} as {names}. Keep one")
    return rows[0][lesson.id]
