"""What the checks find, as data. It becomes sentences only in `report`."""

import itertools
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum, StrEnum, auto
from typing import Any, NamedTuple, Self

import torch

from ampcourse.tracing.measures import Span
from ampcourse.tracing.sites import Site

_order = itertools.count()


class Cause(StrEnum):
    """Why a run went wrong. The table in docs/doctor.md has the symptoms and the fix of each."""

    OVERFLOW = auto()  # A value is too large for its type.
    UNDERFLOW = auto()  # A value that matters rounds to zero.
    LOST_UPDATE = auto()  # An addition is too small to change what is stored.
    LOST_RESOLUTION = auto()  # Values that must differ round to one number.
    POISONED_STATE = auto()  # A stored tensor carries inf or NaN into later steps.
    SCALER_MISUSE = auto()  # The calls around the loss scaler are wrong.
    STALE_CACHE = auto()  # Autocast's copy of a weight is out of date.
    DTYPE_ERROR = auto()  # Torch refuses a tensor's type.
    DEVICE_ERROR = auto()  # Tensors lie on different devices, or on the wrong one.
    UNSUPPORTED = auto()  # The GPU has no kernel for this call.
    COMPILED_DIFFERS = auto()  # The compiled code gives other results than the eager code.
    DRIFT = auto()  # The run parts from fp32's, and no single step shows why.
    BAD_INPUT = auto()  # The batch was not finite.
    NOT_PRECISION = auto()  # The run would fail in fp32 too.


OUT_OF_RANGE = (Cause.OVERFLOW, Cause.UNDERFLOW)


class Fact:
    """Measured values, and the wording with a `{name}` for each. A value may be another Fact."""

    def __init__(self, wording: str, **values: Any) -> None:
        self.wording, self.values = wording, values


AUTOCAST = "autocast (with a GradScaler for float16)"  # As any advice recommends it


class Remedy(Enum):
    """Kinds of advice that depend on the operation and on how the training is set up."""

    MORE_PRECISION = auto()
    MORE_PRECISION_OR_EPS = auto()
    GUARD_THE_DOMAIN = auto()
    DIVIDE_BEFORE_THE_SUM = auto()
    SEE_ANOTHER_RANK = auto()


@dataclass(frozen=True, eq=False)
class Evidence:
    """Something that went wrong in one place. Until it does harm, it is only a suspect."""

    cause: Cause
    site: Site
    fact: Fact
    dtype: torch.dtype | None = None
    values: Span | None = None  # For the picture
    remedy: Remedy | Fact = Remedy.MORE_PRECISION  # A Fact where the evidence itself decides it
    reader: str | None = ""  # The first module to compute with a bad input, and None until one has
    is_intended: bool = False  # An infinity that the code spelled out, as in a mask
    needs_many_looks: bool = False  # A handful of numbers can be far off by chance.
    is_unsure: bool = False  # Not all that led to it was recomputed.
    order: int = field(default_factory=lambda: next(_order))

    def moved(self, **place: Any) -> Self:
        """Returns a copy with these fields of the site changed."""
        return replace(self, site=self.site._replace(**place))


class Severity(IntEnum):
    """The kinds of harm, in the report's order. Each can bring about those that follow it."""

    MISUSE = 0
    DIVERGENCE = 1
    POISONED = 2
    NONFINITE = 3
    WRONG_VALUES = 4
    LOST_UPDATES = 5
    POSSIBLE = 6  # Not reported, unless the run then diverges


class Harm(NamedTuple):
    """A suspect has done damage, which makes it a finding."""

    evidence: Evidence
    severity: Severity
    consequence: Fact | None = None
    step: int | None = None  # Only if it is not the present one
    origin: Evidence | None = None  # An earlier fault that led to this one
    explanation: Evidence | None = None  # A better account, to be reported in the evidence's place


class Recovery(NamedTuple):
    """What was harmed in this way has now been tested again, and was found well."""

    evidence: Evidence


class RisingLoss(NamedTuple):
    """The loss has grown, which turns a harm that was only possible into a finding."""

    fact: Fact


class Note(NamedTuple):
    """Something true but harmless. The first note of each wording is kept."""

    fact: Fact


Outcome = Harm | Recovery | RisingLoss | Note
