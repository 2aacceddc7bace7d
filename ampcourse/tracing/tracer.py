"""Watch single operations."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn

from ampcourse._torch_internals import (
    EagerDispatchMode,
    HigherOrderOperator,
    OpOverload,
    is_faking,
    without_autocast,
    without_dispatch_modes,
    without_function_modes,
)
from ampcourse.tracing.module_calls import ModuleCalls


class OperationMode(EagerDispatchMode):
    """Sees operations below autocast, so with the types in which they really run."""

    supports_higher_order_operators = True

    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        """Subclasses call `run` here, and return its result."""
        raise NotImplementedError

    def sees_inside_subclasses(self, arguments: Any) -> bool:
        """Whether to observe, in this operation's place, what the arguments' classes make of it."""
        return False

    def note_unseen_operator(self, name: str) -> None:
        """An operator that runs whole functions, such as torch.cond, is about to run unseen."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, HigherOrderOperator):
            self.note_unseen_operator(func.name())
            return func(*args, **kwargs or {})
        with without_function_modes():  # They have seen the call already.
            if is_faking():
                return func(*args, **kwargs or {})
            if types and self.sees_inside_subclasses([*args, *(kwargs or {}).values()]):
                return NotImplemented
            return self.observe(func, (args, kwargs or {}), lambda: func(*args, **kwargs or {}))


class OperationTracer(ModuleCalls, OperationMode):
    """Sees a model's operations, and which module runs each. Compiled code runs eagerly."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.name_modules(model)
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            self.follow_calls(undo)
            super().__enter__()
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        with self._undo:
            super().__exit__(*exception)


def untraced() -> Any:
    """A context for a tracer's own arithmetic in hooks, which no mode or autocast should see."""
    stack = ExitStack()
    stack.enter_context(without_dispatch_modes())
    stack.enter_context(without_function_modes())
    stack.enter_context(without_autocast())
    stack.enter_context(torch.no_grad())
    return stack
