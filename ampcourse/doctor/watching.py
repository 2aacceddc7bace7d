"""`watch`: follow a loop that is not ours, and work out where its steps begin."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._torch_internals import running_node
from ampcourse.doctor.arguments import checked_setup, require_count
from ampcourse.doctor.conclusions import write_report
from ampcourse.doctor.cures import try_cures
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.report import Finding, Report
from ampcourse.doctor.run import Look
from ampcourse.doctor.stored import weights_of
from ampcourse.tracing.measures import total_of_squares
from ampcourse.tracing.tensors import floats_in
from ampcourse.tracing.tracer import untraced

_logger = logging.getLogger("ampcourse")
# Counted among the steps that are watched
_FIRST_CLOSE_LOOKS, _CLOSE_LOOK_PERIOD = (1, 2, 4, 8, 16), 32


class LoopExamination(Examination):
    """A step lasts until the model is called again after an update, or a skipped one.

    So what follows the update, such as a moving average, belongs to it. Without an optimizer,
    each call of the model is a step. If no module is called, each new backward pass begins one.
    """

    def __init__(self, every: int, deep: bool) -> None:
        super().__init__()
        self._every, self._deep = every, deep
        self._is_complete = self._was_called = False
        self._known_faults = 0
        self._is_routine = False  # This step is looked at only because it is due.
        self._narrow_updates: dict[Optimizer, bool] = {}  # Whether the latest one had 16-bit work
        self._narrow_before_update: int | None = None
        self._process = os.getpid()  # A DataLoader's forked workers inherit our hooks.

    def open_next_step(self) -> None:
        watched = self.steps_looked_at + 1
        is_due = watched % _CLOSE_LOOK_PERIOD == 0 or watched in _FIRST_CLOSE_LOOKS
        has_news, self._known_faults = len(self.findings) > self._known_faults, len(self.findings)
        self._is_complete, self._is_routine = False, not (self._deep or has_news)
        look = Look.CLOSE if self._deep or is_due or has_news else Look.LIGHT
        self.open_step(Look.NONE if self.run.step % self._every else look)

    def counts_calls_as_steps(self) -> bool:
        return not self.run.stored.optimizers

    def close_last_step(self, error: BaseException | None) -> None:
        """If that step was passed over, the weights at least show whether it ended well."""
        was_passed_over = not self.run.look and self.run.step and not self.is_ruined
        if was_passed_over:
            self.take_stock()
        if error:
            self.note_crash(error)
        self.close_step()

    def between_steps(self) -> None:
        """One step is closed, and the next is not open yet."""

    @override
    def module_starts(self, module: nn.Module, inputs: Any) -> None:
        if self.is_outermost_call() and module in self.tracer.names:
            self.note_hand_update()
            if self._is_complete and not self.tracer.optimizer:
                self._advance()
            self._is_complete, self._was_called = self.counts_calls_as_steps(), True
        super().module_starts(module, inputs)

    @override
    def closure_step_starts(self, optimizer: Optimizer) -> None:
        if self._is_complete and optimizer in self.run.stored.optimizers[:1]:
            self._advance()

    @override
    def backward(self, loss: torch.Tensor | None, run: Callable[[], None]) -> None:
        is_a_new_pass = self.is_outermost_call() and not self.tracer.optimizer
        if is_a_new_pass:
            self.note_hand_update()
        if self._is_complete and is_a_new_pass and not self._was_called:
            self._advance()
        super().backward(loss, run)

    def _advance(self) -> None:
        self._was_called = False
        self.close_step()
        self.between_steps()
        self.open_next_step()

    def is_outermost_call(self) -> bool:
        return (
            self.tracer.module is None
            and self.tracer.is_own_thread()
            and os.getpid() == self._process
            and running_node() is None
        )

    @override
    def passes_over_update(self, optimizer: Optimizer) -> bool:
        """An update has more operations than many a model, and in fp32 none of them rounds much."""
        weights, self._narrow_before_update = weights_of(optimizer), None
        if self.run.look <= Look.LIGHT:
            return self.run.look == Look.LIGHT and all(w.dtype != torch.float16 for w in weights)
        if self._is_routine and not self._narrow_updates.get(optimizer, True):
            with untraced():
                if total_of_squares(floats_in([weight.grad for weight in weights])).isfinite():
                    return True
        self._narrow_before_update = self.run.tally.narrow_operations
        return False

    @override
    def update_ends(self, optimizer: Optimizer) -> None:
        before, self._narrow_before_update = self._narrow_before_update, None
        if before is not None:
            self._narrow_updates[optimizer] = self.run.tally.narrow_operations > before
        super().update_ends(optimizer)

    @override
    def has_tried_to_update(self, optimizer: Optimizer | None) -> None:
        # With several optimizers, as in a GAN, the first one sets the pace.
        if optimizer is None or optimizer in self.run.stored.optimizers[:1]:
            self._is_complete = True


class Watcher:
    """What `watch` returns. `report` is up to date after the block, and one step behind in it."""

    def __init__(self, examination: LoopExamination) -> None:
        self._examination = examination
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        if self._report:
            return self._report
        with untraced():
            return write_report(self._examination)

    @property
    def findings(self) -> list[Finding]:
        return self.report.findings

    def __enter__(self) -> Self:
        if self._examination.run.step:
            raise RuntimeError("This watcher has been used. Call watch again for another loop.")
        self._examination.__enter__()
        self._examination.open_next_step()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        examination = self._examination
        try:
            examination.close_last_step(error if isinstance(error, Exception) else None)
        finally:
            examination.__exit__(kind, error, trace)
        cures = [] if isinstance(error, KeyboardInterrupt) else try_cures(examination)
        self._report = write_report(examination, cures)
        if error and self._report.findings:  # The caller's own print will not be reached.
            _logger.warning("%s", self._report)


def watch(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    scaler: GradScaler | None = None,
    every: int = 1,
    deep: bool = False,
) -> Watcher:
    """Use `with watch(model, optimizer) as watcher:` around a loop, and read `watcher.report`.

    It looks at the first step and every `every`th after it. In each of those it follows inf and
    NaN. Now and then it looks as closely as `diagnose` does, and with `deep=True` always.

    Args:
        model: The whole model. It may be wrapped, compiled or in DDP.
        optimizer: The optimizer, or a list of them.
        scaler: The GradScaler, if there is one.
        every: A number of steps.
        deep: Whether every look is a close one.

    Example:
        >>> with ampcourse.watch(model, optimizer) as watcher:
        ...     model(images).mean().backward()
        ...     optimizer.step()
        >>> print(watcher.report)
    """
    optimizers = checked_setup(model, optimizer, scaler)
    require_count("every", every)
    examination = LoopExamination(every, deep)
    examination.add_model(model)
    for each in optimizers:
        examination.add_optimizer(each)
    return Watcher(examination)
