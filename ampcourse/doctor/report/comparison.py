"""The outcome of a comparison, as text and as JSON."""

import json
import math
import textwrap
from dataclasses import dataclass, field
from typing import Any

from ampcourse.doctor.report.finding import Finding

_BARS = "▁▂▃▄▅▆▇█"
_COLUMNS = 60  # With a name and two figures, a curve then fits a line of 100.


@dataclass(frozen=True)
class CompiledComparison:
    """How a script's compiled run compares with its eager one, over its first backward passes.

    Attributes:
        finding: Where the two runs part, or None.
        obstacle: Why they could not be compared, or "".
        passes: For how many backward passes they agreed.
        unseen: What this comparison could not see, or "".
    """

    finding: Finding | None = None
    obstacle: str = ""
    passes: int = 0
    unseen: str = ""

    def verdict(self) -> str:
        if self.finding:
            return f"The compiled run parts from the eager one in step {self.finding.step}."
        if self.obstacle:
            return f"The compiled run could not be compared with the eager one. {self.obstacle}"
        return f"The compiled run keeps with the eager one for {self.passes} backward passes."


@dataclass(frozen=True)
class Comparison:
    """How a script's run compares with the same run in fp32.

    Attributes:
        findings: What parted from fp32, the earliest first.
        obstacle: Why the runs could not be compared to their end, or "".
        losses: The loss of each step, under "as written" and "float32".
        steps: How many steps were compared.
        skipped: How many of them the loss scaler skipped.
        loss_error: The largest relative difference between the two losses.
        rounding_error: The same for the control, which shows what rounding alone does.
        used_16_bits: Whether the run as written used 16 bits.
        is_chaotic: Whether the control parted from fp32 too.
        used_tf32: Whether the run as written used TF32.
        compiled: The comparison of compiled with eager, if the script calls `torch.compile`.
    """

    findings: list[Finding] = field(default_factory=list)
    obstacle: str = ""
    losses: dict[str, list[float]] = field(
        default_factory=lambda: {"as written": [], "float32": []}
    )
    steps: int = 0
    skipped: int = 0
    loss_error: float = 0.0
    rounding_error: float = 0.0
    used_16_bits: bool = False
    is_chaotic: bool = False
    used_tf32: bool = False
    compiled: CompiledComparison | None = None

    @property
    def is_incomplete(self) -> bool:
        return bool(self.obstacle or (self.compiled and self.compiled.obstacle))

    def verdict(self) -> str:
        figures = (
            f"The losses differ by up to {_percent(self.loss_error)}, where rounding alone gives "
            f"{_percent(self.rounding_error)}."
            if math.isfinite(self.loss_error + self.rounding_error)
            else "Not all losses are finite."
        )
        if self.skipped:
            figures += f" Both runs skipped {self.skipped} of the steps."
        if self.findings:
            step = self.findings[0].step
            return f"The run parts from float32 in step {step}. {figures} {self.obstacle}"
        if self.obstacle:
            since = (
                f" after step {self.steps}"
                if 0 < self.steps < len(self.losses["as written"])
                else ""
            )
            return f"The run could not be compared with float32{since}. {self.obstacle}"
        if not (self.used_16_bits or self.used_tf32):
            return "The run used no 16 bits and no TF32, so comparing it with float32 says nothing."
        if self.is_chaotic:
            figures += " In so chaotic a run, only early or gross harm would show."
        return f"The run keeps with float32 for {self.steps} steps. {figures}"

    def __str__(self) -> str:
        lines = textwrap.wrap(self.verdict(), 100)
        finite = [x for curve in self.losses.values() for x in curve if math.isfinite(x)]
        low, high = min(finite, default=0), max(finite, default=0)
        stride = math.ceil(max(map(len, self.losses.values())) / _COLUMNS)
        for name, curve in self.losses.items():
            if curve:
                parts = (curve[start : start + stride] for start in range(0, len(curve), stride))
                bars = "".join(_bar(sum(part) / len(part), low, high) for part in parts)
                lines.append(f"   {name:<10} {curve[0]:>9.4g} {bars} {curve[-1]:.4g}")
        lines += textwrap.wrap(self.compiled.verdict(), 100) if self.compiled else []
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        """Numbers that are not finite become None."""
        findings = [finding.to_dict() for finding in self.findings]
        content = {"verdict": self.verdict().strip(), **vars(self), "findings": findings}
        if compiled := self.compiled:
            finding = compiled.finding and compiled.finding.to_dict()
            content["compiled"] = {
                "verdict": compiled.verdict(),
                **vars(compiled),
                "finding": finding,
            }
        return json.loads(json.dumps(content), parse_constant=lambda _: None)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{float(f'{100 * share:.2g}'):g}%"


def _bar(loss: float, low: float, high: float) -> str:
    if not math.isfinite(loss):
        return "!"
    return _BARS[round((loss - low) / (high - low or 1) * (len(_BARS) - 1))]
