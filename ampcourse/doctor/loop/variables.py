"""Find what the user's code calls a model or a tensor."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

from ampcourse._torch_internals import own_parameters
from ampcourse.precision.naming import unwrap
from ampcourse.tracing.sites import Position, owner
from ampcourse.tracing.tensors import is_plain


def variable_holding(thing: object, frames: Iterable[Position]) -> str:
    """Returns the outermost variable or attribute, since that is mostly where a thing is made."""
    return next((name for name, value in _users_variables(frames) if value is thing), "")


def modules_in_variables(frames: Iterable[Position]) -> list[nn.Module]:
    values = (value for _, value in _users_variables(frames))
    return list(dict.fromkeys(value for value in values if issubclass(type(value), nn.Module)))


def _users_variables(frames: Iterable[Position]) -> Iterator[tuple[str, Any]]:
    """Yields each with its attributes, the outermost first. Models come without their wrappers."""
    users = [frame for frame, _, _ in frames if owner(frame.f_code.co_filename) == "user"]
    for scope in (scope for f in reversed(users) for scope in (f.f_locals, f.f_globals)):
        variables = [(name, value) for name, value in list(scope.items()) if name[0] != "_"]
        attributes = (
            (f"{name}.{key}", value)
            for name, holder in variables
            for key, value in _attributes(holder).items()
        )
        for name, value in chain(variables, attributes):
            yield name, unwrap(value) if issubclass(type(value), nn.Module) else value


def variable_sharing(tensor: torch.Tensor, frames: Iterable[Position]) -> str:
    """Returns the innermost variable with these values, such as `images` or `batch["depth"]`."""
    storage = tensor.untyped_storage()
    for frame, _, _ in frames:
        if owner(frame.f_code.co_filename) != "user":
            continue
        for name, value in list(frame.f_locals.items()):
            items = value.items() if type(value) is dict else ()
            entries = [(f'{name}["{key}"]', part) for key, part in items if type(key) is str]
            for title, held in [(name, value), *entries] if name[0] != "_" else ():
                is_readable = issubclass(type(held), torch.Tensor) and is_plain(held)
                if is_readable and held.untyped_storage() is storage:
                    return title
    return ""


def module_around(weights: list[torch.Tensor], frames: Iterable[Position]) -> nn.Module:
    """Return the module that owns weights which are trained without a call, or make one."""
    positions = list(frames)
    values = [value for frame, _, _ in positions for value in list(frame.f_locals.values())]
    modules = [value for value in values if issubclass(type(value), nn.Module)]
    modules += modules_in_variables(positions)
    owners = [module for module in modules if any(w is weights[0] for w in module.parameters())]
    if owners:
        return unwrap(max(owners, key=lambda module: len(list(module.modules()))))
    holder = nn.Module()
    for number, weight in enumerate(weights):
        name = variable_sharing(weight, positions) if is_plain(weight) else ""
        is_usable = name and name not in own_parameters(holder)
        own_parameters(holder)[name if is_usable else f"parameter {number}"] = weight
    return holder


def _attributes(holder: object) -> dict[str, Any]:
    """Return an object's attributes without running its code, which a proxy may have."""
    try:
        return dict(object.__getattribute__(holder, "__dict__"))
    except (AttributeError, TypeError):
        return {}
