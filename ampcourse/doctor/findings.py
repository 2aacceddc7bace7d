"""Collect the harm that the checks report, and rank it with the root cause first."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ampcourse.doctor.evidence import (
    OUT_OF_RANGE,
    Cause,
    Evidence,
    Fact,
    Harm,
    Note,
    Outcome,
    Recovery,
    RisingLoss,
    Severity,
)
from ampcourse.doctor.thresholds import LIMITS

_MOST_FAULTS = 50


@dataclass(frozen=True, eq=False)
class Fault:
    """All the harm that has one cause and one place."""

    evidence: Evidence
    severity: Severity
    first_step: int
    last_step: int
    is_unsure: bool  # No step in which it was seen was recomputed whole.
    origin: Evidence | None = None
    explanation: Evidence | None = None
    steps: int = 1
    close_looks: int = 0  # How many the run had had when it was last seen
    good_steps: frozenset[int] = frozenset()  # The first few since then in which it was tested
    consequences: dict[str, Fact] = field(default_factory=dict)  # The first of each wording
    modules: tuple[str, ...] = ()
    followers: tuple["Fault", ...] = ()  # Other faults that this one brought about

    @property
    def is_acute(self) -> bool:
        return self.severity <= Severity.NONFINITE

    @property
    def has_stopped(self) -> bool:
        return len(self.good_steps) >= LIMITS.looks_to_recover

    def joined_by(self, harm: Harm, step: int) -> "Fault":
        new, consequences = harm.evidence, dict(self.consequences)
        if harm.consequence:
            consequences.setdefault(harm.consequence.wording, harm.consequence)
        is_earlier = self.first_step == step and new.order < self.evidence.order
        return replace(
            self,
            evidence=new if is_earlier and harm.severity <= self.severity else self.evidence,
            severity=min(self.severity, harm.severity),
            last_step=max(self.last_step, step),
            is_unsure=self.is_unsure and new.is_unsure,
            explanation=self.explanation or harm.explanation,
            steps=self.steps + (step > self.last_step),
            good_steps=frozenset(),
            consequences=consequences,
            modules=tuple(dict.fromkeys(filter(None, (*self.modules, new.site.module)))),
        )


class Findings:
    """The faults and notes of a run so far. Their number does not grow with the steps."""

    def __init__(self) -> None:
        self._faults: dict[Any, Fault] = {}
        self._rising_loss: Fact | None = None
        self.notes: dict[str, Fact] = {}
        self.close_looks = self.last_step = 0
        self.harms_in_the_model = 0  # In its forward pass, where a plan of layers may cure them

    def __len__(self) -> int:
        return sum(fault.severity != Severity.POSSIBLE for fault in self._faults.values())

    def add(self, outcome: Outcome, step: int) -> None:
        match outcome:
            case Note(fact):
                self.notes.setdefault(fact.wording, fact)
            case RisingLoss(fact):
                self._rising_loss = fact
            case Recovery(evidence):
                key = identity(evidence), False
                fault = self._faults.get(key)
                if fault and step > fault.last_step and not fault.has_stopped:
                    self._faults[key] = replace(fault, good_steps=fault.good_steps | {step})
            case Harm():
                self._add_harm(outcome, outcome.step or step)

    def _add_harm(self, harm: Harm, step: int) -> None:
        evidence = harm.evidence
        site, key = evidence.site, (identity(evidence), harm.severity == Severity.POSSIBLE)
        self.harms_in_the_model += site.phase == "forward" and site.module is not None
        if key in self._faults or len(self._faults) < _MOST_FAULTS:
            new = Fault(evidence, harm.severity, step, step, evidence.is_unsure, harm.origin)
            fault = self._faults.get(key, new).joined_by(harm, step)
            self._faults[key] = replace(fault, close_looks=self.close_looks)

    def move_all_to_the_first_step(self) -> None:
        faults = self._faults.items()
        self._faults = {key: replace(fault, first_step=1, last_step=1) for key, fault in faults}

    def with_verdicts(self, verdicts: Iterable[Outcome]) -> "Findings":
        """Returns a copy, since later steps may withdraw a verdict on the run so far."""
        extended = Findings()
        vars(extended).update(vars(self), _faults=dict(self._faults), notes=dict(self.notes))
        for verdict in verdicts:
            extended.add(verdict, self.last_step)
        return extended

    def stopped(self) -> list[Fault]:
        """Returns the faults from which the run has recovered. `ranked` leaves them out."""
        return [fault for fault in self._faults.values() if fault.has_stopped]

    def ranked(self) -> list[Fault]:
        """Returns the root causes, the most urgent first, each with what it brought about."""
        faults = sorted(self._proven(), key=lambda f: (_urgency(f), f.first_step, f.evidence.order))
        roots: list[Fault] = []
        followers: dict[Fault, list[Fault]] = {fault: [] for fault in faults}
        for fault in faults:
            origins = (f for f in faults if _is(fault.origin, f) and self._stops_every_step(f))
            causes = (root for root in roots if _brings_about(root, fault))
            root = next(origins, None) or next(causes, None)
            (followers[root] if root else roots).append(fault)
        return [replace(root, followers=tuple(followers[root])) for root in roots]

    def _proven(self) -> list[Fault]:
        enough = min(2, self.close_looks)
        faults = [
            replace(fault, evidence=fault.explanation or fault.evidence)
            for fault in self._faults.values()
            if not fault.has_stopped
            if fault.is_acute or not fault.evidence.needs_many_looks or fault.steps >= enough
        ]
        possible = [fault for fault in faults if fault.severity == Severity.POSSIBLE]
        faults = [fault for fault in faults if fault not in possible]
        if possible and self._rising_loss:
            blamed = possible[0]
            harm = Harm(blamed.evidence, Severity.DIVERGENCE, self._rising_loss)
            # It is the better account of a divergence, and of its own lesser harms.
            faults = [
                fault
                for fault in faults
                if fault.severity != Severity.DIVERGENCE and not _is(blamed.evidence, fault)
            ]
            faults.append(blamed.joined_by(harm, blamed.first_step))
        if any(fault.is_acute and not fault.is_unsure for fault in faults):
            # A step that was not seen whole is better explained by one that was.
            faults = [fault for fault in faults if not fault.is_unsure or fault.steps > 1]
        return faults

    def _stops_every_step(self, fault: Fault) -> bool:
        is_no_accident = fault.steps > 1 or fault.first_step == 1
        lasts = fault.severity == Severity.NONFINITE and fault.last_step == self.last_step
        return lasts and is_no_accident


def identity(evidence: Evidence) -> Any:
    """Return the key by which evidence is grouped into faults.

    One cause in one line is one fault. Gradients that vanish do so in many lines at once.
    """
    site, line = evidence.site, evidence.site.line
    if line and site.optimizer:  # Its formulas fail together, so its step counts as one line.
        line = replace(line, inner=None)
    is_everywhere = site.phase == "backward" and evidence.cause == Cause.UNDERFLOW
    return evidence.cause, site.phase, None if is_everywhere else line


def _is(evidence: Evidence | None, fault: Fault) -> bool:
    return evidence is not None and identity(evidence) == identity(fault.evidence)


def _brings_about(root: Fault, fault: Fault) -> bool:
    if root.severity <= Severity.DIVERGENCE and fault.first_step >= root.first_step:
        return fault.severity > Severity.MISUSE and fault.evidence.cause != Cause.BAD_INPUT
    if root.severity == Severity.POISONED:
        is_its_origin = _is(root.origin, fault) and not fault.is_acute
        return fault.evidence.cause == Cause.POISONED_STATE or is_its_origin
    return root.evidence.site.phase == "backward" and fault.severity == Severity.LOST_UPDATES


def _urgency(fault: Fault) -> Severity:
    """Return the severity by which a fault is ranked.

    A forward pass that left its range unseen may be why a NaN comes later.
    """
    is_early = fault.evidence.cause in OUT_OF_RANGE and fault.evidence.site.phase == "forward"
    return min(fault.severity, Severity.NONFINITE) if is_early else fault.severity
