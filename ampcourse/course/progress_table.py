"""A learner's points as a table: one lesson's exercises, or all lessons."""

import html
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ampcourse.course.catalog import LESSONS, Lesson

Test = dict[str, Any]  # One exercise in the results that `grade --json` writes


@dataclass(frozen=True, repr=False)
class ProgressTable:
    """Shows itself as HTML in a notebook, and as text elsewhere."""

    rows: Sequence[tuple[str, str, str]]  # The last one is the total.

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {points}  {state}".rstrip() for name, points, state in self.rows)

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            shown = (f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)
            return f"<tr>{''.join(shown)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows[:-1])
        return f"<table>{body}{row(self.rows[-1], 'th')}</table>"


def progress_table(tests: Sequence[Test], lesson: Lesson | None) -> ProgressTable:
    def tests_of(one: Lesson) -> list[Test]:
        return [test for test in tests if test["name"].startswith(f"{one.id}:")]

    if lesson is None:
        rows = [
            (f"{n.number}. {n.title}", _points(tests_of(n)), "") for n in LESSONS if tests_of(n)
        ]
    else:
        rows = [
            (f"{lesson.number}.{number} {exercise.title}", _points([test]), _state(test))
            for number, (exercise, test) in enumerate(
                zip(lesson.exercises, tests_of(lesson), strict=False), start=1
            )
        ]
        missing = "" if rows else "Its notebook is not in the course folder."
        rows.append((f"Lesson {lesson.number}", _points(tests_of(lesson)), missing))
    return ProgressTable([*rows, ("Total", _points(tests), "")])


def _points(tests: Sequence[Test]) -> str:
    return f"{sum(test['score'] for test in tests)}/{sum(test['max_score'] for test in tests)}"


def _state(test: Test) -> str:
    """Return the verdict, such as "Wrong", which is the first sentence of a test's output."""
    return str(test["output"]).partition(".")[0]
