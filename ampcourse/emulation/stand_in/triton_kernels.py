"""Run Triton kernels in Triton's own interpreter, which computes with NumPy.

Triton's switch for that, TRITON_INTERPRET, works only if it is set before Triton's import, and for
good. So each launch is sent there instead.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from ampcourse._patching import around, replaced
from ampcourse._torch_internals import without_dispatch_modes, without_function_modes
from ampcourse.emulation.stand_in import triton_gaps
from ampcourse.emulation.stand_in.answers import always
from ampcourse.emulation.stand_in.refusals import kernel_refusal

_one_at_a_time = threading.Lock()  # The interpreter keeps the running program's number in a global.


def install(undo: ExitStack) -> None:
    if "triton" not in sys.modules:  # Torch's compiler has imported it, if it is installed.
        return
    runtime = import_module("triton.runtime")
    undo.enter_context(around(runtime.JITFunction, "run", _launch))
    # Times mean nothing here. When all are equal, the first configuration wins.
    undo.enter_context(around(runtime.Autotuner, "_bench", always([0.0, 0.0, 0.0])))


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return import_module("triton.runtime.interpreter").InterpretedFunction(function)


def _launch(_: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    triton, interpreter = import_module("triton"), import_module("triton.runtime.interpreter")
    with _one_at_a_time, ExitStack() as undo:
        undo.enter_context(without_function_modes())
        undo.enter_context(without_dispatch_modes())
        undo.enter_context(np.errstate(all="ignore"))  # A GPU overflows in silence.
        undo.enter_context(triton.knobs.runtime.scope())
        triton.knobs.runtime.interpret = True
        undo.enter_context(around(triton.JITFunction, "__call__", _call_from_a_kernel))
        undo.enter_context(replaced(triton.JITFunction, "__get__", _as_a_method))
        undo.enter_context(around(interpreter, "_patch_lang", partial(_patch_language, undo, {})))
        triton_gaps.fill(undo)
        try:
            _interpreted(kernel.fn).run(*args, **kwargs)
        except triton.InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, AssertionError):  # The kernel's own
                raise
            raise kernel_refusal(kernel.fn, cause) from error


def _call_from_a_kernel(_: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(function.fn)(*args, **kwargs)


def _as_a_method(function: Any, owner: Any, _: Any = None) -> Any:
    """Bind a function to its tensor, as Triton's compiler does for `x.sum()`."""
    return function if owner is None else partial(function, owner)


def _patch_language(
    undo: ExitStack, done: dict[str, Any], patch: Callable[[Any], Any], function: Any
) -> Any:
    """Let the interpreter patch each module only once, and undo that afterwards.

    The interpreter patches at each call within a kernel, which is slow, and never undoes it.
    """
    if function.__module__ not in done:
        done[function.__module__] = changes = patch(function)
        if changes is not None:
            undo.callback(changes.restore)
            changes.restore = always(None)  # The launch would undo its own before the later ones.
    return done[function.__module__]
