"""Boxes that reach over several cells of a notebook.

A directive has to end in the cell in which it begins. So a page has an empty directive where a box
begins and a comment where it ends, and this extension moves what lies between them into the box.
"""

from docutils import nodes
from sphinx.application import Sphinx

_CONTENT, _END = "the box's content", "the box's end"
END = f"% {_END}"


def begin(directive: str, title: str, options: dict[str, str]) -> str:
    """The Markdown that begins a box, which `END` ends. Boxes may lie inside each other."""
    lines = "".join(f":{name}: {value}\n" for name, value in options.items())
    return f":::{{{directive}}} {title}\n{lines}\n% {_CONTENT}\n:::"


def _fill_boxes(app: Sphinx, page: nodes.document) -> None:
    unfilled: list[nodes.comment] = []
    for comment in list(page.findall(nodes.comment)):
        if comment.astext().strip() == _CONTENT:
            unfilled.append(comment)
        elif comment.astext().strip() == _END:
            place, siblings = unfilled.pop(), comment.parent
            if place.parent.parent is not siblings:
                raise ValueError(f"A box in {app.env.docname} reaches over a heading.")
            first, last = siblings.index(place.parent) + 1, siblings.index(comment)
            content = siblings[first:last]
            del siblings[first : last + 1]
            place.parent.replace(place, content)


def setup(app: Sphinx) -> None:
    app.connect("doctree-read", _fill_boxes)
