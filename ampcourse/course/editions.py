"""Tell a learner's own cells from the lesson's, in a notebook of this or an earlier version."""

import ast
import json
import re
import warnings
from typing import Any

from ampcourse._files import text_of
from ampcourse.course.catalog import Lesson

Cell = dict[str, Any]


class UnknownCellsError(ValueError):
    """Nothing in a notebook says which of its cells are the learner's."""


def has_todays_text(content: bytes, lesson: Lesson) -> bool:
    """Whether the notebook has each of today's cells, or an answer in its place."""
    cells = _cells(content, lesson)
    sources, answered = set(map(_source, cells)), {_id(c) for c in own_cells(content, lesson)}
    return all(_source(cell) in sources or _id(cell) in answered for cell in _todays(lesson))


def own_cells(content: bytes, lesson: Lesson) -> list[Cell]:
    """The answers, and the cells that the learner has added."""
    todays = _todays(lesson)
    return [cell for cell in _cells(content, lesson) if _is_own(cell, todays, lesson)]


def with_answers(content: bytes, lesson: Lesson) -> bytes:
    """Today's notebook with the answers of an earlier one.

    Each added cell goes before the answer that followed it, which may need what it defines.
    """
    notebook = json.loads(lesson.notebook.read_bytes())
    todays, cells = _todays(lesson), notebook["cells"]
    answers = {cell["id"]: cell for cell in cells if cell["id"] in _exercise_ids(lesson)}
    added: list[Cell] = []
    for number, cell in enumerate(_cells(content, lesson)):
        if place := answers.pop(_id(cell), None):
            cells[cells.index(place) : cells.index(place)] = added
            added = []
            if _is_own(cell, todays, lesson):
                place["source"] = cell["source"]
        elif _is_own(cell, todays, lesson):
            added.append(_as_added(cell, number))
    notebook["cells"] = cells + added
    return f"{json.dumps(notebook, indent=1, sort_keys=True)}\n".encode()


def _as_added(cell: Cell, number: int) -> Cell:
    """Copy a cell as one that the learner added, without the id and tags of a lesson's cell."""
    unrun: Cell = {"outputs": [], "execution_count": None} if cell["cell_type"] == "code" else {}
    return cell | unrun | {"id": f"own-{number}", "metadata": {}}


def _is_own(cell: Cell, todays: list[Cell], lesson: Lesson) -> bool:
    source, ids = _source(cell), _exercise_ids(lesson)
    if not source or source in map(_source, todays):
        return False
    if _id(cell) in ids:
        stub = next(today for today in todays if today["id"] == _id(cell))
        return _without_docstrings(source) != _without_docstrings(_source(stub))
    defines_an_answer = re.search(rf"^(def|class) ({'|'.join(ids)})\b", source, re.MULTILINE)
    return not _is_the_lessons(cell, lesson) or bool(defines_an_answer)


def _is_the_lessons(cell: Cell, lesson: Lesson) -> bool:
    """Whether a cell has an id that the build gives. An editor makes up random ones."""
    exercises = "|".join(_exercise_ids(lesson))
    return bool(
        re.fullmatch(rf"{lesson.topic}-\d+|progress|({exercises})(-check|-hint)?", _id(cell))
    )


def _without_docstrings(code: str) -> str:
    """Drop the docstrings from code, since a later version may explain a task in other words."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's remarks on the learner's code
            tree = ast.parse(code)
    except (SyntaxError, ValueError):
        return code
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    # A learner may have begun with comments, and the tree has none.
    return "\n".join([ast.dump(tree), *re.findall(r"#.*", code)])


def _cells(content: bytes, lesson: Lesson) -> list[Cell]:
    try:
        cells: list[Cell] = json.loads(text_of(content), strict=False)["cells"]
        known = [c for c in cells if _source(c) and c["cell_type"] and _is_the_lessons(c, lesson)]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UnknownCellsError("it is damaged, or no notebook") from None
    if not known:
        raise UnknownCellsError("its cells have lost the ids that the lesson gave them")
    return cells


def _todays(lesson: Lesson) -> list[Cell]:
    return _cells(lesson.notebook.read_bytes(), lesson)


def _exercise_ids(lesson: Lesson) -> list[str]:
    return [exercise.id for exercise in lesson.exercises]


def _id(cell: Cell) -> str:
    """Return a cell's id, which Colab keeps among the metadata."""
    return str(cell.get("id") or cell.get("metadata", {}).get("id", ""))


def _source(cell: Cell) -> str:
    return "".join(cell["source"]).replace("\r\n", "\n").strip()
