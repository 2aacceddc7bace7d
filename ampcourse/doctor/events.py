"""What the checks are told of a step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ampcourse.doctor.evidence import Cause, Evidence
from ampcourse.doctor.loop.listener import ScalerCall
from ampcourse.doctor.loop.stored import Slot
from ampcourse.tracing.operations import Operation


class Output(NamedTuple):
    """What a module has returned. `module` is None for what the step itself returns."""

    module: torch.nn.Module | None
    tensors: list[torch.Tensor]
    is_outermost: bool


@dataclass(frozen=True)
class Backward:
    """A backward pass. The last three fields are known only once it has ended."""

    loss: torch.Tensor | None  # None if the pass does not start from one number
    value: float = 0.0  # Without the loss scale, and as fp32 gives it
    is_finite: bool = True  # As the program has it
    norms: Mapping[torch.Tensor, float] = field(default_factory=dict)  # Of each weight's gradient
    largest_overflow: float = 0.0  # Among the fp16 gradients on the way
    spoiler: Evidence | None = None  # What made gradients inf or NaN, if the loss was finite

    @property
    def has_overflowed(self) -> bool:
        return self.spoiler is not None and is_for_the_scaler(self.spoiler)


def is_for_the_scaler(suspect: Evidence) -> bool:
    """Whether a lower loss scale can cure this, as it can an overflow in the backward pass."""
    return suspect.cause == Cause.OVERFLOW and suspect.site.phase == "backward"


class Scan(NamedTuple):
    """The weights, buffers and optimizer states, after a test for inf and NaN."""

    slots: list[Slot]  # Empty after a light look in which all of them were finite
    spoiled: list[Slot]  # They hold inf or NaN now, and did not before.

    @property
    def ruined(self) -> list[Slot]:
        return [slot for slot in self.spoiled if slot.kind == "parameter"]


class Crash(NamedTuple):
    """The error that ended a run. `during` is what raised it, if the doctor saw that."""

    error: BaseException
    during: Operation | ScalerCall | None
