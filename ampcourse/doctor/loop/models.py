"""Find a program's models, and what to put before the names of their layers."""

import traceback
from collections.abc import Collection, Iterable

import torch
from torch import nn

from ampcourse.doctor.loop.variables import modules_in_variables, variable_holding
from ampcourse.precision.naming import unwrap
from ampcourse.tracing.sites import Position, running_frames


def whole_model(part: nn.Module) -> nn.Module:
    """Find the model that a called part belongs to.

    A model may call its parts from a method other than forward, as Lightning's do.
    """
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if issubclass(type(caller), nn.Module) and part in caller.modules():  # type: ignore[union-attr]
            part = unwrap(caller)  # type: ignore[arg-type]
    return part


def idle_models(known: Collection[nn.Module]) -> list[nn.Module]:
    """Returns those in the callers' variables that share no module with the known ones."""
    found = modules_in_variables(running_frames())
    parts = {part for model in found for part in model.modules() if part is not model}
    return [m for m in found if m not in parts and not any(part in known for part in m.modules())]


class Models:
    """The models of a run, with the prefixes of their layers' names.

    The first model's layers keep their names, and another's begin with its variable.
    """

    def __init__(self) -> None:
        self._prefixes: dict[nn.Module, str] = {}

    def __bool__(self) -> bool:
        return bool(self._prefixes)

    def add(self, model: nn.Module) -> str:
        """Returns its prefix. A model takes the place of those that turn out to be its parts."""
        parts = set(model.modules())
        self._prefixes = {m: prefix for m, prefix in self._prefixes.items() if m not in parts}
        prefix = ""
        if self._prefixes:
            prefix = variable_holding(model, running_frames()) or type(model).__name__
        if prefix in self._prefixes.values():  # Two functions may each have such a variable.
            prefix = f"{prefix}#{len(self._prefixes) + 1}"
        self._prefixes[model] = prefix
        return prefix

    def owner_of(self, part: nn.Module | torch.Tensor) -> nn.Module:
        """Returns the latest model that has this module or parameter."""
        for model in reversed(self._prefixes):
            if any(part is own for own in (*model.modules(), *model.parameters())):
                return model
        return next(iter(self._prefixes))

    def variable_of(self, part: nn.Module | torch.Tensor, frames: Iterable[Position]) -> str:
        """Returns what the user's code calls the model that has this part."""
        return variable_holding(self.owner_of(part), frames) or "model"
