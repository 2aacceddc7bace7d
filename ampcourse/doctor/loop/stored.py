"""The tensors that outlive a step: weights, buffers and optimizer state."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ampcourse._torch_internals import own_buffers, own_parameters
from ampcourse.precision.optimizer import wrapper_of
from ampcourse.tracing.measures import are_surely_finite, is_finite
from ampcourse.tracing.tensors import floats_in


class Slot(NamedTuple):
    """One stored tensor, with its name.

    `name` is the parameter's for its optimizer state too, and `key` then says which.
    """

    name: str
    tensor: torch.Tensor  # Of a sharded tensor, this rank's shard
    kind: Literal["parameter", "buffer", "state", "other"]
    key: str = ""

    def __str__(self) -> str:
        if self.kind == "state":
            return f"the optimizer's {self.key} for {self.name or 'a parameter'}"
        return self.name or f"a tensor of shape {tuple(self.tensor.shape)}"

    @property
    def owner(self) -> str:
        """The name that a finding gives: a buffer's module, and otherwise the parameter."""
        return self.name.rpartition(".")[0] if self.kind == "buffer" else self.name

    @property
    def is_a_running_statistic(self) -> bool:
        return self.name.rpartition(".")[2] in ("running_mean", "running_var")


class StoredTensors:
    def __init__(self, names: dict[nn.Module, str]) -> None:
        self._names = names
        self.optimizers: list[torch.optim.Optimizer] = []
        self.parameters: dict[torch.Tensor, str] = {}  # As they were when the step began
        self.nonfinite: set[str] = set()  # The slots that held inf or NaN when last tested

    def find_parameters(self) -> None:
        self.parameters = {}
        for name, tensor in self._owned(own_parameters):
            self.parameters.setdefault(tensor, name)

    def name_of(self, parameter: torch.Tensor) -> str:
        return self.parameters.get(parameter, "")

    def named_tensors(self) -> dict[torch.Tensor, str]:
        """Returns each weight and buffer once, with its first name."""
        names: dict[torch.Tensor, str] = {}
        for name, tensor in (*self._owned(own_parameters), *self._owned(own_buffers)):
            names.setdefault(tensor, name)
        return names

    def model_slots(self) -> Iterator[Slot]:
        for name, tensor in self._owned(own_parameters):
            for values in floats_in([tensor]):
                yield Slot(name, values, "parameter")
        yield from self.buffer_slots()

    def buffer_slots(self) -> Iterator[Slot]:
        for name, tensor in self._owned(own_buffers):
            for values in floats_in([tensor]):
                yield Slot(name, values, "buffer")

    def slots(self, *, with_fp32_state: bool = True) -> Iterator[Slot]:
        yield from self.model_slots()
        for optimizer in self.optimizers:
            stepped = [weight for group in optimizer.param_groups for weight in group["params"]]
            for master, weight in zip(stepped, weights_of(optimizer), strict=True):
                name = self.name_of(weight)
                if master not in self.parameters:
                    yield from (Slot(name, values, "parameter") for values in floats_in([master]))
                for key, state in optimizer.state.get(master, {}).items():
                    is_fp32 = type(state) is torch.Tensor and state.dtype == torch.float32
                    if key == "step" or (is_fp32 and not with_fp32_state):
                        continue
                    for values in floats_in([state]):
                        yield Slot(name, values, "state", str(key))

    def slot_of(self, tensor: torch.Tensor) -> Slot | None:
        storage = tensor.untyped_storage()
        sharing = [slot for slot in self.slots() if slot.tensor.untyped_storage() is storage]
        return min(sharing, key=lambda s: s.tensor.data_ptr() != tensor.data_ptr(), default=None)

    def finite_so_far(self, slots: Iterable[Slot]) -> list[torch.Tensor]:
        known = self.nonfinite
        return [slot.tensor for slot in slots if not known or str(slot) not in known]

    def newly_nonfinite(self, slots: list[Slot]) -> list[Slot]:
        """Returns the slots that have become inf or NaN, and brings `nonfinite` up to date."""
        known = self.nonfinite
        if are_surely_finite(self.finite_so_far(slots)):
            slots = [slot for slot in slots if str(slot) in known]
        bad = {str(slot): slot for slot in slots if not is_finite(slot.tensor)}
        self.nonfinite = set(bad)
        return [slot for name, slot in bad.items() if name not in known]

    def _owned(self, store_of: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for module, prefix in self._names.items():
            for name, tensor in store_of(module).items():
                if isinstance(tensor, torch.Tensor):
                    yield f"{prefix}.{name}".lstrip("."), tensor


def weights_of(optimizer: Any) -> list[torch.Tensor]:
    """The model's own weights, where the optimizer steps their fp32 masters."""
    if wrapper := getattr(optimizer, "owner", None) or wrapper_of(optimizer):
        return wrapper.model_weights()
    return [weight for group in optimizer.param_groups for weight in group["params"]]
