"""The sheets through which Canvas and Moodle take marks back: who is on them, and in which cell."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ampcourse.course.grading.spreadsheets import (
    Table,
    TableError,
    lasting_part,
    number_in,
    plain,
    read_table,
)
from ampcourse.course.grading.submissions.downloads import System

_ASSIGNMENT = re.compile(r"(?P<title>.*) \((?P<id>\d+)\)", re.DOTALL)
_CANVAS_BEGINNINGS = (["Student", "ID"], ["LastName", "FirstName", "ID"])
_MOODLE_NEEDS = ("Identifier", "Grade", "Last modified (grade)")
_OTHER_IDS = ("sis user id", "sis login id", "email address", "id number", "username")


@dataclass(eq=False)
class Entry:
    """A student's line. `obstacle` says why no mark may go into it."""

    cells: list[str]
    name: str
    id: str
    other_ids: set[str]
    group: str = ""
    obstacle: str = ""


@dataclass
class Sheet:
    """A grade sheet from Canvas or Moodle.

    `column` is the place of the marks, and `maximum` is 0 if the assignment has none.
    """

    system: System
    table: Table
    column: int
    maximum: float
    entries: list[Entry]

    def as_bytes(self) -> bytes:
        """Return the sheet as a UTF-8 file with commas, which both systems take in any country."""
        text = io.StringIO()
        csv.writer(text).writerows([self.table.header, *self.table.lines])
        return text.getvalue().encode()


def read_canvas_sheet(path: Path, assignment: str | None, names: Iterable[str]) -> Sheet:
    table = read_table(path, path.read_bytes(), lambda cells: "section" in cells, names)
    again = "Use the file from Grades > Export in Canvas, as it is."
    if not table or not any(table.header[: len(first)] == first for first in _CANVAS_BEGINNINGS):
        raise TableError(f"{path} lacks Canvas's columns Student, ID and Section. {again}")
    possible = next((line for line in table.lines if "Points Possible" in line[0]), None)
    if not possible:
        raise TableError(f'{path} lacks the line "Points Possible". {again}')
    column, id_column = _assignment(path, table.header, assignment), table.header.index("ID")
    obstacles = {"ex": "is excused in Canvas", "n/a": "cannot be given this assignment's mark"}
    entries = [
        Entry(
            line,
            ", ".join(line[:id_column]),
            lasting_part(line[id_column]),
            _other_ids(table, line),
            obstacle=obstacles.get(plain(line[column]), ""),
        )
        for line in table.lines
        if line[id_column].strip()
    ]
    return Sheet(System.CANVAS, table, column, _maximum(path, possible[column]), entries)


def _assignment(path: Path, header: list[str], wanted: str | None) -> int:
    found = {n: match for n, text in enumerate(header) if (match := _ASSIGNMENT.fullmatch(text))}
    chosen = [
        place
        for place, match in found.items()
        if wanted is None or plain(wanted) in map(plain, (match[0], match["title"], match["id"]))
    ]
    if len(chosen) == 1:
        return chosen[0]
    if not found:
        raise TableError(f"{path} has no assignment. Publish one in Canvas, and export again.")
    listed = ", ".join(f'"{match[0]}"' for match in found.values())
    raise TableError(f"Choose one assignment with --assignment. {path} has {listed}.")


def read_moodle_sheet(path: Path, names: Iterable[str]) -> Sheet:
    table = read_table(path, path.read_bytes(), lambda cells: "identifier" in cells, names)
    if not table or not set(_MOODLE_NEEDS) <= set(table.header):
        raise TableError(
            f"{path} lacks Moodle's columns {', '.join(_MOODLE_NEEDS)}. Use the assignment's "
            "grading worksheet as it is, and have Moodle in English to download and to upload it."
        )
    headings, entries, maxima = list(map(plain, table.header)), [], set()
    if "maximum grade" not in headings:
        raise TableError(f"{path} has no maximum grade. Have Moodle grade in points, not a scale.")
    column = table.header.index("Grade")
    for line in table.lines:
        # In English, Moodle would read the 57,5 that a spreadsheet has saved as 57.
        line[column] = line[column].replace(",", ".")
        cell = dict(zip(headings, line, strict=True))
        if number := re.fullmatch(r"Participant (\d+)", cell["identifier"]):
            is_locked = plain(cell.get("grade can be changed", "")) == "no"
            entry = Entry(
                line, cell.get("full name") or number[0], number[1], _other_ids(table, line)
            )
            entry.group, entry.obstacle = cell.get("group", ""), "has a locked grade" * is_locked
            entries.append(entry)
            maxima.add(_maximum(path, cell["maximum grade"]))
    if len(maxima) != 1:
        raise TableError(f"{path} does not list one assignment's participants. Download it again.")
    return Sheet(System.MOODLE, table, column, maxima.pop(), entries)


def _other_ids(table: Table, line: list[str]) -> set[str]:
    cells = (
        cell for name, cell in zip(table.header, line, strict=True) if plain(name) in _OTHER_IDS
    )
    return {plain(lasting_part(cell)) for cell in cells} - {""}


def _maximum(path: Path, cell: str) -> float:
    maximum = number_in(cell) if cell.strip() else 0
    if maximum is None:
        raise TableError(f'{path} gives the most points as "{cell}", which is no plain number.')
    return maximum
