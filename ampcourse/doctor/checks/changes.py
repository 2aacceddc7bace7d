"""Find what a step has changed among the tensors that outlive it, and what they held before."""

import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ampcourse.doctor.evidence import Evidence
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.run import RunView
from ampcourse.tracing.measures import rms
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import floats_in, is_narrow, storages_of, widened

_REPLACING = ("add", "sub", "mul", "lerp", "_to_copy")


@dataclass
class History:
    """The squared intended change at each of the latest looks, and how much of it was made."""

    looks: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=3))
    peak: float = 0.0

    def kept(self) -> float:
        return sum(made for _, made in self.looks) / sum(meant for meant, _ in self.looks)


class Decay(NamedTuple):
    """A multiplication by nearly 1 that left every element as it was."""

    factor: float
    size: float  # Of the change that it should have made


@dataclass
class Write:
    tensor: torch.Tensor  # Or its sample
    before: torch.Tensor
    site: Site
    rate: float = 0.0  # If it is a moving average, the weight of the new value
    lost_decay: Decay | None = None


class _Replaced(NamedTuple):
    """A tensor from an earlier step. In `total = total + loss`, the new total takes its place."""

    storage: Any  # A weak reference
    values: torch.Tensor
    history: History


class Changes:
    def __init__(self, run: RunView) -> None:
        self._run = run
        self._histories: WeakKeyDictionary[Any, dict[int, History]] = WeakKeyDictionary()
        self._named_histories: dict[str, History] = {}
        self.clear()

    def clear(self) -> None:
        self._writes: dict[tuple[Any, Any], Write] = {}
        self._replacements: WeakKeyDictionary[Any, tuple[list[_Replaced], float]] = (
            WeakKeyDictionary()
        )
        self._held: dict[str, torch.Tensor] = {}

    def begin(self) -> None:
        slots = self._run.stored.model_slots()
        self._held = {slot.name: slot.tensor.detach() for slot in slots if is_narrow(slot.tensor)}

    def note(self, operation: Operation) -> None:
        if operation.operator.writes:
            self._note_writes(operation)
        elif operation.name in _REPLACING and (results := operation.values()):
            self._note_replacement(operation, results[0])

    def _note_writes(self, operation: Operation) -> None:
        for tensor in floats_in(operation.written()):
            storage, before = tensor.untyped_storage(), operation.earlier(tensor)
            # An fp32 tensor loses no update, but may be given a wrong one.
            can_be_wrong = is_narrow(tensor) or self._run.ledger.suspect_in(tensor)
            if can_be_wrong and before is not tensor and storage not in self._run.made:
                first = Write(tensor, before, operation.site)
                write = self._writes.setdefault((storage, tensor.storage_offset()), first)
                write.site, write.rate = operation.site, write.rate or _rate_in(operation)
                write.lost_decay = write.lost_decay or _lost_decay(operation, tensor)

    def _note_replacement(self, operation: Operation, result: torch.Tensor) -> None:
        replaced, rate = [], _rate_in(operation)
        for tensor in operation.reads():
            storage = tensor.untyped_storage()
            if tensor.shape != result.shape or isinstance(tensor, nn.Parameter):
                continue
            if storage in self._replacements:
                replaced += self._replacements[storage][0]
                rate = rate or self._replacements[storage][1]
            elif is_narrow(tensor) and storage not in self._run.made:
                history = self._history(storage, tensor.storage_offset())
                replaced.append(_Replaced(weakref.ref(storage), tensor.clone(), history))
        if replaced and result.is_contiguous():
            self._replacements[result.untyped_storage()] = replaced[:3], rate

    def _history(self, storage: Any, offset: Any) -> History:
        return self._histories.setdefault(storage, {}).setdefault(offset, History())

    def of_the_step(self, slots: list[Slot]) -> Iterator[tuple[Slot, Write, History]]:
        run, writes, replacements = self._run, dict(self._writes), dict(self._replacements)
        for slot in slots:
            tensor = run.samples.of(slot.tensor)
            storage, trace = tensor.untyped_storage(), run.ledger.get(tensor)
            write = writes.pop((storage, tensor.storage_offset()), None)
            held = self._held.get(slot.name) if slot.kind != "state" else None
            if write is None and held is not None and trace and trace.written_at:  # Replaced
                rate = replacements.pop(storage, ([], 0.0))[1]
                write = Write(tensor, held, trace.written_at, rate)
            if write and write.before.numel() == tensor.numel():
                yield slot, write, self._named_histories.setdefault(str(slot), History())
        gradients = storages_of([parameter.grad for parameter in run.stored.parameters])
        for (storage, offset), write in writes.items():
            if storage not in gradients and not run.samples.is_a_sample(write.tensor):
                yield Slot("", write.tensor, "other"), write, self._history(storage, offset)
        for storage, (replaced, rate) in replacements.items():
            gone = next((old for old in replaced if old.storage() is None), None)
            if gone and storage.nbytes() == gone.values.nbytes:
                new = gone.values.new_empty(0).set_(storage).view(gone.values.shape)
                if (trace := run.ledger.get(new)) and trace.written_at:
                    self._histories[storage] = {0: gone.history}
                    write = Write(new, gone.values, trace.written_at, rate)
                    yield Slot("", new, "other"), write, gone.history


def placed_in(run: RunView, suspect: Evidence, slot: Slot, slots: list[Slot]) -> Evidence:
    """Return the suspect, placed in the parameter that it belongs to.

    A fault in updating one parameter is that parameter's. One in clipping is nobody's.
    """
    if suspect.site.phase != "optimizer" or suspect.site.module:
        return suspect
    if not suspect.site.optimizer:
        trace = run.ledger.get(run.samples.of(slot.tensor))
        if trace and trace.written_at and trace.written_at.optimizer:
            return suspect
        others = (other.tensor for other in slots if other.name != slot.name)
        if any(run.ledger.suspect_in(tensor) is suspect for tensor in others):
            return suspect
    return suspect.moved(module=slot.name)


def _rate_in(operation: Operation) -> float:
    given = [v for name, v in operation.arguments.items() if name != "eps" and isinstance(v, float)]
    return min((min(value, 1 - value) for value in given if 0 < value < 1), default=0.0)


def _lost_decay(operation: Operation, tensor: torch.Tensor) -> Decay | None:
    factors = [factor for factor in operation.constants() if 0 < factor < 1]
    if operation.name != "mul" or not factors or not torch.equal(tensor, operation.earlier(tensor)):
        return None
    return Decay(factors[0], (1 - factors[0]) * rms(widened(tensor)))
