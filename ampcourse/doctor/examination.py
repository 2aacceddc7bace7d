"""One examination of a run, which `diagnose`, `watch` and the command all use."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._containers import tensors_in
from ampcourse.doctor.backward_pass import BackwardPass
from ampcourse.doctor.checks import CHECKS
from ampcourse.doctor.checks.base import Check
from ampcourse.doctor.checks.pictures import LayerRanges, LossCurve
from ampcourse.doctor.cures.failed_calls import FailedCalls
from ampcourse.doctor.events import Crash, Output, Scan
from ampcourse.doctor.findings import Findings
from ampcourse.doctor.inspector import Inspector
from ampcourse.doctor.loop.listener import Listener, ModuleCall, ScalerCall, Update
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.run import Look, Run
from ampcourse.doctor.schedule import Schedule
from ampcourse.doctor.shadows.set_up import forget_how_weights_were_made, is_worth_following
from ampcourse.doctor.site_tracer import SiteTracer
from ampcourse.doctor.tally import COMPILED_KERNELS
from ampcourse.doctor.undoing import Undoing
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import floats_in, storages_of


class Examination(Listener):
    """Runs the checks over a training loop and collects their findings.

    Args:
        loop: The observer of the training.
        schedule: How closely to look at each step.
        checks: The kinds of harm to look for.
        undoing: What saves each tensor before it is written, if the steps are to be undone.
    """

    _current: "Examination | None" = None

    def __init__(
        self,
        loop: Loop,
        schedule: Schedule,
        checks: Sequence[type[Check]] = CHECKS,
        undoing: Undoing | None = None,
    ) -> None:
        self.loop, self._schedule, self._undoing = loop, schedule, undoing
        loop.listeners += [undoing, self] if undoing else [self]
        self.run, self.findings, self._tracer = Run(loop), Findings(), SiteTracer(loop, self)
        self.ranges, self.curve = LayerRanges(self.run, self.findings), LossCurve(self.run)
        self.failed_calls = FailedCalls(self.run, self.findings)
        self._checks = [*(check(self.run) for check in checks), self.ranges, self.curve]
        self._inspector = Inspector(self.run, self._checks, self.findings)
        self.steps_looked_at = self.steps_skipped = 0
        self.crash: BaseException | None = None  # What the run ended with
        self.has_seen_the_model = self.is_ruined = False
        self._has_looked_away = True
        self._has_overflowed = False  # The gradients, in this step
        self._latest_crash: Crash | None = None
        self._narrow_operations: int | None = None  # Their count when an examined update began
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        if Examination._current:
            raise RuntimeError(
                "The doctor is at work already. Use one diagnose or watch at a time."
            )
        with ExitStack() as undo:
            Examination._current = self
            undo.callback(setattr, Examination, "_current", None)
            for part in (self.loop, self._tracer, self.run.requests):
                part.install(undo)
            self.run.casts.install(undo, self.run.here)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._undo.close()
        self._inspector.forget()
        self.run.ledger.clear()
        self._latest_crash = None

    def conclusions(self) -> Findings:
        """Returns the findings so far, with each check's verdict on the whole run."""
        verdicts = (verdict for check in self._checks for verdict in check.verdicts())
        return self.findings.with_verdicts(verdicts)

    # What the caller tells

    def note_result(self, result: Any) -> None:
        """Show the checks what the step returned, if there was no backward pass with a loss."""
        if not self.run.has_had_backward:
            self._inspector.tell(Check.on_output, Output(None, floats_in(tensors_in(result)), True))

    def end_last_step(self, error: BaseException | None) -> None:
        """End the run's last step. If it was passed over, the weights show how it ended."""
        if not self.run.look and self.run.step and not self.is_ruined:
            self._scan_stored_tensors()
        if error:
            self._note_crash(error)
        self.loop.end_step()

    def count_all_so_far_as_one_step(self) -> None:
        """Count an evaluation before the training as a part of the first training step."""
        self.findings.move_all_to_the_first_step()
        self.steps_looked_at = int(bool(self.run.look))

    def _note_crash(self, error: BaseException) -> None:
        """Note a crash, and examine the step up to there, since a NaN often ends in one."""
        self.crash, seen, look = error, self._latest_crash, self.run.look
        is_seen = seen and seen.error in (error, error.__cause__, error.__context__)
        with self._inspector.untraced():
            if look <= Look.LIGHT:
                self._inspector.replay()
        self._inspector.tell(Check.on_crash, seen if seen and is_seen else Crash(error, None))

    # Steps

    @override
    def on_step_start(self) -> None:
        run, inspector = self.run, self._inspector
        look = self._schedule.look_for(run.step, self.steps_looked_at, len(self.findings))
        self._tracer.begin_step()
        run.begin_step()
        if look == Look.NONE or self.is_ruined:
            self._has_looked_away = True
            inspector.forget()
            run.ledger.clear()
            self._pause()
            return
        self._tracer.resume()
        with inspector.untraced():
            if look == Look.CLOSE:
                inspector.replay()  # The making of this step's batch
            run.stored.find_parameters()
        run.look, self.findings.last_step = look, run.step
        self.steps_looked_at += 1
        self.findings.close_looks += look == Look.CLOSE
        if self._has_looked_away:
            self._scan_stored_tensors()
        with inspector.untraced():
            run.casts.give_shadows(run.stored.model_slots(), run.ledger, run.step)
        inspector.tell(Check.on_step_start)

    @override
    def on_new_model(self) -> None:
        run = self.run
        run.requests.note_accelerate()
        with self._inspector.untraced():
            run.stored.find_parameters()
            forget_how_weights_were_made(run.stored.parameters, run.ledger)
            if run.look:
                self._scan_stored_tensors()
                run.casts.give_shadows(run.stored.model_slots(), run.ledger, run.step)

    def _scan_stored_tensors(self) -> None:
        """Show the checks what was stored before the first step, or while the doctor was away."""
        stored, look = self.run.stored, self.run.look
        with self._inspector.untraced():
            slots, self.run.look = list(stored.slots()), look or Look.REPLAYED
            self._inspector.tell(Check.on_scan, Scan(slots, stored.newly_nonfinite(slots)))
        self._has_looked_away, self.run.look = False, look

    @override
    def on_step_end(self) -> None:
        run, inspector = self.run, self._inspector
        if not run.look:
            return
        with inspector.untraced():
            if run.look == Look.LIGHT:
                # State in fp32 is spoiled only with the weights, or by gradients that we test.
                inspector.test(run.stored.finite_so_far(run.stored.slots(with_fp32_state=False)))
            is_healthy = run.look == Look.LIGHT
            slots = [] if is_healthy and not run.stored.nonfinite else list(run.stored.slots())
            end = Scan(slots, [] if is_healthy else run.stored.newly_nonfinite(slots))
            self.is_ruined = bool(end.ruined)
            inspector.tell(Check.on_step_end, end)
            if is_healthy:
                inspector.forget(but_the_tail=True)
            inspector.follower.end_step(slots)
            self.failed_calls.end_step()
        self.steps_skipped += self._has_overflowed and not self.is_ruined
        run.look, self._has_overflowed = Look.NONE, False

    def _pause(self) -> None:
        if not self._undoing:  # That has to see each write to the end.
            self._tracer.pause()

    # Single operations

    def wants(self, args: Any, kwargs: Any) -> bool:
        if self.run.step:
            return bool(self.run.look or self._undoing)
        arguments = [*args, *kwargs.values()]
        return not self.run.casts.is_converting and is_worth_following(arguments, self.run.ledger)

    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any:
        try:
            if not self._undoing:
                return self._inspector.perform(operation, run)
            examined = partial(self._inspector.perform, operation, run)
            return self._undoing.perform(operation, examined if self.run.look else run)
        except Exception as error:
            self._latest_crash = Crash(error, operation)
            raise

    def note_allocation(self, memory: Any) -> None:
        if self.run.look > Look.LIGHT:
            self.run.made.update(storages_of([memory]))

    # The parts of a step

    @override
    def on_unseen(self, sentence: str) -> None:
        self.run.tally.missed(sentence)

    @override
    def on_compiled_call(self) -> None:
        self.on_unseen(COMPILED_KERNELS)
        self._tracer.stay_on()

    @override
    def on_call_start(self, model: nn.Module, inputs: Any) -> None:
        if self.run.look:
            self._tracer.has_seen_a_call = self.has_seen_the_model = True
            self._tracer.resume()
            tensors = (*islice(model.parameters(), 1), *tensors_in(inputs))
            self.run.tally.devices.update(tensor.device.type for tensor in tensors)
            with self._inspector.untraced():
                self.failed_calls.call_starts()

    @override
    def on_module_end(self, call: ModuleCall) -> None:
        if not self.run.look:
            return
        inspector, tensors = self._inspector, floats_in(tensors_in(call.output))
        if not call.is_outermost:
            inspector.tell(Check.on_output, Output(call.module, tensors, False))
            return
        inspector.tell(Check.on_batch, floats_in(tensors_in((call.args, call.kwargs))))
        with inspector.surviving_errors():  # This has to see the caller's autocast.
            self.failed_calls.call_ends(call.module, call.args, call.kwargs)
            inspector.note_model_outputs(tensors)
        inspector.tell(Check.on_output, Output(call.module, tensors, True))
        inspector.record.start_tail()

    @override
    def on_penalty_gradients(self, losses: Any) -> None:
        self._inspector.tell(Check.on_penalty_gradients, floats_in([losses]))

    @override
    @contextmanager
    def around_backward(self, loss: torch.Tensor | None) -> Iterator[None]:
        if not self.run.look:
            yield
            return
        backward = BackwardPass(self.run, self._inspector, loss)
        with backward.hearing_gradients():
            yield
        event = backward.finish()
        with self._inspector.untraced():
            self.failed_calls.keep_if_harmed()
        self.has_seen_the_model |= bool(event.norms)  # Its weights may be used without a call.
        self._has_overflowed |= event.has_overflowed
        if event.spoiler and not self.run.loss_scale.scaler:
            self.loop.expect_a_skip()

    @override
    def on_scaler_call(self, call: ScalerCall) -> None:
        self._inspector.tell(Check.on_scaler_call, call)

    @override
    def on_scaler_error(self, call: ScalerCall, error: Exception) -> None:
        self._latest_crash = Crash(error, call)

    @override
    def on_update_start(self, update: Update) -> None:
        run, self._narrow_operations = self.run, None
        self._tracer.begin_update()
        run.has_updated = True
        self._inspector.tell(Check.on_update, update)
        if update.has_closure:
            return
        if self._schedule.passes_over_update(update.optimizer, run.look):
            weights = weights_of(update.optimizer)
            run.unseen_gradients |= {run.stored.name_of(w): w.grad for w in weights}
            self._pause()  # What it leaves behind is tested when the step ends.
        elif run.look > Look.LIGHT:
            self._narrow_operations = run.tally.narrow_operations

    @override
    def on_update_end(self, optimizer: Optimizer) -> None:
        before, self._narrow_operations = self._narrow_operations, None
        if before is not None:
            is_all_in_fp32 = self.run.tally.narrow_operations == before
            self._schedule.note_examined_update(optimizer, is_all_in_fp32=is_all_in_fp32)
        if self.run.look:
            self._tracer.resume()
            self._inspector.record.start_tail()
