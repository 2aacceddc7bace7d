"""Tell a scaler that is finding its scale from one whose scale collapses or is stuck."""

import math
from typing import Any

import torch

from ampcourse.doctor.casebook import Entry, Harm
from ampcourse.doctor.scaling import ScaleAudit
from ampcourse.doctor.shadows import Suspect
from ampcourse.precision.scaler import LossScaler

_FP16_MAX = torch.finfo(torch.float16).max


class Skips:
    """Steps whose gradients overflowed. They are harmless while a lower scale will end them."""

    def __init__(self) -> None:
        self.total = self._in_a_row = 0
        self._first: tuple[Suspect, int, float, Any] | None = None
        self._scale = self._fitting_scale = math.inf
        self._scaler: Any = None
        self._low_point: Entry | None = None

    def overflowed(self, suspect: Suspect, step: int, audit: ScaleAudit, peak: float) -> None:
        """`peak` is the largest scaled gradient that fp16 would have had to hold."""
        if self._first is None or not self._in_a_row:
            self._first, self._fitting_scale = (suspect, step, audit.scale, audit.scaler), 0.0
        self.total, self._in_a_row = self.total + 1, self._in_a_row + 1
        self._scale, self._scaler = audit.scale, audit.scaler
        fitting = audit.scale * _FP16_MAX / peak if peak else math.inf
        self._fitting_scale = max(self._fitting_scale, fitting)
        if audit.scale <= 1 and self._low_point is None:
            self._low_point = self._entry(
                suspect, step, f"The loss scale is down to {audit.scale:g}."
            )

    def succeeded(self) -> None:
        self._in_a_row = 0

    def verdict(self) -> Entry | None:
        if self._low_point or not self._in_a_row or self._first is None:
            return self._low_point
        suspect, step, scale, scaler = self._first
        skipped = f"The last {self._in_a_row} steps were skipped"
        if self._fitting_scale < 1 and (self._in_a_row >= 2 or step == 1):
            text = f"{skipped}. No loss scale above {self._fitting_scale:.2g} would fit."
            return self._entry(suspect, step, text)
        if self._in_a_row < 3 or self._scale < scale:
            return None
        text = f"{skipped}, and the loss scale stays at {scale:g}."
        if scaler is self._scaler and (scaler is None or isinstance(scaler, LossScaler)):
            suspect.fix = f"Use a dynamic loss scale, or one below {self._fitting_scale:.3g}."
            return self._entry(suspect, step, text)
        fix = "Make one GradScaler before the loop, and let a plain scaler.update() set its scale."
        site = suspect.site._replace(phase="optimizer", module="", op="update")
        misuse = Suspect("scaler_misuse", site, f"{text} Nothing lowers it.", fix=fix)
        return Entry(misuse, Harm.MISUSE, step, step)

    def _entry(self, suspect: Suspect, step: int, consequence: str) -> Entry:
        return Entry(suspect, Harm.NONFINITE, step, step, consequences=[consequence])
