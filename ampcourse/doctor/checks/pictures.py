"""Collect what the report's pictures show: the loss, and each layer's magnitudes."""

import torch
from typing_extensions import override

from ampcourse._torch_internals import own_parameters
from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward, Output
from ampcourse.doctor.findings import Findings
from ampcourse.doctor.run import Look, RunView
from ampcourse.tracing.measures import Sketch, Span
from ampcourse.tracing.tensors import is_narrow

_MOST_LOSSES = 1000


class LossCurve(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self.losses: dict[int, float] = {}  # The first of each step, for the latest steps

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        if backward.loss is not None:
            value = backward.value if backward.is_finite else torch.nan
            self.losses.setdefault(self.run.step, value)
        if len(self.losses) > _MOST_LOSSES:
            del self.losses[next(iter(self.losses))]
        return ()


class LayerRanges(Check):
    """Keeps the layers' magnitudes from the first close look with harm, or else the latest."""

    def __init__(self, run: RunView, findings: Findings) -> None:
        super().__init__(run)
        self._findings, self._drawn_step = findings, 0
        self.outputs: dict[str, Sketch] = {}
        self.gradients: dict[str, Sketch] = {}
        self.loss_scale = 1.0  # In the drawn gradients
        self.dtype: torch.dtype | None = None  # The 16-bit type that layers give

    @override
    def on_step_start(self) -> Outcomes:
        if self.run.look == Look.CLOSE and not (self._findings and self.outputs):
            self._drawn_step = self.run.step
        return ()

    @override
    def on_output(self, output: Output) -> Outcomes:
        module = output.module
        if output.tensors and module is not None and own_parameters(module):
            self._draw(self.outputs, self.run.names[module], output.tensors[0])
        return ()

    @override
    def on_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> Outcomes:
        if weight.dim() > 1 and self._drawn_step == self.run.step:
            self.loss_scale = self.run.loss_scale.value
            self._draw(self.gradients, self.run.stored.name_of(weight), gradient)
        return ()

    def _draw(self, sketches: dict[str, Sketch], name: str, tensor: torch.Tensor) -> None:
        if self._drawn_step != self.run.step:
            return
        shadow = self.run.ledger.shadow(tensor)
        sketches[name] = Sketch(tensor if shadow is None else shadow)
        if is_narrow(tensor) and self.dtype != torch.float16:
            self.dtype = tensor.dtype


def spans_of(sketches: dict[str, Sketch]) -> dict[str, Span]:
    return {name: span for name, sketch in sketches.items() if (span := sketch.span)}
