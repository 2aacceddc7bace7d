"""Collect the harm that was seen, put the root cause first, and fold the rest into it."""

from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

from ampcourse.doctor.evidence import Evidence, Fact, Harm, Note, Severity

_MOST_FAULTS = 50


@dataclass(eq=False)
class Fault:
    """All the harm that has one cause and one place."""

    evidence: Evidence
    severity: Severity
    first_step: int
    last_step: int
    origin: Evidence | None = None
    explains: Evidence | None = None
    steps: int = 1
    consequences: dict[str, Fact] = field(default_factory=dict)  # The first of each wording
    modules: dict[str, None] = field(default_factory=dict)
    followers: tuple["Fault", ...] = ()

    @property
    def is_acute(self) -> bool:
        return self.severity <= Severity.NONFINITE


class Findings:
    """Its size does not grow with the number of steps."""

    def __init__(self) -> None:
        self._faults: dict[Any, Fault] = {}
        self.notes: dict[str, Fact] = {}
        self.close_looks = self.last_step = 0
        self.harms_in_the_model = 0  # In its forward pass, where a plan of layers may cure them

    def __len__(self) -> int:
        return sum(fault.severity != Severity.POSSIBLE for fault in self._faults.values())

    def add(self, outcome: Harm | Note, step: int) -> None:
        if isinstance(outcome, Note):
            self.notes.setdefault(outcome.fact.wording, outcome.fact)
            return
        evidence, severity, step = outcome.evidence, outcome.severity, outcome.step or step
        site = evidence.site
        self.harms_in_the_model += site.phase == "forward" and site.module is not None
        key = identity(evidence), severity == Severity.POSSIBLE
        if key not in self._faults and len(self._faults) >= _MOST_FAULTS:
            return
        new = Fault(evidence, severity, step, step, outcome.origin, outcome.explains)
        fault = self._faults.setdefault(key, new)
        is_earlier = fault.first_step == step and evidence.order < fault.evidence.order
        if is_earlier and severity <= fault.severity:
            fault.evidence, evidence = evidence, fault.evidence
        fault.evidence.is_unsure &= evidence.is_unsure
        fault.severity = min(fault.severity, severity)
        fault.steps += step > fault.last_step
        fault.last_step = max(fault.last_step, step)
        # New dicts, since `with_verdicts` shares the old ones.
        if outcome.consequence and outcome.consequence.wording not in fault.consequences:
            added = {outcome.consequence.wording: outcome.consequence}
            fault.consequences = fault.consequences | added
        if evidence.site.module and evidence.site.module not in fault.modules:
            fault.modules = fault.modules | {evidence.site.module: None}

    def with_verdicts(self, verdicts: Iterable[Harm | Note]) -> "Findings":
        """A copy, since later steps may withdraw a verdict on the run so far."""
        extended = copy(self)
        extended._faults = {key: copy(fault) for key, fault in self._faults.items()}
        extended.notes = dict(self.notes)
        for verdict in verdicts:
            extended.add(verdict, self.last_step)
        return extended

    def faults(self) -> list[Fault]:
        """Those that have been seen often enough to be sure."""
        enough = min(2, self.close_looks)
        return [
            fault
            for fault in self._faults.values()
            if fault.is_acute or not fault.evidence.needs_many_looks or fault.steps >= enough
        ]

    def ranked(self) -> list[Fault]:
        faults = [copy(fault) for fault in self.faults() if fault.severity != Severity.POSSIBLE]
        if any(fault.is_acute and not fault.evidence.is_unsure for fault in faults):
            # A step that was not seen whole is better explained by one that was.
            faults = [fault for fault in faults if not fault.evidence.is_unsure or fault.steps > 1]
        faults.sort(key=lambda fault: (_urgency(fault), fault.first_step, fault.evidence.order))
        roots: list[Fault] = []
        for fault in faults:
            if root := self._root_of(fault, roots, faults):
                root.followers += (fault,)
            else:
                roots.append(fault)
        return roots

    def _root_of(self, fault: Fault, roots: list[Fault], faults: list[Fault]) -> Fault | None:
        for other in faults:
            if other is not fault and _is(other.explains, fault):
                return other
            if _is(fault.origin, other) and self._never_lets_the_run_go_on(other):
                return other
        return next((root for root in roots if _brings_about(root, fault)), None)

    def _never_lets_the_run_go_on(self, fault: Fault) -> bool:
        is_no_accident = fault.steps > 1 or fault.first_step == 1
        lasts = fault.severity == Severity.NONFINITE and fault.last_step == self.last_step
        return lasts and is_no_accident


def identity(evidence: Evidence) -> Any:
    """One cause in one line is one fault. Gradients that vanish do so in many lines at once."""
    site, line = evidence.site, evidence.site.line
    if line and site.optimizer:  # Its formulas fail together, so its step counts as one line.
        line = replace(line, inner=None)
    is_everywhere = site.phase == "backward" and evidence.cause == "underflow"
    return evidence.cause, site.phase, None if is_everywhere else line


def _is(evidence: Evidence | None, fault: Fault) -> bool:
    return evidence is not None and identity(evidence) == identity(fault.evidence)


def _brings_about(root: Fault, fault: Fault) -> bool:
    if root.severity <= Severity.DIVERGENCE and fault.first_step >= root.first_step:
        return fault.severity > Severity.MISUSE and fault.evidence.cause != "bad_input"
    if root.severity == Severity.POISONED:
        is_its_origin = _is(root.origin, fault) and not fault.is_acute
        return fault.evidence.cause == "poisoned_state" or is_its_origin
    return root.evidence.site.phase == "backward" and fault.severity == Severity.LOST_UPDATES


def _urgency(fault: Fault) -> Severity:
    """A forward pass that left its range unseen may be why a NaN comes later."""
    left_range = fault.evidence.cause in ("overflow", "underflow")
    is_early = left_range and fault.evidence.site.phase == "forward"
    return min(fault.severity, Severity.NONFINITE) if is_early else fault.severity
