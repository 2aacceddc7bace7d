"""Measure the loss before a backward pass and the gradients after it, and tell the checks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import nn

from ampcourse.doctor.checks.base import Check
from ampcourse.doctor.events import Backward, is_for_the_scaler
from ampcourse.doctor.inspector import Inspector
from ampcourse.doctor.run import Look, Run
from ampcourse.tracing.measures import is_finite, total_norm, total_of_squares
from ampcourse.tracing.tensors import floats_in


class BackwardPass:
    def __init__(self, run: Run, inspector: Inspector, loss: torch.Tensor | None) -> None:
        self._run, self._inspector = run, inspector
        self._reached: list[torch.Tensor] = []
        self._event = Backward(None)
        with inspector.untraced():
            self._event = self._measure_loss(loss)
        inspector.tell(Check.on_backward_start, self._event)
        inspector.follower.largest_overflow = 0.0

    @contextmanager
    def hearing_gradients(self) -> Iterator[None]:
        with ExitStack() as undo:
            for weight in self._run.stored.parameters:
                if weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight):
                    # This runs before DDP mixes in the other ranks' gradients.
                    undo.enter_context(weight.register_post_accumulate_grad_hook(self._arrive))
            yield

    def finish(self) -> Backward:
        self._run.has_had_backward = True
        with self._inspector.untraced():
            self._event = self._with_gradients_measured(self._event)
        self._inspector.tell(Check.on_backward_end, self._event)
        return self._event

    def _arrive(self, weight: torch.Tensor) -> None:
        self._reached.append(weight)
        for gradient in floats_in([weight.grad]):
            self._inspector.tell(Check.on_gradient, weight, gradient)

    def _measure_loss(self, loss: torch.Tensor | None) -> Backward:
        run = self._run
        if loss is None or not (values := floats_in([loss])):
            return Backward(None)
        run.loss_scale.note_loss(loss, may_read=run.look > Look.LIGHT)
        if run.look == Look.LIGHT:
            value = self._inspector.test([], run.loss_scale.unscaled(values[0].reshape(())))
            if math.isfinite(value):
                return Backward(loss, value)
        shadow = run.ledger.shadow(values[0])
        value = run.loss_scale.unscaled(values[0] if shadow is None else shadow).item()
        return Backward(loss, value, is_finite(values[0]))

    def _with_gradients_measured(self, event: Backward) -> Backward:
        run, inspector = self._run, self._inspector
        gradients = {weight: floats_in([weight.grad]) for weight in self._reached}
        if run.look == Look.LIGHT:
            buffers = run.stored.buffer_slots()
            parts = [part for gradient in gradients.values() for part in gradient]
            tested = [total_of_squares(parts), *run.stored.finite_so_far(buffers)]
            if math.isfinite(inspector.test(tested)):
                inspector.forget()
                return event
        norms = {weight: total_norm(parts) for weight, parts in gradients.items()}
        spoilers = []
        for weight, size in norms.items():
            for trace in filter(None, map(run.ledger.get, gradients[weight])):
                trace.is_gradient = math.isfinite(size)
                if trace.suspect and trace.is_nonfinite and not trace.is_gradient:
                    spoilers.append(trace.suspect)
        first = min(spoilers, key=lambda s: (is_for_the_scaler(s), s.order), default=None)
        return replace(
            event,
            norms=norms,
            largest_overflow=inspector.follower.largest_overflow,
            spoiler=first if event.is_finite else None,
        )
