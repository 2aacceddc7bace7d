"""Every label of a batch is to be ignored, so its mean loss is 0 / 0 in any precision."""

from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.run import RunView
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CLASS_LOSSES
from ampcourse.tracing.tensors import floats_in, is_plain

_REMEDY = Fact(
    "Keep at least one label in each batch: see whether truncation or masking removes them all, "
    "or skip such a batch. More precision will not help."
)


class IgnoredLabels(Check):
    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._evidence: Evidence | None = None

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        if operation.name in CLASS_LOSSES:
            labels, ignored = operation.arguments["target"], operation.arguments["ignore_index"]
            if is_plain(labels) and (labels == ignored).all():
                fact = Fact(
                    "all {count:,} labels that {op} gets are {ignored}, which means to ignore "
                    "them. The mean over no labels is 0 / 0.",
                    count=labels.numel(),
                    op=operation.site.op,
                    ignored=ignored,
                )
                self._evidence = Evidence(Cause.NOT_PRECISION, operation.site, fact, remedy=_REMEDY)
        return ()

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        evidence, self._evidence = self._evidence, None
        if not evidence or backward.is_finite:  # A sum over no labels is zero, and harmless.
            return
        for nan in filter(None, map(self.run.ledger.suspect_in, floats_in([backward.loss]))):
            if nan.cause == Cause.NOT_PRECISION and nan.site.op.startswith(("nll_loss", "div")):
                yield Harm(nan, Severity.NONFINITE, explanation=evidence)
