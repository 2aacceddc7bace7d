"""One examination of a run. The ways in say when its steps begin and end."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import Any, Self

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcourse._containers import tensors_in
from ampcourse.doctor.backward_pass import BackwardPass
from ampcourse.doctor.checks import CHECKS
from ampcourse.doctor.checks.base import Check
from ampcourse.doctor.evidence import Fact, Note
from ampcourse.doctor.failed_calls import FailedCalls
from ampcourse.doctor.findings import Findings
from ampcourse.doctor.hand_updates import HandUpdates
from ampcourse.doctor.interception import intercept
from ampcourse.doctor.looking import Looking
from ampcourse.doctor.ranges import LayerRanges, LossCurve
from ampcourse.doctor.requests import Requests
from ampcourse.doctor.run import (
    Crash,
    Look,
    Output,
    Run,
    ScalerCall,
    StepEnd,
    Update,
)
from ampcourse.doctor.site_tracer import SiteTracer
from ampcourse.doctor.stored import weights_of
from ampcourse.precision.naming import unwrap
from ampcourse.precision.optimizer import MixedOptimizer
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import floats_in, storages_of, unwrapped


class Examination:
    """It finds optimizers and scalers itself, when they are used."""

    _current: "Examination | None" = None

    def __init__(self, checks: Sequence[type[Check]] = CHECKS, *, keeps_calls: bool = True) -> None:
        self.tracer, self.findings, self.requests = SiteTracer(self), Findings(), Requests()
        self.run = Run(self.tracer)
        self.ranges, self.curve = LayerRanges(self.run, self.findings), LossCurve(self.run)
        self.failed_calls = FailedCalls(self.run, self.findings)
        self._keeps_calls = keeps_calls
        self._checks = [*(check(self.run) for check in checks), self.ranges, self.curve]
        self.looking = Looking(self.run, self._checks, self.findings)
        self.steps_looked_at = self.steps_skipped = 0
        self.error = ""  # What the run ended with
        self.has_seen_the_model = self.is_ruined = False
        self._has_looked_away, self._in_scaler_step = True, False
        self._has_overflowed = False  # The gradients, in this step
        self._latest_crash: Crash | None = None
        self._hand_updates = HandUpdates()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        if Examination._current:
            raise RuntimeError(
                "The doctor is at work already. Use one diagnose or watch at a time."
            )
        with ExitStack() as undo:
            undo.enter_context(self.tracer)
            Examination._current = self
            undo.callback(setattr, Examination, "_current", None)
            self.requests.listen(undo)
            intercept(self, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._undo.close()
        self.looking.forget()
        self.run.ledger.clear()
        self._latest_crash = None

    # For the ways in to override

    def meets(self, thing: Any) -> None:
        """An optimizer or a scaler is about to be used."""

    def closure_step_starts(self, optimizer: Optimizer) -> None:
        """An optimizer such as LBFGS is about to run the forward pass itself."""

    def has_tried_to_update(self, optimizer: Optimizer | None) -> None:
        """`optimizer` is None if a scaler or the caller decided on it."""

    def passes_over_update(self, optimizer: Optimizer) -> bool:
        return False

    def expects_an_update(self) -> bool:
        return bool(self.run.stored.optimizers)

    def pause(self) -> None:
        self.tracer.pause()

    # Steps

    def add_model(self, model: nn.Module, prefix: str = "") -> None:
        self.tracer.add_model(model, prefix)
        self.run.models.append(unwrap(model))

    def add_optimizer(self, optimizer: Optimizer) -> None:
        optimizer = optimizer.optim if isinstance(optimizer, MixedOptimizer) else optimizer
        if optimizer not in self.run.stored.optimizers:
            self.run.stored.optimizers.append(optimizer)
            self.run.is_training = True
            self.meets(optimizer)

    def open_step(self, look: Look = Look.CLOSE) -> None:
        run, look = self.run, Look.NONE if self.is_ruined else look
        self.tracer.begin_step()
        run.begin_step()
        if look == Look.NONE:
            self._has_looked_away = True
            self.looking.forget()
            run.ledger.clear()
            self.pause()
            return
        self.tracer.resume()
        if look == Look.CLOSE:
            with self.looking.carefully():
                self.looking.catch_up()  # With the making of this step's batch
        run.look, self.findings.last_step = look, run.step
        self.steps_looked_at += 1
        self.findings.close_looks += look == Look.CLOSE
        self.take_stock(is_news=self._has_looked_away)
        self.looking.tell("on_step_start")

    def take_stock(self, *, is_news: bool = True) -> None:
        """Of what happened before the first step, or in steps that were passed over."""
        stored, look = self.run.stored, self.run.look
        with self.looking.carefully():
            stored.find_parameters()
            if is_news:
                slots, self.run.look = list(stored.slots()), look or Look.CAUGHT_UP
                self.looking.tell("on_stock", StepEnd(slots, stored.newly_nonfinite(slots)))
        self._has_looked_away, self.run.look = False, look

    def close_step(self) -> None:
        run, looking = self.run, self.looking
        if not run.look:
            return
        with looking.carefully():
            if run.look == Look.LIGHT:
                # State in fp32 is spoiled only with the weights, or by gradients that we test.
                looking.test(run.stored.finite_so_far(run.stored.slots(with_fp32_state=False)))
            is_healthy = run.look == Look.LIGHT
            slots = [] if is_healthy and not run.stored.nonfinite else list(run.stored.slots())
            end = StepEnd(slots, [] if is_healthy else run.stored.newly_nonfinite(slots))
            self.is_ruined = bool(end.ruined)
            looking.tell("on_step_end", end)
            if is_healthy:
                looking.forget(but_the_tail=True)
            looking.follower.end_step(slots)
            self.failed_calls.end_step()
        self.steps_skipped += self._has_overflowed and not self.is_ruined
        run.look, self._has_overflowed = Look.NONE, False

    def note_result(self, result: Any) -> None:
        """Without a backward pass there is no loss to look at, but the step may return one."""
        if not self.run.has_had_backward:
            self.looking.tell("on_output", Output(None, floats_in(tensors_in(result)), True))

    def note_crash(self, error: BaseException) -> None:
        """Call it before the step is closed. A crash is often what a NaN ends in."""
        name = type(error).__name__
        self.error = f"{name}: {str(error).strip()}" if str(error).strip() else name
        note = Fact("Step {step} ended with {error}", step=self.run.step, error=self.error)
        self.findings.add(Note(note), self.run.step)
        seen, look = self._latest_crash, self.run.look
        is_seen = seen and seen.error in (error, error.__cause__, error.__context__)
        with self.looking.carefully():
            if look <= Look.LIGHT:
                self.looking.catch_up()
        self.looking.tell("on_crash", seen if is_seen else Crash(error, None))

    def conclusions(self) -> Findings:
        """The findings so far, with each check's verdict on the whole run."""
        verdicts = (verdict for check in self._checks for verdict in check.verdicts())
        return self.findings.with_verdicts(verdicts)

    # What the tracer tells

    def wants(self, args: Any, kwargs: Any) -> bool:
        return bool(self.run.look)

    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any:
        try:
            return self.looking.perform(operation, run)
        except Exception as error:
            self._latest_crash = Crash(error, operation)
            raise

    def allocated(self, memory: Any) -> None:
        if self.run.look > Look.LIGHT:
            self.run.made.update(storages_of([memory]))

    def name_of(self, parameter: torch.Tensor) -> str:
        return self.run.stored.name_of(parameter)

    def missed(self, what: str) -> None:
        self.run.tally.missed(what)

    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        tracer = self.tracer
        if tracer.module is not None or module not in tracer.names or tracer.is_in_backward:
            return
        if not tracer.is_own_thread():
            self.missed("Calls of the model in other threads.")
        elif self.run.look:
            tracer.phase, tracer.has_seen_a_call, self.has_seen_the_model = "forward", True, True
            tracer.resume()
            tensors = (*islice(module.parameters(), 1), *tensors_in(inputs))
            self.run.tally.devices.update(tensor.device.type for tensor in tensors)
            if self._keeps_calls:
                with self.looking.carefully():
                    self.failed_calls.call_starts()

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not self.run.look or self.tracer.is_in_backward or not self.tracer.is_own_thread():
            return
        is_outermost = self.tracer.module is None
        if is_outermost:
            self.looking.tell("on_batch", floats_in(tensors_in((args, kwargs))))
            with self.looking.bearing_failure():  # It has to see the caller's autocast.
                self.failed_calls.call_ends(module, args, kwargs)
        tensors = floats_in(tensors_in(output))
        results = tensors if is_outermost else []
        self.looking.tell("on_output", Output(module, tensors, is_outermost), results=results)
        if is_outermost:
            with self.looking.carefully():
                self.looking.follower.placing.note_outputs(tensors, self.run.step)
            self.looking.record.start_tail()

    # What the interception tells

    def backward(self, loss: torch.Tensor | None, run: Callable[[], None]) -> None:
        if self.tracer.is_in_backward:
            with self.tracer.backward_pass():
                return run()
        if not (self.tracer.is_own_thread() and self.run.look):
            return run()
        self.note_hand_update()
        event = BackwardPass(self.run, self.tracer, self.looking).examine(loss, run)
        with self.looking.carefully():
            self.failed_calls.keep_if_harmed()
            if not self.run.stored.optimizers:
                self._hand_updates.expect_one(self.run.stored.parameters)
        self.has_seen_the_model |= bool(event.norms)  # Its weights may be used without a call.
        self._has_overflowed |= event.has_overflowed
        if event.spoiler and not self.run.loss_scale.scaler:  # The caller may skip the update.
            self.has_tried_to_update(None)
        return None

    def note_hand_update(self) -> None:
        with self.looking.carefully():
            if not self.run.stored.optimizers and self._hand_updates.has_one_happened():
                self.run.updates += 1
                self.has_tried_to_update(None)

    def made_gradients_for_a_penalty(self, losses: Any) -> None:
        if not self.tracer.is_in_backward:
            self.looking.tell("on_penalty_gradients", floats_in([losses]))

    def makes_a_scaler(self) -> None:
        self.run.loss_scale.made_at = self.run.here("").line

    def opens_autocast(self) -> None:
        if self.tracer.is_own_thread():
            self.run.autocast_line = self.run.here("").line

    def call_scaler(self, call: ScalerCall, run: Callable[[], Any]) -> Any:
        if not self.tracer.is_own_thread() or self._in_scaler_step:
            return run()
        is_step = call.name == "step" and isinstance(call.optimizer, Optimizer)
        if is_step:
            self.add_optimizer(call.optimizer)
        if not call.scaler.is_enabled():
            return run()
        if call.scaler is not self.run.loss_scale.scaler:
            self.run.loss_scale.scaler = call.scaler
            self.meets(call.scaler)
        self.looking.tell("on_scaler_call", call)
        self._in_scaler_step = call.name == "step"
        try:
            result = run()
        except Exception as error:
            if not self.tracer.optimizer:  # Otherwise it is the optimizer's own.
                self._latest_crash = Crash(error, call)
            raise
        finally:
            self._in_scaler_step = False
        if is_step or call.name == "update":
            self.has_tried_to_update(call.optimizer)
        return result

    def scaled(self, scaler: GradScaler, outputs: Any, scale: Callable[[Any], Any]) -> None:
        if self.run.look and scaler.is_enabled() and self.tracer.is_own_thread():
            with self.looking.carefully():
                for tensor in tensors_in(outputs):
                    one = unwrapped(tensor)[0].new_ones((), dtype=torch.float32)
                    self.run.loss_scale.mark(tensor, scale(one))

    def update_starts(self, optimizer: Optimizer, *, has_closure: bool) -> None:
        if not self.tracer.is_own_thread():
            self.missed("Training in other threads.")
            return
        self.add_optimizer(optimizer)
        if has_closure:
            self.closure_step_starts(optimizer)
        self.tracer.begin_update(type(optimizer).__name__)
        if has_closure and not self.run.has_had_backward:  # The closure runs first.
            self.tracer.phase = "forward"
        self.run.updates, self.run.has_updated = self.run.updates + 1, True
        self.looking.tell("on_update", Update(optimizer, self._in_scaler_step))
        if not has_closure and self.passes_over_update(optimizer):
            self.run.unseen_gradients |= {self.name_of(w): w.grad for w in weights_of(optimizer)}
            self.pause()  # What it leaves behind is tested when the step ends.

    def update_ends(self, optimizer: Optimizer) -> None:
        if not self.tracer.is_own_thread():
            return
        self.tracer.optimizer = ""
        if self.run.look:
            self.tracer.resume()
            self.looking.record.start_tail()
        self.has_tried_to_update(optimizer)
