"""Keep the calls of a model that did harm, so that cures can be tried on them after the run."""

from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ampcourse._containers import map_tensors, tensors_in
from ampcourse.doctor.findings import Findings
from ampcourse.doctor.run import Run
from ampcourse.tracing.measures import has_only_minus_inf
from ampcourse.tracing.saved_state import SavedState
from ampcourse.tracing.sites import running_frames
from ampcourse.tracing.snapshot import RandomState
from ampcourse.tracing.tensors import floats_in

_MOST_CALLS = 6


@dataclass
class ModelCall:
    module: nn.Module
    arguments: tuple[Any, Any]
    random_state: RandomState
    is_training: bool
    has_gradients: bool
    autocast: dict[str, torch.dtype]

    def had_spoiled_inputs(self) -> bool:
        """Whether the call was given inf or NaN, so that no plan can help it."""
        return not all(map(has_only_minus_inf, floats_in(tensors_in(self.arguments))))

    def repeat(self) -> Any:
        args, kwargs = map_tensors(torch.clone, self.arguments)
        self.random_state.restore()
        if self.module.training != self.is_training:
            self.module.train(self.is_training)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            return self.module(*args, **kwargs)


@dataclass
class Patient:
    """A model with the weights that it had when it first did harm."""

    model: nn.Module
    variable: str
    state: SavedState
    calls: list[ModelCall] = field(default_factory=list)


class FailedCalls:
    def __init__(self, run: Run, findings: Findings) -> None:
        self._run, self._findings = run, findings
        self._recent: deque[ModelCall] = deque(maxlen=_MOST_CALLS)
        self._random_state: RandomState | None = None
        self._harms_seen = 0
        self.patients: dict[nn.Module, Patient] = {}

    def call_starts(self) -> None:
        self._random_state = RandomState()

    def call_ends(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        # One rank cannot repeat by itself a call in which the ranks talk.
        if self._random_state is None or self._run.has_communicated_in_the_model:
            return
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        call = ModelCall(
            module,
            map_tensors(torch.Tensor.detach, (args, kwargs)),
            self._random_state,
            module.training,
            torch.is_grad_enabled(),
            {device: torch.get_autocast_dtype(device) for device in devices},
        )
        self._recent.append(call)

    def keep_if_harmed(self) -> None:
        """Keep the recent calls if they did harm. Call this before an update changes weights."""
        harms, self._harms_seen = self._harms_seen, self._findings.harms_in_the_model
        for call in self._recent if self._harms_seen > harms else ():
            model = self._run.models.owner_of(call.module)
            if model not in self.patients:
                variable = self._run.models.variable_of(model, running_frames())
                self.patients[model] = Patient(model, variable, SavedState(model))
            if len(calls := self.patients[model].calls) < _MOST_CALLS:
                calls.append(call)
        if self._harms_seen > harms:
            self._recent.clear()

    def end_step(self) -> None:
        self.keep_if_harmed()
        self._recent.clear()
