"""Tell the code that a lesson is about from its imports and from the call that draws."""

import ast
from typing import NamedTuple


class Parts(NamedTuple):
    """A cell's code in its order. Any part may be empty."""

    imports: str
    subject: str
    drawing: str


def parts_of(source: str) -> Parts:
    statements, lines = ast.parse(source).body, source.splitlines()
    if not statements:  # Such a cell is room for the reader's own work.
        return Parts("", "", "")
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    start = (imports[-1].end_lineno or 0) if imports and imports[0] is statements[0] else 0
    end = statements[-1].lineno - 1 if drawing_call(source) else len(lines)
    while 0 < end < len(lines) and lines[end - 1].startswith("#"):
        end -= 1
    parts = lines[:start], lines[start:end], lines[end:]
    return Parts(*("\n".join(part).strip("\n") for part in parts))


def drawing_call(source: str) -> ast.Call | None:
    """The call of a function in `plots` with which the code ends, if there is one."""
    match ast.parse(source).body:
        case [*_, ast.Expr(ast.Call(func=ast.Attribute(ast.Name("plots"))) as call)]:
            return call
    return None
