"""Hand each operation to the examination, with the step, module and line that it belongs to."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import nn

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import OpOverload, latest_node_number, number_of, running_node
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import VIEWS, WITHOUT_VALUES, describe
from ampcourse.tracing.sites import Line, Phase, Site, users_line
from ampcourse.tracing.tensors import inner_tensors, is_plain, is_wrapper
from ampcourse.tracing.tracer import OperationTracer

_Place = tuple[str | None, Line | None]


class Listener(Protocol):
    def wants(self, args: Any, kwargs: Any) -> bool: ...
    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any: ...
    def allocated(self, memory: Any) -> None: ...
    def module_starts(self, module: nn.Module, inputs: Any) -> None: ...
    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None: ...
    def name_of(self, parameter: torch.Tensor) -> str: ...
    def missed(self, what: str) -> None: ...


class SiteTracer(OperationTracer):
    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self._listener = listener
        self.step, self.optimizer = 0, ""
        self.phase: Phase = "forward"
        self.has_seen_a_call = False  # Of the model, in this step
        # Each thread numbers the nodes that it makes, and on a GPU the backward pass has its own.
        self._places: defaultdict[int, dict[int, _Place]] = defaultdict(dict)
        self._backward_callers: list[int] = []

    def begin_step(self) -> None:
        self.step, self.phase, self.optimizer = self.step + 1, "forward", ""
        if self.has_seen_a_call:  # Otherwise this step's forward pass may have run already.
            self._places.clear()
        self.has_seen_a_call = False

    def begin_update(self, optimizer: str) -> None:
        self.phase, self.optimizer = "optimizer", optimizer
        if not self.has_seen_a_call:
            self._places.clear()

    @property
    def is_in_backward(self) -> bool:
        return bool(self._backward_callers)

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Reentrant checkpointing starts one inside another, over nodes that it has just made."""
        self._backward_callers.append(threading.get_ident())
        try:
            yield
        finally:
            self._backward_callers.pop()

    def here(self, op: str) -> Site:
        # With a closure, as under Lightning, the forward pass runs inside the optimizer's step.
        optimizer = self.optimizer if self.phase == "optimizer" else ""
        return Site(self.step, self.phase, self.module, op, users_line(), optimizer)

    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        self._listener.module_starts(module, inputs)

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self._listener.module_ends(module, args, kwargs, output)

    def passes_over(self, name: str) -> None:
        self._listener.missed(f"The inside of {name}.")

    def opens(self, arguments: Any) -> bool:
        wrappers = list(filter(is_wrapper, tensors_in(arguments)))
        for wrapper in wrappers:
            if any(not part.is_floating_point() for part in inner_tensors(wrapper)):
                self._listener.missed(f"The rounding to integers inside {type(wrapper).__name__}.")
        return bool(wrappers) and all(inner_tensors(t) and not t.is_nested for t in wrappers)

    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        kind, (args, kwargs) = describe(operator), arguments
        if kind.name in VIEWS or not self._listener.wants(args, kwargs):
            return run()
        if self.phase == "optimizer" and not self.has_seen_a_call and _makes_a_graph(args):
            self.phase = "forward"  # Some programs use their weights, and call no module.
        site = self._site(kind.title)
        # The shadows use the real loss scale, and make no skips of their own.
        if kind.name in WITHOUT_VALUES or kind.name == "_amp_update_scale":
            result = run()
            if not kind.writes:
                self._listener.allocated(result)
            return result
        operation = Operation(kind, dict(zip(kind.parameters, args, strict=False), **kwargs), site)
        if not operator.is_view:
            return self._listener.perform(operation, run)
        result = run()  # Some, such as reshape and to, return a view only if they can.
        if isinstance(result, torch.Tensor) and _is_a_copy(result, args[0]):
            self._listener.perform(operation, lambda: result)
        return result

    def _site(self, op: str) -> Site:
        """A backward operation is put where the forward operation that it belongs to was."""
        node = running_node()
        if node is not None and self.module is None:
            if hasattr(node, "variable"):
                name = self._listener.name_of(node.variable)
                return Site(self.step, "backward", name, op, users_line())
            module, line = self._forward_place(number_of(node))
            return Site(self.step, "backward", module, op, line or users_line())
        site = self.here(op)
        if node is not None:  # Activation checkpointing runs the forward pass again.
            site = site._replace(phase="forward")
        # Autograd has just made this operation's node, if it needs one.
        places = self._places[threading.get_ident()]
        places.setdefault(latest_node_number(), (site.module, site.line))
        return site

    def _forward_place(self, node_number: int) -> _Place:
        """Views are not traced, so their nodes go with the operation that follows them."""
        places = self._places[self._backward_callers[-1] if self.is_in_backward else self._thread]
        later = (places.get(node_number + distance) for distance in range(8))
        return next(filter(None, later), (None, None))


def _makes_a_graph(args: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))


def _is_a_copy(result: torch.Tensor, source: torch.Tensor) -> bool:
    are_readable = is_plain(result) and is_plain(source) and result.is_floating_point()
    return are_readable and result.untyped_storage() is not source.untyped_storage()
