"""What a forward pass changes besides its result: buffers and random state."""

import random
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn

from ampcourse._torch_internals import own_buffers
from ampcourse.tracing.tensors import has_memory


class RandomState:
    """The random state of Python, NumPy and torch, on the CPU and on every GPU."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        self._mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda:
            torch.cuda.set_rng_state_all(self._cuda)
        if self._mps is not None:
            torch.mps.set_rng_state(self._mps)


class Snapshot:
    """A copy of a model's buffers and of the random state.

    One is taken before every guarded step, so all buffers of a type are copied in one operation.
    """

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (own_buffers(module), name, buffer)
            for module in model.modules()
            for name, buffer in own_buffers(module).items()
        ]
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, (_, _, buffer) in enumerate(self._slots):
            if buffer is not None and buffer.layout == torch.strided and has_memory(buffer):
                groups[buffer.device, buffer.dtype].append(index)
        self._copies = [
            (group, _joined([self._slots[i][2] for i in group])) for group in groups.values()
        ]
        self._random = RandomState()

    def restore(self) -> None:
        for store, name, buffer in self._slots:
            store[name] = buffer
        for group, copy in self._copies:
            buffers: list[Any] = [self._slots[index][2] for index in group]
            for buffer, values in zip(
                buffers, copy.split([b.numel() for b in buffers]), strict=True
            ):
                # Through .data, so that a graph from an earlier pass can still run backward.
                buffer.data.copy_(values.view(buffer.shape))
        self._random.restore()

    def present_floats(self) -> list[torch.Tensor]:
        """The floating-point buffers as they are now, joined as their copies are."""
        return [
            _joined(
                [
                    _if_same_size(store[name], old)
                    for store, name, old in map(self._slots.__getitem__, group)
                ]
            )
            for group, copy in self._copies
            if copy.is_floating_point()
        ]

    def spoiled_flags(self) -> list[torch.Tensor]:
        """Whether a finite element has become inf or NaN. It does not wait for the device."""
        copies = [copy for _, copy in self._copies if copy.is_floating_point()]
        pairs = zip(copies, self.present_floats(), strict=True)
        return [(before.isfinite() & ~now.isfinite()).any() for before, now in pairs]


def _if_same_size(new: Any, old: Any) -> torch.Tensor:
    return new if new is old or (new is not None and new.shape == old.shape) else old


def _joined(tensors: list[Any]) -> torch.Tensor:
    if all(tensor.dim() == 0 for tensor in tensors):
        return torch.stack(tensors)
    return torch.cat([tensor if tensor.dim() == 1 else tensor.reshape(-1) for tensor in tensors])
