"""inf or NaN reaches the loss, a result, the gradients or the weights."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.checks.changes import placed_in
from ampcourse.doctor.events import Backward, Crash, Output, Scan
from ampcourse.doctor.evidence import OUT_OF_RANGE, Cause, Evidence, Fact, Harm, Remedy, Severity
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.run import RunView
from ampcourse.doctor.shadows import suspects
from ampcourse.tracing.measures import is_finite
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import PICKS
from ampcourse.tracing.tensors import floats_in

_MOST_RESULTS = 8


class NonFinite(Check):
    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        # A result with inf or NaN is harm, unless a backward pass from a finite loss follows.
        self._unconfirmed: list[Harm] = []
        self._spoiled_loss: Evidence | None = None
        self._made_outside: WeakKeyDictionary[Any, Evidence] = WeakKeyDictionary()

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        is_read = isinstance(operation.result, float | bool)
        if operation.site.phase == "forward" and (is_read or operation.name in PICKS):
            what = f"What {operation.site.op} chooses from"
            for tensor in operation.reads():
                self._suspect(tensor, "A number that the program reads" if is_read else what)
        if operation.site.module is None and not self.run.is_training:
            for tensor in operation.values():
                trace = self.run.ledger.get(tensor)
                if trace and trace.suspect and trace.is_nonfinite and not trace.is_mask:
                    self._made_outside[tensor.untyped_storage()] = trace.suspect
        return ()

    @override
    def on_output(self, output: Output) -> Outcomes:
        for tensor in output.tensors if output.is_outermost else ():
            self._suspect(tensor, self.title_of(output))
        return ()

    @override
    def on_crash(self, crash: Crash) -> Outcomes:
        """Look for a NaN in what the crashed operation read. Sampling, for one, refuses them."""
        if isinstance(crash.during, Operation):
            for tensor in crash.during.reads():
                self._suspect(tensor, f"What {crash.during.site.op} refuses")
        return ()

    def _suspect(self, tensor: torch.Tensor, what: str) -> None:
        trace = self.run.ledger.get(tensor)
        if not (trace and trace.suspect and trace.is_nonfinite) or is_finite(tensor):
            return
        is_masked = trace.is_mask and (tensor.numel() > 1 or trace.suspect.is_intended)
        if not is_masked and len(self._unconfirmed) < _MOST_RESULTS:
            consequence = Fact("{what} is not finite.", what=what)
            self._unconfirmed.append(Harm(trace.suspect, Severity.NONFINITE, consequence))

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        for loss in floats_in([backward.loss]):
            self._unconfirmed.clear()
            if not backward.is_finite:
                suspect = self.run.ledger.suspect_in(loss)
                suspect = suspect or suspects.nonfinite_from_outside(
                    self.run, self.run.here("backward"), loss, loss
                )
                self._spoiled_loss = self._spoiled_loss or suspect
                value = "NaN" if loss.isnan() else loss.item()
                yield Harm(suspect, Severity.NONFINITE, Fact("The loss is {value}.", value=value))

    @override
    def on_backward_end(self, backward: Backward) -> Outcomes:
        suspect = backward.spoiler
        if not suspect or backward.has_overflowed or suspect.remedy is Remedy.SEE_ANOTHER_RANK:
            return
        yield Harm(
            suspect, Severity.NONFINITE, Fact("The loss is finite, but its gradients are not.")
        )

    @override
    def on_step_end(self, end: Scan) -> Outcomes:
        yield from self._unconfirmed
        # In inference nothing comes after what the program makes of the model's outputs.
        if not (self.run.is_training or self.run.has_had_backward):
            for origin in self._made_outside.values():
                if origin.cause in OUT_OF_RANGE and origin.site.module is None:
                    fact = Fact("The program is left with values that are not finite.")
                    yield Harm(origin, Severity.NONFINITE, fact)
        self._made_outside.clear()
        consequence = Fact("{n} of the parameters hold inf or NaN afterwards.", n=len(end.ruined))
        for slot in end.ruined:
            suspect = self._spoiled_loss or self.run.ledger.suspect_in(slot.tensor)
            suspect = placed_in(self.run, suspect or self._unseen_write(slot), slot, end.slots)
            yield Harm(suspect, Severity.NONFINITE, consequence)
        self._unconfirmed, self._spoiled_loss = [], None

    def _unseen_write(self, slot: Slot) -> Evidence:
        """Return the evidence for an inf or NaN whose writing the doctor did not see.

        A light look passes over an fp32 update, and a close one samples a large tensor's.
        """
        for gradient in floats_in([self.run.unseen_gradients.get(slot.name)]):
            if (trace := self.run.ledger.get(gradient)) and trace.is_nonfinite and trace.suspect:
                return trace.suspect
        site = self.run.here("step")._replace(phase="optimizer", module=slot.name)
        if not self.run.has_updated:
            fact = Fact(
                "{name} has become inf or NaN, by a write that was not seen.", name=str(slot)
            )
            remedy = Fact("Let the doctor run in the thread and the process that trains.")
            return Evidence(Cause.POISONED_STATE, site, fact, remedy=remedy, is_unsure=True)
        fact = Fact("the update of {name} is inf or NaN, from a finite gradient.", name=str(slot))
        return Evidence(
            Cause.NOT_PRECISION, site, fact, remedy=Remedy.GUARD_THE_DOMAIN, is_unsure=True
        )
