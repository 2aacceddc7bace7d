"""Run a script in this process as `python SCRIPT ARGS` would, and report its error likewise."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ampcourse._patching import replaced
from ampcourse.emulation.stand_in.refusals import as_refusal
from ampcourse.emulation.switch import emulated_gpu

_OUR_FILES = str(Path(__file__).parents[1]), runpy.run_path.__code__.co_filename


@dataclass(frozen=True)
class Module:
    """A script that is found by its name, as with `python -m`."""

    name: str

    def __str__(self) -> str:
        return self.name


Script = Path | Module


def run_script(
    script: Script, arguments: Sequence[str], *, with_message: bool = True
) -> Exception | SystemExit | None:
    """Returns what made the script fail, having printed its traceback, or None if it ended well.

    Without `with_message`, the traceback lacks its last line, for the caller to report.
    """
    if isinstance(script, Module):
        name, folder, run = script.name, Path.cwd(), partial(runpy.run_module, alter_sys=True)
    else:
        name, folder, run = str(script.absolute()), script.resolve().parent, partial(runpy.run_path)
    search_path = [str(folder), *sys.path]
    with replaced(sys, "argv", [name, *arguments]), replaced(sys, "path", search_path):
        try:
            run(name, run_name="__main__")
        except SystemExit as end:
            if with_message and end.code is not None and not isinstance(end.code, int):
                print(end.code, file=sys.stderr)
            return end if end.code not in (None, 0) else None
        except Exception as error:
            refusal = as_refusal(error) if emulated_gpu() else None
            report = traceback.TracebackException.from_exception(error)
            frames = [f for f in report.stack if not f.filename.startswith(_OUR_FILES)]
            if refusal:  # The library's own error, and its long way there, would only mislead.
                report.stack[:] = [f for f in frames if _is_in(folder, f.filename)]
                stack, message = report.stack.format(), [f"{type(refusal).__name__}: {refusal}\n"]
            else:
                report.stack[:] = frames
                message = list(report.format_exception_only())
                stack = list(report.format())[: -len(message)]
            print(*stack, *message if with_message else (), sep="", end="", file=sys.stderr)
            return refusal or error
    return None


def _is_in(folder: Path, file: str) -> bool:
    return Path(file).resolve().is_relative_to(folder) and "-packages" not in file


def exit_status(failure: BaseException | None) -> int:
    if isinstance(failure, SystemExit) and isinstance(failure.code, int):
        return failure.code
    return int(failure is not None)
