"""A report as HTML. Names, code and messages are the user's, so all text is escaped here."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from html import escape
from importlib.util import find_spec
from typing import Any

from ampcourse.doctor.report.finding import Finding

_CELL = '<td style="text-align:left;vertical-align:top">'
# A page's own colours for code may not suit the box that it puts around an output.
_CODE = '<code style="color:inherit;background:rgba(128,128,128,0.15);border:none">'
_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem }
h1, p, td + td { overflow-wrap: anywhere }
td { padding: 0.1rem 0.8rem 0.1rem 0 }
img { display: block; max-width: 100%; margin: 1rem 0 }
</style>
"""


def whole(title: str, content: str) -> str:
    return f"{_HEAD}<title>{escape(title)}</title>\n<h1>{escape(title)}</h1>\n{content}\n</html>\n"


def body(
    summary: str,
    findings: Sequence[Finding],
    remarks: Sequence[str],
    pictures: Mapping[str, Callable[[], Any]],
) -> str:
    """Return the report as HTML. `pictures` has a function that draws each, by description."""
    parts = [f"<p><b>{escape(summary)}</b></p>"]
    for number, finding in enumerate(findings, 1):
        rows = "".join(_row(label, text) for label, text in finding.rows())
        heading = f"<p><b>{number}. {escape(finding.heading())}</b></p>"
        parts.append(f'{heading}<table style="table-layout:auto;margin-left:0">{rows}</table>')
    parts += [f"<p>{escape(remark)}</p>" for remark in remarks]
    if pictures and not find_spec("matplotlib"):
        return "\n".join([*parts, "<p>The pictures need matplotlib, which is not installed.</p>"])
    for description, draw in pictures.items():
        png = base64.b64encode(draw()._repr_png_()).decode()
        parts.append(f'<img alt="{description}" src="data:image/png;base64,{png}">')
    return "\n".join(parts)


def _row(label: str, text: str) -> str:
    lines = (
        f"{_CODE}{escape(line.strip())}</code>"
        if label == "Code" or line.startswith("    ")
        else re.sub("`([^`]+)`", rf"{_CODE}\1</code>", escape(line))
        for line in text.splitlines()
    )
    return f"<tr>{_CELL}<b>{label}</b></td>{_CELL}{'<br>'.join(lines)}</td></tr>"
