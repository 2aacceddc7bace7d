"""Know which of a model's modules is running."""

import threading
import warnings
from contextlib import ExitStack
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ampcourse._torch_internals import forget_hook_with_kwargs, is_tracing
from ampcourse.precision.naming import named_modules


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module] = []


class ModuleCalls:
    """Follows the calls of modules. A subclass hears of them through the last two methods."""

    def __init__(self) -> None:
        super().__init__()
        self.names: dict[nn.Module, str] = {}
        self._running = _Running()

    def name_modules(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in named_modules(model).items():
            self.names[module] = ".".join(filter(None, (prefix, name)))

    @property
    def module(self) -> str | None:
        """The innermost module that is running: "" for the model itself, and None outside it."""
        running = self._running.modules
        return self.names[running[-1]] if running else None

    def begin_inside(self, module: nn.Module) -> None:
        """Count the module as running, for a caller that goes straight to its `forward`."""
        if module in self.names:
            self._running.modules.append(module)

    def follow_calls(self, undo: ExitStack) -> None:
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        # Hooks on the modules themselves would end up in the caller's copies and pickles.
        undo.enter_context(register_module_forward_pre_hook(self._start))
        hook = register_module_forward_hook(self._end, with_kwargs=True, always_call=True)
        undo.callback(forget_hook_with_kwargs, undo.enter_context(hook).id)

    def _start(self, module: nn.Module, inputs: Any) -> None:
        if is_tracing():  # TorchScript would record a subclass's arithmetic as the model's.
            return
        self.module_starts(module, inputs)
        self.begin_inside(module)

    def _end(self, module: nn.Module, args: Any, *rest: Any) -> None:
        kwargs, output = rest if len(rest) == 2 else ({}, *rest)  # After an error, torch has none.
        running = self._running.modules
        if running and running[-1] is module:
            running.pop()
            self.module_ends(module, args, kwargs, output)

    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        """Called for every module in the process, before it counts as running."""

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """Called for the model's modules, once they no longer count as running."""
