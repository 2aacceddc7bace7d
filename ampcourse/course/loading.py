"""Imports that a learner may interrupt, and those that a lesson's extras need."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from ampcourse.course.verdict_box import CheckFailedError


@contextmanager
def interrupts_put_off() -> Iterator[None]:
    """Delay Ctrl-C until the block ends.

    A library that was stopped halfway through its import stays broken until a restart.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one is interrupted.
        yield
        return
    received: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
    if received:
        signal.raise_signal(signal.SIGINT)


def load_libraries() -> None:
    """Import PyTorch and matplotlib, and finish doing so even if the cell is stopped.

    Example:
        >>> course.load_libraries()
    """
    with interrupts_put_off():
        import_module("ampcourse._torch_internals").import_compiler()
        import_module("ampcourse.plots")


def require_libraries(*names: str) -> None:
    """Stop the cell, and say how to install them, if any of these libraries is missing.

    Args:
        names: The libraries, by the names that `import` and pip both know.

    Example:
        >>> course.require_libraries("torch", "numpy")
    """
    if missing := [name for name in names if find_spec(name) is None]:
        raise CheckFailedError(
            f"This cell needs {' and '.join(missing)}, which the course does not install.\n"
            f"Run this in a new cell, and then try again: %pip install {' '.join(missing)}"
        )
