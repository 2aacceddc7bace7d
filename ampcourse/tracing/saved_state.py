"""Put models, optimizers, scalers, schedulers and the random state back as they were."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ampcourse._torch_internals import SCHEDULER_ATTRIBUTE
from ampcourse.precision.gradients import put_gradient
from ampcourse.precision.skips import Skips
from ampcourse.tracing.snapshot import RandomState
from ampcourse.tracing.tensors import inner_tensors, is_freed, is_wrapper
from ampcourse.tracing.tracer import untraced

_STATEFUL = (nn.Module, Optimizer, GradScaler, LRScheduler, Skips)


class SavedState:
    """A copy of models, optimizers and the like, from which they can be restored in place.

    Every reference that the caller holds stays good.

    State dicts would not do: they lack gradients, and loading one replaces or casts tensors.
    """

    def __init__(self, *things: Any) -> None:
        self._seen: dict[int, Any] = {}
        self._storages: set[Any] = set()
        self._places: set[Any] = set()
        self._restorers: list[Callable[[], object]] = [RandomState().restore]
        self.keep(things)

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
                self._restorers.append(partial(refill, value, value.copy()))
            if isinstance(value, dict | list | tuple | deque):
                parts = list(value.values() if isinstance(value, dict) else value)
        for part in parts:
            self._keep(part)

    def _keep_tensor(self, tensor: torch.Tensor) -> list[Any]:
        if nn.parameter.is_lazy(tensor):
            raise ValueError("The model has lazy modules without weights. Call it once first.")
        if not tensor.is_leaf:
            return []
        self._restorers.append(
            partial(_restore_gradient, tensor, tensor.grad, tensor.requires_grad)
        )
        if tensor.layout != torch.strided and not is_wrapper(tensor):
            self._restorers.append(partial(_restore_sparse, tensor, tensor.detach().clone()))
        elif _holds_values(tensor):
            self._restorers.append(partial(_point_at, tensor, tensor.data))
            if (storage := tensor.untyped_storage()) not in self._storages:
                self._storages.add(storage)
                # On the CPU, because the shadows need the GPU's memory.
                saved = _bytes_of(storage).to("cpu", copy=True)
                self._restorers.append(partial(_restore_bytes, storage, saved))
        return [tensor.grad, *_inner_parts(tensor)]

    def keep_values(self, view: torch.Tensor) -> None:
        """Save a tensor that is about to be written, unless a kept object owns its memory."""
        place = view.data_ptr(), view.shape, view.stride()
        if view.untyped_storage() not in self._storages and place not in self._places:
            self._places.add(place)
            values = view.detach().to("cpu", copy=True)
            self._restorers.append(partial(_write_back, view.detach(), values))

    def restore(self) -> None:
        reshard(self._seen.values())
        with untraced():
            for restore in reversed(self._restorers):
                restore()


def reshard(things: Iterable[Any]) -> None:
    """Make FSDP modules put their shards back. FSDP keeps its own account of what is gathered."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for thing in things:
            if issubclass(type(thing), fsdp.FSDPModule):
                thing.reshard()


def _holds_values(tensor: torch.Tensor) -> bool:
    """Whether a tensor's own storage has its values.

    A wrapper, such as a DTensor or 8-bit state, mostly has a storage without any memory.
    """
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
        return False
    start = tensor.data_ptr() - tensor.storage_offset() * tensor.element_size()
    return not tensor.numel() or (bool(start) and not is_freed(tensor))


def _inner_parts(tensor: Any) -> list[Any]:
    """The tensors in which a wrapper keeps its values."""
    if not is_wrapper(tensor):
        return [tensor.values()] if tensor.is_nested else []
    return [vars(tensor), *inner_tensors(tensor)]


def _restore_gradient(tensor: torch.Tensor, gradient: Any, requires_grad: bool) -> None:
    if tensor.grad is not gradient:
        put_gradient(tensor, gradient)
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad


def _restore_sparse(tensor: torch.Tensor, saved: torch.Tensor) -> None:
    if tensor.is_sparse:
        tensor.data = saved
    elif not tensor.is_mkldnn:
        tensor.resize_as_sparse_(saved).copy_(saved)


def _point_at(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if tensor.untyped_storage() is not data.untyped_storage() or tensor.shape != data.shape:
        tensor.data = data


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    """View a storage as bytes, which can be copied and compared whatever they stand for."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore_bytes(storage: torch.UntypedStorage, saved: torch.Tensor) -> None:
    if storage.nbytes() < len(saved):
        storage.resize_(len(saved))
    present = _bytes_of(storage)[: len(saved)]
    if not torch.equal(present.cpu(), saved):  # Memory that maps a file may be read-only.
        present.copy_(saved)


def _write_back(view: torch.Tensor, values: torch.Tensor) -> None:
    if not is_freed(view):
        view.copy_(values)


def refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(
        dict(content) if isinstance(container, dict) else content
    )


def _schedulers_of(optimizer: Optimizer) -> list[Any]:
    """Find an optimizer's schedulers through the garbage collector, since it does not know them.

    What refers to the optimizer is the scheduler or its attribute dict, as Python sees fit.
    """
    return [
        found
        for found in gc.get_referrers(optimizer)
        if issubclass(type(found), LRScheduler)
        or (
            type(found) is dict
            and found.get("optimizer") is optimizer
            and SCHEDULER_ATTRIBUTE in found
        )
    ]
