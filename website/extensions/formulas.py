"""Write formulas as MathML, which browsers draw themselves. MathJax would need a network."""

import re
from typing import Any

from docutils import nodes
from latex2mathml.converter import convert
from sphinx.application import Sphinx

# A browser never breaks a formula. So we cut it at its wide gaps, and before some of its signs.
_BREAK = re.compile(r"(?:\\qquad\s*)+|(?==|\\approx|\\leftarrow|\\times|\\cdot\b)")
_OPENING, _CLOSING = re.compile(r"[{(]|\\begin"), re.compile(r"[})]|\\end")


def parts_of(formula: str) -> list[str]:
    """The pieces between which a line may end. Nothing is cut inside brackets or braces."""
    parts, start = [], 0
    for cut in _BREAK.finditer(formula):
        before = formula[: cut.start()]
        if len(_OPENING.findall(before)) == len(_CLOSING.findall(before)):
            parts.append(formula[start : cut.end()])
            start = cut.end()
    return [part for part in [*parts, formula[start:]] if part.strip()]


def _write_in_line(translator: Any, node: nodes.Element) -> None:
    translator.body.append(convert(node.astext()))
    raise nodes.SkipNode


def _write_block(translator: Any, node: nodes.Element) -> None:
    pieces = (convert(part, display="block") for part in parts_of(node.astext()))
    # After an empty name, a sign at the start of a piece keeps its space on both sides.
    parts = "".join(piece.replace("<mrow>", "<mrow><mi></mi>", 1) for piece in pieces)
    translator.body.append(f'<div class="formula">{parts}</div>')
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (_write_in_line, None), (_write_block, None))
