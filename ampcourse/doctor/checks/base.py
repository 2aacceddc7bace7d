"""What a check can hear of. It overrides the hooks that it needs, and yields what it finds."""

from collections.abc import Iterable
from typing import ClassVar

import torch

from ampcourse.doctor.events import Backward, Crash, Output, Scan
from ampcourse.doctor.evidence import Outcome
from ampcourse.doctor.loop.listener import ScalerCall, Update
from ampcourse.doctor.run import RunView
from ampcourse.tracing.operations import Operation

Outcomes = Iterable[Outcome]


class Check:
    """The base of all checks. Its hooks stand in the order of a step, and are not traced."""

    # A healthy light look must not wait for the device, so most checks hear nothing of it.
    hears_light_looks: ClassVar[bool] = False

    def __init__(self, run: RunView) -> None:
        self.run = run

    def title_of(self, output: Output) -> str:
        if output.module is None:
            return "The result"
        name = self.run.names[output.module]
        return f"The output of {name}" if name else "The model's output"

    def on_scan(self, scan: Scan) -> Outcomes:
        """The stored tensors, as the doctor finds them when it starts or has looked away."""
        return ()

    def on_step_start(self) -> Outcomes:
        return ()

    def on_operation(self, operation: Operation) -> Outcomes:
        """The operation has run, and its results have their shadows."""
        return ()

    def on_batch(self, tensors: list[torch.Tensor]) -> Outcomes:
        """The model has been called with these."""
        return ()

    def on_output(self, output: Output) -> Outcomes:
        return ()

    def on_penalty_gradients(self, losses: list[torch.Tensor]) -> Outcomes:
        """autograd.grad has made gradients that will be part of a loss."""
        return ()

    def on_backward_start(self, backward: Backward) -> Outcomes:
        return ()

    def on_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> Outcomes:
        return ()

    def on_backward_end(self, backward: Backward) -> Outcomes:
        return ()

    def on_scaler_call(self, call: ScalerCall) -> Outcomes:
        """The scaler is about to run this call."""
        return ()

    def on_update(self, update: Update) -> Outcomes:
        """An optimizer's step is about to run."""
        return ()

    def on_crash(self, crash: Crash) -> Outcomes:
        """The run has ended with an error."""
        return ()

    def on_step_end(self, end: Scan) -> Outcomes:
        return ()

    def verdicts(self) -> Outcomes:
        """Judge the run so far. Each report asks afresh, so a verdict can be withdrawn."""
        return ()
