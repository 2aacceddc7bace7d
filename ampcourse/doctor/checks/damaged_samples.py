"""Making the batch has spoiled it, if only in a few samples, which a mean over all would hide."""

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.evidence import Fact, Harm, Severity
from ampcourse.doctor.run import RunView
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import share
from ampcourse.tracing.tensors import widened


class DamagedSamples(Check):
    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._latest_step = 0

    @override
    def on_batch(self, tensors: list[torch.Tensor]) -> Outcomes:
        # A later call in the step may be given what the model itself has made.
        if self._latest_step == self.run.step:
            return
        self._latest_step = self.run.step
        for tensor in tensors:
            trace, shadow = self.run.ledger.get(tensor), self.run.ledger.shadow(tensor)
            if trace and not trace.is_nonfinite and shadow is not None and tensor.dim() > 1:
                yield from _judge_samples(widened(tensor).flatten(1), shadow.flatten(1), trace)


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
