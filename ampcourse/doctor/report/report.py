"""A whole report, as text for a terminal, as HTML and as JSON."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import torch

from ampcourse.doctor.evidence import Cause
from ampcourse.doctor.report import page
from ampcourse.doctor.report.comparison import Comparison
from ampcourse.doctor.report.coverage import Coverage
from ampcourse.doctor.report.finding import Finding
from ampcourse.doctor.report.sentences import filled, first_line
from ampcourse.doctor.tally import COMPILED_KERNELS
from ampcourse.tracing.measures import Span

REPORT_FORMAT = 1


@dataclass(frozen=True)
class Ranges:
    """Magnitudes as fp32 gives them, by layer, for the picture."""

    dtype: torch.dtype
    outputs: dict[str, Span]
    gradients: dict[str, Span]
    loss_scale: float  # Which the gradients include


@dataclass(frozen=True, repr=False)
class Report:
    """The doctor's result for one run. Print it, or show it in a notebook.

    Attributes:
        findings: The faults that did harm, the root cause first.
        notes: Observations that did no harm.
        steps: How many steps were examined.
        coverage: What ran, and what could not be seen.
        error: The error that the run crashed with, or "".
        error_location: The file and line of the crash.
        rank: The rank that made the report, if there are several.
        comparison: The result of `doctor --compare`, or None.

    Example:
        >>> report = ampcourse.diagnose(lambda: model(images), model, steps=1)
        >>> print(report.findings, report.to_dict()["steps"])
    """

    findings: list[Finding]
    notes: list[str]
    steps: int
    _ranges: Ranges | None = field(default=None, compare=False)
    coverage: Coverage = field(default_factory=Coverage, compare=False, kw_only=True)
    error: str = field(default="", kw_only=True)
    error_location: str = field(default="", kw_only=True)
    rank: int | None = field(default=None, compare=False, kw_only=True)
    comparison: Comparison | None = field(default=None, compare=False, kw_only=True)
    _losses: dict[int, float] = field(default_factory=dict, compare=False, kw_only=True)

    def summary(self) -> str:
        """Returns the report's first line."""
        return self._verdict() if self.rank is None else f"Rank {self.rank}: {self._verdict()}"

    def _verdict(self) -> str:
        """Return the report's headline.

        Only a run that ended well, in the types that it asked for, gets "No findings".
        """
        steps, count = f"{self.steps} step{'s' * (self.steps != 1)}", len(self.findings)
        found = f"{count or 'No'} finding{'s' * (count != 1)} in {steps}"
        if self.coverage.replaced:
            headline = " ".join(["The run did not get its 16 bits.", *self.coverage.replaced])
            return f"{headline} As it ran, there were {found}." if count else headline
        if self.error:
            return f"{found}. {self._crash()}" if count else self._crash()
        if self.coverage.missed_training:
            headline = f"No training was seen. {self.coverage.missed_training}"
            return f"{headline} Before that, there were {found}." if count else headline
        if self.coverage.unseen and not count:
            found += ", but not all of the run could be seen"
        if self.coverage.computed_in_16_bits or not self.coverage.operations:
            return f"{found}."
        if self.coverage.tf32:
            return f"{found}. The run computed in float32 and TF32, and not in 16 bits."
        if self.coverage.used_16_bits:
            return f"{found}. The run used no 16 bits for computing, only for storing values."
        return f"{found}. The run used no 16 bits in that time."

    def _crash(self) -> str:
        """Gives the error's message, unless a finding quotes it."""
        kind, _, message = self.error.partition(": ")
        where = f" at {self.error_location}" if self.error_location else ""
        quoted = first_line(message)
        if quoted and any(quoted in finding.evidence for finding in self.findings):
            return f"The run crashed with {kind}{where}."
        return f"The run crashed with {self.error}" + (where and f" ({where.strip()})")

    def _remarks(self) -> list[str]:
        # The first line has the crash, unless it has something more urgent to say.
        is_told = bool(self.error) and not self.coverage.replaced
        return [f"Note: {note}" for note in self.notes if not (is_told and self.error in note)]

    def __repr__(self) -> str:
        findings = [f"{number}. {finding}" for number, finding in enumerate(self.findings, 1)]
        notes = map(filled, self._remarks())
        coverage = "\n".join(map(filled, self.coverage.sentences()))
        comparison = [str(self.comparison)] if self.comparison else []
        return "\n\n".join([filled(self.summary()), *findings, *notes, *comparison, coverage])

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for `json.dump`."""
        return {
            "format": REPORT_FORMAT,
            "steps": self.steps,
            "findings": [finding.to_dict() for finding in self.findings],
            "notes": list(self.notes),
            "coverage": self.coverage.to_dict(),
            "error": self.error,
            "error_location": self.error_location,
            "rank": self.rank,
            "comparison": self.comparison and self.comparison.to_dict(),
        }

    def plot(self) -> Any:
        """A matplotlib figure of each layer's range against the format's."""
        if self._ranges is None:
            raise ValueError("No layer was seen giving 16-bit values, so there is nothing to draw.")
        scale = self._ranges.loss_scale
        scaled = "with no loss scale" if scale == 1 else f"times the loss scale of {scale:g}"
        panels = {
            "Values": self._ranges.outputs,
            f"Weight gradients, {scaled}": self._ranges.gradients,
        }
        # By name, since the library itself must work without matplotlib.
        return import_module("ampcourse.plots.layers").layer_ranges(
            {title: rows for title, rows in panels.items() if rows},
            self._ranges.dtype,
            marked=[finding.module for finding in self.findings[:1]],
        )

    def with_comparison(self, comparison: Comparison) -> "Report":
        """Return the report with a comparison's findings added.

        A drift is what no line explains, so it is left out where the close look has a line.
        """
        known = {finding.cause for finding in self.findings}
        new = [f for f in comparison.findings if not known or f.cause not in {*known, Cause.DRIFT}]
        unseen = list(self.coverage.unseen)
        if comparison.obstacle:
            unseen.append("A part of the comparison with float32.")
        if compiled := comparison.compiled:
            new += [compiled.finding] if compiled.finding else []
            rest = "The kernels of torch.compile." if compiled.obstacle else compiled.unseen
            unseen = [rest if sentence == COMPILED_KERNELS else sentence for sentence in unseen]
        coverage = replace(self.coverage, unseen=tuple(filter(None, unseen)))
        return replace(self, findings=self.findings + new, coverage=coverage, comparison=comparison)

    def to_html(self, title: str = "a training") -> str:
        """Returns a page that needs no other file, and runs no script."""
        return page.whole(f"The doctor's report on {title}", self._as_html(self._curves()))

    def _repr_html_(self) -> str:
        return self._as_html({})

    def _as_html(self, pictures: dict[str, Callable[[], Any]]) -> str:
        compared = self.comparison, self.comparison and self.comparison.compiled
        verdict = [each.verdict() for each in compared if each]
        remarks = [*self._remarks(), *verdict, *self.coverage.sentences()]
        ranges = {"The range of each layer": self.plot} if self._ranges else {}
        return page.body(self.summary(), self.findings, remarks, ranges | pictures)

    def _curves(self) -> dict[str, Callable[[], Any]]:
        runs, xlabel = {"as written": list(self._losses.values())}, "step"
        if self.comparison and self.comparison.losses["float32"]:
            runs = dict(reversed(self.comparison.losses.items()))  # The baseline comes first.
        elif list(self._losses) != list(range(1, len(self._losses) + 1)):
            xlabel = "examined step"

        def draw() -> Any:
            return import_module("ampcourse.plots.curves").loss_curves(runs, xlabel=xlabel)

        return {"The course of the loss": draw} if runs["as written"] else {}
