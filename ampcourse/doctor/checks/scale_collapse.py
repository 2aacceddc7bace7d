"""Gradients overflow, and no lower loss scale is going to end that."""

import math
from dataclasses import replace
from typing import Any

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward, Scan
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Note, Remedy, Severity
from ampcourse.doctor.run import RunView
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.precision.scaler import LossScaler

_FP16_MAX = torch.finfo(torch.float16).max


class ScaleCollapse(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._overflow: Backward | None = None  # In this step
        self._in_a_row = self._steps_since = 0
        self._below_one: list[Harm] = []  # The first and the latest overflow at such a scale
        self._first: tuple[Evidence, int, float, Any] | None = None
        self._scale = self._fitting_scale = math.inf
        self._scaler: Any = None
        self._was_reset = False  # By a new scaler, during these skips

    @override
    def on_backward_end(self, backward: Backward) -> Outcomes:
        if backward.has_overflowed:
            self._overflow = backward
        return ()

    @override
    def on_step_end(self, end: Scan) -> Outcomes:
        overflow, self._overflow = self._overflow, None
        if not (overflow and overflow.spoiler) or end.ruined:
            self._in_a_row *= not self.run.has_had_backward
            self._steps_since += self.run.has_had_backward
            return
        loss_scale, peak = self.run.loss_scale, overflow.largest_overflow
        is_reset = loss_scale.scaler is not self._scaler and loss_scale.value >= self._scale
        self._was_reset = bool(self._in_a_row) and (self._was_reset or is_reset)
        self._scale, self._scaler = loss_scale.value, loss_scale.scaler
        if not self._in_a_row:
            self._first = overflow.spoiler, self.run.step, self._scale, self._scaler
            self._fitting_scale = 0.0
        self._in_a_row, self._steps_since = self._in_a_row + 1, 0
        fitting = self._scale * _FP16_MAX / peak if peak else math.inf
        self._fitting_scale = max(self._fitting_scale, fitting)
        if self._scale <= 1 and self._scaler:
            fact = Fact("The loss scale is down to {scale:g}.", scale=self._scale)
            harm = Harm(overflow.spoiler, Severity.NONFINITE, fact, self.run.step)
            self._below_one = [*self._below_one[:1], harm]
        elif self._scale <= 1:
            fact = Fact("The loss is finite, but its gradients are not.")
            yield Harm(overflow.spoiler, Severity.NONFINITE, fact)

    @override
    def verdicts(self) -> Outcomes:
        if self._steps_since < LIMITS.steps_to_settle:
            yield from self._below_one
        elif self._below_one:
            wording = "The loss scale has settled at {scale:g}. A smaller loss would be safer."
            yield Note(Fact(wording, scale=self.run.loss_scale.value))
        if not (self._in_a_row and self._first) or self._scale <= 1:
            return
        suspect, step, scale, scaler = self._first
        numbers = {"count": self._in_a_row, "scale": scale, "fitting": self._fitting_scale}
        if self._fitting_scale < 1 and (self._in_a_row >= 2 or step == 1):
            wording = (
                "The last {count} steps were skipped. No loss scale above {fitting:.2g} would fit."
            )
            yield Harm(suspect, Severity.NONFINITE, Fact(wording, **numbers), step)
            return
        if self._in_a_row < LIMITS.skips_in_a_row or (self._scale < scale and not self._was_reset):
            return
        wording = "The last {count} steps were skipped, and the loss scale "
        stuck = Fact(wording + "stays at {scale:g}.", **numbers)
        if scaler is self._scaler and (scaler is None or isinstance(scaler, LossScaler)):
            remedy: Fact | Remedy = Fact(
                "Use a dynamic loss scale, or one below {fitting:.3g}.", **numbers
            )
            yield Harm(replace(suspect, remedy=remedy), Severity.NONFINITE, stuck, step)
            return
        remedy = Fact(
            "Make one GradScaler before the loop, and let a plain scaler.update() set its scale."
        )
        site = suspect.site._replace(phase="optimizer", module="", op="update")
        fact = Fact("{stuck} Nothing lowers it.", stuck=stuck)
        if self._was_reset:
            site = site._replace(op="GradScaler", line=self.run.loss_scale.made_at or site.line)
            fact = Fact(wording + "starts afresh with each new scaler.", **numbers)
        yield Harm(
            Evidence(Cause.SCALER_MISUSE, site, fact, remedy=remedy), Severity.MISUSE, step=step
        )
