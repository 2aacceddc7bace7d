"""A verdict as a box in a notebook, where an error's own box is always red and breaks mid-word."""

import html
import re
import sys

from ampcourse.course.verdict import State

_COLOURS = {
    State.RIGHT: "46, 160, 67",
    State.WRONG: "218, 54, 51",
    State.NOT_ATTEMPTED: "128, 128, 128",
    State.NOT_CHECKED: "210, 153, 34",
}
_COLOUR_OF_HINTS = "33, 118, 210"
# Graders need the error that follows the box, and the reader does not.
_HIDE_THE_ERROR = (
    "<style>.jp-OutputArea-child:has(.ampcourse-verdict) + .jp-OutputArea-child"
    ':has([data-mime-type="application/vnd.jupyter.stderr"]) { display: none; }</style>'
)


class CheckFailedError(AssertionError):
    """The answer is missing or wrong. Graders such as nbgrader need an exception to know that."""

    is_shown = False

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback.
        return ["This exercise is not solved yet."] if self.is_shown else str(self).splitlines()


class Box:
    """A message in which `backticks` mark code. A verdict gives it a heading and a colour."""

    def __init__(self, message: str, state: State | None = None) -> None:
        self._state, self._message = state, message

    def __repr__(self) -> str:
        return f"{self._state.capitalize()}: {self._message}" if self._state else self._message

    def _repr_html_(self) -> str:
        colour = _COLOURS[self._state] if self._state else _COLOUR_OF_HINTS
        heading = f"<b>{self._state.capitalize()}:</b> " if self._state else ""
        text = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(self._message))
        style = (
            f"border-left: 4px solid rgb({colour}); background: rgba({colour}, 0.1); "
            "padding: 0.5em 0.8em; white-space: pre-wrap; word-break: normal"
        )
        # A dollar sign in the message must not start a formula.
        box = (
            f'<div class="ampcourse-verdict tex2jax_ignore mathjax_ignore" style="{style}">'
            f"{heading}{text}</div>"
        )
        return box if self._state in (State.RIGHT, None) else box + _HIDE_THE_ERROR


def is_in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def show(output: object) -> None:
    """Display something as HTML in a notebook, and print it as text anywhere else."""
    if is_in_a_notebook():
        sys.modules["IPython.display"].display(output)
    else:
        print(output)


def failure(state: State, message: str) -> CheckFailedError:
    """Return the error to raise. A notebook shows the message as a box, and hides the error."""
    error = CheckFailedError(repr(Box(message, state)))
    if is_in_a_notebook():
        show(Box(message, state))
        error.is_shown = True
    return error
