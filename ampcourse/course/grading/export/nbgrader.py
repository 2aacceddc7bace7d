"""Write lessons as nbgrader wants an instructor's notebooks: solved, with the solutions marked."""

import re
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from ampcourse._files import replacing
from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.planning import SETUP_TAG

_STUB = re.compile(r"^( *)# YOUR CODE HERE\n *raise NotImplementedError$", re.MULTILINE)


def export_nbgrader(course_folder: Path, lessons: Sequence[Lesson]) -> dict[Path, bool]:
    """Make one assignment of each lesson. Return whether each file is new, or was left alone."""
    written = {}
    for lesson in lessons:
        path = course_folder / "source" / lesson.id / lesson.file_name
        written[path] = not path.exists()
        if written[path]:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as file:
                file.write(nbformat.writes(_instructor_version(lesson)).encode())
    return written


def _instructor_version(lesson: Lesson) -> NotebookNode:
    notebook = nbformat.read(lesson.notebook, as_version=4)
    solved = {cell.id: cell.source for cell in nbformat.read(lesson.solution, as_version=4).cells}
    for cell in notebook.cells:
        if cell.metadata.get("nbgrader", {}).get("solution"):
            cell.source = _with_markers(cell.source, solved[cell.id])
        elif SETUP_TAG in cell.metadata.get("tags", []):
            # nbgrader restores a locked cell before it grades, and this one imports `check`.
            cell.metadata["nbgrader"] = {
                "schema_version": 3,
                "grade_id": cell.id,
                "locked": True,
                **dict.fromkeys(("solution", "grade", "task"), False),
            }
    return notebook


def _with_markers(stub: str, solution: str) -> str:
    """Return the solution with nbgrader's markers around the lines that the learner writes.

    Without markers nbgrader would clear the whole cell, with its signature and docstring.

    An installed package lacks the lessons' sources, so the regions come from comparing the two.
    """
    parts = _STUB.split(stub)
    given, indents = parts[::2], parts[1::2]
    match = re.fullmatch("(.*?)".join(map(re.escape, given)), solution, re.DOTALL)
    if not match:
        raise ValueError(f"This solution does not fit its exercise's cell:\n{solution}")
    regions = [
        f"{indent}### BEGIN SOLUTION\n{code}\n{indent}### END SOLUTION{after}"
        for indent, code, after in zip(indents, match.groups(), given[1:], strict=True)
    ]
    return given[0] + "".join(regions)
