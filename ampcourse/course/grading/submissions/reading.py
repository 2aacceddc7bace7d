"""Read a notebook as people leave it. Only the code has to be intact, so nothing is validated."""

import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ampcourse._files import text_of
from ampcourse.course.catalog import LESSONS, Lesson

MAX_MEGABYTES = 50


class UnreadableNotebookError(ValueError):
    def __init__(self, path: Path | str, cause: str) -> None:
        super().__init__(f"Cannot read {path}: {cause}")
        self.cause = cause


@dataclass(frozen=True)
class CodeCell:
    number: int
    source: str
    tags: frozenset[str]

    @property
    def label(self) -> str:
        first_line = self.source.strip().partition("\n")[0]
        return f"Cell {self.number} ({first_line[:40]}{'...' if len(first_line) > 40 else ''})"


@dataclass(frozen=True)
class Notebook:
    path: Path
    name: str
    cells: tuple[CodeCell, ...]
    lessons: tuple[Lesson, ...]  # Mostly one, but a learner may have pasted two together
    python: str  # The version that it was last run with, if it says so


def notebooks_in(folder: Path) -> list[Path]:
    """The notebooks directly in a folder. Hidden ones are other programs' leftovers."""
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() == ".ipynb" and not path.name.startswith(".") and not path.is_dir()
    )


@cache
def original_cells(lesson: Lesson) -> tuple[CodeCell, ...]:
    return read_notebook(lesson.notebook).cells


def read_notebook(path: Path, name: str | None = None) -> Notebook:
    """Read a notebook, or raise UnreadableNotebookError.

    `name` is what messages call it, if its path would mean nothing to its author.
    """
    try:
        return _read_notebook(path, name or path.name)
    except UnreadableNotebookError as error:
        raise UnreadableNotebookError(name or path, error.cause) from None


def _read_notebook(path: Path, name: str) -> Notebook:
    document = _read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("cells"), list):
        raise UnreadableNotebookError(path, "it is JSON, but not a notebook with a list of cells.")
    cells = []
    for number, cell in enumerate(document["cells"], start=1):
        if not isinstance(cell, dict):
            raise UnreadableNotebookError(path, f"entry {number} of its cells is not a cell.")
        if cell.get("cell_type") != "code":
            continue
        lines = cell.get("source") or ""
        if not isinstance(lines, str | list) or not all(isinstance(line, str) for line in lines):
            raise UnreadableNotebookError(path, f"the source of cell {number} is not text.")
        source = "".join(lines).replace("\r\n", "\n").lstrip("\ufeff")
        tags = _lookup(cell, "metadata", "tags")
        tags = frozenset(map(str, tags)) if isinstance(tags, list) else frozenset()
        if source.strip():
            cells.append(CodeCell(number, source.encode(errors="replace").decode(), tags))
    claimed = _lookup(document, "metadata", "ampcourse", "lesson")
    python = re.match(r"\d+\.\d+|", str(_lookup(document, "metadata", "language_info", "version")))
    lessons = _identify_lessons(cells, claimed, path)
    return Notebook(path, name, tuple(cells), lessons, python[0] if python else "")


def _read_json(path: Path) -> Any:
    try:
        size = path.stat().st_size
        if not path.is_file():
            raise UnreadableNotebookError(path, "it is not a regular file.")
        if size > MAX_MEGABYTES * 2**20:
            raise UnreadableNotebookError(
                path,
                f"it is too large: {size / 2**20:.0f} MB, and the limit is {MAX_MEGABYTES} MB. "
                "Clear its outputs (Edit > Clear Outputs of All Cells) and save it again.",
            )
        content = path.read_bytes()
    except OSError as error:
        raise UnreadableNotebookError(path, f"{error.strerror}.") from None

    text = text_of(content)
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        cause = f"it is not valid JSON ({error.msg}, line {error.lineno}). Was it cut off?"
    except (RecursionError, ValueError):
        cause = "its JSON is nested too deeply or holds an absurdly long number."
    if not text.strip():
        cause = "the file is empty."
    elif re.search(r"^<{7} ", text, re.MULTILINE):
        cause = "it has git conflict markers (<<<<<<<). Resolve the conflict first."
    elif not text.lstrip().startswith(("{", "[")):
        cause = "it is not JSON, as a notebook is. Use the .ipynb file itself, not an export of it."
    raise UnreadableNotebookError(path, cause)


def _lookup(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _identify_lessons(cells: list[CodeCell], claimed: object, path: Path) -> tuple[Lesson, ...]:
    """Go by the code, since files get renamed and metadata gets stripped or copied along."""
    code = "\n".join(cell.source for cell in cells)
    named = set(re.findall(r"""(?:\bdef\s+|\bclass\s+|\bcheck\(["']?)(\w+)""", code))

    def evidence(lesson: Lesson) -> tuple[int, bool, bool]:
        exercises = sum(exercise.id in named for exercise in lesson.exercises)
        return exercises, claimed == lesson.id, lesson.id in path.stem.lower()

    likeliest = max(LESSONS, key=evidence)
    # One name could be a helper's, as `quantise` is, so another lesson needs most of its own.
    others = [lesson for lesson in LESSONS if 2 * evidence(lesson)[0] > len(lesson.exercises)]
    return tuple(dict.fromkeys([likeliest, *others])) if any(evidence(likeliest)) else ()


def is_untouched(notebook: Notebook, lesson: Lesson) -> bool:
    return [cell.source for cell in notebook.cells] == [c.source for c in original_cells(lesson)]
