"""Put models, optimizers, scalers and schedulers back exactly as they were."""

import gc
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampcourse.doctor.tracing import untraced
from ampcourse.precision.updates import Masters

_STATEFUL = (nn.Module, Optimizer, GradScaler, LRScheduler, Masters)


class Memento:
    """It restores in place, so every reference that the caller holds stays good.

    State dicts would not do: they lack gradients, and loading one replaces or casts tensors.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._storages: set[Any] = set()
        self._places: set[Any] = set()
        self._restorers: list[Callable[[], object]] = []

    def keep(self, value: Any) -> None:
        with untraced():
            self._keep(value)

    def _keep(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: Any = ()
        if isinstance(value, torch.Tensor):
            parts = self._keep_tensor(value)
        elif isinstance(value, torch.Generator):
            self._restorers.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, DistributedDataParallel):
            parts = [value.module]  # Its own attributes go with a reducer that cannot go back.
        elif isinstance(value, _STATEFUL):
            parts = [vars(value), *(_schedulers_of(value) if isinstance(value, Optimizer) else ())]
        elif type(value).__module__ in ("builtins", "collections"):
            if isinstance(value, dict | list | set | deque):
                self._restorers.append(partial(_refill, value, value.copy()))
            if isinstance(value, dict | list | tuple | deque):
                parts = list(value.values() if isinstance(value, dict) else value)
        for part in parts:
            self._keep(part)

    def _keep_tensor(self, tensor: torch.Tensor) -> list[Any]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("The model has lazy modules without weights. Call it once first.")
        if tensor.is_meta or not tensor.is_leaf:
            return []
        # On the CPU, because the shadows need the GPU's memory.
        values = tensor.detach().to("cpu", copy=True)
        gradient, data, requires_grad = tensor.grad, tensor.data, tensor.requires_grad

        if tensor.layout == torch.strided:
            self._storages.add(tensor.untyped_storage())

        def restore() -> None:
            if tensor.layout != torch.strided:
                tensor.data = values.to(data.device)
                return
            if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
                tensor.data = data
            if not _have_same_bits(data, values):
                data.copy_(values)
            tensor.grad = gradient
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad

        self._restorers.append(restore)
        return [gradient]

    def keep_values(self, view: torch.Tensor) -> None:
        """For memory that is about to be written, and that no kept object is known to own."""
        place = view.data_ptr(), view.shape, view.stride()
        if view.untyped_storage() not in self._storages and place not in self._places:
            self._places.add(place)
            self._restorers.append(partial(view.detach().copy_, view.detach().to("cpu", copy=True)))

    def restore(self) -> None:
        with untraced():
            for restore in reversed(self._restorers):
                restore()


def _have_same_bits(tensor: torch.Tensor, saved: torch.Tensor) -> bool:
    """Unchanged tensors are left alone, since an expanded one cannot be written to."""
    now, then = (t.cpu().reshape(-1).contiguous().view(torch.uint8) for t in (tensor, saved))
    return torch.equal(now, then)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(
        dict(content) if isinstance(container, dict) else content
    )


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """A scheduler knows its optimizer, but not the other way round.

    What refers to the optimizer is the scheduler or its attribute dict, as Python sees fit.
    """
    return [
        found
        for found in gc.get_referrers(optimizer)
        if issubclass(type(found), LRScheduler)
        or (type(found) is dict and found.get("optimizer") is optimizer and "_last_lr" in found)
    ]
