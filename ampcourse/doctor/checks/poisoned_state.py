"""A buffer or an optimizer's state holds inf or NaN, and so carries the harm into later steps."""

from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Scan
from ampcourse.doctor.evidence import AUTOCAST, Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.run import RunView
from ampcourse.doctor.shadows import suspects
from ampcourse.tracing.measures import is_finite, nonfinite_share
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import is_narrow


class PoisonedState(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._poisoned: dict[str, Harm] = {}

    @override
    def on_scan(self, scan: Scan) -> Outcomes:
        for slot in scan.spoiled:
            # Another buffer may hold them on purpose, as a mask does. It counts when it is used.
            is_broken_weight = slot.kind == "parameter" and slot.tensor.isnan().any()
            if slot.kind == "state" or slot.is_a_running_statistic or is_broken_weight:
                yield Harm(self._origin_of(slot), Severity.POISONED)

    def _origin_of(self, slot: Slot) -> Evidence:
        """Return the evidence of where a stored tensor's inf or NaN came from.

        A model may have been cast in front of the doctor, before its first call.
        """
        if seen := self.run.ledger.suspect_in(slot.tensor):
            return seen.moved(module=slot.name, phase="forward")
        return suspects.broken_already(self.run.here(""), slot, self.run.casts.site_of(slot.tensor))

    @override
    def on_step_end(self, end: Scan) -> Outcomes:
        for slot in end.slots if self._poisoned else ():
            if str(slot) in self._poisoned and is_finite(slot.tensor):
                del self._poisoned[str(slot)]  # The program has mended it.
        for slot in [] if end.ruined else end.spoiled:
            trace = self.run.ledger.get(slot.tensor)
            origin, site = (trace.suspect, trace.written_at) if trace else (None, None)
            if not (origin and origin.is_intended):
                evidence = _evidence(slot, origin, site or self.run.here(""))
                harm = Harm(evidence, Severity.POISONED, step=self.run.step, origin=origin)
                self._poisoned[str(slot)] = harm
        return ()

    @override
    def verdicts(self) -> Outcomes:
        return self._poisoned.values()


def _evidence(slot: Slot, origin: Evidence | None, site: Site) -> Evidence:
    name, bad = str(slot), nonfinite_share(slot.tensor)
    fact = Fact("{name} keeps {bad} inf or NaN after the step.", name=name, bad=bad)
    if origin and origin.cause == Cause.OVERFLOW and origin.site is site and is_narrow(slot.tensor):
        remedy = "Keep {name} in float32, and go back to a checkpoint or reset it."
        if slot.kind == "state":
            remedy = (
                f"Give the optimizer float32 weights, by ampcourse.MasterWeights or {AUTOCAST}."
            )
        elif slot.is_a_running_statistic:
            remedy = "Keep the norms in float32, as ampcourse.half_with_float_norms does."
    elif slot.kind == "state":
        remedy = "Skip a step whose gradients are not finite or are huge, and reset this state."
    else:
        remedy = (
            "A GradScaler protects only the weights. Restore the buffers after a step whose loss "
            "is not finite, as ampcourse.Guard does, and reset those that are spoiled."
        )
    site = site if site.module and slot.kind == "buffer" else site._replace(module=slot.name)
    return Evidence(
        Cause.POISONED_STATE, site, fact, slot.tensor.dtype, remedy=Fact(remedy, name=name)
    )
