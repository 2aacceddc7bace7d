"""Find which layers have to be in fp32, by trying plans on the calls that did harm."""

import warnings
from typing import NamedTuple

import torch

from ampcourse.doctor.checks.answers import CoarseAnswers
from ampcourse.doctor.checks.lost_resolution import LostResolution
from ampcourse.doctor.checks.nonfinite import NonFinite
from ampcourse.doctor.checks.wrong_values import WrongValues
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.failed_calls import Patient
from ampcourse.doctor.findings import Fault
from ampcourse.doctor.report.advice import Cure
from ampcourse.guard.search import PromotionSearch
from ampcourse.tracing.saved_state import SavedState


class _Trial(NamedTuple):
    is_cured: bool
    module: str | None


def try_cures(examination: Examination) -> list[Cure]:
    """Call it after the run. Every model is left as it is."""
    cures = []
    for patient in examination.failed_calls.patients.values():
        present = SavedState(patient.model)
        try:
            with warnings.catch_warnings(action="ignore"):
                plan = _search(patient, is_training=bool(examination.run.stored.optimizers))
        except Exception:  # The call cannot be made again, so there is no plan to print.
            plan = []
        finally:
            present.restore()
        if plan and plan != [""]:  # To run all of it in fp32 is to give up, and no cure.
            prefix = examination.run.names[patient.model]
            cures.append(Cure(patient.variable, prefix, dict.fromkeys(plan, torch.float32)))
    examination.failed_calls.patients.clear()
    return cures


def _search(patient: Patient, *, is_training: bool) -> list[str]:
    promoted: list[str] = []
    patient.calls = [call for call in patient.calls if not call.had_spoiled_inputs()]

    def trial() -> _Trial:
        faults = _faults(patient, is_training=is_training)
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


def _faults(patient: Patient, *, is_training: bool) -> list[Fault]:
    checks = NonFinite, WrongValues, LostResolution, CoarseAnswers
    examination = Examination(checks, keeps_calls=False)
    examination.add_model(patient.model)
    examination.run.is_training = is_training
    with examination:
        for call in patient.calls:
            examination.open_step()
            call.repeat()
            examination.close_step()
            if examination.findings.ranked():
                break
    return examination.findings.ranked()
