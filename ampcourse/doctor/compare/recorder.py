"""Listen to a training loop, and record each of its steps."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse.doctor.compare.passes import unscaled_value
from ampcourse.doctor.compare.recording import Recording, Step, is_readable, sample
from ampcourse.doctor.compare.sampler import Sampler
from ampcourse.doctor.loop.listener import Listener, ModuleCall, Update
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report.assembly import present_rank

ON_SEVERAL_RANKS = "uses several ranks, and only one process can be compared"


class Recorder(Listener):
    """Records a run's steps for the comparison, apart from those without a backward pass.

    A run that follows a `leader` skips the updates that it skipped, and shares its random state.
    """

    def __init__(
        self,
        loop: Loop,
        recording: Recording,
        steps: int,
        leader: Recording | None,
        stop: Callable[[Recording], None],
    ) -> None:
        self.recording = recording
        self._loop, self._last_step, self._leader, self._stop = loop, steps, leader, stop
        self._sampler = Sampler(loop.stored, self.recording.initial, widen=leader is not None)
        self._step, self._backward_passes = Step(), 0

    @override
    def on_new_model(self) -> None:
        self._loop.add_idle_models()
        self._sampler.note_new_tensors()

    @override
    def on_compiled_call(self) -> None:
        self.recording.compiles = True

    @override
    def on_module_end(self, call: ModuleCall) -> None:
        if not call.is_outermost:
            return
        if torch.is_grad_enabled() and not self._step.inputs.size:
            self._step.inputs = sample(*tensors_in((call.args, call.kwargs)))
        if outputs := [tensor for tensor in tensors_in(call.output) if tensor.requires_grad]:
            self._step.outputs = sample(*outputs)

    @override
    @contextmanager
    def around_backward(self, loss: torch.Tensor | None) -> Iterator[None]:
        if present_rank() is not None:
            self.recording.failure = ON_SEVERAL_RANKS
            self._stop(self.recording)
        if not self.recording.steps:
            self._sampler.note_new_tensors()  # Lazy modules have their weights only now.
        self._step.loss += unscaled_value(self._loop, loss)
        yield
        self._note_overflow()
        self._backward_passes += 1

    def _note_overflow(self) -> None:
        """Record a pass whose gradients overflowed, or copy the leader's overflow.

        Given the leader's inf, any scaler or framework skips the update in its own way.
        """
        if not self._leader:
            name = next(filter(self._has_overflowed, self._sampler.weights), None)
        elif name := self._leaders_step(self._leader).overflows.get(self._backward_passes):
            weight = self._sampler.weights.get(name)
            if weight is not None and weight.grad is not None:
                weight.grad.mul_(math.inf)
        if name:
            self._step.overflows[self._backward_passes] = name

    def _leaders_step(self, leader: Recording) -> Step:
        return leader.steps[len(self.recording.steps)]

    def _has_overflowed(self, name: str) -> bool:
        gradient: Any = getattr(self._sampler.weights.get(name), "grad", None)
        return is_readable(gradient) and not gradient.isfinite().all()

    @override
    def on_call_start(self, model: torch.nn.Module, inputs: Any) -> None:
        if not all(map(self._has_overflowed, self._step.overflows.values())):
            self._close_step()  # The program has dropped those gradients without an update.

    @override
    def on_update_start(self, update: Update) -> None:
        self._sampler.before_update(update.optimizer)
        is_under_autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda")))
        self.recording.updates_under_autocast |= is_under_autocast

    @override
    def on_update_end(self, optimizer: Optimizer) -> None:
        self._sampler.after_update(optimizer)

    @override
    def on_step_complete(self) -> None:
        self._close_step()  # At once, before the program draws its next batch

    @override
    def on_step_end(self) -> None:
        if not self._loop.has_optimizer:
            self._close_step()

    def _close_step(self) -> None:
        if not self._backward_passes:
            return
        step, number = self._step, len(self.recording.steps) + 1
        # Each of the first 16 steps and then 8 for each doubling, so a long run fits in memory.
        if number % 2 ** max(0, number.bit_length() - 4) == 0:
            step.stored = self._sampler.snapshot()
        overflowed = (self._sampler.weights.get(name) for name in step.overflows.values())
        if not all(weight is None or weight.isfinite().all() for weight in overflowed):
            step.overflows = {}  # Nothing skipped it, so the other runs must be spared.
        if self._leader:
            state = bytearray(self._leaders_step(self._leader).random_state)
            torch.set_rng_state(torch.frombuffer(state, dtype=torch.uint8))
        else:  # Stochastic rounding may draw numbers that a run in fp32 does not.
            step.random_state = torch.get_rng_state().numpy().tobytes()
        self.recording.steps.append(step)
        self._step, self._backward_passes = Step(), 0
        if number == self._last_step:
            self._stop(self.recording)
