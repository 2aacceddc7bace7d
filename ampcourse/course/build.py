"""Generate the learner's notebook and the executed solution from a lesson's source.

Run it in a checkout: python -m ampcourse.course.build [--draft] [LESSON ...]
docs/writing-a-lesson.md describes the sources.
"""

import argparse
import ast
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from ampcourse._install import bundled
from ampcourse.course.catalog import LESSONS, Lesson, UnknownNameError, find_exercise, find_lesson
from ampcourse.course.cataloguing import (
    LessonError,
    collect_lessons,
    require_only_additions,
    write_catalog,
)
from ampcourse.course.grading.planning import DEMO_TAG, SETUP_TAG
from ampcourse.course.pages import from_a_subfolder, link_to, make_pages, navigation

SOLUTION_REGION = re.compile(
    r"^(?P<indent> *)# BEGIN SOLUTION\n(?P<code>.*?\n) *# END SOLUTION$", re.MULTILINE | re.DOTALL
)
_STUB = r"\g<indent># YOUR CODE HERE\n\g<indent>raise NotImplementedError"
# A cell with this tag is a demonstration that calls the reader's own answers.
USE_TAG = "use"
# Each of these has its own import, so that it also works right after a restart.
_HINT = """\
from ampcourse.course import hint

# Stuck? Remove the # below and run this cell.
#hint("{name}")"""
_PROGRESS = """\
from ampcourse.course import progress

# To see your points, save this notebook, remove the # below and run this cell.
#progress({number})"""
_LOADING = """\
import ampcourse.course

ampcourse.course.load_libraries()  # takes some seconds, and finishes even if you stop the cell

"""


def source_of(lesson: Lesson) -> Path:
    return bundled("notebooks", "source", f"{lesson.id}.py")


def generate(lesson: Lesson, solved: bool) -> NotebookNode:
    cells = []
    for position, cell in enumerate(jupytext.read(source_of(lesson), fmt="py:percent").cells):
        for made in _expand(cell, solved):
            made.id = made.metadata.pop("id", f"{lesson.topic}-{position}")
            cells.append(made)
    _add_links(lesson, cells)
    first_code = next(cell for cell in cells if cell.cell_type == "code")
    first_code.source = _LOADING + first_code.source
    if solved:
        cells[0].source = cells[0].source.replace("\n", " (solution)\n", 1)
    else:
        offer = _PROGRESS.format(number=lesson.number)
        cells.append(new_code_cell(offer, id="progress", metadata={"tags": [DEMO_TAG]}))
    for cell in cells:
        if solved and cell.cell_type == "markdown":
            cell.source = from_a_subfolder(cell.source)
    kernel = {"name": "python3", "display_name": "Python 3 (ipykernel)", "language": "python"}
    metadata = {"kernelspec": kernel, "ampcourse": {"lesson": lesson.id}}
    return new_notebook(cells=cells, metadata=metadata)


def _add_links(lesson: Lesson, cells: list[NotebookNode]) -> None:
    """Put the navigation under the title, and end on the next lesson if the source does not."""
    cells[0].source += f"\n\n{navigation(lesson)}"
    closing = [cell for cell in cells if cell.cell_type == "markdown"][-1]
    for following in LESSONS[lesson.number + 1 :][:1]:
        if f"]({following.file_name})" not in closing.source:
            closing.source += f"\n\n**Next:** {link_to(following)}"


def _expand(cell: NotebookNode, solved: bool) -> Iterator[NotebookNode]:
    source, given = cell.source, cell.metadata
    if cell.cell_type == "markdown":
        heading = _heading(given["exercise"]) if "exercise" in given else ""
        yield new_markdown_cell(heading + source)
    elif "answer" in given:
        code, regions = SOLUTION_REGION.subn(_solution if solved else _STUB, source)
        if not regions or "SOLUTION" in code:
            raise ValueError(
                f"The answer {given['answer']} needs '# BEGIN SOLUTION' and '# END SOLUTION' "
                "lines, in pairs."
            )
        yield new_code_cell(code, metadata=_graded(given["answer"], solution=True))
    elif checked := re.fullmatch(r'check\("(\w+)"\)', source):
        name = checked[1]
        metadata = _graded(f"{name}-check", solution=False, points=find_exercise(name)[1].points)
        if not solved:
            # Run All goes on past such a cell. In a solution, nbval would accept a failure.
            metadata["tags"] = ["raises-exception"]
        # With its own import, it can also say what to do when nothing else has been run.
        yield new_code_cell(f"from ampcourse.course import check\n\n{source}", metadata=metadata)
        if not solved:
            yield new_code_cell(_HINT.format(name=name), metadata={"id": f"{name}-hint"})
    else:
        tags = given.get("tags", [])
        if USE_TAG in tags and not solved:
            tags = [*tags, "raises-exception"]
        shown = source if solved else without_assertions(source)
        yield new_code_cell(
            shown, metadata={"tags": tags if SETUP_TAG in tags else [DEMO_TAG, *tags]}
        )


