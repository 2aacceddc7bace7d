"""Run a part of a check on two real ranks, which stay up for the next check."""

import atexit
from collections.abc import Callable
from typing import Any, TypeVar

from ampcourse.course.checking import Answer, CannotCheckError, WrongAnswerError
from ampcourse.training.launch import RankError, RankPool, RankStartError, RankTimeoutError

T = TypeVar("T")

WORLD_SIZE = 2
_SECONDS = 8
_pools: list[RankPool] = []


def on_ranks(trial: Callable[..., T], answer: Answer, *arguments: Any) -> list[T]:
    """Return each rank's `trial(answer, *arguments)`."""
    code = getattr(getattr(answer, "__wrapped__", answer), "__code__", None)
    if code and code.co_names == ("NotImplementedError",):
        answer(*[None] * code.co_argcount)  # The stub can say so without starting any process.
    try:
        return _pool().run(trial, answer, *arguments, timeout=_SECONDS)
    except RankStartError as error:
        raise CannotCheckError(f"This check needs two more processes. {error}") from None
    except RankTimeoutError as error:
        raise WrongAnswerError(
            f"Rank {error.rank} was still waiting after {_SECONDS} s. Every rank has to make the "
            "same collective calls, whatever its own data says."
        ) from None
    except RankError as error:
        if isinstance(error.error, WrongAnswerError):
            raise error.error from None
        last_line = str(error).strip().splitlines()[-1]
        raise WrongAnswerError(
            f"On rank {error.rank} the call ended with: {last_line[:300]}"
        ) from None


def _pool() -> RankPool:
    if not (_pools and _pools[0].is_open):
        _close()
        _pools.append(RankPool(WORLD_SIZE))
    return _pools[0]


@atexit.register
def _close() -> None:
    while _pools:
        _pools.pop().close()
