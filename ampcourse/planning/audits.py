"""What `audit` returns."""

import math
from dataclasses import asdict, dataclass, field
from importlib import import_module
from typing import Any, Literal

import torch

from ampcourse._tables import Rows
from ampcourse.planning.display import Shown
from ampcourse.precision.plan_files import Plan, plan_as_text

_WORST_LAYERS = 3
_NOTABLE_ERROR = 0.15  # Half of the limit for gradients


@dataclass(frozen=True)
class LayerAudit:
    """How one layer fares in a format. Shares and errors are fractions of 1.

    Attributes:
        headroom: The format's largest number over the layer's largest. Below 1, it overflows.
        underflow: The share of its nonzero values that round to zero.
        gradient_underflow: The same for its output's gradients, or None if it has none.
        error: The relative error of its output, with all that earlier layers have added.
        gradient_error: The relative error of its weights' gradients, or None if it has none.
    """

    headroom: float
    underflow: float
    gradient_underflow: float | None
    error: float
    gradient_error: float | None


@dataclass(frozen=True, repr=False)
class FormatAudit(Shown):
    """How the model fares in one format. The errors are with the plan, and relative to fp32.

    Attributes:
        format: The format's name.
        verdict: "safe", "needs_plan" or "unsafe".
        reason: The verdict's reason, in words.
        plan: The layers to keep in a wider type, with that type.
        planned_share: The share of the weights that are in those layers.
        output_error: The relative error of the outputs.
        gradient_error: The relative error of all gradients together, or None for inference.
        scaling: The loss scale that fp16 needed, or how fp8 was scaled.
        margin: How many times each value had to be able to grow without overflow.
        layers: The figures of each layer, by its name.
        changed_answers: The share of the rows of scores in which another class wins.
        batch_errors: The relative error of each batch's gradient.
        update_kept: The share of an update that arrives in the stored weights.
        computes_safely: Whether the arithmetic is safe, however the weights are stored.
    """

    format: str
    verdict: Literal["safe", "needs_plan", "unsafe"]
    reason: str
    plan: Plan
    planned_share: float
    output_error: float
    gradient_error: float | None
    scaling: str
    margin: float
    layers: dict[str, LayerAudit]
    changed_answers: float | None = None
    batch_errors: list[float] = field(default_factory=list)
    update_kept: float | None = None
    computes_safely: bool = True

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values for `json.dump`. JSON has no infinity, so that becomes "inf"."""
        return _spelled(asdict(self) | {"plan": plan_as_text(self.plan)})

    def plot(self) -> Any:
        """A matplotlib figure of each layer's headroom and error."""
        return Audit({self.format: self}).plot()

    def _parts(self) -> list[str | Rows]:
        table = _layer_table(self, list(self.layers))
        return [_verdict_table([self]), *self.sentences(), table]

    def sentences(self) -> list[str]:
        calls = [
            f"ampcourse.set_precision(model, {[n for n in self.plan if self.plan[n] == d]}, {d})"
            for d in (torch.float32, torch.bfloat16)
            if d in self.plan.values()
        ]
        return [f"{self.format}: {self.reason} {self.scaling}".strip(), *self._doubts(), *calls]

    def _doubts(self) -> list[str]:
        errors = self.batch_errors
        if len(errors) < 2 or max(errors) < max(_NOTABLE_ERROR, 2 * min(errors)):
            return []
        return [
            f"The batches disagree: the error of their gradients in {self.format} ranges from "
            f"{percent(min(errors))} to {percent(max(errors))}. Audit more batches."
        ]

    def worst_layers(self) -> list[str]:
        """Returns the layers whose headroom is short, or else those with the largest error."""
        tight = [name for name, layer in self.layers.items() if layer.headroom < self.margin]
        if tight:
            return sorted(tight, key=lambda name: self.layers[name].headroom)[:_WORST_LAYERS]
        return sorted(self.layers, key=lambda name: -self.layers[name].error)[:_WORST_LAYERS]


class Audit(Shown, dict[str, FormatAudit]):
    """A `FormatAudit` for each format, by its name. Print one of those to see all its layers."""

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values, ready for `json.dump`."""
        return {"format": 1, "formats": {name: each.to_dict() for name, each in self.items()}}

    def plot(self) -> Any:
        """A matplotlib figure of each layer's headroom and error."""
        tightest = self.get("fp16") or next(iter(self.values()))
        # By name, since the library itself must work without matplotlib.
        return import_module("ampcourse.plots.layers").layer_audit(
            {name: layer.headroom for name, layer in tightest.layers.items()},
            {key: [layer.error for layer in each.layers.values()] for key, each in self.items()},
            tightest.format,
            tightest.margin,
        )

    def _parts(self) -> list[str | Rows]:
        parts: list[str | Rows] = [_verdict_table(list(self.values()))]
        for each in self.values():
            parts += each.sentences()
            if each.verdict != "safe":
                parts.append(_layer_table(each, each.worst_layers()))
        if all(each.gradient_error is None for each in self.values()):
            parts.append("There was no loss with a gradient, so this holds for inference only.")
        elif all(len(each.batch_errors) <= 1 for each in self.values()):
            parts.append(
                "One batch is too few to be sure, since the gradient's error can differ widely "
                "between similar batches. Give several as `batches`."
            )
        return parts


def _verdict_table(audits: list[FormatAudit]) -> Rows:
    heading = (
        "format",
        "verdict",
        "least headroom",
        "output error",
        "answers changed",
        "gradient error",
        "plan",
    )
    rows = [
        (
            each.format,
            each.verdict,
            _times(min((layer.headroom for layer in each.layers.values()), default=math.inf)),
            *map(percent, (each.output_error, each.changed_answers, each.gradient_error)),
            f"{percent(each.planned_share)} of weights" if each.plan else "-",
        )
        for each in audits
    ]
    return [heading, *rows]


def _layer_table(audit: FormatAudit, names: list[str]) -> Rows:
    rows = [["layer", "headroom", "underflow", "of gradients", "error", "of gradients"]]
    for name in names:
        headroom, *shares = asdict(audit.layers[name]).values()
        rows.append([name or "(model)", _times(headroom), *map(percent, shares)])
    return rows


def percent(share: float | None) -> str:
    if share is None:
        return "-"
    return f"{share:.{2 if 0 < share < 0.001 else 1}%}" if math.isfinite(share) else "not finite"


def _times(factor: float) -> str:
    return f"{factor:,.0f}x" if 10 <= factor < 1e6 else f"{factor:.2g}x"


def _spelled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _spelled(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_spelled, value))
    return "inf" if value == math.inf else value
