"""What the doctor's callbacks share: a `watch` block whose start and end are separate calls."""

import logging
from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ampcourse.doctor.api.arguments import require_count
from ampcourse.doctor.api.watching import Watcher, watch
from ampcourse.doctor.report import Report

_logger = logging.getLogger("ampcourse")


class DoctorOnCall:
    """Watches a training, logs each finding when it appears, and leaves `report`.

    Args:
        every: Look at the first step and every `every`th after it.
        deep: Make every look a close one, as in `watch`.
    """

    def __init__(self, *, every: int = 1, deep: bool = False) -> None:
        require_count("every", every)
        self._every, self._deep = every, deep
        self._watcher: Watcher | None = None
        self._is_watching = False
        self._findings_told = 0

    @property
    def report(self) -> Report:
        if self._watcher is None:
            raise RuntimeError("There is no report yet, because no training has begun.")
        return self._watcher.report

    def _begin(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._end()
        self._watcher = watch(model, optimizers, every=self._every, deep=self._deep).__enter__()
        self._is_watching, self._findings_told = True, 0

    def _tell_news(self) -> None:
        """Log new findings at once, so that nobody has to wait for the end of a long run."""
        findings = self.report.findings
        if len(findings) > self._findings_told:
            headings = "; ".join(finding.heading() for finding in findings)
            _logger.warning("The doctor has found: %s. Its report follows the training.", headings)
            self._findings_told = len(findings)

    def _end(self, error: BaseException | None = None) -> None:
        if self._watcher and self._is_watching:
            self._is_watching = False
            self._watcher.__exit__(type(error) if error else None, error, None)
            if error is None:  # After an error, the watcher logs its findings itself.
                _logger.warning(
                    "%s", self.report if self.report.findings else self.report.summary()
                )
