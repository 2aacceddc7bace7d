"""What a listener hears of a training loop. It overrides the hooks that it needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcourse.doctor.loop.stored import weights_of


class ModuleCall(NamedTuple):
    module: nn.Module
    args: Any
    kwargs: Any
    output: Any
    is_outermost: bool


class ScalerCall(NamedTuple):
    name: Literal["scale", "unscale_", "step", "update"]
    scaler: GradScaler
    optimizer: Any = None

    def weights_with_gradients(self) -> list[torch.Tensor]:
        weights = [] if self.optimizer is None else weights_of(self.optimizer)
        return [weight for weight in weights if weight.grad is not None]


class Update(NamedTuple):
    optimizer: Optimizer
    is_through_scaler: bool
    has_closure: bool  # Then the forward pass runs inside the optimizer's step, as in Lightning.


class Listener:
    """Hears of a loop's events in the loop's own thread. The hooks stand in a run's order."""

    def on_first_use(self, thing: nn.Module | Optimizer | GradScaler) -> None:
        """Something with state, which is no part of the known models, is about to be used."""

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """The program has made an optimizer."""

    def on_new_model(self) -> None:
        """The loop has found a model, and has named its modules."""

    def on_step_start(self) -> None:
        pass

    def on_compiled_call(self) -> None:
        """What torch.compile returned is about to be called."""

    def on_call_start(self, model: nn.Module, inputs: Any) -> None:
        """A model, or a part of one, is called from outside."""

    def on_module_end(self, call: ModuleCall) -> None:
        pass

    def on_penalty_gradients(self, losses: Any) -> None:
        """autograd.grad has made gradients that will be part of a loss."""

    def around_backward(self, loss: torch.Tensor | None) -> AbstractContextManager[None]:
        """The pass runs inside this. `loss` is None if it does not start from one number."""
        return nullcontext()

    def on_scaler_call(self, call: ScalerCall) -> None:
        """An enabled scaler is about to run this call."""

    def on_scaler_error(self, call: ScalerCall, error: Exception) -> None:
        pass

    def on_update_start(self, update: Update) -> None:
        pass

    def on_update_end(self, optimizer: Optimizer) -> None:
        pass

    def on_step_complete(self) -> None:
        """The step's update has been made or skipped. A step may say so more than once."""

    def on_step_end(self) -> None:
        pass

    def between_steps(self) -> None:
        """One step has ended, and the program is going on to another."""

    def on_unseen(self, sentence: str) -> None:
        """The program does something that the loop cannot follow. Any thread may call this."""
