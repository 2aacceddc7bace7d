"""Reach the tensors inside nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# The emulation and the tracers come here for each operation, so their usual cases are tried first.
_WITHOUT_TENSORS = frozenset([int, float, bool, str, type(None), torch.dtype, torch.device])
_registered: dict[type, Callable[[Any, Callable[[Any], Any]], Any]] = {}


def register_container(cls: type[T], rebuild: Callable[[T, Callable[[Any], Any]], T]) -> None:
    """Let casts reach into your own class, and its subclasses.

    `rebuild(value, cast)` returns a new value whose parts have gone through `cast`.

    Args:
        cls: Your class.
        rebuild: A function of a value and `cast`.

    Example:
        >>> class Box:
        ...     def __init__(self, content):
        ...         self.content = content
        >>> ampcourse.register_container(Box, lambda box, cast: Box(cast(box.content)))
    """
    if not isinstance(cls, type) or not callable(rebuild):
        raise TypeError(f"Give a class and a function, not {cls!r} and {rebuild!r}.")
    _registered[cls] = rebuild


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """Apply `function` to each tensor in lists, tuples, mappings, dataclasses and registered types.

    Nothing is changed in place. A container in which nothing changes is returned as it is, so that
    a callee can still fill a list or a cache that it is given.
    """
    return _map(function, value)[0]


def _map(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> tuple[Any, bool]:
    """Do the work of `map_tensors`, and return the result and whether anything changed.

    The flag is needed because torch.compile cannot compare containers with `is`.
    """
    if isinstance(value, torch.Tensor):
        result = function(value)
        return result, result is not value
    if type(value) in _WITHOUT_TENSORS:
        return value, False
    if type(value) in (list, tuple):
        items, has_changed = [], False
        for item in value:
            new, differs = _map(function, item)
            items.append(new)
            has_changed |= differs
        return (type(value)(items), True) if has_changed else (value, False)
    for cls, rebuild in _registered.items():
        if isinstance(value, cls):
            return rebuild(value, lambda part: map_tensors(function, part)), True

    parts: dict[Any, Any]
    if isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    elif isinstance(value, Mapping):
        parts = dict(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {
            field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)
        }
    else:
        return value, False
    mapped = {key: _map(function, part) for key, part in parts.items()}
    changed = {key: part for key, (part, differs) in mapped.items() if differs}
    return (_with_parts(value, {**parts, **changed}, changed), True) if changed else (value, False)


def _with_parts(value: Any, parts: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, list | tuple):
        is_named = hasattr(value, "_fields")
        return type(value)(*parts.values()) if is_named else type(value)(list(parts.values()))
    if type(value) is dict or (
        isinstance(value, Mapping) and not isinstance(value, MutableMapping)
    ):
        return parts
    result = copy.copy(value)
    for key, part in changed.items():
        if isinstance(result, MutableMapping):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in `value`, and leave all others as they are."""
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """All that `map_tensors` reaches, in its order."""
    found: list[torch.Tensor] = []
    _collect((value,), found)
    return found


def _collect(parts: Any, found: list[torch.Tensor]) -> None:
    for part in parts:
        kind = type(part)
        if kind in _WITHOUT_TENSORS:
            continue
        if kind in (list, tuple, dict):
            _collect(part.values() if kind is dict else part, found)
        elif isinstance(part, torch.Tensor):
            found.append(part)
        else:
            _map(lambda tensor: found.append(tensor) or tensor, part)  # type: ignore[func-returns-value]
