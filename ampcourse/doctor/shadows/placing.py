"""Move a suspect to the place where the reader has to look, once its data has got there."""

from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch

from ampcourse.doctor.evidence import Cause, Evidence
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Ledger, Sources, Trace
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CASTS, EXACT
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import storages_of


class Placing:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # A sampler feeds the model with what it has made of the model's outputs. That is no data.
        self._from_the_model: WeakSet[Any] = WeakSet()
        self._step_of_latest_call = 0

    def note_outputs(self, tensors: list[torch.Tensor], step: int) -> None:
        """Note the tensors that a call of the model has returned."""
        self._from_the_model.update(storages_of(tensors))
        self._step_of_latest_call = step

    def note_operation(self, operation: Operation) -> None:
        site, known = operation.site, self._from_the_model
        is_between_calls = site.module is None and site.phase == "forward"
        if is_between_calls and any(t.untyped_storage() in known for t in operation.reads()):
            known.update(storages_of(operation.values()))

    def move_suspects(self, sources: Sources, site: Site) -> None:
        """Update the places of the suspects in `sources`, which `site` is about to read."""
        for tensor, trace in sources:
            if (suspect := trace.suspect) is None:
                continue
            if suspect.reader is None:
                moved = _at_first_use(suspect, site)
            elif site.phase == "backward":
                moved = _in_the_damaged_module(suspect, trace, site)
            elif trace.written_at is None or trace.written_at.module is None:
                moved = self._in_the_batch(suspect, tensor, site)
            else:
                continue
            if moved is not suspect:
                self._ledger.replace_suspect(suspect, moved)

    def _in_the_batch(self, suspect: Evidence, tensor: torch.Tensor, site: Site) -> Evidence:
        """Place a suspect in the batch, if it came in with that.

        What enters a step's first call of the model from outside belongs to its batch.
        """
        is_first_call = site.module is not None and site.step != self._step_of_latest_call
        if not is_first_call or suspect.site.module is not None:
            return suspect
        # In a loop, the batch is made after the previous step's update.
        if (suspect.site.phase, suspect.site.step) != ("forward", site.step):
            suspect = suspect.moved(phase="forward", step=site.step)
        is_data = tensor.untyped_storage() not in self._from_the_model
        if is_data and suspect.cause == Cause.NOT_PRECISION and not suspect.is_intended:
            return replace(suspect, cause=Cause.BAD_INPUT, remedy=suspects.MEND_THE_SAMPLE)
        return suspect


def _at_first_use(suspect: Evidence, site: Site) -> Evidence:
    """Move a bad input to its first use, but not from a line of the user's into a library."""
    known, present = suspect.site.line, site.line
    if not known or known.inner or not (present and present.inner):
        suspect = suspect.moved(op=site.op, line=site.line)
    is_used = site.op.removesuffix("_") not in EXACT | CASTS
    return replace(suspect, reader=site.module or "") if is_used else suspect


def _in_the_damaged_module(suspect: Evidence, trace: Trace, site: Site) -> Evidence:
    """Move a fault in the loss's backward pass to the first module that it reaches.

    So does one in casting a gradient to the type of an inner module's output.
    """
    origin = suspect.site
    if not site.module or origin.phase != "backward":
        return suspect
    is_its_cast = origin.op == "_to_copy" and trace.written_at is origin
    if not origin.module or (is_its_cast and site.module.startswith(f"{origin.module}.")):
        return suspect.moved(module=site.module)
    return suspect
