"""Remember where a model's tensors were cast to 16 bits, and what its buffers held before.

Casting a model rounds its tables, such as a noise schedule or rotary frequencies. With their
earlier values, they too can have shadows.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ampcourse._patching import around, replaced
from ampcourse._torch_internals import CONVERT_MODULE, own_buffers, own_parameters
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.shadows.ledger import Ledger, Rounding, Trace
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import damage, is_finite
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import MODEL_CAST
from ampcourse.tracing.sites import Line, Site
from ampcourse.tracing.tensors import is_narrow, is_plain
from ampcourse.tracing.tracer import untraced


class _Original(NamedTuple):
    values: torch.Tensor
    cast_at: Line | None


class Casts:
    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()
        self._sites: WeakKeyDictionary[Any, Site] = WeakKeyDictionary()  # By the copy's storage
        self.is_converting = False

    def install(self, undo: ExitStack, here: Callable[[str], Site]) -> None:
        undo.enter_context(around(*CONVERT_MODULE, partial(self._convert, here)))

    def site_of(self, tensor: torch.Tensor) -> Site | None:
        """Returns where this tensor was cast to 16 bits, if the doctor saw that."""
        return self._sites.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def note_operation(self, operation: Operation) -> None:
        """Note the cast of a single weight to 16 bits, as in `p.data = p.data.half()`."""
        if operation.name == "_to_copy" and operation.site.module is None:
            for source, copy in zip(operation.reads(), operation.values(), strict=False):
                if is_narrow(copy) and not is_narrow(source):
                    self._sites[copy.untyped_storage()] = operation.site

    def _convert(
        self,
        here: Callable[[str], Site],
        real: Callable[..., Any],
        module: nn.Module,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Goes around the method through which a module is cast or moved."""
        buffers = dict(own_buffers(module))
        # A parameter keeps its identity, so what is known of it has to be read now.
        earlier = {name: (t.dtype, self.site_of(t)) for name, t in _own_tensors(module).items()}
        with replaced(self, "is_converting", True):
            result = real(module, *args, **kwargs)
        for name, new in _own_tensors(module).items():
            if not (is_narrow(new) and name in earlier):
                continue
            dtype, site = earlier[name]
            if site := site if dtype == new.dtype else here(MODEL_CAST):
                self._sites[new.untyped_storage()] = site
            if (old := buffers.get(name)) is not None:
                self._keep_original(old, new, site and site.line)
        return result

    def _keep_original(self, old: torch.Tensor, new: torch.Tensor, line: Line | None) -> None:
        if old in self._originals:
            self._originals[new] = self._originals[old]
        elif not is_narrow(old) and old.numel() <= LIMITS.largest_table:
            with untraced():
                self._originals[new] = _Original(old.detach().float(), line)

    def give_shadows(self, slots: Iterable[Slot], ledger: Ledger, step: int) -> None:
        for slot in slots if self._originals else ():
            buffer, original = slot.tensor, self._originals.get(slot.tensor)
            if original is None or slot.is_a_running_statistic or not is_finite(buffer):
                continue
            values = original.values.to(buffer.device, copy=True)
            if torch.equal(values.to(buffer.dtype), buffer):  # Or else it has been written since.
                found = damage(buffer, values)
                site = Site(step, "forward", slot.name, MODEL_CAST, original.cast_at)
                rounding = Rounding(site, buffer.dtype, found.size)
                ledger.put(buffer, Trace(found.error, found.absolute, rounding), values)


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    named = (*own_parameters(module).items(), *own_buffers(module).items())
    return {name: tensor for name, tensor in named if tensor is not None and is_plain(tensor)}
