"""Making the batch has spoiled it, if only in a few samples, which a mean over all would hide."""

from typing import Any
from weakref import WeakSet

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.evidence import Evidence, Fact, Harm, Severity
from ampcourse.doctor.run import Output, Run
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import share
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import storages_of, widened


class DamagedSamples(Check):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._latest_step = 0
        # A sampler feeds the model with what it has made of the model's outputs. That is no data.
        self._from_the_model: WeakSet[Any] = WeakSet()

    @override
    def on_output(self, output: Output) -> Outcomes:
        if output.is_outermost:
            self._from_the_model.update(storages_of(output.tensors))
        return ()

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        site, known = operation.site, self._from_the_model
        is_between_calls = site.module is None and site.phase == "forward"
        if is_between_calls and any(t.untyped_storage() in known for t in operation.reads()):
            known.update(storages_of(operation.values()))
        return ()

    @override
    def on_batch(self, tensors: list[torch.Tensor]) -> Outcomes:
        # A later call in the step may be given what the model itself has made.
        if self._latest_step == self.run.step:
            return
        self._latest_step = self.run.step
        for tensor in tensors:
            trace, shadow = self.run.ledger.get(tensor), self.run.ledger.shadow(tensor)
            if trace and trace.suspect and trace.suspect.site.module is None:
                is_data = tensor.untyped_storage() not in self._from_the_model
                self._put_down_to_the_batch(trace.suspect, is_data=is_data)
            if trace and not trace.is_nonfinite and shadow is not None and tensor.dim() > 1:
                yield from _judge_samples(widened(tensor).flatten(1), shadow.flatten(1), trace)

    def _put_down_to_the_batch(self, suspect: Evidence, *, is_data: bool) -> None:
        """In a loop, the batch is made after the previous step's update."""
        suspect.site = suspect.site._replace(phase="forward", step=self.run.step)
        if is_data and suspect.cause == "not_precision" and not suspect.is_intended:
            suspect.cause, suspect.remedy = "bad_input", suspects.MEND_THE_SAMPLE


def _judge_samples(real: torch.Tensor, right: torch.Tensor, trace: Trace) -> Outcomes:
    sizes, errors = right.norm(dim=1), (real - right).norm(dim=1)
    # A sample that is nearly zero anyway is no different for being lost.
    wrong = (errors > LIMITS.wrong_sample * sizes) & (sizes > LIMITS.spreading * sizes.median())
    if real.shape[1] < 4 or not wrong.any():
        return
    outcome = Fact(
        "Of the batch's samples, {wrong} reach the model off by up to {error:.0%}, first number "
        "{first}.",
        wrong=share(wrong),
        error=(errors / sizes)[wrong].max().item(),
        first=int(wrong.int().argmax()),
    )
    if trace.suspect:
        yield Harm(trace.suspect, Severity.WRONG_VALUES, outcome)
    elif trace.flushes:
        yield Harm(suspects.vanished(trace.flushes[0], outcome), Severity.WRONG_VALUES)
    elif trace.rounding:
        yield Harm(suspects.lost_resolution(trace.rounding, outcome), Severity.WRONG_VALUES)
