"""A light look keeps a step's operations, and examines them only if an inf or a NaN turns up.

healthy:    record, record, ..., test (one wait for the device), forget
otherwise:  undo the writes in place, last first; then redo each, and examine as in a close look
"""

import math
from collections.abc import Callable, Generator, Sequence

import torch
from torch import nn

from ampcourse._containers import map_tensors
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import gathered, total
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import EXACT, UNSCALING
from ampcourse.tracing.tensors import floats_in, is_plain

Entry = Operation | Callable[[], None]


class Record:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._untested: list[torch.Tensor] = []
        self._bytes = self._tail = 0
        self._has_read_a_nan = False

    @property
    def is_full(self) -> bool:
        return self._bytes > LIMITS.largest_record

    def keep_overwritten(self, operation: Operation) -> None:
        # The gradients have just been found finite, and a copy of them all is dear.
        if operation.name != UNSCALING:
            operation.before = {id(t): t.clone() for t in floats_in(operation.written())}

    def add(self, operation: Operation, values: list[torch.Tensor]) -> None:
        self._entries.append(operation)
        for tensor in values:
            self._bytes += tensor.nbytes
        if operation.site.phase == "backward":
            if not operation.operator.writes:
                operation.result = map_tensors(_alias, operation.result)
        # An overflow can vanish again, as in 1 / inf. Only fp16's are common enough to look for,
        # and not in the backward pass, which carries them on to the gradients.
        elif _may_overflow(operation):
            self._untested += [tensor for tensor in values if tensor.dtype == torch.float16]
        if isinstance(operation.result, float):
            self._has_read_a_nan |= not math.isfinite(operation.result)

    def add_event(self, tell: Callable[[], None]) -> None:
        self._entries.append(tell)

    def test_later(self, results: Sequence[torch.Tensor]) -> None:
        self._untested += results

    def test(self, tensors: Sequence[torch.Tensor], value: torch.Tensor | None = None) -> float:
        """Returns `value`, or 0. It returns NaN if these or the recorded results are not finite."""
        if self.is_full:  # It is about to be forgotten, so this is the last chance.
            operations = (entry for entry in self._entries if isinstance(entry, Operation))
            self._untested += [tensor for each in operations for tensor in each.values()]
        # A maximum passes over the -inf of a mask.
        peaks = gathered([t.amax() for t in floats_in(self._untested) if t.itemsize > 1])
        self._untested = []
        doubt = 0 * total([*tensors, peaks.clamp(min=0)])
        found = (doubt if value is None else value + doubt.to(value.device)).item()
        return math.nan if self._has_read_a_nan else found

    def start_tail(self) -> None:
        """Mark where the making of the next step's batch may begin."""
        self._tail = len(self._entries)

    def forget(self, *, but_the_tail: bool = False) -> None:
        self._entries = self._entries[self._tail :] if but_the_tail else []
        self._untested, self._has_read_a_nan = [], False
        self._bytes = self._tail = 0

    def replay(self) -> Generator[Entry, None, None]:
        """Yield the recorded entries, each with the tensors as they were right after it."""
        entries = self._entries
        self.forget()
        swaps = [_undo(entry) for entry in reversed(entries)]
        try:
            for entry in entries:
                _redo(swaps.pop())
                yield entry
        finally:
            while swaps:
                _redo(swaps.pop())


def _may_overflow(operation: Operation) -> bool:
    """Whether an operation's result has to be tested for inf.

    The cast of a weight may overflow too, but that shows in the far smaller result of its layer.
    """
    if operation.name == "_to_copy":
        return type(operation.arguments["self"]) is not nn.Parameter
    return not (operation.name in EXACT or operation.operator.is_between_ranks)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return an alias of a tensor, for the record to hold.

    Autograd copies a gradient that somebody else holds. It does not notice an alias.
    """
    return tensor.detach() if is_plain(tensor) else tensor


def _undo(entry: Entry) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if not isinstance(entry, Operation):
        return []
    entry.wait()
    written = [t for t in entry.written() if is_plain(t) and entry.earlier(t) is not t]
    later = [(t, t.clone()) for t in written if entry.earlier(t).shape == t.shape]
    _redo([(tensor, entry.earlier(tensor)) for tensor, _ in later])
    return later


def _redo(swap: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    with torch.inference_mode():  # Tensors that were made in it can be written nowhere else.
        for tensor, values in swap:
            tensor.data.copy_(values)  # Through .data, so that autograd sees no write.
