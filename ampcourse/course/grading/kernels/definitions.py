"""Every definition that an exercise's name has had in a kernel, and what it could see then.

A copied cell may redefine an answer. A later cell may also take a name that the answer needs, as
`sum = 0` or a second `def helper` does. Neither makes the answer wrong.
"""

import builtins
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_MISSING = object()

Meanings = dict[str, Any]


@dataclass
class Definition:
    answer: Any
    when_defined: Meanings
    when_first_checked: Meanings = field(default_factory=dict)


class Definitions:
    def __init__(self, namespace: Meanings, exercise_ids: list[str], needed: list[str]) -> None:
        self.of: dict[str, list[Definition]] = {name: [] for name in exercise_ids}
        self._namespace, self._needed = namespace, set(needed) - set(exercise_ids)

    def collect(self) -> None:
        for name, seen in self.of.items():
            answer = self._namespace.get(name, _MISSING)
            if answer is not _MISSING and not any(answer is known.answer for known in seen):
                seen.append(Definition(answer, self._meanings()))

    def note_check(self, exercise: Any, *_: Any, **__: Any) -> None:
        """Stands in for `check`. A helper may be defined between the answer and its check."""
        self.collect()
        for latest in self.of.get(str(getattr(exercise, "__name__", exercise)), [])[-1:]:
            latest.when_first_checked = latest.when_first_checked or self._meanings()

    def _meanings(self) -> Meanings:
        known = vars(builtins) | self._namespace
        return {name: known[name] for name in self._needed & known.keys()}

    def rollbacks(self, definition: Definition) -> list[Meanings]:
        """What to put back, for each earlier moment at which its names meant something else."""
        now, found = self._meanings(), list[Meanings]()
        for then in (definition.when_first_checked, definition.when_defined):
            changed = {name: v for name, v in then.items() if now.get(name, _MISSING) is not v}
            if changed and _identities(changed) not in map(_identities, found):
                found.append(changed)
        return found

    @contextmanager
    def rolled_back(self, meanings: Meanings) -> Iterator[None]:
        present = {name: self._namespace[name] for name in meanings.keys() & self._namespace.keys()}
        self._namespace.update(meanings)
        try:
            yield
        finally:
            for name in meanings:
                self._namespace.pop(name, None)
            self._namespace.update(present)


def _identities(meanings: Meanings) -> dict[str, int]:
    """Return each value's id, since values such as tensors cannot be compared with ==."""
    return {name: id(value) for name, value in meanings.items()}
