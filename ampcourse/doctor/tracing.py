"""Watch single operations, knowing which module runs each."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from ampcourse.precision.naming import named_modules


class OperationTracer(TorchDispatchMode):
    """Sees operations below autocast, so with the types in which they really run.

    Subclasses implement `observe`. Compiled code runs eagerly meanwhile.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.modules = named_modules(model)
        self._running: list[str] = []
        self._undo = ExitStack()

    @property
    def module(self) -> str | None:
        """The innermost module that is running: "" for the model itself, and None outside it."""
        return self._running[-1] if self._running else None

    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.observe(func, (args, kwargs), lambda: func(*args, **kwargs or {}))

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            for name, module in self.modules.items():
                undo.enter_context(
                    module.register_forward_pre_hook(self._entering(name), prepend=True)
                )
                undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
            super().__enter__()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._undo:
            super().__exit__(*exception)

    def _entering(self, name: str) -> Callable[..., None]:
        return lambda *_: self._running.append(name)

    def _leave(self, *_: object) -> None:
        self._running.pop()
