"""`check` and `hint`. They import torch only when called, so the command line starts quickly."""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from ampcourse.course.catalog import UnknownNameError, find_exercise
from ampcourse.course.verdict import State, Verdict

_hints_shown: Counter[str] = Counter()


class CheckFailedError(AssertionError):
    """The answer is missing or wrong. Graders such as nbgrader need an exception to know that."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of a traceback.
        return str(self).splitlines()


def check(exercise: str | Callable[..., Any], answer: Any = None) -> None:
    """Say whether an exercise is solved, and raise CheckFailedError with the reason if not.

    The answer is the caller's function or class of the exercise's name, unless one is given.
    """
    from ampcourse.course.judge import judge

    if callable(exercise):  # check(decode_bits), without the quotes
        exercise, answer = exercise.__name__, exercise
    try:
        _, found = find_exercise(str(exercise))
    except UnknownNameError as error:
        raise CheckFailedError(str(error)) from None
    if answer is None:
        caller = inspect.stack(context=0)[1].frame
        answer = caller.f_locals.get(found.id, caller.f_globals.get(found.id))
    if answer is None:
        verdict = Verdict(State.NOT_ATTEMPTED, f"`{found.id}` is not defined. Run its cell first.")
    else:
        verdict = judge(found.id, answer)

    if verdict.state is State.RIGHT:
        print(f"Right: {found.id} earns {found.points} point{'s' if found.points > 1 else ''}.")
        return
    advice = f'For a hint, run hint("{found.id}").'
    if verdict.state is State.NOT_CHECKED:
        advice = "This says nothing about your answer. Restart the kernel, and try again."
    raise CheckFailedError(f"{verdict.state.capitalize()}: {verdict.message}\n{advice}")


def hint(exercise: str) -> None:
    """Print an exercise's hints: the first one, and one more at each call."""
    try:
        _, found = find_exercise(str(getattr(exercise, "__name__", exercise)))
    except UnknownNameError as error:
        raise CheckFailedError(str(error)) from None
    _hints_shown[found.id] += 1
    print(hint_text(found.id, _hints_shown[found.id]))


def hint_text(exercise_id: str, times_asked: int) -> str:
    from ampcourse.course.judge import find_check

    lesson, _ = find_exercise(exercise_id)
    hints = find_check(exercise_id).hints
    lines = [f"Hint {n} of {len(hints)}: {text}" for n, text in enumerate(hints[:times_asked], 1)]
    if times_asked > len(hints):
        lines.append(
            f"That is all. For the worked solution, run: ampcourse solution {lesson.number}"
        )
    return "\n".join(lines)
