"""Run a plan's cells and then the checks, starting the kernel again whenever it is lost."""

import re
import shutil
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from ampcourse.course.grading.kernels.kernel import Failure, Kernel
from ampcourse.course.grading.kernels.launching import (
    SECONDS_TO_START,
    WORKING_FOLDER,
    KernelStartError,
    Launcher,
)
from ampcourse.course.grading.planning import Plan, PlannedCell, Statement
from ampcourse.course.verdict import State, Verdict

_LARGEST_HELPER_FILE = 2**20
# So that a notebook full of cells that never end cannot hold up a class.
_MOST_LOST_CELLS = 5
# A definition that could not be checked may be the right one.
_MOST_TELLING_FIRST = (State.NOT_CHECKED, State.WRONG, State.NOT_ATTEMPTED)


class NotebookRunner:
    """Runs one notebook's planned cells in a kernel, and gets the verdicts.

    `scratch` is an empty folder. Files that the notebook writes end up there.
    """

    def __init__(
        self,
        plan: Plan,
        exercise_ids: list[str],
        home: Path,
        scratch: Path,
        timeout: float,
        launcher: Launcher,
    ) -> None:
        self.notes: list[str] = []
        self._plan, self._exercise_ids, self._timeout = plan, exercise_ids, timeout
        self._home, self._scratch, self._launcher = home, scratch, launcher
        self._kernel: Kernel | None = None
        self._history: list[str] = []
        self._definitions = dict.fromkeys(exercise_ids, 0)
        self._broken_cells: dict[str, str] = {}

    def close(self) -> None:
        if self._kernel:
            self._kernel.close()

    def run_cells(self) -> None:
        retry: list[Statement] = []
        lost_cells = 0
        for position, planned in enumerate(self._plan.cells):
            if lost_cells == _MOST_LOST_CELLS:
                self.notes.append(
                    f"From cell {planned.cell.number} on, only what the answers need was run."
                )
                rest = [s for later in self._plan.cells[position:] for s in later.statements]
                retry += self._run_each(s for s in rest if s.binds & self._plan.needed_names)
                break
            known = dict(self._definitions)
            failure = self._run(planned.cell.source)
            if not failure:
                continue
            retry += self._run_each(self._salvageable(planned, failure))
            problem = f"{planned.cell.label} {_without_file_name(failure.what)}."
            if failure.what.startswith("raised SyntaxError"):
                problem += _about_versions(self._plan.python)
            if not failure.is_exception:
                lost_cells += 1
                self.notes.append(problem)
            for name in planned.binds & known.keys():
                if self._definitions[name] == known[name]:
                    self._broken_cells[name] = problem
        # A definition may have failed only because the cell that it needs comes after it.
        while len(still_failing := self._run_each(retry)) < len(retry):
            retry = still_failing

    def _salvageable(self, planned: PlannedCell, failure: Failure) -> Iterable[Statement]:
        """Return the statements of a failed cell that are worth running one by one.

        A learner's own trial in an answer's cell should not cost the answer.
        """
        statements: Iterable[Statement] = planned.statements
        if not failure.is_exception:
            statements = takewhile(lambda statement: statement.only_defines, statements)
        return [s for s in statements if s.binds & self._plan.needed_names]

    def _run_each(self, statements: Iterable[Statement]) -> list[Statement]:
        """Return those that raised an exception."""
        return [s for s in statements if (failure := self._run(s.code)) and failure.is_exception]

    def verdict(self, exercise_id: str) -> Verdict:
        """Judge an exercise. The best of its definitions counts, and among equals the last."""
        verdicts = []
        for index in reversed(range(self._definitions[exercise_id])):
            reply = self._ask("judge", exercise_id, index)
            if isinstance(reply, Failure):
                verdicts.append(Verdict(State.WRONG, f"When it was checked, it {reply.what}."))
            elif reply[0] == State.RIGHT:
                return Verdict(State.RIGHT)
            else:
                verdicts.append(Verdict(State(reply[0]), reply[1]))
        if exercise_id in self._broken_cells:
            verdicts.append(Verdict(State.WRONG, self._broken_cells[exercise_id]))
        verdicts.append(Verdict(State.NOT_ATTEMPTED, f"No code cell defines `{exercise_id}`."))
        return min(verdicts, key=lambda verdict: _MOST_TELLING_FIRST.index(verdict.state))

    def _run(self, code: str) -> Failure | None:
        kernel = self._live_kernel()
        failure = kernel.execute(code, self._timeout)
        if not failure or failure.is_exception:
            self._history.append(code)
        if kernel.alive:
            counts = self._ask("collect")
            if not isinstance(counts, Failure):
                self._definitions = counts
            elif not failure or failure.is_exception:
                # The cell ended, but left a kernel that no longer works.
                self._history.pop()
                kernel.close()
                return Failure("broke the kernel")
        return failure

    def _ask(self, request: str, *arguments: Any, timeout: float | None = None) -> Any:
        agent = "__import__('ampcourse.course.grading.kernels.agent', fromlist=['serve'])"
        code = f"{agent}.serve(*{(request, *arguments)!r})"
        return self._live_kernel().answer_to(code, timeout or self._timeout)

    def _live_kernel(self) -> Kernel:
        if self._kernel and self._kernel.alive:
            return self._kernel
        # New folders each time, since what the last kernel left could keep this one from starting.
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        own_folder = Path(tempfile.mkdtemp(prefix="", dir=self._scratch))
        folder = own_folder / WORKING_FOLDER
        folder.mkdir()
        self._kernel = kernel = Kernel(self._launcher, own_folder)
        names = self._exercise_ids, sorted(self._plan.needed_names)
        reply = self._ask("prepare", *names, timeout=SECONDS_TO_START)
        if isinstance(reply, Failure):
            raise KernelStartError(reply.what)
        kernel.measure_memory_of(reply)
        # The lesson's own set-up goes first, in case the learner has moved or deleted theirs.
        if failure := kernel.execute(self._plan.setup, SECONDS_TO_START):
            raise KernelStartError(failure.what)
        self._launcher.has_worked = True
        self._copy_helper_files(folder)
        history, self._history = self._history, []
        for position, code in enumerate(history):
            self._run(code)
            if not kernel.alive:  # Fatal only the second time. The next start goes without it.
                self._history += history[position + 1 :]
                break
        return self._live_kernel()

    def _copy_helper_files(self, folder: Path) -> None:
        """Let the notebook import the modules that lie beside it."""
        for path in self._home.glob("*.py"):
            if self._launcher.confined and path.is_symlink():
                continue  # It could lead to a file of the teacher's.
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= _LARGEST_HELPER_FILE:
                    shutil.copyfile(path, folder / path.name)


def _about_versions(saved_with: str) -> str:
    ours = "{}.{}".format(*sys.version_info)
    if not saved_with:
        return f" If it ran for you, your Python may be newer than the grader's, {ours}."
    if tuple(map(int, saved_with.split("."))) <= sys.version_info[:2]:
        return ""
    return (
        f" The notebook was written with Python {saved_with}, and the grader runs Python {ours}, "
        "which lacks the newer syntax."
    )


def _without_file_name(problem: str) -> str:
    """Remove the name of the kernel's temporary file from a syntax error's message."""
    return re.sub(r"\(\S+, (line \d+)\)", r"(\1)", problem).rstrip(".")
