"""A module's output or the loss is finite, but a suspect has put it far from its shadow."""

import math

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward, Output
from ampcourse.doctor.evidence import Cause, Fact, Harm, Severity
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import damage
from ampcourse.tracing.tensors import floats_in


class WrongValues(Check):
    @override
    def on_output(self, output: Output) -> Outcomes:
        for tensor in output.tensors:
            yield from self._judge(tensor, self.title_of(output), is_final=output.is_outermost)

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        for loss in floats_in([backward.loss]) if backward.is_finite else ():
            yield from self._judge(loss, "The loss", is_final=True)

    def _judge(self, tensor: torch.Tensor, what: str, *, is_final: bool) -> Outcomes:
        trace = self.run.ledger.get(tensor)
        if not trace or not trace.suspect or not LIMITS.noticeable <= trace.strength < math.inf:
            return
        # A branch whose values vanish may be meant to be small, so that needs more proof.
        if trace.suspect.cause == Cause.UNDERFLOW and not (
            is_final and trace.strength >= LIMITS.gross
        ):
            return
        # The trace may be that of a larger tensor, or have been passed on without a measurement.
        shadow = self.run.ledger.shadow(tensor)
        error = None if shadow is None else damage(tensor, shadow).error
        if error is not None and error >= LIMITS.noticeable:
            fact = Fact("{what} is finite, but off by {error:.0%}.", what=what, error=error)
            yield Harm(trace.suspect, Severity.WRONG_VALUES, fact)
        elif error is None or trace.suspect.cause == Cause.OVERFLOW:  # It may spoil a single row.
            fact = Fact("{what} is finite, but has some of these wrong values in it.", what=what)
            yield Harm(trace.suspect, Severity.WRONG_VALUES, fact)
