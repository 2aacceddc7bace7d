"""The three things that a check can say."""

from dataclasses import dataclass
from enum import StrEnum


class State(StrEnum):
    NOT_ATTEMPTED = "not attempted"
    WRONG = "wrong"
    RIGHT = "right"


@dataclass(frozen=True)
class Verdict:
    state: State
    message: str = ""
