"""Values that must differ have been rounded to one number, and something depends on them."""

import math
from dataclasses import replace

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Scan
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import gap, largest, share
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CHOICES, PRODUCTS
from ampcourse.tracing.tensors import is_narrow, is_plain


class LostResolution(Check):
    @override
    def on_scan(self, scan: Scan) -> Outcomes:
        for slot in scan.slots:
            if slot.kind == "buffer" and (evidence := self._collapsed_sequence(slot)):
                yield Harm(evidence, Severity.WRONG_VALUES)

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        spreads = operation.name in PRODUCTS and operation.site.phase == "forward"
        for trace in filter(None, map(self.run.ledger.get, operation.values())):
            suspect = trace.suspect
            if (
                suspect
                and suspect.cause == Cause.LOST_RESOLUTION
                and trace.written_at is operation.site
            ):
                is_strong = LIMITS.spreading <= trace.strength < math.inf
                if is_strong and spreads:
                    yield Harm(suspect, Severity.WRONG_VALUES)
        if operation.name in CHOICES and (evidence := self._wrong_choices(operation)):
            yield Harm(evidence, Severity.WRONG_VALUES)

    def _wrong_choices(self, operation: Operation) -> Evidence | None:
        """Return evidence if integers made from floats, such as indices, differ from fp32's."""
        site, ledger, real = operation.site, self.run.ledger, operation.outputs()[-1]
        # Outside the model, a comparison or an argmax is mostly a metric.
        matters = operation.name == "_to_copy" or site.module is not None
        if not matters or site.phase == "backward" or site.optimizer:
            return None
        traces = list(filter(None, map(ledger.get, operation.reads())))
        if real.is_floating_point() or real.is_complex() or not (traces and is_plain(real)):
            return None
        trace = max(traces, key=lambda trace: trace.absolute)
        if not trace.rounding or not (right := operation.in_fp32(ledger.shadow)):
            return None
        wrong = share(_differences(operation, real, right[-1]))
        if wrong.part < max(8, LIMITS.wrong_choices * wrong.whole):
            return None
        # An earlier choice may have parted it from its shadow, but cannot explain gaps above 1.
        skips_integers = trace.rounding.gap_at(trace.rounding.size) > 1
        if trace.suspect or (trace.error > LIMITS.harmless and not skips_integers):
            return trace.suspect
        wording = "Then {op:spoken} gives other integers than in float32, for {wrong}."
        evidence = suspects.lost_resolution(trace.rounding, Fact(wording, op=site.op, wrong=wrong))
        return replace(evidence, needs_many_looks=True)

    def _collapsed_sequence(self, slot: Slot) -> Evidence | None:
        """A table of positions that was cast with the model, before anything could be traced."""
        if not is_narrow(slot.tensor) or max(slot.tensor.shape, default=0) != slot.tensor.numel():
            return None
        values, dtype = slot.tensor.flatten().float(), slot.tensor.dtype
        steps = values.diff()
        if len(steps) < 64 or not ((steps[:16] > 0).all() and (steps >= 0).all()):
            return None
        stride, ties = steps[:16].mean().item(), share(steps == 0)
        is_even = abs(values[-1] - values[0] - stride * len(steps)) < 0.05 * stride * len(steps)
        if not is_even or ties.part < ties.whole / 10 or gap(largest(values), dtype) <= stride:
            return None
        fact = Fact(
            "{name} counts in steps of {stride:.3g}, but from {first_tie:.4g} on, {dtype} has "
            "wider gaps: {ties} neighbours are equal.",
            name=str(slot),
            stride=stride,
            first_tie=values[torch.argmax((steps == 0).int())].item(),
            dtype=dtype,
            ties=ties,
        )
        remedy = Fact(
            "Keep {name} in float32 or as integers. Casting the model casts its buffers too.",
            name=str(slot),
        )
        site = self.run.here("")._replace(module=slot.owner)
        return Evidence(Cause.LOST_RESOLUTION, site, fact, dtype, remedy=remedy)


def _differences(operation: Operation, real: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if operation.name != "topk":
        return real != right
    # The order among the chosen ones hardly ever matters.
    dim, scores = operation.arguments.get("dim", -1), operation.arguments["self"]
    passed_over = torch.ones_like(scores, dtype=torch.bool).scatter(dim, right, False)
    return passed_over.gather(dim, real)
