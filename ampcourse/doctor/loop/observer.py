"""Follow a training loop that is not ours, and work out where its steps begin."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse._patching import around
from ampcourse._torch_internals import compiled_call_point, running_node
from ampcourse.doctor.loop.hand_updates import HandUpdates
from ampcourse.doctor.loop.hooks import install_hooks
from ampcourse.doctor.loop.listener import Listener, ModuleCall, ScalerCall, Update
from ampcourse.doctor.loop.loss_scale import LossScale
from ampcourse.doctor.loop.models import Models, idle_models, whole_model
from ampcourse.doctor.loop.stored import StoredTensors, weights_of
from ampcourse.doctor.loop.variables import module_around
from ampcourse.precision.naming import unwrap
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.tracing.module_calls import ModuleCalls
from ampcourse.tracing.sites import Phase, Site, running_frames, users_line
from ampcourse.tracing.tensors import unwrapped
from ampcourse.tracing.tracer import untraced


class Loop(ModuleCalls):
    """Follows a program's training loop, and tells its listeners what happens.

    A step lasts until a model is called again after an update, or a skipped one.

    So what follows the update, such as a moving average, belongs to it. Without an optimizer,
    each call of a model is a step. If no module is called, each new backward pass begins one.

    Args:
        finds_steps: False if the caller calls `start_step` and `end_step` itself.
        finds_models: Whether each module with weights that is called from outside is a model.
    """

    def __init__(self, *, finds_steps: bool = True, finds_models: bool = False) -> None:
        super().__init__()
        self._finds_steps, self._finds_models = finds_steps, finds_models
        self.listeners: list[Listener] = []
        self.models, self.stored = Models(), StoredTensors(self.names)
        self.loss_scale = LossScale()
        self.step = self.updates = 0
        self.phase: Phase = "forward"
        self.running_optimizer = ""  # The class of the one whose step is running
        self.has_trained = False  # Whether there has been any backward pass
        self.thread, self._process = threading.get_ident(), os.getpid()
        self.backward_threads: list[int] = []  # Those that started the passes which are running
        self._first_made: Optimizer | None = None
        self._pacemaker: Optimizer | None = None
        self._updaters: set[Optimizer] = set()  # In this step
        self._hand_updates = HandUpdates()
        self._is_complete = self._was_called = self._has_had_backward = False
        self._is_in_scaler_step = False

    def install(self, undo: ExitStack) -> None:
        """Follow the program until `undo` is closed. Compiled code runs eagerly meanwhile."""
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(around(*compiled_call_point(), self._call_compiled_code))
        self.follow_calls(undo)
        install_hooks(self, undo, wrap=lambda hook: hook)

    def install_beside_the_compiler(self, undo: ExitStack) -> None:
        """Follow all but the calls of modules, where a hook would change what is compiled."""
        install_hooks(self, undo, wrap=torch.compiler.disable)

    def here(self, op: str) -> Site:
        # With a closure, as under Lightning, the forward pass runs inside the optimizer's step.
        optimizer = self.running_optimizer if self.phase == "optimizer" else ""
        return Site(self.step, self.phase, self.module, op, users_line(), optimizer)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._first_made or self.stored.optimizers)

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self.thread

    def _is_at_the_top(self) -> bool:
        """Whether the loop itself is running, and no module, backward pass or DataLoader worker."""
        is_ours = self.is_own_thread() and os.getpid() == self._process
        return self.module is None and is_ours and running_node() is None

    # Models and optimizers

    def add_model(self, model: nn.Module) -> None:
        self.name_modules(model, self.models.add(unwrap(model)))

    def add_idle_models(self) -> None:
        """Find and name the models that are never called, such as a moving average."""
        for model in idle_models(self.names):
            self.add_model(model)

    def _adopt(self, model: nn.Module) -> None:
        """Take a called module for a model if it has weights, unlike transforms and most losses."""
        if model not in self.names and next(model.parameters(), None) is not None:
            self.add_model(model)
            for listener in self.listeners:
                listener.on_new_model()
            if not self.step:  # What came before is set-up.
                self.start_step()

    def add_optimizer(self, optimizer: Optimizer) -> None:
        optimizer = optimizer.optim if isinstance(optimizer, MixedOptimizer) else optimizer
        if optimizer not in self.stored.optimizers:
            self.stored.optimizers.append(optimizer)
            self._pacemaker = self._pacemaker or optimizer
            for listener in self.listeners:
                listener.on_first_use(optimizer)

    def note_new_optimizer(self, optimizer: Optimizer) -> None:
        if not self._is_at_the_top():
            return
        self._first_made = self._first_made or optimizer
        if self._is_complete:  # Another training may begin, and the next to update will lead it.
            self._pacemaker = None
        for listener in self.listeners:
            listener.on_new_optimizer(optimizer)
        if not self.step:
            self.start_step()

    # Steps

    def start_step(self) -> None:
        self.step, self.phase, self.running_optimizer = self.step + 1, "forward", ""
        self._is_complete = self._was_called = self._has_had_backward = False
        self._updaters.clear()
        for listener in self.listeners:
            listener.on_step_start()

    def end_step(self) -> None:
        for listener in self.listeners:
            listener.on_step_end()

    def _go_on_if_complete(self) -> None:
        if self._finds_steps and self._is_complete and not self.running_optimizer:
            self.end_step()
            for listener in self.listeners:
                listener.between_steps()
            self.start_step()

    def expect_a_skip(self) -> None:
        """Count the step as complete, since a program may skip an update with bad gradients."""
        self._is_complete = True

    def _note_try_to_update(self, optimizer: Optimizer | None) -> None:
        """Note an update, whether it was made or skipped.

        With several optimizers, as in a GAN, only one of them completes a step.
        """
        self._pacemaker = self._pacemaker or optimizer
        if optimizer is None or optimizer is self._pacemaker:
            self._is_complete = True
            for listener in self.listeners:
                listener.on_step_complete()

    def _note_hand_update(self) -> None:
        if not self.stored.optimizers and self._hand_updates.has_one_happened():
            self.updates += 1
            self._is_complete = True

    # The forward pass

    def _call_compiled_code(self, choose: Callable[[Any], Any], compiler: Any) -> Any:
        for listener in self.listeners if compiler and self.is_own_thread() else ():
            listener.on_compiled_call()
        return choose(compiler)

    @override
    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        if module not in self.names and self.is_own_thread():
            if self._finds_models and self._is_at_the_top():
                self._adopt(whole_model(unwrap(module)))
            for listener in self.listeners:
                listener.on_first_use(module)
        if self.module is not None or module not in self.names or self.backward_threads:
            return
        if not self.is_own_thread():
            self._note_unseen("Calls of the model in other threads.")
            return
        if self._is_at_the_top():
            self._note_hand_update()
            self._go_on_if_complete()
            self._is_complete, self._was_called = not self.has_optimizer, True
        self.phase = "forward"
        for listener in self.listeners:
            listener.on_call_start(module, inputs)

    @override
    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self.is_own_thread() and not self.backward_threads:
            call = ModuleCall(module, args, kwargs, output, self.module is None)
            for listener in self.listeners:
                listener.on_module_end(call)

    def note_penalty_gradients(self, losses: Any) -> None:
        for listener in (
            self.listeners if self.is_own_thread() and not self.backward_threads else ()
        ):
            listener.on_penalty_gradients(losses)

    # The backward pass

    def run_backward(self, loss: torch.Tensor | None, run: Callable[[], None]) -> None:
        if self.backward_threads:  # Reentrant checkpointing starts one pass inside another.
            self._run_pass(run)
            return
        if not self.is_own_thread():
            run()
            return
        if self._is_at_the_top():
            if self._finds_models and self._first_made and not self.models:
                self._adopt(module_around(weights_of(self._first_made), running_frames()))
            self._note_hand_update()
            if not self._was_called:
                self._go_on_if_complete()
        with ExitStack() as stack:
            for listener in self.listeners:
                stack.enter_context(listener.around_backward(loss))
            self.phase, self.has_trained = "backward", True
            self._run_pass(run)
            self.phase, self._has_had_backward = "optimizer", True
        if not self.stored.optimizers:
            self._hand_updates.expect_one(self.stored.parameters)

    def _run_pass(self, run: Callable[[], None]) -> None:
        self.backward_threads.append(threading.get_ident())
        try:
            run()
        finally:
            self.backward_threads.pop()

    # The scaler and the update

    def note_new_scaler(self) -> None:
        self.loss_scale.made_at = users_line()

    def call_scaler(self, call: ScalerCall, run: Callable[[], Any]) -> Any:
        if not self.is_own_thread() or self._is_in_scaler_step:
            return run()
        is_step = call.name == "step" and isinstance(call.optimizer, Optimizer)
        if is_step:
            self.add_optimizer(call.optimizer)
        if not call.scaler.is_enabled():
            return run()
        is_new, self.loss_scale.scaler = call.scaler is not self.loss_scale.scaler, call.scaler
        for listener in self.listeners:
            if is_new:
                listener.on_first_use(call.scaler)
            listener.on_scaler_call(call)
        self._is_in_scaler_step = call.name == "step"
        try:
            result = run()
        except Exception as error:
            for listener in () if self.running_optimizer else self.listeners:
                listener.on_scaler_error(call, error)
            raise
        finally:
            self._is_in_scaler_step = False
        if is_step or call.name == "update":
            self._note_try_to_update(call.optimizer)
        return result

    def note_scaled(self, scaler: GradScaler, scaled: Any, scale: Callable[[Any], Any]) -> None:
        if scaler.is_enabled() and self.is_own_thread():
            with untraced():
                for tensor in tensors_in(scaled):
                    one = unwrapped(tensor)[0].new_ones((), dtype=torch.float32)
                    self.loss_scale.mark(tensor, scale(one))

    def start_update(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if not self.is_own_thread():
            self._note_unseen("Training in other threads.")
            return
        self.add_optimizer(optimizer)
        if optimizer in self._updaters and not self._is_complete:  # The pacemaker has retired.
            self._pacemaker = optimizer
        if has_closure and optimizer is (self._pacemaker or optimizer):
            self._go_on_if_complete()
        self._updaters.add(optimizer)
        self.phase = "forward" if has_closure and not self._has_had_backward else "optimizer"
        self.running_optimizer, self.updates = type(optimizer).__name__, self.updates + 1
        for listener in self.listeners:
            listener.on_update_start(Update(optimizer, self._is_in_scaler_step, has_closure))

    def end_update(self, optimizer: Optimizer) -> None:
        if self.is_own_thread():
            self.running_optimizer = ""
            for listener in self.listeners:
                listener.on_update_end(optimizer)
            self._note_try_to_update(optimizer)

    def _note_unseen(self, sentence: str) -> None:
        for listener in self.listeners:
            listener.on_unseen(sentence)
