"""Find a model's modules by name, glob or class. Names are those of the unwrapped model."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ampcourse._torch_internals import inside_fabric, own_children, own_parameters, uncompiled
from ampcourse.precision.torch_amp import TorchAMPModel

Pattern = str | type[nn.Module] | nn.Module | Collection["Pattern"]


def unwrap(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch module, but got a {type(model).__name__}.")
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    if isinstance(model, TorchAMPModel):
        return unwrap(model.model)
    inner = uncompiled(model)
    if inner is None:
        inner = inside_fabric(model)
    return model if inner is None else unwrap(inner)


def all_names(model: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its name, parents first. A shared one appears under each name."""
    module = unwrap(model)
    yield name, module
    for own_name, child in own_children(module).items():
        if child is not None:
            yield from all_names(child, f"{name}.{own_name}" if name else own_name)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the model's modules by name. A shared module appears once, under its first name."""
    first_names: dict[nn.Module, str] = {}
    for name, module in all_names(model):
        first_names.setdefault(module, name)
    return {name: module for module, name in first_names.items()}


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def matching(modules: dict[str, nn.Module], pattern: Pattern) -> list[str]:
    if isinstance(pattern, Collection) and not isinstance(pattern, str | nn.Module):
        return list(dict.fromkeys(name for each in pattern for name in matching(modules, each)))
    if isinstance(pattern, str):
        names = (
            [pattern]
            if pattern in modules
            else [n for n in modules if n and fnmatchcase(n, pattern)]
        )
    elif isinstance(pattern, nn.Module):
        names = [name for name, module in modules.items() if module is unwrap(pattern)]
    elif isinstance(pattern, type) and issubclass(pattern, nn.Module):
        names = [name for name, module in modules.items() if isinstance(module, pattern)]
    else:
        raise TypeError(f"Select modules by a name, a glob, a class or a list, not by {pattern!r}.")
    if names:
        return names
    if not isinstance(pattern, str):
        wanted = pattern.__name__ if isinstance(pattern, type) else f"such {type(pattern).__name__}"
        classes = sorted({type(module).__name__ for module in modules.values()})
        raise ValueError(f"The model has no {wanted}. Its classes are: {', '.join(classes)}.")
    near = [name for name in modules if name.endswith(f".{pattern}")][:3]
    near = near or get_close_matches(pattern, [name for name in modules if name], n=3, cutoff=0.3)
    near = near or [name for name in modules if name][:3]
    raise ValueError(f'No module matches "{pattern}". The nearest names are: {", ".join(near)}.')


def is_never_called(modules: dict[str, nn.Module], name: str) -> bool:
    """Whether its parent only reads its weights, as MultiheadAttention does with `out_proj`."""
    module, attribute = modules[name], name.rpartition(".")[2]
    if isinstance(module, nn.ParameterList | nn.ParameterDict):
        return True
    if not name:
        return False
    parent = type(modules[parent_name(name)])
    # What follows each mention of it in the parent's methods: an attribute's name, or else nothing.
    mention = re.compile(rf"\.{re.escape(attribute)}\b(?:\.(\w+))?")
    uses = {
        method_name: mention.findall(_source_of(method))
        for method_name, method in inspect.getmembers(parent, inspect.isfunction)
        if method_name == "forward" or not hasattr(nn.Module, method_name)
    }
    only_weights = all(use in own_parameters(module) for found in uses.values() for use in found)
    return bool(uses.get("forward")) and only_weights


@cache
def _source_of(function: Callable[..., object]) -> str:
    try:
        return inspect.getsource(function)
    except OSError:  # It was typed at a prompt.
        return ""
