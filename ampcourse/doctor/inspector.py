"""Bring what happens in a step to the shadows and the checks: at once, or later if at all."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, Concatenate, ParamSpec

import torch

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.evidence import Fact, Note
from ampcourse.doctor.findings import Findings
from ampcourse.doctor.replay import Record
from ampcourse.doctor.run import Look, Run
from ampcourse.doctor.shadows.follower import Follower
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tracer import untraced

# The events inside a record. A check that hears no light looks hears these when it is replayed.
_DEFERRED = (Check.on_batch, Check.on_output, Check.on_backward_start, Check.on_gradient)
_Hook = Callable[..., Outcomes]
_Event = ParamSpec("_Event")


class Inspector:
    def __init__(self, run: Run, checks: Sequence[Check], findings: Findings) -> None:
        self._run, self._checks, self._findings = run, checks, findings
        self.follower, self.record = Follower(run), Record()
        self._hooks: dict[tuple[_Hook, bool | None], list[_Hook]] = {}

    def perform(self, operation: Operation, run: Callable[[], Any]) -> Any:
        """Run an operation of the program, and look at it."""
        if operation.operator.is_between_ranks:
            self._run.has_communicated = True
            self._run.has_communicated_in_the_model |= operation.site.module is not None
        if self._run.look == Look.LIGHT:
            return self._perform_and_record(operation, run)
        examined: list[Operation] = []
        with self.surviving_errors():
            examined = self.follower.prepare(operation)
        operation.result = run()
        with self.surviving_errors():
            if self._run.step:  # A script's set-up says nothing about the type that it trains in.
                self._run.tally.count(operation, operation.outputs())
                self._run.tally.count_hidden(operation)
            self._follow(self.follower.complete(examined, operation))
        return operation.result

    def _perform_and_record(self, operation: Operation, run: Callable[[], Any]) -> Any:
        """Run an operation in a light look, and record it.

        Most operations of a watched run come through here, so each call in it counts.
        """
        if operation.operator.writes:
            with self.surviving_errors():
                self.record.keep_overwritten(operation)
        result = operation.result = run()
        try:
            values = operation.values()
            self._run.tally.count(operation, values or operation.outputs())
            if not values:
                self._run.tally.count_hidden(operation)
            self.record.add(operation, values)
            if self.record.is_full and not math.isnan(self.test([])):
                self.forget()
                self._run.has_lost_its_record = True
        except Exception as error:
            self.note_own_error(error)
        return result

    def tell(
        self,
        hook: Callable[Concatenate[Check, _Event], Outcomes],
        /,
        *event: _Event.args,
        **_: _Event.kwargs,
    ) -> None:
        """Call this hook of each check. In a light look, most hear of it only in a replay."""
        if self._run.look == Look.LIGHT and hook in _DEFERRED:
            self.record.add_event(partial(self._call, hook, event, False))
        listeners = True if self._run.look == Look.LIGHT else None
        if self._run.look and self._methods(hook, listeners):
            with self.untraced():
                self._call(hook, event, listeners)

    def note_model_outputs(self, tensors: list[torch.Tensor]) -> None:
        note = partial(self.follower.placing.note_outputs, tensors, self._run.step)
        if self._run.look == Look.LIGHT:  # A replay has to come to it after the call's operations.
            self.record.add_event(note)
            self.record.test_later(tensors)
        else:
            note()

    def test(self, tensors: Sequence[torch.Tensor], value: torch.Tensor | None = None) -> float:
        """Test a light look. Returns `value`, or NaN if the record had to be replayed."""
        found = self.record.test(tensors, value)
        if math.isfinite(found):
            return found
        self.replay()
        return math.nan

    def replay(self) -> None:
        self._run.look = Look.REPLAYED
        with closing(self.record.replay()) as entries:
            for entry in entries:
                with self.surviving_errors():
                    if isinstance(entry, Operation):
                        self._follow(list(entry.parts()))
                    else:
                        entry()

    def forget(self, *, but_the_tail: bool = False) -> None:
        """Drop a healthy record. Its writes have then put the shadows out of date."""
        self.record.forget(but_the_tail=but_the_tail)
        self._run.ledger.forget_finite()

    @contextmanager
    def untraced(self) -> Iterator[None]:
        """A block for the doctor's own arithmetic in a hook."""
        with self.surviving_errors(), untraced():
            yield

    @contextmanager
    def surviving_errors(self) -> Iterator[None]:
        """Catch the doctor's own errors, such as a lack of memory, so that training goes on."""
        try:
            yield
        except Exception as error:
            self.note_own_error(error)

    def note_own_error(self, error: Exception) -> None:
        wording = "The doctor could not examine all of step {step}, and may miss something: {error}"
        self._findings.add(Note(Fact(wording, step=self._run.step, error=repr(error))), 0)
        self._run.tally.missed("What the doctor's own failure, in the note above, kept from it.")

    def _follow(self, parts: list[Operation]) -> None:
        for part in parts:
            self.follower.follow(part)
            self._call(Check.on_operation, (part,), None)

    def _call(self, hook: _Hook, event: tuple[Any, ...], hears_light_looks: bool | None) -> None:
        for method in self._methods(hook, hears_light_looks):
            for outcome in method(*event):
                self._findings.add(outcome, self._run.step)

    def _methods(self, hook: _Hook, hears_light_looks: bool | None) -> list[_Hook]:
        key = hook, hears_light_looks
        if key not in self._hooks:
            self._hooks[key] = [
                getattr(check, hook.__name__)
                for check in self._checks
                if getattr(type(check), hook.__name__) is not hook
                and hears_light_looks in (None, check.hears_light_looks)
            ]
        return self._hooks[key]
