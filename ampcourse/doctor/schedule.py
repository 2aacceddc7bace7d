"""Choose how closely to look at each step, and which updates to pass over."""

import math

import torch
from torch.optim import Optimizer

from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.run import Look
from ampcourse.tracing.measures import total_of_squares
from ampcourse.tracing.tensors import floats_in
from ampcourse.tracing.tracer import untraced

# Counted among the steps that are looked at
_FIRST_CLOSE_LOOKS, _CLOSE_LOOK_PERIOD = (1, 2, 4, 8, 16), 32


class Schedule:
    """Looks at the first step and every `every`th after it, up to `last_step`.

    With `deep`, each look is close. Otherwise only a few are, and each one after a new finding.
    """

    def __init__(self, every: int = 1, deep: bool = True, last_step: float = math.inf) -> None:
        self._every, self._deep, self._last_step = every, deep, last_step
        self._known_faults = 0
        self._is_routine = False  # This step is looked at only because it is due.
        self._is_all_in_fp32: dict[Optimizer, bool] = {}  # Of the latest update that was examined

    def look_for(self, step: int, looks_so_far: int, faults: int) -> Look:
        has_news, self._known_faults = faults > self._known_faults, faults
        self._is_routine = not (self._deep or has_news)
        if (step - 1) % self._every or step > self._last_step:
            return Look.NONE
        number = looks_so_far + 1
        is_due = number % _CLOSE_LOOK_PERIOD == 0 or number in _FIRST_CLOSE_LOOKS
        return Look.CLOSE if is_due or not self._is_routine else Look.LIGHT

    def passes_over_update(self, optimizer: Optimizer, look: Look) -> bool:
        """Whether to leave this optimizer's update unexamined.

        An update has more operations than many a model, and in fp32 none of them rounds much.
        """
        weights = weights_of(optimizer)
        if look <= Look.LIGHT:
            return look == Look.LIGHT and all(w.dtype != torch.float16 for w in weights)
        if not (self._is_routine and self._is_all_in_fp32.get(optimizer)):
            return False
        with untraced():
            return bool(total_of_squares(floats_in([w.grad for w in weights])).isfinite())

    def note_examined_update(self, optimizer: Optimizer, *, is_all_in_fp32: bool) -> None:
        self._is_all_in_fp32[optimizer] = is_all_in_fp32
