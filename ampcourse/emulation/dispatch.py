"""The pieces of torch's dispatcher that the emulation needs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ampcourse._torch_internals import (
    CPU_KEYS,
    OpOverload,
    has_kernel_for,
    operators_registered_for,
    remove_kernels,
    without_function_modes,
)

Kernel = Callable[..., Any]

# For each dispatch key of an operator: torch's kernel, and then our wrappers around it. They cannot
# be stacked in torch, where under a dispatch mode each Python kernel would call the latest one.
_layers: dict[str, list[list[Kernel]]] = {}


def aten_operator(name: str) -> OpOverload:
    """The operator that the dispatcher calls `name`, such as "sum" or "sum.dim_IntList"."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def forms(name: str) -> str:
    """An operator's name, with those of its in-place form and of its form with `out`."""
    packet, dot, overload = name.partition(".")
    return f"{name} {packet}_{dot}{overload} {packet}.{overload}{'_' if overload else ''}out"


def operators_with_kernel(dispatch_key: str) -> set[str]:
    names = operators_registered_for(dispatch_key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def kernel_library(undo: ExitStack) -> torch.library.Library:
    """A place for kernels that last until `undo` is closed."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(remove_kernels, library)
    return library


def wrap_cpu_kernels(undo: ExitStack, rules: Mapping[str, Kernel]) -> None:
    """Replace CPU kernels by `wrapper(native_kernel, *args, **kwargs)`, until `undo` is closed.

    Each key of `rules` has the names of the operators that get its wrapper.
    """
    library = kernel_library(undo)
    for names, wrapper in rules.items():
        for name in names.split():
            if name not in _layers:
                _layers[name] = _take_over(library, name)
                undo.callback(_layers.pop, name)
            for layers in _layers[name]:
                layers.append(partial(wrapper, layers[-1]))
                undo.callback(layers.pop)


def _take_over(library: torch.library.Library, name: str) -> list[list[Kernel]]:
    operator = f"aten::{name}"
    # An operator that is written in terms of others is taken apart at the autograd layer already,
    # unless inference mode skips that layer.
    composite = has_kernel_for(operator, "CompositeImplicitAutograd")
    keys = ("AutogradCPU", "CPU") if composite else ("CPU",)
    # These kernels pass no call on to a lower layer, so any key set will do. Having torch hand
    # over the real one would slow down every call.
    found: list[list[Kernel]] = [
        [partial(torch.library.get_kernel(operator, key).call_boxed, CPU_KEYS)] for key in keys
    ]
    for key, layers in zip(keys, found, strict=True):
        library.impl(name, partial(_call_the_outermost, layers), key)
    return found


def _call_the_outermost(layers: list[Kernel], /, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():
        return layers[-1](*args, **kwargs)


def unseen_by_function_modes(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Call a kernel out of sight of function modes, such as the stand-in device's."""
    with without_function_modes():
        return kernel(*args, **kwargs)
