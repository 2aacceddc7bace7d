"""Sample the tensors that a script's models and optimizers store."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.optim import Optimizer

from ampcourse.doctor.compare.recording import (
    Gradient,
    Sample,
    Slot,
    is_readable,
    sample,
)
from ampcourse.doctor.loop.stored import StoredTensors
from ampcourse.numerics.formats import SIXTEEN_BITS


class Sampler:
    def __init__(self, stored: StoredTensors, initial: dict[Slot, Sample], *, widen: bool) -> None:
        self._stored, self._initial, self._widen = stored, initial, widen
        self._names: dict[torch.Tensor, str] = {}
        self._masters: dict[str, torch.Tensor] = {}
        self._updated: dict[Slot, Sample] = {}
        self.weights: dict[str, torch.Tensor] = {}

    def note_new_tensors(self) -> None:
        self._stored.find_parameters()
        for name, tensor in self._of_models():
            if self._widen and tensor.dtype in SIXTEEN_BITS:  # It was loaded, and never cast.
                tensor.data = tensor.data.float()
            if tensor in self._stored.parameters:
                self.weights[name] = tensor
                self._names[tensor] = name
            if Slot(name) not in self._initial:
                self._initial[Slot(name)] = Sample(sample(tensor), tensor.dtype)

    def _of_models(self) -> Iterator[tuple[str, torch.Tensor]]:
        for tensor, name in self._stored.named_tensors().items():
            if is_readable(tensor) and tensor.is_floating_point():
                yield name, tensor

    def before_update(self, optimizer: Optimizer) -> None:
        """Match each master weight with the model's weight that it stands for.

        A master weight takes the place of its 16-bit copy, which may rightly lag behind.
        """
        stepped = _stepped_by(optimizer)
        taken = {self._names.get(tensor) for tensor in stepped}
        for tensor in stepped:
            if tensor in self._names:
                continue
            values = sample(tensor)
            copies = (
                name
                for name, weight in self.weights.items()
                if name not in taken and weight.requires_grad and weight.shape == tensor.shape
                if np.allclose(sample(weight), values, torch.finfo(torch.bfloat16).eps, 1e-7)
            )
            self._names[tensor] = name = next(copies, f"parameter {len(self._names)}")
            if name in self._masters:  # KahanUpdates makes new ones in each step.
                del self._names[self._masters[name]]
            else:
                self._initial[Slot(name)] = Sample(values, tensor.dtype)
            self._masters[name] = tensor
            self.weights.setdefault(name, tensor)
            taken.add(name)

    def after_update(self, optimizer: Optimizer) -> None:
        """Sample the updated weights and their state.

        Only now are a wrapper's fp32 copies sure to hold their values.
        """
        for tensor in _stepped_by(optimizer):
            if (name := self._names.get(tensor)) is None or tensor.grad is None:
                continue
            gradient = _summary_of(tensor.grad)
            self._updated[Slot(name)] = Sample(sample(tensor), self.weights[name].dtype, gradient)
            for key, state in optimizer.state.get(tensor, {}).items():
                if is_readable(state) and state.is_floating_point():
                    slot = Slot(name, str(key))
                    self._updated[slot] = Sample(sample(state), state.dtype, gradient)

    def snapshot(self) -> dict[Slot, Sample]:
        others = {Slot(name): t for name, t in self._of_models() if Slot(name) not in self._updated}
        return self._updated | {slot: Sample(sample(t), t.dtype) for slot, t in others.items()}


def _summary_of(gradient: torch.Tensor) -> Gradient | None:
    sizes = np.abs(sample(gradient))
    if not sizes.size:
        return None
    others = sizes[sizes != 0]
    return Gradient(1 - others.size / sizes.size, float(np.median(others)) if others.size else 0.0)


def _stepped_by(optimizer: Optimizer) -> list[torch.Tensor]:
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return [tensor for tensor in tensors if is_readable(tensor) and tensor.grad is not None]
