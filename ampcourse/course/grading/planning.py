"""Choose the cells to run: all but the demonstrations, and those too if an answer needs them."""

import ast
import re
import symtable
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from difflib import SequenceMatcher

from IPython.core.inputtransformer2 import TransformerManager

from ampcourse.course.catalog import Lesson
from ampcourse.course.grading.submissions.reading import CodeCell, Notebook, original_cells

DEMO_TAG = "demo"
SETUP_TAG = "setup"
_ANY_NAME = "*"

# Magics that run the rest of their cell as ordinary code, and would hide it from the analysis.
_TRANSPARENT_MAGIC = re.compile(r"\A\s*%%(time|capture|prun)\b.*")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
# Neither catch_warnings nor, in Python 3.11, ast.parse is safe in several threads.
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Statement:
    """One top-level statement, and the global names that it sets and reads."""

    code: str
    binds: frozenset[str]
    uses: frozenset[str]
    only_defines: bool


@dataclass(frozen=True)
class PlannedCell:
    cell: CodeCell
    statements: tuple[Statement, ...]
    binds: frozenset[str]


@dataclass(frozen=True)
class Plan:
    setup: str
    cells: tuple[PlannedCell, ...]
    needed_names: frozenset[str]
    python: str


def plan_run(notebook: Notebook, lesson: Lesson) -> Plan:
    original = original_cells(lesson)
    originals = (cell for each in {lesson, *notebook.lessons} for cell in original_cells(each))
    demo_sources = [cell.source for cell in originals if DEMO_TAG in cell.tags]
    cells = [_analyse(cell) for cell in notebook.cells]
    demos = {c.cell.number for c in cells if _is_demonstration(c.cell, demo_sources)}

    needed = {exercise.id for exercise in lesson.exercises}
    while True:
        before = len(needed)
        for planned in cells:
            for statement in planned.statements:
                # A demonstration runs whole, so it needs all that any of its statements reads.
                reach = planned.binds if planned.cell.number in demos else statement.binds
                if reach & needed:
                    needed |= statement.uses
        if len(needed) == before:
            break
    kept = (c if c.cell.number not in demos or c.binds & needed else _stars_of(c) for c in cells)
    return Plan(
        setup="\n".join(cell.source for cell in original if SETUP_TAG in cell.tags),
        cells=tuple(planned for planned in kept if planned.cell.source),
        needed_names=frozenset({*needed, _ANY_NAME}),
        python=notebook.python,
    )


def _stars_of(demonstration: PlannedCell) -> PlannedCell:
    """Keep only a cell's star imports, since `from math import *` may give an answer any name."""
    stars = tuple(s for s in demonstration.statements if _ANY_NAME in s.binds)
    cell = replace(demonstration.cell, source="\n".join(statement.code for statement in stars))
    return PlannedCell(cell, stars, frozenset())


def _is_demonstration(cell: CodeCell, demo_sources: list[str]) -> bool:
    if DEMO_TAG in cell.tags:
        return True
    # Some editors drop tags, and learners change a number here and there to see what happens.
    # Solutions and older notebooks also have the assertions that a learner's notebook leaves out.
    words = re.sub(r"(?m)^assert .*", "", cell.source).split()
    matchers = (SequenceMatcher(None, words, source.split()) for source in demo_sources)
    return any(matcher.quick_ratio() > 0.8 and matcher.ratio() > 0.8 for matcher in matchers)


def _analyse(cell: CodeCell) -> PlannedCell:
    try:
        with _ONE_AT_A_TIME, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python's remarks on the learner's code.
            python = TransformerManager().transform_cell(_TRANSPARENT_MAGIC.sub("", cell.source))
            statements = tuple(_statement(node) for node in ast.parse(python).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # The kernel will report the error. These names tell which exercise it belongs to.
        names = re.findall(r"\b(?:def|class)\s+(\w+)", cell.source)
        return PlannedCell(cell, (), frozenset(names))
    return PlannedCell(cell, statements, frozenset().union(*(s.binds for s in statements)))


def _statement(node: ast.stmt) -> Statement:
    code = ast.unparse(node)
    module = symtable.symtable(code, "<cell>", "exec")
    binds = {s.get_name() for s in module.get_symbols() if s.is_assigned() or s.is_imported()}
    if isinstance(node, ast.Assign):  # Such as Answer.method = function, or TABLE[key] = value
        binds |= {n.id for t in node.targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    binds |= {n.name for n in ast.walk(node) if isinstance(n, ast.alias) and n.name == _ANY_NAME}
    constant = isinstance(node, ast.Assign | ast.AnnAssign) and not any(
        isinstance(part, ast.Call) for part in ast.walk(node)
    )
    only_defines = constant or isinstance(node, _DEFINITIONS)
    return Statement(code, frozenset(binds), frozenset(_globals_read(module)), only_defines)


def _globals_read(scope: symtable.SymbolTable) -> Iterator[str]:
    for symbol in scope.get_symbols():
        if symbol.is_referenced() and symbol.is_global():
            yield symbol.get_name()
    for inner in scope.get_children():
        yield from _globals_read(inner)
