"""Give gradients their place when Python first meets them, since autograd makes them unseen."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ampcourse._patching import around
from ampcourse._torch_internals import CUSTOM_BACKWARD, without_function_modes
from ampcourse.emulation.stand_in.places import (
    forget,
    is_on_the_cpu,
    memory_of,
    place_of,
    place_of_memory,
    put_results,
    this_thread,
)

Function = Callable[..., Any]


def install(undo: ExitStack) -> None:
    undo.enter_context(around(*CUSTOM_BACKWARD, _with_the_loss))
    undo.enter_context(around(nn.Module, "register_backward_hook", _register_module_hook))


def read_gradient(get: Function, tensor: Tensor) -> Tensor | None:
    """Return a tensor's gradient, on the same device as the tensor."""
    if (gradient := get(tensor)) is None:
        return None
    place, memory = place_of(tensor), memory_of(gradient)
    if not place_of_memory(memory):
        put_results(gradient, place)
    elif not place and is_on_the_cpu(tensor):
        forget(memory)
    return gradient


def beside(gradient: Any, place: torch.device | None) -> Any:
    """Put a gradient on this device, copying it if autograd has handed it over from another."""
    if isinstance(gradient, Tensor):
        with without_function_modes():
            if place_of(gradient) not in (None, place):
                gradient = gradient.clone()
            put_results(gradient, place)
    return gradient


def register_hook(register: Function, tensor: Tensor, hook: Function) -> Any:
    # A weight may still move. Any other tensor may be gone by the time of its gradient.
    owner, first_place = weakref.ref(tensor), place_of(tensor)

    @functools.wraps(hook)
    def placing_hook(gradient: Tensor) -> Any:
        with without_function_modes():
            place = first_place if (alive := owner()) is None else place_of(alive)
        return hook(beside(gradient, place))

    return register(tensor, placing_hook)


def _with_the_loss(backward: Function, owner: Any, *gradients: Any) -> Any:
    with without_function_modes():
        put_results(gradients, this_thread.running_on)
    return backward(owner, *gradients)


def _register_module_hook(register: Function, module: nn.Module, hook: Function) -> Any:
    return register(module, functools.partial(_with_the_loss, hook))
