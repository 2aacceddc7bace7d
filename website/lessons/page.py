"""Lay a lesson out as a page, with boxes for its predictions, its exercises and its recap."""

import re
from collections import deque
from collections.abc import Iterable, Iterator

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from ampcourse.course.catalog import Lesson
from ampcourse.course.judge import find_check
from website.extensions import boxes
from website.lessons import code, pictures, prose

Block = str | NotebookNode  # A paragraph, or a cell of code

_EXERCISE, _RECAP = "### Exercise ", "## Recap"
_WARNING = re.compile(r"\*\*Stop here\b")  # With these words, a lesson warns of its answers.
_ADVICE, _FOOTER = "**In a real project", ("**Our helpers", "**Further reading", "**Next:")


def page_for(lesson: Lesson, how_to_run: str) -> NotebookNode:
    """`how_to_run` is Markdown that goes under the title."""
    page = nbformat.read(lesson.notebook, as_version=4)
    solved = {cell.id: cell for cell in nbformat.read(lesson.solution, as_version=4).cells}
    title, *rest = _blocks(page.cells, solved)
    blocks = [title, how_to_run, *_laid_out(deque(rest))]
    page.cells = [new_markdown_cell(each) if isinstance(each, str) else each for each in blocks]
    page.metadata["language_info"] = {"name": "python", "pygments_lexer": "python"}
    return page


def _blocks(cells: list[NotebookNode], solved: dict[str, NotebookNode]) -> Iterator[Block]:
    for cell in cells:
        grading = cell.metadata.get("nbgrader", {})
        if cell.id not in solved or grading.get("grade"):
            continue  # The cells that check, give hints and count points need a kernel.
        if cell.cell_type == "markdown":
            yield from prose.paragraphs(cell.source)
        elif grading.get("solution"):
            cell.metadata["solution"] = solved[cell.id].source
            yield cell
        else:
            cell.outputs = solved[cell.id].outputs
            yield cell


def _laid_out(blocks: deque[Block]) -> Iterator[Block]:
    """Take the blocks from the left. A box takes as many of them as belong into it."""
    while blocks:
        block = blocks.popleft()
        if not isinstance(block, str):
            yield from _shown_code(block)
            yield from _result(block)
        elif block.startswith(prose.PREDICT):
            yield from _prediction(block, blocks)
        elif block.startswith(_EXERCISE):
            yield from _exercise(block, blocks)
        elif block == _RECAP:
            yield from [block, *_recap(blocks)]
        elif _WARNING.match(block):
            yield from [block, *_answers(blocks)]
        else:
            yield block


def _take_until(blocks: deque[Block], *beginnings: str, code_too: bool = True) -> deque[Block]:
    """Take what lies before the next heading, or before a paragraph with such a beginning."""
    taken: deque[Block] = deque()
    while blocks and (code_too or isinstance(blocks[0], str)):
        if isinstance(blocks[0], str) and blocks[0].startswith(("#", *beginnings)):
            break
        taken.append(blocks.popleft())
    return taken


def _box(title: str, kind: str, content: Iterable[Block]) -> list[Block]:
    return [boxes.begin("admonition", title, {"class": kind}), *content, boxes.END]


def _fold(title: str, kind: str, content: Iterable[Block]) -> list[Block]:
    """A box that opens on request. The search leaves out one of the kind "no-search"."""
    content = list(content)
    opening = boxes.begin("dropdown", title, {"class-container": kind})
    return [opening, *content, boxes.END] if content else []


def _shown_code(cell: NotebookNode) -> Iterator[Block]:
    parts = code.parts_of(cell.source)
    if parts.imports:
        yield from _fold("Show the imports", "folded-code", [new_code_cell(parts.imports)])
    if parts.subject:
        yield new_code_cell(parts.subject)


def _result(cell: NotebookNode) -> Iterator[Block]:
    if cell.outputs:
        options = {"image": pictures.image_options(cell.source)}
        metadata = {"tags": ["remove-input"], "mystnb": options}
        yield new_code_cell(cell.source, outputs=cell.outputs, metadata=metadata)
    if drawing := code.parts_of(cell.source).drawing:
        yield from _fold("Show the code that draws this", "folded-code", [new_code_cell(drawing)])


def _prediction(question: str, blocks: deque[Block]) -> Iterator[Block]:
    """The question and the code are open. The outputs and the text that explains them are not."""
    if question.startswith(label := "**Predict:** "):
        question = question.removeprefix(label)
        first_word = question.split()[0]
        if first_word.isalpha():  # Names such as fp16 keep their spelling.
            question = question[0].upper() + question[1:]
    yield from _box("Predict", "prediction", [question])

    results: list[Block] = []
    while blocks and not isinstance(cell := blocks[0], str):
        yield from _shown_code(cell)
        results += _result(cell)
        blocks.popleft()
    explanation = _take_until(blocks, prose.PREDICT, code_too=False)
    yield from _fold("Show the result", "result", [*results, *explanation])
    if not explanation and blocks and str(blocks[0]).startswith("## "):
        yield blocks.popleft()  # Here the explanation has a section of its own.
        yield from _fold("Show why", "result", _take_until(blocks, prose.PREDICT, code_too=False))


def _exercise(heading: str, blocks: deque[Block]) -> list[Block]:
    statement = _take_until(blocks, code_too=False)
    answer = blocks.popleft()
    assert not isinstance(answer, str), f"The answer has to follow the statement of {heading}."
    content = [*statement, new_code_cell(answer.source)]
    hints = find_check(answer.metadata.nbgrader.grade_id).hints
    for number, hint in enumerate(hints, 1):
        content += _fold(f"Hint {number} of {len(hints)}", "hint no-search", [_as_markdown(hint)])
    solution = new_code_cell(answer.metadata.solution)
    content += _fold("Show the solution", "solution no-search", [solution])
    return _box(heading.removeprefix("### "), "exercise", content)


def _as_markdown(hint: str) -> str:
    """A hint is plain text, in which only backticks have a meaning."""
    return re.sub(r"(`[^`]+`)|[^\w\s]|_", lambda sign: sign[1] or f"&#{ord(sign[0])};", hint)


def _recap(blocks: deque[Block]) -> list[Block]:
    return _box("What to remember", "recap", _laid_out(_take_until(blocks, *_FOOTER)))


def _answers(blocks: deque[Block]) -> Iterator[Block]:
    """Fold each section from a warning on, as far as the advice with which every lesson ends."""
    while True:
        section = _laid_out(_take_until(blocks, _ADVICE))
        yield from _fold("Show this part, which has answers", "answers no-search", section)
        if not blocks or str(blocks[0]).startswith(_ADVICE):
            break
        yield blocks.popleft()
    yield from _recap(blocks)
