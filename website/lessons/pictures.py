"""Describe a picture, for readers who cannot see it, from the call that draws it."""

import ast
import inspect

from ampcourse import plots
from website.lessons.code import drawing_call

KINDS = {
    "bars": "A bar chart",
    "bit_layout": "A diagram of each format's sign, exponent and mantissa bits",
    "dials": "Dials that show angles",
    "exponent_histogram": "A histogram of magnitudes against a format's range",
    "flow": "A flow diagram",
    "format_ranges": "A chart of each format's range, from its smallest value to its largest",
    "heatmaps": "Heat maps",
    "image_rows": "Rows of small images",
    "lines": "A line chart",
    "loss_curves": "A line chart",
    "number_line": "A number line with the values that a format can hold",
    "scale_curve": "A line chart of the loss scale at each step",
    "stacked_bars": "A stacked bar chart",
    "training_curves": "Line charts of a training's progress by epoch",
    "type_table": "A table of operations and their types",
}
# In these, light and dark stand for values, so the dark theme must not swap them.
_SHADED = ("heatmaps", "image_rows")


def image_options(source: str) -> dict[str, str]:
    """The description and the CSS classes of the picture that a cell's code draws."""
    if not (call := drawing_call(source)):
        return {"alt": "The picture that the code above draws", "classes": "picture"}
    name = ast.unparse(call.func).removeprefix("plots.")
    keywords = {each.arg: each.value for each in call.keywords if each.arg}
    given = inspect.signature(getattr(plots, name)).bind_partial(*call.args, **keywords).arguments

    sentences = [KINDS.get(name, "A picture")]
    if title := _text(given.get("title")):
        sentences[0] += f": {title}"
    if (across := _text(given.get("xlabel"))) and (up := _text(given.get("ylabel"))):
        sentences.append(f"The axes are {across} and {up}")
    data = call.args[0] if call.args else None
    if isinstance(data, ast.Dict) and all(labels := [_text(key) for key in data.keys]):
        sentences.append(f"Its labels are: {'; '.join(labels)}")
    classes = "picture" if name in _SHADED else "picture chart"
    return {"alt": ". ".join(each.rstrip(".") for each in sentences) + ".", "classes": classes}


def _text(node: ast.expr | None) -> str:
    """The words of a string in the code. Dots stand for what an f-string computes."""
    match node:
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(values):
            return "".join(_text(value) or "…" for value in values)
    return ""
