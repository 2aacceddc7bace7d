"""Run a part of a check on two real ranks, which stay up for the next check."""

import atexit
import os
import sys
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ampcourse.course.checking import Answer, CannotCheckError, WrongAnswerError
from ampcourse.training.launch import RankError, RankPool, RankStartError, RankTimeoutError
from ampcourse.training.shipping import CannotSendError, imported_own_files, working_folder

T = TypeVar("T")

WORLD_SIZE = 2
_SECONDS = 8


def on_ranks(trial: Callable[..., T], answer: Answer, *arguments: Any) -> list[T]:
    """Return each rank's `trial(answer, *arguments)`."""
    code = getattr(getattr(answer, "__wrapped__", answer), "__code__", None)
    if code and code.co_names == ("NotImplementedError",):
        answer(*[None] * code.co_argcount)  # The stub can say so without starting any process.
    try:
        return _ranks.up_to_date().run(trial, answer, *arguments, timeout=_SECONDS)
    except CannotSendError as error:
        raise WrongAnswerError(str(error)) from None
    except RankStartError as error:
        raise CannotCheckError(f"This check needs two more processes. {error}") from None
    except RankTimeoutError as error:
        raise WrongAnswerError(
            f"Rank {error.rank} was still waiting after {_SECONDS} s. Every rank has to make the "
            "same collective calls, whatever its own data says."
        ) from None
    except RankError as error:
        raise WrongAnswerError(_explain(error)) from None


def _explain(failure: RankError) -> str:
    if isinstance(failure.error, WrongAnswerError):
        return str(failure.error)
    if failure.rank not in failure.tracebacks:
        return str(failure)
    last_line = str(failure).strip().splitlines()[-1]
    message = f"On rank {failure.rank} the call ended with: {last_line[:300]}"
    if isinstance(failure.error, EOFError | BdbQuit):
        message += "\nA rank has no keyboard, so remove input() and breakpoint()."
    return message


class _KeptRanks:
    """Keeps the ranks running from one check to the next.

    Ranks know only how things stood when they started, so they are replaced after a change.
    """

    def __init__(self) -> None:
        self._pool: RankPool | None = None
        self._settings: object = None
        self._versions: dict[Path, int] = {}

    def up_to_date(self) -> RankPool:
        settings, versions = (working_folder(), list(sys.path), dict(os.environ)), _own_files()
        edited = any(self._versions.get(file, now) != now for file, now in versions.items())
        if not (self._pool and self._pool.is_open) or edited or settings != self._settings:
            self.close()
            self._pool = RankPool(WORLD_SIZE)
        self._settings, self._versions = settings, versions
        return self._pool

    def close(self) -> None:
        if self._pool:
            self._pool.close()


def _own_files() -> dict[Path, int]:
    """Return the time of the last save of each module that is the learner's own.

    Those are the modules beside the notebook, and those that are imported but not installed.
    """
    versions = {}
    for file in (*Path().glob("*.py"), *imported_own_files().values()):
        with suppress(OSError):
            versions[file] = file.stat().st_mtime_ns
    return versions


_ranks = _KeptRanks()
atexit.register(_ranks.close)
