"""The file gradebook.csv, read as the teacher left it and written for a spreadsheet."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ampcourse.course.catalog import LESSONS
from ampcourse.course.grading.gradebook.row import Row
from ampcourse.course.grading.spreadsheets import PLAIN_NUMBER, TableError, plain, read_table

FILE_NAME, FEEDBACK_FOLDER = "gradebook.csv", "feedback"

_FIRST = ("student", "total", "possible")
_LAST = ("problems", "flags", "id", "late", "submitted", "hand_ins")
_POINTS = (
    *(lesson.id for lesson in LESSONS),
    *(exercise.id for lesson in LESSONS for exercise in lesson.exercises),
)
_OURS = (*_FIRST, *_POINTS, *_LAST)


@dataclass
class Marks:
    """All that the file holds. A row without a name, such as one of averages, is the teacher's."""

    columns: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    titles: list[list[str]] = field(default_factory=list)

    @property
    def students(self) -> list[Row]:
        return [row for row in self.rows if row.name]

    def as_bytes(self) -> bytes:
        columns, table = self._columns_in_use(), io.StringIO()
        writer = csv.writer(table, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows([*self.titles, columns])
        for row in sorted(self.rows, key=lambda r: (not r.name, r.name.casefold(), r.name, r.id)):
            cells = (row.cells.get(column, "") for column in columns)
            writer.writerow(int(c) if PLAIN_NUMBER.fullmatch(c) else c for c in cells)
        # Without the byte order mark, Excel does not take the file for UTF-8.
        return table.getvalue().encode("utf-8-sig", "backslashreplace")

    def _columns_in_use(self) -> list[str]:
        """Return the columns to write. A new one goes after its forerunner in the usual order."""
        columns, previous = list(self.columns), None
        used = {*columns, *_FIRST, *_LAST}.union(*(row.cells for row in self.rows))
        for column in filter(used.__contains__, _OURS):
            if column not in columns:
                columns.insert(columns.index(previous) + 1 if previous else 0, column)
            previous = column
        return columns


def read_marks(path: Path, content: bytes, names: Iterable[str] = ()) -> Marks:
    """Parse the content of a gradebook. `names` are those of students whom the caller knows of."""
    if not content.strip():
        return Marks()
    earlier = (file.stem for file in path.with_name(FEEDBACK_FOLDER).glob("*"))
    table = read_table(path, content, lambda cells: "student" in cells, [*names, *earlier])
    if table is None:
        raise TableError(
            f'{path} has no column "student", so its rows cannot be kept. Give the column of names '
            "that heading again, or use another folder for the results."
        )
    # A heading that has gained a capital or a space is still ours, unless ours is there too.
    ours = {column.casefold(): column for column in _OURS if column not in table.header}
    headings = [ours.pop(plain(heading).replace(" ", "_"), heading) for heading in table.header]
    columns = [
        f"{heading} ({place + 1})" if heading in headings[:place] else heading
        for place, heading in enumerate(headings)
    ]
    marks = Marks(
        columns, [Row(dict(zip(columns, line, strict=True))) for line in table.lines], table.above
    )
    if "hand_ins" not in columns:
        for row in marks.students:
            row.note_earlier_hand_ins()
    return marks
