"""Collect the harm that was seen, put the root cause first, and fold the rest into it."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ampcourse.doctor.shadows import Suspect

_MOST_ENTRIES, _MOST_DETAILS = 50, 6


class Harm(IntEnum):
    """In the order of the report. Each can bring about those that come after it."""

    MISUSE = 0
    DIVERGENCE = 1
    POISONED = 2
    NONFINITE = 3
    WRONG_VALUES = 4
    LOST_UPDATES = 5


@dataclass(eq=False)
class Entry:
    suspect: Suspect
    harm: Harm
    first_step: int
    last_step: int
    steps: int = 1
    consequences: list[str] = field(default_factory=list)
    other_modules: dict[str, None] = field(default_factory=dict)
    stored: set[str] = field(default_factory=set)  # What is poisoned
    origin: Suspect | None = None  # What poisoned it

    def follows_with(self, consequence: str) -> None:
        """Of sentences that begin alike, the first is enough."""
        known = {_wording(text) for text in self.consequences}
        if consequence and _wording(consequence) not in known and len(known) < _MOST_DETAILS:
            self.consequences.append(consequence)


class Casebook:
    """Its size does not grow with the number of steps."""

    def __init__(self) -> None:
        self._entries: dict[Any, Entry] = {}
        self._notes: dict[str, str] = {}
        self.divergence_suspect: tuple[Suspect, str] | None = None
        self.close_looks = self.last_step = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(
        self,
        suspect: Suspect,
        harm: Harm,
        consequence: str,
        step: int,
        *,
        stored: str = "",
        origin: Suspect | None = None,
    ) -> None:
        key = _key(suspect)
        if key not in self._entries and len(self._entries) >= _MOST_ENTRIES:
            return
        entry = self._entries.setdefault(key, Entry(suspect, harm, step, step, origin=origin))
        if entry.first_step == step and harm <= entry.harm and suspect.order < entry.suspect.order:
            entry.suspect, suspect = suspect, entry.suspect
        if entry.suspect.is_unsure and not suspect.is_unsure:
            entry.suspect.is_unsure = False
        entry.harm = min(entry.harm, harm)
        entry.steps += step > entry.last_step
        entry.last_step = step
        entry.follows_with(consequence)
        entry.stored |= {stored} if stored else set()
        if suspect.site.module:
            entry.other_modules[suspect.site.module] = None

    def note(self, topic: str, text: str, *, replace: bool = False) -> None:
        if replace or topic not in self._notes:
            self._notes[topic] = text

    def note_mended(self, stored: str) -> None:
        for key, entry in list(self._entries.items()):
            if stored in entry.stored:
                entry.stored.remove(stored)
                if not entry.stored:
                    del self._entries[key]

    def blame_divergence_on(self, suspect: Suspect, consequence: str) -> None:
        self.divergence_suspect = self.divergence_suspect or (suspect, consequence)

    def notes(self) -> list[str]:
        return list(self._notes.values())

    def ranked(self, verdicts: list[Entry]) -> list[Entry]:
        """`verdicts` are about the whole run so far, and may be withdrawn by later steps."""
        entries = [_copy(entry) for entry in self._entries.values() if self._is_proved(entry)]
        known = {_key(entry.suspect): entry for entry in entries}
        for verdict in verdicts:
            if same := known.get(_key(verdict.suspect)):
                same.harm = min(same.harm, verdict.harm)
                same.consequences += verdict.consequences
            else:
                entries.append(verdict)
        if any(entry.harm <= Harm.NONFINITE and not entry.suspect.is_unsure for entry in entries):
            entries = [entry for entry in entries if not self._is_superseded(entry)]
        entries.sort(key=lambda entry: (_urgency(entry), entry.first_step, entry.suspect.order))

        roots: list[Entry] = []
        for entry in entries:
            root = self._root_of(entry, roots, entries)
            if root is None:
                roots.append(entry)
            else:
                root.consequences.append(_as_consequence(entry))
        return roots

    def _is_proved(self, entry: Entry) -> bool:
        is_acute = entry.harm <= Harm.NONFINITE
        return (
            is_acute
            or not entry.suspect.needs_many_looks
            or entry.steps >= min(2, self.close_looks)
        )

    def _is_superseded(self, entry: Entry) -> bool:
        """A step that was not looked at closely is better explained by one that was."""
        return entry.suspect.is_unsure and entry.steps == 1

    def _root_of(self, entry: Entry, roots: list[Entry], entries: list[Entry]) -> Entry | None:
        if entry.harm == Harm.POISONED and entry.origin:
            source = next((e for e in entries if _key(e.suspect) == _key(entry.origin)), None)
            if source and self._never_lets_the_run_go_on(source):
                return source
        return next((root for root in roots if _brings_about(root, entry)), None)

    def _never_lets_the_run_go_on(self, entry: Entry) -> bool:
        is_no_accident = entry.steps > 1 or entry.first_step == 1
        return entry.harm == Harm.NONFINITE and entry.last_step == self.last_step and is_no_accident


def _brings_about(root: Entry, entry: Entry) -> bool:
    cause = entry.suspect.cause
    if root.harm <= Harm.DIVERGENCE and entry.first_step >= root.first_step:
        return cause not in ("bad_input", "scaler_misuse")
    if root.harm == Harm.POISONED:
        has_same_origin = root.origin is not None and _key(root.origin) == _key(entry.suspect)
        return cause == "poisoned_state" or (has_same_origin and entry.harm > Harm.NONFINITE)
    return root.suspect.site.phase == "backward" and entry.harm == Harm.LOST_UPDATES


def _urgency(entry: Entry) -> Harm:
    """A forward pass that left its range unseen may be why a NaN comes later."""
    left_range = entry.suspect.cause in ("overflow", "underflow")
    is_early = left_range and entry.suspect.site.phase == "forward"
    return min(entry.harm, Harm.NONFINITE) if is_early else entry.harm


def _key(suspect: Suspect) -> Any:
    """One line of the forward pass is one fault. So is one cause in each of the other phases."""
    site = suspect.site
    return suspect.cause, site.phase, site.line if site.phase == "forward" else None


def _copy(entry: Entry) -> Entry:
    return Entry(**{**vars(entry), "consequences": list(entry.consequences)})


def _as_consequence(entry: Entry) -> str:
    suspect = entry.suspect
    place = f" in {suspect.site.module}" if suspect.site.module else ""
    evidence = suspect.evidence.partition(" It began")[0]
    return f"Step {entry.first_step}, {suspect.cause.replace('_', ' ')}{place}: {evidence}"


def _wording(text: str) -> str:
    return " ".join([word for word in text.split() if word.isalpha()][:3])
