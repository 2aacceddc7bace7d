"""Make the same call again, although the first one may have changed its arguments."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from types import MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import base_of
from ampcourse.precision.errors import NonFiniteError
from ampcourse.tracing.saved_state import refill
from ampcourse.tracing.snapshot import Snapshot
from ampcourse.tracing.tensors import is_plain
from ampcourse.tracing.tracer import untraced

# Arguments of transformers' models that a call uses up. A cache is too large to copy each time.
_USED_UP = ("past_key_values", "cache", "cache_params", "streamer")
# A batch may be an object with an object for its tensors. Further down lies the rest of a program.
_MOST_NESTED_OBJECTS = 2
# What a precision plan puts into a module
_OF_THE_PLAN = ("forward", "save_pretrained")


class SavedCall:
    """A call that is about to be made, with all that it can change.

    That is its arguments, the attributes of the model's modules, the buffers and the random state.
    """

    def __init__(
        self,
        model: nn.Module,
        module: nn.Module | None,
        function: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
    ) -> None:
        self.module, self.snapshot = module, Snapshot(model)
        self._model, self._has_been_repeated = model, False
        self._function, self._args, self._kwargs = function, args, kwargs
        self._attributes = [
            (part, type(part), vars(part).copy())
            for part in model.modules()
            if not isinstance(part, DistributedDataParallel)  # Its reducer cannot go back.
        ]
        self._seen: set[int] = set()
        self._restorers: list[Callable[[], object]] = []
        self._used_up = [name for name in _USED_UP if kwargs.get(name) is not None]
        for value in (*args, *(kwargs[name] for name in kwargs if name not in _USED_UP)):
            self._keep(value, _MOST_NESTED_OBJECTS)
        for _, _, attributes in self._attributes:
            for value in attributes.values():
                if type(value) is torch.Tensor:  # State that was never registered as a buffer
                    self._keep(value, 0)

    def require_repeatable(self) -> None:
        for name in self._used_up:
            raise NonFiniteError(
                f"The result is not finite, and a call that is given {name} cannot be made "
                "again. Call the model once without it, so that the guard can heal it.",
                "not_repeatable",
            )

    def repeat(self) -> Any:
        self.restore()
        if self._has_been_repeated:
            return self._function(*self._args, **self._kwargs)
        # Weights are too large to copy at each call, but we can notice that a call changes them.
        self._has_been_repeated, before = True, _checksums(self._model)
        result = self._function(*self._args, **self._kwargs)
        for (name, place), checksum in _checksums(self._model).items():
            if not _are_equal(before.get((name, place), checksum), checksum):
                raise RuntimeError(
                    f"The result is not finite, and Guard cannot repeat a call that changes the "
                    f"weight {name}. That change has now been made twice. Register the tensor as "
                    "a buffer, which Guard restores."
                )
        return result

    def make(self) -> Any:
        """Make the call for the first time."""
        return self._function(*self._args, **self._kwargs)

    def restore(self) -> None:
        """Undo the call's changes in place, so that the caller sees those of one call only."""
        with untraced():
            self.snapshot.restore()
            for restore in self._restorers:
                restore()
        for module, kind, attributes in self._attributes:
            if type(module) is kind:  # A lazy module has become what it is to stay.
                now = {name: vars(module)[name] for name in _OF_THE_PLAN if name in vars(module)}
                before = {name: attributes[name] for name in attributes if name not in _OF_THE_PLAN}
                refill(vars(module), before | now)

    def _keep(self, value: Any, objects_left: int) -> None:
        if id(value) in self._seen:
            return
        if isinstance(value, torch.Tensor):
            self._seen.add(id(value))
            if is_plain(value):
                self._restorers.append(_restorer_of(value))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._seen.add(id(value))
            content = dict(value) if isinstance(value, dict) else list(value)
            if not isinstance(value, tuple):
                self._restorers.append(partial(_refill_if_changed, value, content))
            for part in content.values() if isinstance(content, dict) else content:
                self._keep(part, objects_left)
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._restorers.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._restorers.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, Iterator) and objects_left == _MOST_NESTED_OBJECTS:
            self._used_up.append("an iterator")
        elif objects_left and not _is_code(value):
            self._keep(getattr(value, "__dict__", None), objects_left - 1)
            for name, part in _slots_of(value).items():
                self._restorers.append(partial(object.__setattr__, value, name, part))
                self._keep(part, objects_left - 1)


def tensors_in_objects(value: Any, objects_left: int = _MOST_NESTED_OBJECTS) -> list[torch.Tensor]:
    """Return the tensors in containers or, if there are none, those in an object's attributes."""
    if found := tensors_in(value):
        return found
    if isinstance(value, dict | list | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in_objects(part, objects_left)]
    if not objects_left or _is_code(value):
        return []
    return tensors_in_objects(getattr(value, "__dict__", {}) | _slots_of(value), objects_left - 1)


def _is_code(value: Any) -> bool:
    return isinstance(value, nn.Module | type | ModuleType)


def _slots_of(value: Any) -> dict[str, Any]:
    classes = (kind for kind in type(value).__mro__ if "__slots__" in vars(kind))
    members = (member for kind in classes for member in vars(kind).items())
    names = (name for name, member in members if isinstance(member, MemberDescriptorType))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _checksums(model: nn.Module) -> dict[tuple[str, int], torch.Tensor]:
    """Return the sum of each weight, by its name and its address.

    FSDP gives one name to different tensors at different times.
    """
    with untraced():
        return {
            (name, weight.data_ptr()): weight.detach().sum(dtype=torch.float32)
            for name, weight in model.named_parameters()
            if is_plain(weight) and weight.is_floating_point()
        }


def _refill_if_changed(container: Any, content: Any) -> None:
    """Put a container's content back, but only if it has changed.

    Some containers, such as the outputs of transformers' models, refuse to be refilled.
    """

    def identities(parts: Any) -> list[Any]:
        return (
            [(k, id(v)) for k, v in parts.items()] if isinstance(parts, dict) else [*map(id, parts)]
        )

    if identities(container) != identities(content):
        refill(container, content)


def _restorer_of(tensor: torch.Tensor) -> Callable[[], None]:
    """Return a function that undoes writes to this tensor.

    A write in place changes a tensor's values or shape, and the path of its gradients.
    """
    base = base_of(tensor)
    history = base.grad_fn
    # A view that needs no gradient may be a few rows of a whole data set.
    target = base if history else tensor.detach()
    saved, layout = target.clone(), (tensor.shape, tensor.stride(), tensor.storage_offset())

    def restore() -> None:
        nonlocal history
        if (tensor.shape, tensor.stride()) != layout[:2]:  # As after `unsqueeze_`
            tensor.as_strided_(*layout)
        if base.grad_fn is not history:
            base.detach_()
            with torch.enable_grad():
                target.copy_(saved)
            history = base.grad_fn
        elif not _are_equal(target, saved):
            target.data.copy_(saved)

    return restore


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)
