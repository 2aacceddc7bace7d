"""A lesson's text as paragraphs, without the instructions that hold only in a notebook."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt

from ampcourse.course.pages import CONTENTS, MANUAL

PREDICT = "**Predict"
# A pattern in a paragraph, and what the page has in its place
_FOR_THE_PAGE = {
    r"(?s).*the\s+`check`\s+cell.*": "",
    r"[^.*]*Shift\+Enter[^.]*\.": "",
    rf"^\[Contents\]\({CONTENTS}\).*": "",  # The sidebar has these links.
    r"\b(in|into)\s+a\s+new\s+cell\b": r"\g<0> of the notebook",
    r"\bin\s+the\s+next\s+cell\b": "in the notebook's copy of the next cell",
    r"^`ampcourse\.course\.progress\(\)`": r"In the notebook, \g<0>",
    rf"\]\({MANUAL}/": "](../docs/",
}


def paragraphs(markdown: str) -> list[str]:
    """A heading, a list or a table counts as one paragraph. A prediction begins a new one."""
    lines, tokens = markdown.splitlines(), MarkdownIt().enable("table").parse(markdown)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    found = []
    for start, end in pairwise([*starts, len(lines)]):
        text = "\n".join(lines[start:end])
        for pattern, replacement in _FOR_THE_PAGE.items():
            text = re.sub(pattern, replacement, text)
        before, predict, question = text.partition(PREDICT)
        found += [before.strip(), predict + question.rstrip()]
    return [text for text in found if text]
