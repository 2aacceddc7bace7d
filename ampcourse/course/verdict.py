"""The three things that a check can say of an answer, and one for when it cannot run."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    NOT_ATTEMPTED = "not attempted"
    WRONG = "wrong"
    RIGHT = "right"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Verdict:
    state: State
    message: str = ""
