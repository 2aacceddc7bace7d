"""Hooks around the backward pass, the scaler and the optimizer, which torch has too few of."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ampcourse._patching import around
from ampcourse._torch_internals import compiled_call_point, count_open_autocast_blocks
from ampcourse.doctor.run import ScalerCall


class Listener(Protocol):
    def backward(self, loss: torch.Tensor | None, run: Callable[[], None]) -> None: ...
    def made_gradients_for_a_penalty(self, losses: Any) -> None: ...
    def makes_a_scaler(self) -> None: ...
    def opens_autocast(self) -> None: ...
    def call_scaler(self, call: ScalerCall, run: Callable[[], Any]) -> Any: ...
    def scaled(self, scaler: GradScaler, outputs: Any, scale: Callable[[Any], Any]) -> None: ...
    def update_starts(self, optimizer: Optimizer, *, has_closure: bool) -> None: ...
    def update_ends(self, optimizer: Optimizer) -> None: ...
    def missed(self, what: str) -> None: ...


def intercept(listener: Listener, undo: ExitStack) -> None:
    def backward(real: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        root = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        is_seeded = (args[0] if args else kwargs.get("grad_tensors")) is not None
        loss = root if isinstance(root, torch.Tensor) and not is_seeded else None
        listener.backward(loss, partial(real, tensors, *args, **kwargs))

    def grad(real: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = real(outputs, *args, **kwargs)
        if kwargs.get("create_graph"):
            listener.made_gradients_for_a_penalty(outputs)
        return gradients

    def make_scaler(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        listener.makes_a_scaler()
        real(*args, **kwargs)

    def enter_autocast(real: Callable[[Any], Any], block: Any) -> Any:
        if not count_open_autocast_blocks():
            listener.opens_autocast()
        return real(block)

    def scale(real: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = listener.call_scaler(ScalerCall("scale", scaler), partial(real, scaler, outputs))
        listener.scaled(scaler, scaled, partial(real, scaler))
        return scaled

    def other(
        name: Any, real: Callable[..., Any], scaler: GradScaler, *args: Any, **kw: Any
    ) -> Any:
        optimizer = None if name == "update" else args[0] if args else kw.get("optimizer")
        call = ScalerCall(name, scaler, optimizer)
        return listener.call_scaler(call, partial(real, scaler, *args, **kw))

    def before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        listener.update_starts(optimizer, has_closure=has_closure)

    def compiled_call(choose: Callable[[Any], Any], compiler: Any) -> Any:
        if compiler:
            listener.missed("The kernels of torch.compile, whose code ran eagerly instead.")
        return choose(compiler)

    undo.enter_context(around(*compiled_call_point(), compiled_call))
    undo.enter_context(around(torch.autograd, "backward", backward))
    undo.enter_context(around(torch.autograd, "grad", grad))
    undo.enter_context(around(torch.autocast, "__enter__", enter_autocast))
    undo.enter_context(around(GradScaler, "__init__", make_scaler))
    undo.enter_context(around(GradScaler, "scale", scale))
    for name in ("unscale_", "step", "update"):
        undo.enter_context(around(GradScaler, name, partial(other, name)))
    undo.enter_context(register_optimizer_step_pre_hook(before_update))
    undo.enter_context(register_optimizer_step_post_hook(lambda o, *_: listener.update_ends(o)))
