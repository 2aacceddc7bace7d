"""A model's answers may be nearly right, and still too coarse for what is done with them."""

from dataclasses import replace

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Output
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Rounding
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import largest, rms
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import RANKINGS, SELECTIONS
from ampcourse.tracing.tensors import is_narrow, widened

_WIDEN_FIRST = Fact("Call .float() on the model's outputs, before anything is computed from them.")


class CoarseAnswers(Check):
    """Finds answers that rounding has made equal.

    Ties count only in inference, since an untrained model often gives one answer.
    """

    @override
    def on_output(self, output: Output) -> Outcomes:
        if output.is_outermost and output.module is not None and not self.run.is_training:
            for real in output.tensors:
                yield from self._ties_in(real, "different outputs of the model")

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        site = operation.site
        if site.phase != "forward":
            return
        if operation.name in SELECTIONS:
            yield from self._other_selection(operation)
        elif operation.name in RANKINGS and not self.run.is_training:
            for real in operation.reads():
                what = f"different values that {site.op} ranks"
                yield from self._ties_in(real, what, gaps=LIMITS.ranked_spread)
        elif operation.name == "_to_copy" and site.module is None:
            yield from self._flattening_cast(operation)

    def _ties_in(self, real: torch.Tensor, what: str, gaps: float = 1) -> Outcomes:
        trace, right = self.run.ledger.get(real), self.run.ledger.shadow(real)
        if real.requires_grad or right is None or not (trace and trace.rounding):
            return
        fact = trace.error <= LIMITS.harmless and _ties(real, right, trace.rounding, what, gaps)
        if fact:
            yield Harm(suspects.lost_resolution(trace.rounding, fact), Severity.WRONG_VALUES)

    def _flattening_cast(self, operation: Operation) -> Outcomes:
        """Report a cast to 16 bits that makes most of a model's results equal.

        A forecast in its own units is an example. Only the model's results have traces.
        """
        for source, real in zip(operation.reads(), operation.values(), strict=False):
            if is_narrow(source) or not is_narrow(real) or not self.run.ledger.get(source):
                continue
            rounding = Rounding(operation.site, real.dtype, rms(source))
            if fact := _ties(real, source, rounding, "different values"):
                evidence = suspects.lost_resolution(rounding, fact)
                yield Harm(replace(evidence, needs_many_looks=True), Severity.WRONG_VALUES)

    def _other_selection(self, operation: Operation) -> Outcomes:
        """Report a selection that keeps another number of items than in fp32.

        Near ties may swap some of what is selected, but hardly change how much.
        """
        ledger, site, reads = self.run.ledger, operation.site, operation.reads()
        roundings = [t.rounding for t in map(ledger.get, reads) if t and t.rounding]
        if not roundings or not (right := operation.in_fp32(ledger.shadow)):
            return
        kept, due, peak = len(operation.outputs()[0]), len(right[0]), max(map(largest, reads))
        if abs(kept - due) >= max(8, LIMITS.wrong_choices * due):
            fact = Fact(
                "{op} is given values up to {peak:.4g} that were computed in {dtype}, whose "
                "numbers are {gap:.3g} apart there. It keeps {kept:,}, and in float32 {due:,}.",
                op=site.op,
                peak=peak,
                dtype=roundings[0].type_name,
                gap=roundings[0].gap_at(peak),
                kept=kept,
                due=due,
            )
            evidence = Evidence(
                Cause.LOST_RESOLUTION, site, fact, roundings[0].dtype, remedy=_WIDEN_FIRST
            )
            yield Harm(evidence, Severity.WRONG_VALUES)


def _ties(
    real: torch.Tensor, right: torch.Tensor, rounding: Rounding, what: str, gaps: float = 1
) -> Fact | None:
    """Return a fact if rounding has left at most a quarter of the distinct values.

    It judges only values whose spread is within `gaps` gaps between their type's numbers.
    """
    if real.numel() < 8 or not gaps * rounding.gap_at(rms(right)) >= rms(right - right.mean()):
        return None
    left, distinct = len(widened(real).unique()), len(right.unique())
    wording = "Of {distinct:,} {what}, {left:,} are left."
    return Fact(wording, distinct=distinct, what=what, left=left) if left <= distinct / 4 else None
