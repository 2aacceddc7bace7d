"""Hand each operation to the examination, with the step, module and line that it belongs to."""

import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse._torch_internals import (
    OpOverload,
    count_dispatch_modes,
    latest_node_number,
    number_of,
    reach_dispatch_modes,
    running_node,
)
from ampcourse.doctor.loop.observer import Loop
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import VIEWS, WITHOUT_VALUES, describe
from ampcourse.tracing.sites import Line, Site, users_line
from ampcourse.tracing.tensors import inner_tensors, is_plain, is_wrapper
from ampcourse.tracing.tf32 import tf32_switch
from ampcourse.tracing.tracer import OperationMode

_Place = tuple[str | None, Line | None]


class Receiver(Protocol):
    def wants(self, args: Any, kwargs: Any) -> bool: ...
    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any: ...
    def note_allocation(self, memory: Any) -> None: ...
    def on_unseen(self, sentence: str) -> None: ...


class SiteTracer(OperationMode):
    def __init__(self, loop: Loop, receiver: Receiver) -> None:
        super().__init__()
        self._loop, self._receiver = loop, receiver
        self.has_seen_a_call = False  # Of the model, in this step
        # Each thread numbers the nodes that it makes, and on a GPU the backward pass has its own.
        self._places: defaultdict[int, dict[int, _Place]] = defaultdict(dict)
        self._depth = 0
        self._is_on = self._stays_on = False

    def install(self, undo: ExitStack) -> None:
        self._depth = count_dispatch_modes() + 1
        self.resume()
        undo.callback(self._leave)

    def pause(self) -> None:
        """Let operations run at full speed, where the mode can be taken off safely.

        Modes form a stack, so that is not under another's mode. Nor is it in inference mode, at
        whose end torch assumes that the modes are those of its start.
        """
        is_safe = count_dispatch_modes() == self._depth and not torch.is_inference_mode_enabled()
        if is_safe and not self._stays_on:
            self._leave()

    def stay_on(self) -> None:
        """Keep the mode on from now on, whatever `pause` asks.

        A compiled call assumes the same, and steps may begin inside one.
        """
        self._stays_on = True
        self.resume()

    def resume(self) -> None:
        if self._is_on:
            reach_dispatch_modes()  # It may have been put on in inference mode.
        elif count_dispatch_modes() == self._depth - 1:
            self.__enter__()
            self._is_on = True

    def _leave(self) -> None:
        if self._is_on:
            self.__exit__(None, None, None)
            self._is_on = False

    def begin_step(self) -> None:
        if self.has_seen_a_call:  # Otherwise this step's forward pass may have run already.
            self._places.clear()
        self.has_seen_a_call = False

    def begin_update(self) -> None:
        if not self.has_seen_a_call:
            self._places.clear()

    @override
    def note_unseen_operator(self, name: str) -> None:
        self._receiver.on_unseen(f"The inside of {name}.")

    @override
    def sees_inside_subclasses(self, arguments: Any) -> bool:
        wrappers = list(filter(is_wrapper, tensors_in(arguments)))
        for wrapper in wrappers:
            if any(not part.is_floating_point() for part in inner_tensors(wrapper)):
                name = type(wrapper).__name__
                self._receiver.on_unseen(f"The rounding to integers inside {name}.")
        return bool(wrappers) and all(inner_tensors(t) and not t.is_nested for t in wrappers)

    @override
    def observe(self, operator: OpOverload, arguments: Any, run: Callable[[], Any]) -> Any:
        kind, (args, kwargs) = describe(operator), arguments
        if kind.name in VIEWS or not self._receiver.wants(args, kwargs):
            return run()
        if self._loop.phase == "optimizer" and not self.has_seen_a_call and _makes_a_graph(args):
            self._loop.phase = "forward"  # Some programs use their weights, and call no module.
        site = self._site(kind.title)
        # The shadows use the real loss scale, and make no skips of their own.
        if kind.name in WITHOUT_VALUES or kind.name == "_amp_update_scale":
            result = run()
            if not kind.writes:
                self._receiver.note_allocation(result)
            return result
        operation = Operation(kind, dict(zip(kind.parameters, args, strict=False), **kwargs), site)
        operation.tf32 = tf32_switch(kind.name, args)
        if not operator.is_view:
            return self._receiver.perform(operation, run)
        result = run()  # Some, such as reshape and to, return a view only if they can.
        if isinstance(result, torch.Tensor) and _is_a_copy(result, args[0]):
            self._receiver.perform(operation, lambda: result)
        return result

    def _site(self, op: str) -> Site:
        """Return the present site. A backward operation gets that of its forward operation."""
        node = running_node()
        if node is not None and self._loop.module is None:
            if hasattr(node, "variable"):
                name = self._loop.stored.name_of(node.variable)
                return Site(self._loop.step, "backward", name, op, users_line())
            module, line = self._forward_place(number_of(node))
            return Site(self._loop.step, "backward", module, op, line or users_line())
        site = self._loop.here(op)
        if node is not None:  # Activation checkpointing runs the forward pass again.
            site = site._replace(phase="forward")
        # Autograd has just made this operation's node, if it needs one.
        places = self._places[threading.get_ident()]
        places.setdefault(latest_node_number(), (site.module, site.line))
        return site

    def _forward_place(self, node_number: int) -> _Place:
        """Return the module and the line of a node's forward operation.

        Views are not traced, so their nodes go with the operation that follows them.
        """
        places = self._places[(self._loop.backward_threads or [self._loop.thread])[-1]]
        later = (places.get(node_number + distance) for distance in range(8))
        return next(filter(None, later), (None, None))


def _makes_a_graph(args: Any) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(args))


def _is_a_copy(result: torch.Tensor, source: torch.Tensor) -> bool:
    are_readable = is_plain(result) and is_plain(source) and result.is_floating_point()
    return are_readable and result.untyped_storage() is not source.untyped_storage()
