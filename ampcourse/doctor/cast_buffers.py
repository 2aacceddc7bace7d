"""Remember what buffers held before the model was cast, so that they too can have shadows.

Casting a model rounds its tables, such as a noise schedule or rotary frequencies. Only the command
is there in time to see that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ampcourse._patching import replaced
from ampcourse._torch_internals import own_buffers
from ampcourse.doctor.run import Run
from ampcourse.doctor.shadows.ledger import Rounding, Trace
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import damage, is_finite
from ampcourse.tracing.operators import MODEL_CAST
from ampcourse.tracing.sites import Line, Site, users_line
from ampcourse.tracing.tensors import is_narrow, is_plain


class _Original(NamedTuple):
    values: torch.Tensor
    cast_at: Line | None


class CastBuffers:
    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()
        self.is_converting = False

    def convert(self, real: Callable[..., Any], module: nn.Module, *args: Any, **kw: Any) -> Any:
        """It goes around the method through which a module is cast or moved."""
        before = dict(own_buffers(module))
        with replaced(self, "is_converting", True):
            result = real(module, *args, **kw)
        for name, new in own_buffers(module).items():
            old = before.get(name)
            if old is None or new is None or not (is_narrow(new) and is_plain(old)):
                continue
            if old in self._originals:
                self._originals[new] = self._originals[old]
            elif not is_narrow(old) and old.numel() <= LIMITS.largest_table:
                self._originals[new] = _Original(old.detach().float(), users_line())
        return result

    def give_shadows(self, run: Run) -> None:
        for slot in run.stored.model_slots() if self._originals else ():
            buffer, original = slot.tensor, self._originals.get(slot.tensor)
            if original is None or slot.is_a_running_statistic or not is_finite(buffer):
                continue
            values = original.values.to(buffer.device, copy=True)
            if torch.equal(values.to(buffer.dtype), buffer):  # Or else it has been written since.
                found = damage(buffer, values)
                site = Site(run.step, "forward", slot.name, MODEL_CAST, original.cast_at)
                rounding = Rounding(site, buffer.dtype, found.size)
                run.ledger.put(buffer, Trace(found.error, found.absolute, rounding), values)
