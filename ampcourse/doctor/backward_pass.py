"""Measure the loss before a backward pass and the gradients after it, and tell the checks."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import nn

from ampcourse.doctor.looking import Looking
from ampcourse.doctor.run import Backward, Look, Run, is_for_the_scaler
from ampcourse.doctor.site_tracer import SiteTracer
from ampcourse.tracing.measures import is_finite, total_norm, total_of_squares
from ampcourse.tracing.tensors import floats_in


class BackwardPass:
    def __init__(self, run: Run, tracer: SiteTracer, looking: Looking) -> None:
        self._run, self._tracer, self._looking = run, tracer, looking
        self._reached: list[torch.Tensor] = []

    def examine(self, loss: torch.Tensor | None, run_it: Callable[[], None]) -> Backward:
        tracer, looking, event = self._tracer, self._looking, Backward(None)
        with looking.carefully():
            event = self._measure_loss(loss)
        looking.tell("on_backward_start", event)
        with ExitStack() as undo:
            for weight in self._run.stored.parameters:
                if weight.requires_grad and weight.is_leaf and not nn.parameter.is_lazy(weight):
                    # This runs before DDP mixes in the other ranks' gradients.
                    undo.enter_context(weight.register_post_accumulate_grad_hook(self._arrive))
            undo.enter_context(tracer.backward_pass())
            tracer.phase, looking.follower.largest_overflow = "backward", 0.0
            run_it()
        tracer.phase, self._run.has_had_backward = "optimizer", True
        with looking.carefully():
            self._measure_gradients(event)
        looking.tell("on_backward_end", event)
        return event

    def _arrive(self, weight: torch.Tensor) -> None:
        self._reached.append(weight)
        for gradient in floats_in([weight.grad]):
            self._looking.tell("on_gradient", weight, gradient)

    def _measure_loss(self, loss: torch.Tensor | None) -> Backward:
        run = self._run
        if loss is None or not (values := floats_in([loss])):
            return Backward(None)
        run.loss_scale.note_loss(loss, may_read=run.look > Look.LIGHT)
        if run.look == Look.LIGHT:
            value = self._looking.test([], run.loss_scale.unscaled(values[0].reshape(())))
            if math.isfinite(value):
                return Backward(loss, value)
        shadow = run.ledger.shadow(values[0])
        value = run.loss_scale.unscaled(values[0] if shadow is None else shadow).item()
        return Backward(loss, value, is_finite(values[0]))

    def _measure_gradients(self, event: Backward) -> None:
        run, looking = self._run, self._looking
        gradients = {weight: floats_in([weight.grad]) for weight in self._reached}
        if run.look == Look.LIGHT:
            buffers = run.stored.buffer_slots()
            parts = [part for gradient in gradients.values() for part in gradient]
            tested = [total_of_squares(parts), *run.stored.finite_so_far(buffers)]
            if math.isfinite(looking.test(tested)):
                looking.forget()
                return
        event.norms = {weight: total_norm(parts) for weight, parts in gradients.items()}
        event.largest_overflow = looking.follower.largest_overflow
        spoilers = []
        for weight, size in event.norms.items():
            for trace in filter(None, map(run.ledger.get, gradients[weight])):
                trace.is_gradient = math.isfinite(size)
                if trace.suspect and trace.is_nonfinite and not trace.is_gradient:
                    spoilers.append(trace.suspect)
        if spoilers and event.is_finite:
            event.spoiler = min(spoilers, key=lambda s: (is_for_the_scaler(s), s.order))
