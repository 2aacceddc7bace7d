"""Wording for a name that is not among the allowed ones."""

from collections.abc import Iterable
from difflib import get_close_matches


class UnsupportedError(TypeError, ValueError):
    """An unknown name, whether it came as a keyword argument or as a key in some data."""


def did_you_mean(given: object, choices: Iterable[str]) -> str:
    """A sentence (with a leading space) naming the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    typed = str(given).lower()
    # difflib rates swapped letters, the commonest slip, as a poor match.
    near = [choice for choice in by_lower_case if sorted(choice) == sorted(typed)]
    near = get_close_matches(typed, near, n=1) or get_close_matches(typed, by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[near[0]]}"?' if near else ""


def refuse_unknown(given: Iterable[str], allowed: Iterable[str], where: str) -> None:
    """Raise UnsupportedError for the first given name that is not allowed."""
    allowed = list(allowed)
    for name in given:
        if name not in allowed:
            raise UnsupportedError(
                f'{where} does not support "{name}".{did_you_mean(name, allowed)} '
                f"It takes: {', '.join(allowed)}."
            )
