"""Compare what a step should have changed in a stored tensor with what it did change."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from ampcourse.doctor.casebook import Casebook, Harm
from ampcourse.doctor.measures import gap, is_finite, norm, rms, share, type_name
from ampcourse.doctor.operations import Call, floats_in, is_narrow, widened
from ampcourse.doctor.shadows import Ledger, Suspect
from ampcourse.doctor.sites import Site
from ampcourse.doctor.stored import Slot, StoredTensors

# The share of an intended change below which it counts as lost, and as partly lost.
_LOST, _PARTLY_LOST = 0.3, 0.7
_REPLACING = ("add", "sub", "mul", "lerp", "_to_copy")


@dataclass
class _Write:
    tensor: torch.Tensor
    before: torch.Tensor
    site: Site
    rate: float = 0.0  # If it is a moving average, the weight of the new value


@dataclass
class _History:
    """For the latest looks: the squared intended change, and how much of that was made."""

    looks: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=3))
    peak: float = 0.0

    def kept(self) -> float:
        return sum(made for _, made in self.looks) / sum(meant for meant, _ in self.looks)


class _Ancestor(NamedTuple):
    """A tensor from an earlier step. In `total = total + loss`, its heir takes its place."""

    storage: Any  # A weak reference
    values: torch.Tensor
    history: _History


class Changes:
    def __init__(self, stored: StoredTensors, ledger: Ledger, casebook: Casebook) -> None:
        self._stored, self._ledger, self._casebook = stored, ledger, casebook
        self._histories: WeakKeyDictionary[Any, dict[int, _History]] = WeakKeyDictionary()
        self._named_histories: dict[str, _History] = {}
        self.clear()

    def clear(self) -> None:
        self._fresh: WeakSet[Any] = WeakSet()
        self._writes: dict[tuple[Any, Any], _Write] = {}
        self._heirs: WeakKeyDictionary[Any, tuple[list[_Ancestor], float]] = WeakKeyDictionary()
        self._held: dict[str, torch.Tensor] = {}
        # Such as a bias before a norm, whose true gradient is zero.
        self.has_noise_for_a_gradient: set[str] = set()

    def begin(self) -> None:
        slots = self._stored.model_slots()
        self._held = {slot.name: slot.tensor.detach() for slot in slots if is_narrow(slot.tensor)}

    def note_write(self, call: Call) -> None:
        """An fp32 tensor loses no update, but may be given a wrong one."""
        is_suspected = self._ledger.has_suspects and any(map(self._ledger.suspect_in, call.reads()))
        for tensor in floats_in(call.written()):
            storage = tensor.untyped_storage()
            if (is_narrow(tensor) or is_suspected) and storage not in self._fresh:
                first = _Write(tensor, call.earlier(tensor), call.site)
                write = self._writes.setdefault((storage, tensor.storage_offset()), first)
                write.site, write.rate = call.site, write.rate or _rate_in(call)

    def note_result(self, call: Call) -> None:
        results = [] if call.operation.writes else floats_in((call.result,))
        if results and call.operation.name in _REPLACING and call.site.phase != "backward":
            self._note_heir(call, results[0])
        self._fresh.update(tensor.untyped_storage() for tensor in results)

    def _note_heir(self, call: Call, result: torch.Tensor) -> None:
        ancestors, rate = [], _rate_in(call)
        for tensor in call.reads():
            storage = tensor.untyped_storage()
            if tensor.shape != result.shape or isinstance(tensor, nn.Parameter):
                continue
            if storage in self._heirs:
                ancestors += self._heirs[storage][0]
                rate = rate or self._heirs[storage][1]
            elif is_narrow(tensor) and storage not in self._fresh:
                history = self._history(storage, tensor.storage_offset())
                ancestors.append(_Ancestor(weakref.ref(storage), tensor.clone(), history))
        if ancestors and result.is_contiguous():
            self._heirs[result.untyped_storage()] = ancestors[:3], rate

    def _history(self, storage: Any, offset: Any) -> _History:
        return self._histories.setdefault(storage, {}).setdefault(offset, _History())

    def written(self) -> list[torch.Tensor]:
        return [write.tensor for write in self._writes.values()]

    def _changes(self, slots: list[Slot], site: Site) -> Iterator[tuple[Slot, _Write, _History]]:
        writes, heirs = dict(self._writes), dict(self._heirs)
        for slot in slots:
            storage, trace = slot.tensor.untyped_storage(), self._ledger.get(slot.tensor)
            write = writes.pop((storage, slot.tensor.storage_offset()), None)
            held = self._held.get(slot.name) if slot.kind != "state" else None
            if write is None and held is not None and trace:  # It was replaced by a new tensor.
                rate = heirs.pop(storage, ([], 0.0))[1]
                write = _Write(slot.tensor, held, trace.written_at or site, rate)
            if write and write.before.numel() == slot.tensor.numel():
                yield slot, write, self._named_histories.setdefault(str(slot), _History())
        gradients = floats_in([parameter.grad for parameter in self._stored.parameters()])
        skipped = {gradient.untyped_storage() for gradient in gradients}
        for (storage, offset), write in writes.items():
            if storage not in skipped:
                yield Slot("", write.tensor, "other"), write, self._history(storage, offset)
        for storage, (ancestors, rate) in heirs.items():
            gone = next((ancestor for ancestor in ancestors if ancestor.storage() is None), None)
            if gone and storage.nbytes() == gone.values.nbytes:
                heir = gone.values.new_empty(0).set_(storage).view(gone.values.shape)
                if (trace := self._ledger.get(heir)) and trace.written_at:
                    self._histories[storage] = {0: gone.history}
                    write = _Write(heir, gone.values, trace.written_at, rate)
                    yield Slot("", heir, "other"), write, gone.history

    def judge(self, slots: list[Slot], site: Site) -> None:
        changes = []
        for slot, write, history in self._changes(slots, site):
            trace, shadow = self._ledger.get(write.tensor), self._ledger.shadow(write.tensor)
            # A rounded copy of an fp32 master has lost nothing.
            if not trace or shadow is None or (trace.copied_from and trace.copied_from()):
                continue
            before = widened(write.before).reshape(shadow.shape)
            meant, made = shadow - before, widened(write.tensor) - before
            if is_finite(meant) and is_finite(made):
                changes.append(_Change(slot, write, history, meant, made, trace.suspect))
            elif trace.suspect and slot.kind == "other" and trace.suspect.site is write.site:
                self._casebook.add(trace.suspect, Harm.NONFINITE, "It stays so.", site.step)

        usual = max((rms(c.meant) for c in changes if c.slot.kind == "parameter"), default=0.0)
        lost = []
        for change in changes:
            if change.slot.name in self.has_noise_for_a_gradient or not change.note_in_history():
                continue
            kept, suspect = change.history.kept(), change.suspect
            is_explained = suspect and suspect.cause in ("overflow", "underflow")
            if suspect and is_explained and change.slot.kind == "parameter":
                self._judge_wrong_update(change, self._stored.named(suspect, change.slot, slots))
            elif kept < _PARTLY_LOST and change.matters(usual) and not change.is_kept_in(changes):
                lost += [change] if is_narrow(change.write.tensor) else []
        # Among those that lost about as much, the first parameter leads.
        lost.sort(key=lambda c: (c.slot.kind != "parameter", max(0.1, round(c.history.kept(), 1))))
        for change in lost:
            if change.history.kept() < _LOST:
                self._casebook.add(change.as_suspect(), Harm.LOST_UPDATES, "", site.step)
            elif change.slot.kind == "parameter":
                text = f"Rounding takes a part of the updates, first of {change.slot}"
                self._casebook.note(
                    "partly lost", f"{text}, which keeps {change.history.kept():.0%}."
                )

    def _judge_wrong_update(self, change: "_Change", suspect: Suspect) -> None:
        times = norm(change.made) / norm(change.meant)
        text = f"The update of {change.slot} is {times:.2g} times what float32 gives."
        if not _LOST < times < 100:
            self._casebook.add(suspect, Harm.WRONG_VALUES, text, change.write.site.step)
        elif times > 1 / _LOST:  # Many runs survive steps that are too long.
            self._casebook.note("long steps", f"{text} The reason: {suspect.evidence}")
        if times > 10:
            self._casebook.blame_divergence_on(suspect, text)


@dataclass(eq=False)
class _Change:
    slot: Slot
    write: _Write
    history: _History
    meant: torch.Tensor
    made: torch.Tensor
    suspect: Suspect | None

    def note_in_history(self) -> bool:
        """Returns whether any change was meant."""
        if size := norm(self.meant):
            made = torch.dot((self.meant / size).flatten(), (self.made / size).flatten()).item()
            self.history.looks.append((size**2, made * size**2))
            self.history.peak = max(self.history.peak, rms(self.meant))
        return size > 0

    def matters(self, usual_update: float) -> bool:
        meant, eps = rms(self.meant), torch.finfo(self.write.tensor.dtype).eps
        is_large = meant >= 5e-5 * rms(self.write.before)
        if self.slot.kind == "parameter":
            return is_large or meant >= usual_update / 10
        # An average stops within half a gap, over its rate, of its goal. It may also have arrived.
        stops_near_its_goal = self.write.rate > eps / 2 / 0.1
        return is_large and not stops_near_its_goal and meant >= self.history.peak / 5

    def is_kept_in(self, changes: list["_Change"]) -> bool:
        """Whether another tensor took up what was rounded off, as in Kahan's summation."""
        dropped = self.meant - self.made
        for other in changes:
            if other is not self and other.meant.shape == dropped.shape:
                taken = other.made - other.meant
                if min(norm(dropped - taken), norm(dropped + taken)) < norm(dropped) / 2:
                    return True
        return False

    def as_suspect(self) -> Suspect:
        site, dtype = self.write.site, self.write.tensor.dtype
        size = widened(self.write.before).abs().median().item()
        text = (
            f"{self.slot} should change by about {rms(self.meant):.2g}, but its values are about "
            f"{size:.3g}, where {type_name(dtype)} numbers are {gap(size, dtype):.2g} apart. "
            f"{share((self.made == 0) & (self.meant != 0))} do not move, and "
            f"{max(0, self.history.kept()):.0%} of the change arrives."
        )
        if self.slot.kind == "parameter" or not site.module:
            site = site._replace(module=self.slot.name)
        fix = ""
        if self.slot.kind in ("buffer", "other"):
            fix = (
                f"Keep {self.slot} in float32, and cast a copy where {type_name(dtype)} is needed."
            )
        return Suspect("lost_update", site, text, dtype, fix=fix)


def _rate_in(call: Call) -> float:
    shares = [value for name, value in call.constants().items() if name != "eps" and 0 < value < 1]
    return min((min(value, 1 - value) for value in shares), default=0.0)
