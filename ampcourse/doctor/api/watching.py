"""`watch`: examine a training loop while it runs, and change nothing in it."""

import logging
from collections.abc import Sequence
from typing import Any, Self

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from ampcourse.doctor.api.arguments import checked_setup, require_count
from ampcourse.doctor.cures.search import try_cures
from ampcourse.doctor.examination import Examination
from ampcourse.doctor.loop.observer import Loop
from ampcourse.doctor.report import Finding, Report
from ampcourse.doctor.report.assembly import write_report
from ampcourse.doctor.schedule import Schedule
from ampcourse.tracing.tracer import untraced

_logger = logging.getLogger("ampcourse")


class Watcher:
    """What `watch` returns. `report` is up to date after the block, and one step behind in it."""

    def __init__(self, examination: Examination) -> None:
        self._examination = examination
        self._report: Report | None = None

    @property
    def report(self) -> Report:
        """The report on the steps so far."""
        if self._report:
            return self._report
        with untraced():
            return write_report(self._examination)

    @property
    def findings(self) -> list[Finding]:
        """The report's findings."""
        return self.report.findings

    def __enter__(self) -> Self:
        if self._examination.run.step:
            raise RuntimeError("This watcher has been used. Call watch again for another loop.")
        self._examination.__enter__()
        self._examination.loop.start_step()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        examination = self._examination
        try:
            examination.end_last_step(error if isinstance(error, Exception) else None)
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
    """Examine a training loop while it runs inside a `with` block.

    Afterwards, read `watcher.report`. The doctor looks at the first step and every `every`th after
    it, and follows inf and NaN there. Now and then it looks as closely as `diagnose` does, and with
    `deep=True` always.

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
    examination = Examination(Loop(), Schedule(every, deep))
    examination.loop.add_model(model)
    for each in optimizers:
        examination.loop.add_optimizer(each)
    return Watcher(examination)
