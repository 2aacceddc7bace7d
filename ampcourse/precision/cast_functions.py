"""Apex's decorators, which choose the type that a function computes in under O1."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ampcourse._containers import cast_floats, tensors_in
from ampcourse._patching import replaced
from ampcourse.precision.model import CASTS, device_type_of

Function = Callable[..., Any]


def half_function(function: Function) -> Function:
    """Wrap `function` so that, under O1, it gets its floating-point arguments in 16 bits.

    Args:
        function: Any function of tensors.

    Example:
        >>> quick_product = amp.half_function(torch.matmul)
    """
    return _casting(function, lambda _: CASTS.dtype)


def float_function(function: Function) -> Function:
    """Wrap `function` so that, under O1, it gets its floats in fp32 and runs with autocast off.

    Args:
        function: Any function of tensors.

    Example:
        >>> safe_exp = amp.float_function(torch.exp)
    """
    return _casting(function, lambda _: torch.float32)


def promote_function(function: Function) -> Function:
    """Wrap `function` so that, under O1, it gets its floats in the widest of their types.

    Args:
        function: Any function of tensors.

    Example:
        >>> mixed_dot = amp.promote_function(torch.dot)
    """
    return _casting(function, lambda dtypes: functools.reduce(torch.promote_types, dtypes))


def register_half_function(module: object, name: str) -> None:
    """Replace `module.name` by its `half_function`.

    Args:
        module: The module or class that has the function.
        name: The function's name in it.

    Example:
        >>> from types import SimpleNamespace
        >>> library = SimpleNamespace(join=torch.add)
        >>> amp.register_half_function(library, "join")
    """
    _register(half_function, module, name)


def register_float_function(module: object, name: str) -> None:
    """Replace `module.name` by its `float_function`.

    Args:
        module: The module or class that has the function.
        name: The function's name in it.

    Example:
        >>> from types import SimpleNamespace
        >>> library = SimpleNamespace(join=torch.add)
        >>> amp.register_float_function(library, "join")
    """
    _register(float_function, module, name)


def register_promote_function(module: object, name: str) -> None:
    """Replace `module.name` by its `promote_function`.

    Args:
        module: The module or class that has the function.
        name: The function's name in it.

    Example:
        >>> from types import SimpleNamespace
        >>> library = SimpleNamespace(join=torch.add)
        >>> amp.register_promote_function(library, "join")
    """
    _register(promote_function, module, name)


@contextmanager
def disable_casts() -> Iterator[None]:
    """Turn O1's casts off inside the block. As in Apex, that holds for all threads.

    Example:
        >>> model = amp.initialize(model, opt_level="O1")
        >>> with amp.disable_casts():
        ...     logits = model(images)
    """
    accelerator = torch.accelerator.current_accelerator()
    with (
        replaced(CASTS, "are_disabled", True),
        torch.autocast("cpu", enabled=False),
        torch.autocast(accelerator.type if accelerator else "cpu", enabled=False),
    ):
        yield


def _casting(function: Function, choose: Callable[[list[torch.dtype]], Any]) -> Function:
    @functools.wraps(function)
    def cast_and_call(*args: Any, **kwargs: Any) -> Any:
        dtypes = [t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()]
        if CASTS.dtype is None or CASTS.are_disabled or not dtypes:
            return function(*args, **kwargs)
        dtype = choose(dtypes)
        args, kwargs = cast_floats((args, kwargs), dtype)
        is_narrow = dtype == CASTS.dtype
        with torch.autocast(device_type_of(None, args, kwargs), CASTS.dtype, enabled=is_narrow):
            return function(*args, **kwargs)

    return cast_and_call


def _register(decorator: Callable[[Function], Function], module: object, name: str) -> None:
    if not callable(getattr(module, name, None)):
        raise ValueError(f'{module!r} has no function "{name}".')
    setattr(module, name, decorator(getattr(module, name)))
