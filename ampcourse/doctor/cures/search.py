"""Find which layers have to be in fp32, by trying plans on the calls that did harm."""

import warnings
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from ampcourse.doctor.checks.answers import CoarseAnswers
from ampcourse.doctor.checks.lost_resolution import LostResolution
from ampcourse.doctor.checks.nonfinite import NonFinite
from ampcourse.doctor.checks.wrong_values import WrongValues
from ampcourse.doctor.cures.failed_calls import Patient
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.findings import Fault
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report.advice import Cure
from ampcourse.doctor.schedule import Schedule
from ampcourse.guard.search import PromotionSearch
from ampcourse.tracing.saved_state import SavedState


class _Trial(NamedTuple):
    is_cured: bool
    module: str | None


def try_cures(examination: Examination) -> list[Cure]:
    """Search for a plan that cures each failed model, after the run. No model is changed."""
    cures = []
    for patient in examination.failed_calls.patients.values():
        present = SavedState(patient.model)
        try:
            with warnings.catch_warnings(action="ignore"):
                plan = _search(patient, next(iter(examination.run.stored.optimizers), None))
        except Exception:  # The call cannot be made again, so there is no plan to print.
            plan = []
        finally:
            present.restore()
        if plan and plan != [""]:  # To run all of it in fp32 is to give up, and no cure.
            prefix = examination.run.names[patient.model]
            cures.append(Cure(patient.variable, prefix, dict.fromkeys(plan, torch.float32)))
    examination.failed_calls.patients.clear()
    return cures


def _search(patient: Patient, optimizer: Optimizer | None) -> list[str]:
    promoted: list[str] = []
    patient.calls = [call for call in patient.calls if not call.had_spoiled_inputs()]

    def trial() -> _Trial:
        faults = _faults(patient, optimizer)
        return _Trial(not faults, faults[0].evidence.site.module if faults else None)

    patient.state.restore()
    search = PromotionSearch(patient.model, lambda: trial().is_cured, trial)
    as_it_was = trial()
    try:
        search.apply([""])
        if not as_it_was.is_cured and trial().is_cured:
            promoted = search.find(as_it_was.module)
    finally:
        search.apply([])
    return promoted


def _faults(patient: Patient, optimizer: Optimizer | None) -> list[Fault]:
    checks = NonFinite, WrongValues, LostResolution, CoarseAnswers
    loop = Loop(finds_steps=False)
    examination = Examination(loop, Schedule(), checks)
    loop.add_model(patient.model)
    if optimizer:  # Some checks judge a training differently.
        loop.add_optimizer(optimizer)
    with examination:
        for call in patient.calls:
            loop.start_step()
            call.repeat()
            loop.end_step()
            if examination.findings.ranked():
                break
    return examination.findings.ranked()
