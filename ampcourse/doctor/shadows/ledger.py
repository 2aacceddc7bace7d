"""What is known about each tensor: its shadow, its error and who is suspected of that."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch

from ampcourse.doctor.evidence import Evidence, Fact
from ampcourse.tracing.measures import gap, type_name
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import float_values, widened
from ampcourse.tracing.tf32 import Switch


class Rounding(NamedTuple):
    """An ordinary rounding, remembered in case a later operation magnifies it."""

    site: Site
    dtype: torch.dtype
    size: float
    tf32: Switch | None = None  # If it is a product's reading of an fp32 operand of this size

    @property
    def type_name(self) -> str:
        return "TF32" if self.tf32 else type_name(self.dtype)

    def gap_at(self, value: float) -> float:
        """Returns how far apart the numbers are from which a result near `value` is made."""
        if not self.tf32:
            return gap(value, self.dtype)
        extra_bits = torch.finfo(torch.float16).eps / torch.finfo(torch.float32).eps
        return gap(max(value, self.size), torch.float32) * extra_bits  # It has fp16's digits.


class Flush(NamedTuple):
    """Some values, or a constant, that rounded to zero. Mostly that does no harm."""

    site: Site
    dtype: torch.dtype
    what: Fact
    is_constant: bool


@dataclass(slots=True)
class Trace:
    """What is known about the values in one storage."""

    error: float = 0.0  # Relative to the shadow
    absolute: float = 0.0
    rounding: Rounding | None = None  # The one that caused most of the error
    flushes: tuple[Flush, ...] = ()  # Why some elements are zero although their shadows are not
    merged_at: Rounding | None = None  # The one that made different points equal
    additions: int = 0  # How many in a row made this tensor
    share_from_adding: float = 0.0  # How much of the error those additions made themselves
    suspect: Evidence | None = None
    strength: float = 0.0  # The least error on the way from the suspect, so at most its share
    is_nonfinite: bool = False
    has_swallowed_overflow: bool = False  # Zeros stand where the inf went, as after 1 / inf.
    is_mask: bool = False
    fails_in_fp32: bool = False
    has_finite_shadow: bool = False  # False also where that has not been tested
    is_gradient: bool = False
    written_at: Site | None = None
    copied_from: Any = None  # A weak reference to a wider storage
    shadow: torch.Tensor | None = None  # Flat, and as long as the storage
    dtype: torch.dtype | None = None


Sources = list[tuple[torch.Tensor, Trace]]  # The inputs of an operation that have a trace


class LedgerView(Protocol):
    """What a check may ask of the ledger."""

    def get(self, tensor: torch.Tensor) -> Trace | None: ...
    def suspect_in(self, tensor: torch.Tensor) -> Evidence | None: ...
    def shadow(self, tensor: torch.Tensor) -> torch.Tensor | None: ...


class Ledger:
    """Keeps a trace for each storage. Views share it, and it goes when its tensor goes."""

    def __init__(self) -> None:
        self._traces: WeakKeyDictionary[Any, Trace] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._traces)

    def get(self, tensor: torch.Tensor) -> Trace | None:
        return self._traces.get(tensor.untyped_storage())

    def suspect_in(self, tensor: torch.Tensor) -> Evidence | None:
        trace = self.get(tensor)
        return trace.suspect if trace else None

    def shadow(self, tensor: torch.Tensor) -> torch.Tensor | None:
        trace = self.get(tensor) if float_values(tensor) is tensor else None
        if trace is None or trace.shadow is None or trace.dtype != tensor.dtype:
            return None
        return _like(tensor, trace.shadow) if len(trace.shadow) == _length(tensor) else None

    def put(self, tensor: torch.Tensor, trace: Trace, shadow: torch.Tensor | None = None) -> None:
        storage, length = tensor.untyped_storage(), _length(tensor)
        known = self._traces.get(storage)
        if known and tensor.numel() < length:  # The rest of the storage stays as it is.
            if known.suspect and (known.is_nonfinite or not trace.suspect):
                trace = known
            trace.shadow = known.shadow if self.shadow(tensor) is not None else None
            if shadow is None and trace.shadow is not None:
                shadow = widened(tensor)  # The old shadow of this part no longer holds.
        if shadow is not None:
            if trace.shadow is None and _is_laid_out_like(tensor, shadow):
                trace.shadow = shadow.as_strided((length,), (1,), 0)
            else:
                if trace.shadow is None:
                    whole = tensor.as_strided((length,), (1,), 0)
                    trace.shadow = whole.to(widened(shadow).dtype, copy=True)
                _like(tensor, trace.shadow).copy_(shadow)
        trace.dtype = tensor.dtype
        self._traces[storage] = trace

    def replace_suspect(self, old: Evidence, new: Evidence) -> None:
        for trace in self._traces.values():
            if trace.suspect is old:
                trace.suspect = new

    def forget(self, tensor: torch.Tensor) -> None:
        self._traces.pop(tensor.untyped_storage(), None)

    def forget_finite(self, storages: Iterable[Any] | None = None) -> None:
        """Drop the traces of finite values. That of an inf or NaN stays true while it is there."""
        for storage in list(self._traces) if storages is None else storages:
            if (trace := self._traces.get(storage)) and not trace.is_nonfinite:
                del self._traces[storage]

    def note_unseen_write(self, tensor: torch.Tensor) -> None:
        """Drop a shadow that is out of date, but keep a suspect in the rest of the storage."""
        trace = self.get(tensor)
        if trace and trace.suspect and tensor.numel() < _length(tensor):
            trace.shadow = None
        elif trace:
            self.forget(tensor)

    def clear(self) -> None:
        self._traces.clear()


def _length(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _like(tensor: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_laid_out_like(tensor: torch.Tensor, shadow: torch.Tensor) -> bool:
    return bool(
        shadow.stride() == tensor.stride()
        and shadow.storage_offset() == tensor.storage_offset() == 0
        and _length(shadow) == _length(tensor) == tensor.numel()
    )