def without_assertions(code: str) -> str:
    """Remove the top-level assertions, which would give the lesson's results away."""
    assertions = [node for node in ast.parse(code).body if isinstance(node, ast.Assert)]
    hidden = {n for node in assertions for n in range(node.lineno, (node.end_lineno or 0) + 1)}
    kept = "\n".join(line for n, line in enumerate(code.splitlines(), 1) if n not in hidden)
    return kept.strip("\n") if hidden else code


def _solution(region: re.Match[str]) -> str:
    return region["code"].rstrip("\n")


def _heading(exercise_id: str) -> str:
    lesson, exercise = find_exercise(exercise_id)
    number = f"{lesson.number}.{lesson.exercises.index(exercise) + 1}"
    points = f"{exercise.points} point{'s' if exercise.points > 1 else ''}"
    effort = f"{points}, about {exercise.minutes} minutes"
    return f"### Exercise {number}: {exercise.title}\n\n*{effort}*\n\n"


def _graded(grade_id: str, solution: bool, **points: int) -> dict[str, object]:
    nbgrader = {
        "schema_version": 3,
        "grade_id": grade_id,
        "solution": solution,
        "grade": not solution,
        "locked": not solution,
        "task": False,
        **points,
    }
    return {"id": grade_id, "nbgrader": nbgrader}


def build(lesson: Lesson) -> None:
    solution = generate(lesson, solved=True)
    NotebookClient(solution, record_timing=False, coalesce_streams=True).execute()
    del solution.metadata["language_info"]
    _write(lesson, solution)


def with_stored_outputs(lesson: Lesson) -> NotebookNode | None:
    """Generate the solution with the outputs of its last run. Return None if its code is new."""
    if not lesson.solution.exists():
        return None
    solution = generate(lesson, solved=True)
    new, stored = (
        [cell for cell in notebook.cells if cell.cell_type == "code"]
        for notebook in (solution, nbformat.read(lesson.solution, 4))
    )
    if [cell.source for cell in new] != [cell.source for cell in stored]:
        return None
    for cell, old in zip(new, stored, strict=True):
        cell.outputs, cell.execution_count = old.outputs, old.execution_count
    return solution


def _write(lesson: Lesson, solution: NotebookNode) -> None:
    nbformat.write(generate(lesson, solved=False), lesson.notebook)
    nbformat.write(solution, lesson.solution)


def build_course(chosen: Sequence[Lesson]) -> None:
    """Build the chosen lessons, and refresh the text of the others, which link to them."""
    for lesson in LESSONS:
        if lesson in chosen:
            print(f"Building {lesson.id}")
            build(lesson)
        elif not (solution := with_stored_outputs(lesson)):
            print(f"{lesson.id} has new code. Build that lesson too.")
        elif solution != nbformat.read(lesson.solution, 4):
            print(f"Refreshing the text of {lesson.id}")
            _write(lesson, solution)
    for name, text in make_pages().items():
        bundled("notebooks", name).write_text(text, encoding="utf-8", newline="\n")


def main() -> None:
    parser = argparse.ArgumentParser("python -m ampcourse.course.build")
    parser.add_argument("lessons", nargs="*", metavar="LESSON", help="a number or id; default: all")
    parser.add_argument("--draft", action="store_true", help="let ids, points and order change")
    options = parser.parse_args()
    try:
        lessons = collect_lessons()
        if not options.draft:
            require_only_additions(LESSONS, lessons)
        if lessons != LESSONS:
            write_catalog(lessons)
            # This process has already imported the old catalog.
            sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]]))
        chosen = [find_lesson(name) for name in options.lessons]
    except (LessonError, UnknownNameError) as error:
        sys.exit(str(error))
    build_course(chosen or LESSONS)


if __name__ == "__main__":
    main()
