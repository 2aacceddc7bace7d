"""Wording for a name that is not among the allowed ones."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(given: object, choices: Iterable[str]) -> str:
    """A sentence (with a leading space) naming the nearest choice, or "" if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    near = get_close_matches(str(given).lower(), by_lower_case, n=1)
    return f' Did you mean "{by_lower_case[near[0]]}"?' if near else ""
