"""Locate an operation in the step, in the model and in the user's code."""

import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal, NamedTuple

import torch

Phase = Literal["forward", "backward", "optimizer"]
Position = tuple[FrameType, int, int]  # With a line's number, and an instruction's offset

_PLUMBING = (Path(torch.__file__).parent, Path(__file__).parents[1])
_OPTIMIZERS = Path(torch.optim.__file__).parent
_INSTALLED = tuple(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib"))


@dataclass(slots=True, unsafe_hash=True)
class Line:
    """A line of source code. `inner` is the library's line that it called, such as a Trainer's."""

    file: str
    number: int
    inner: "Line | None"
    function: CodeType = field(compare=False)
    offset: int = field(compare=False)

    def __str__(self) -> str:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        # IPython 7, which Colab has, cannot name a cell by its file.
        name_of_cell = getattr(shell and shell.compile, "format_code_name", None)
        if name_of_cell and (cell := name_of_cell(self.file)):
            return f"{' '.join(cell)}, line {self.number}"
        path = Path(self.file)
        folders = (folder for folder in (*_INSTALLED[::-1], Path.cwd()) if folder in path.parents)
        folder = next(folders, None)
        return f"{path.relative_to(folder) if folder else path}:{self.number}"

    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()

    def expression(self) -> str:
        """The part of the line that was running, or "" if that spans several lines."""
        first, last, start, end = next(islice(self.function.co_positions(), self.offset // 2, None))
        if first is None or first != last or start is None:
            return ""
        return linecache.getline(self.file, first).encode()[start:end].decode(errors="replace")


class Site(NamedTuple):
    """The place of an operation. `module` is "" in the model's own forward, and None outside it."""

    step: int
    phase: Phase
    module: str | None
    op: str
    line: Line | None
    optimizer: str = ""  # The class of the optimizer whose step is running


def running_frames() -> Iterator[Position]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame, 0, frame.f_lasti
        frame = frame.f_back


def frames_of(error: BaseException) -> list[Position]:
    """Return the frames of an error's traceback, the innermost first."""
    positions, trace = [], error.__traceback__
    while trace:
        positions.append((trace.tb_frame, trace.tb_lineno, trace.tb_lasti))
        trace = trace.tb_next
    return positions[::-1]


def users_line(positions: Iterable[Position] | None = None) -> Line | None:
    """The innermost line of the user's own files, or else of a library."""
    in_library = None
    for frame, number, offset in positions or running_frames():
        code = frame.f_code
        whose = owner(code.co_filename)
        # A mode or a subclass only passes on a call that was made further out.
        if whose == "plumbing" or code.co_name in ("__torch_function__", "__torch_dispatch__"):
            continue
        if whose == "user":
            return Line(code.co_filename, number or frame.f_lineno, in_library, code, offset)
        if in_library is None:
            in_library = Line(code.co_filename, number or frame.f_lineno, None, code, offset)
    return in_library


@cache
def owner(file: str) -> Literal["plumbing", "library", "user"]:
    path = Path(file)
    # An optimizer's own line says which of its formulas failed.
    if path.parent == _OPTIMIZERS and path.stem not in ("optimizer", "lr_scheduler"):
        return "library"
    if file.startswith("<frozen") or any(path.is_relative_to(folder) for folder in _PLUMBING):
        return "plumbing"
    if "site-packages" in path.parts or any(map(path.is_relative_to, _INSTALLED[1:])):
        return "library"
    return "plumbing" if path.is_relative_to(_INSTALLED[0]) else "user"
