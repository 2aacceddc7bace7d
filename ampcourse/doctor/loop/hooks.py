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
from ampcourse.doctor.loop.listener import ScalerCall


class Receiver(Protocol):
    def run_backward(self, loss: torch.Tensor | None, run: Callable[[], None]) -> None: ...
    def note_penalty_gradients(self, losses: Any) -> None: ...
    def note_new_scaler(self) -> None: ...
    def call_scaler(self, call: ScalerCall, run: Callable[[], Any]) -> Any: ...
    def note_scaled(self, scaler: GradScaler, scaled: Any, scale: Callable[[Any], Any]) -> None: ...
    def note_new_optimizer(self, optimizer: Optimizer) -> None: ...
    def start_update(self, optimizer: Optimizer, *, has_closure: bool) -> None: ...
    def end_update(self, optimizer: Optimizer) -> None: ...


def install_hooks(loop: Receiver, undo: ExitStack, wrap: Callable[[Any], Any]) -> None:
    """Install the hooks through which the loop follows a program, each wrapped by `wrap`."""

    def backward(real: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        root = tensors[0] if isinstance(tensors, list | tuple) and len(tensors) == 1 else tensors
        is_seeded = (args[0] if args else kwargs.get("grad_tensors")) is not None
        loss = root if isinstance(root, torch.Tensor) and not is_seeded else None
        loop.run_backward(loss, partial(real, tensors, *args, **kwargs))

    def grad(real: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = real(outputs, *args, **kwargs)
        if kwargs.get("create_graph"):
            loop.note_penalty_gradients(outputs)
        return gradients

    def make_scaler(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        loop.note_new_scaler()
        real(*args, **kwargs)

    def scale(real: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        scaled = loop.call_scaler(ScalerCall("scale", scaler), partial(real, scaler, outputs))
        loop.note_scaled(scaler, scaled, partial(real, scaler))
        return scaled

    def call_scaler(
        name: Any, real: Callable[..., Any], scaler: GradScaler, *args: Any, **kw: Any
    ) -> Any:
        optimizer = None if name == "update" else args[0] if args else kw.get("optimizer")
        call = ScalerCall(name, scaler, optimizer)
        return loop.call_scaler(call, partial(real, scaler, *args, **kw))

    def make_optimizer(real: Callable[..., None], new: Optimizer, *args: Any, **kw: Any) -> None:
        real(new, *args, **kw)
        loop.note_new_optimizer(new)

    def before_update(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], kwargs.get("closure"))))
        loop.start_update(optimizer, has_closure=has_closure)

    def after_update(optimizer: Optimizer, *_: Any) -> None:
        loop.end_update(optimizer)

    for owner, name, hook in (
        (torch.autograd, "backward", backward),
        (torch.autograd, "grad", grad),
        (GradScaler, "__init__", make_scaler),
        (GradScaler, "scale", scale),
        *((GradScaler, n, partial(call_scaler, n)) for n in ("unscale_", "step", "update")),
        (Optimizer, "__init__", make_optimizer),
    ):
        undo.enter_context(around(owner, name, wrap(hook)))
    undo.enter_context(register_optimizer_step_pre_hook(wrap(before_update)))
    undo.enter_context(register_optimizer_step_post_hook(wrap(after_update)))
