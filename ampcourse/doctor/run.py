"""What is known of the run under examination, and the events of which the checks hear."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

import torch
from torch import nn
from torch.amp import GradScaler

from ampcourse.doctor.evidence import Cause, Evidence
from ampcourse.doctor.loss_scale import LossScale
from ampcourse.doctor.report.coverage import Tally
from ampcourse.doctor.shadows.ledger import Ledger
from ampcourse.doctor.shadows.samples import Samples
from ampcourse.doctor.site_tracer import SiteTracer
from ampcourse.doctor.stored import Slot, StoredTensors, weights_of
from ampcourse.doctor.variables import variable_holding
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.sites import Line, Position


class Look(IntEnum):
    NONE = 0
    LIGHT = 1  # Operations are only recorded.
    CAUGHT_UP = 2  # A light look met an inf, and has been close since the start of its record.
    CLOSE = 3


class Run:
    """The checks read it. Only the examination and the shadows write to it."""

    def __init__(self, tracer: SiteTracer) -> None:
        self._tracer = tracer
        self.here, self.names = tracer.here, tracer.names
        self.models: list[nn.Module] = []
        self.stored = StoredTensors(tracer.names)
        self.ledger, self.samples = Ledger(), Samples()
        self.loss_scale, self.tally = LossScale(), Tally()
        self.look = Look.NONE
        self.autocast_line: Line | None = None  # Of the outermost block, if we saw it begin
        self.updates, self.is_training = 0, False
        self.begin_step()

    def begin_step(self) -> None:
        self.made: WeakSet[Any] = WeakSet()  # The storages of this step's results
        self.unseen_gradients: dict[str, Any] = {}  # Those of an update that was passed over
        self.has_had_backward = self.has_updated = False
        self.has_communicated = self.has_communicated_in_the_model = False
        self.has_lost_its_record = False  # Since it grew too large

    @property
    def step(self) -> int:
        return self._tracer.step

    def title_of(self, output: "Output") -> str:
        if output.module is None:
            return "The result"
        name = self.names[output.module]
        return f"The output of {name}" if name else "The model's output"

    def model_of(self, part: nn.Module | torch.Tensor) -> nn.Module:
        """Of the models, the latest that has this module or parameter."""
        for model in reversed(self.models):
            if any(part is own for own in (*model.modules(), *model.parameters())):
                return model
        return self.models[0]

    def variable_of(self, part: nn.Module | torch.Tensor, frames: Iterable[Position]) -> str:
        return variable_holding(self.model_of(part), frames) or "model"

    def placed(self, suspect: Evidence, slot: Slot, slots: list[Slot]) -> Evidence:
        """A fault in updating one parameter is that parameter's. One in clipping is nobody's."""
        if suspect.site.phase != "optimizer" or suspect.site.module:
            return suspect
        if not suspect.site.optimizer:
            trace = self.ledger.get(self.samples.of(slot.tensor))
            if trace and trace.written_at and trace.written_at.optimizer:
                return suspect
            others = (other.tensor for other in slots if other.name != slot.name)
            if any(self.ledger.suspect_in(tensor) is suspect for tensor in others):
                return suspect
        return suspect.moved(module=slot.name)


class Output(NamedTuple):
    """`module` is None for what the step itself returns."""

    module: torch.nn.Module | None
    tensors: list[torch.Tensor]
    is_outermost: bool


@dataclass
class Backward:
    """`loss` is None if the pass does not start from one number."""

    loss: torch.Tensor | None
    value: float = 0.0  # Without the loss scale, and as fp32 gives it
    is_finite: bool = True  # As the program has it
    norms: dict[torch.Tensor, float] = field(default_factory=dict)  # Of the gradients, at the end
    largest_overflow: float = 0.0  # Among the fp16 gradients on the way
    spoiler: Evidence | None = None  # What made gradients inf or NaN, if the loss was finite

    @property
    def has_overflowed(self) -> bool:
        return self.spoiler is not None and is_for_the_scaler(self.spoiler)


def is_for_the_scaler(suspect: Evidence) -> bool:
    """Only an overflow in the backward pass can be cured by a lower loss scale."""
    return suspect.cause == Cause.OVERFLOW and suspect.site.phase == "backward"


class ScalerCall(NamedTuple):
    name: Literal["scale", "unscale_", "step", "update"]
    scaler: GradScaler
    optimizer: Any = None

    def weights_with_gradients(self) -> list[torch.Tensor]:
        weights = [] if self.optimizer is None else weights_of(self.optimizer)
        return [weight for weight in weights if weight.grad is not None]


class Update(NamedTuple):
    optimizer: torch.optim.Optimizer
    is_through_scaler: bool


class StepEnd(NamedTuple):
    slots: list[Slot]  # Empty after a light look in which all of them were finite
    spoiled: list[Slot]  # They hold inf or NaN now, and did not before.

    @property
    def ruined(self) -> list[Slot]:
        return [slot for slot in self.spoiled if slot.kind == "parameter"]


class Crash(NamedTuple):
    """`during` is what raised the error, if the doctor saw that."""

    error: BaseException
    during: Operation | ScalerCall | None
