"""torch.compile runs eagerly, since its kernels would be for a GPU, and says so once."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch

from ampcourse._patching import around, wrap_method
from ampcourse._torch_internals import (
    compiled_call_point,
    function_modes,
    pop_function_mode,
    push_function_mode,
)
from ampcourse.emulation.stand_in.places import cuda_device
from ampcourse.emulation.stand_in.running import run


def install(undo: ExitStack) -> None:
    @cache
    def say_so() -> None:
        warnings.warn(
            "torch.compile runs eagerly on the stand-in device. Compiled code rounds less often, "
            "so a GPU's results can differ.",
            stacklevel=4,
        )

    def compile_eagerly(compile_it: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        """Take the place of torch.compile, with a backend that runs eagerly.

        The result is wrapped as on a GPU, so that its state dict has the same keys.
        """
        if not (disable := options.get("disable", False)):
            say_so()
        return compile_it(model, backend="eager", disable=disable)

    def call_compiled_code(choose: Callable[[Any], Any], compiler: Any) -> Any:
        if compiler:  # It may have been compiled before the emulation began.
            say_so()
        return choose(compiler)

    undo.enter_context(torch.compiler.set_stance("force_eager"))
    undo.enter_context(around(torch, "compile", compile_eagerly))
    undo.enter_context(around(*compiled_call_point(), call_compiled_code))


def trace_compiled_code(undo: ExitStack) -> None:
    """Let the compiler trace both passes as on a GPU, and run its graphs operator by operator.

    That has the compiler's choice of types, but none of the kernels that it would generate.
    """

    def compile_it(real: Callable[..., Any], model: Any = None, **options: Any) -> Any:
        if model is None:  # As in `@torch.compile(dynamic=False)`
            return partial(compile_it, real, **options)
        compiled = real(model, **options)
        if not isinstance(compiled, torch.nn.Module):
            return wraps(compiled)(lambda *args, **kw: _as_one_call(compiled, *args, **kw))
        if compiled is not model:
            wrap_method(compiled, "forward", _as_one_call)
        return compiled

    undo.enter_context(torch.compiler.set_stance("default", force_backend="aot_eager"))
    undo.enter_context(around(torch, "compile", compile_it))


def _as_one_call(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run compiled code with the stand-in's mode taken off, or the compiler would trace it."""
    modes = [pop_function_mode() for _ in function_modes()]
    try:
        return run(compiled, args, kwargs, cuda_device("cuda"), on_the_cpu=True)
    finally:
        for mode in reversed(modes):
            push_function_mode(mode)
