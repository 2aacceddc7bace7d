"""What the checks find, as data. It becomes sentences only in `report`."""

import itertools
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

import torch

from ampcourse.tracing.measures import Span
from ampcourse.tracing.sites import Site

_order = itertools.count()


class Fact:
    """Measured values, and the wording with a `{name}` for each. A value may be another Fact."""

    def __init__(self, wording: str, **values: Any) -> None:
        self.wording, self.values = wording, values


class Remedy(Enum):
    """Kinds of advice that depend on the operation and on how the training is set up."""

    MORE_PRECISION = auto()
    MORE_PRECISION_OR_EPS = auto()
    GUARD_THE_DOMAIN = auto()
    DIVIDE_BEFORE_THE_SUM = auto()
    SEE_ANOTHER_RANK = auto()


@dataclass(eq=False)
class Evidence:
    """Something that went wrong in one place. Until it does harm, it is only a suspect."""

    cause: str
    site: Site
    fact: Fact
    dtype: torch.dtype | None = None
    values: Span | None = None  # For the picture
    remedy: Remedy | Fact = Remedy.MORE_PRECISION  # A Fact where the evidence itself decides it
    reader: str | None = ""  # The first module to compute with a bad input, and None until one has
    is_intended: bool = False  # An infinity that the code spelled out, as in a mask
    is_harm_itself: bool = False
    needs_many_looks: bool = False  # A handful of numbers can be far off by chance.
    is_unsure: bool = False  # Not all that led to it was recomputed.
    order: int = field(default_factory=lambda: next(_order))


class Severity(IntEnum):
    """In the order of the report. Each can bring about those that come after it."""

    MISUSE = 0
    DIVERGENCE = 1
    POISONED = 2
    NONFINITE = 3
    WRONG_VALUES = 4
    LOST_UPDATES = 5
    POSSIBLE = 6  # Not reported, unless the run then diverges


class Harm(NamedTuple):
    evidence: Evidence
    severity: Severity
    consequence: Fact | None = None
    step: int | None = None  # Only if it is not the present one
    origin: Evidence | None = None  # An earlier fault that led to this one
    explains: Evidence | None = None  # A later fault that is only this one's symptom


class Note(NamedTuple):
    """True but harmless. The first of each wording is kept."""

    fact: Fact
