"""A parameter's gradient is finite, but a suspect has put it far from its shadow."""

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.evidence import Cause, Fact, Harm, Note, Severity
from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import damage, rms
from ampcourse.tracing.tensors import floats_in

_USUAL_EPS = 1e-8


class WrongGradients(Check):
    @override
    def on_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> Outcomes:
        trace, shadow = self.run.ledger.get(gradient), self.run.ledger.shadow(gradient)
        if not trace or not trace.suspect or trace.is_nonfinite or shadow is None:
            return
        # What a sum loses is always missing on the same side, so less of that is bearable.
        is_biased = trace.suspect.cause == Cause.LOST_UPDATE
        limit = LIMITS.spreading if is_biased else LIMITS.wrong_gradient
        if trace.strength < limit or (error := damage(gradient, shadow).error) < limit:
            return
        how = "off by {error:.0%}" if gradient.any() else "all zero"
        name = self.run.stored.name_of(weight)
        fact = Fact("The gradient of {name} is {how}.", name=name, how=Fact(how, error=error))
        if trace.suspect.cause == Cause.UNDERFLOW and self._is_negligible(weight, rms(shadow)):
            yield Note(Fact("{fact} It is too small to matter in float32 too.", fact=fact))
        else:
            yield Harm(trace.suspect, Severity.WRONG_VALUES, fact)

    def _is_negligible(self, weight: torch.Tensor, scaled_size: float) -> bool:
        scale = self.run.loss_scale.value
        if scale < LIMITS.high_scale:
            return False
        size = scaled_size / scale
        for optimizer in self.run.stored.optimizers:
            groups = [group for group in optimizer.param_groups for _ in group["params"]]
            for group, other in zip(groups, weights_of(optimizer), strict=True):
                if other is weight and isinstance(group.get("eps"), float):
                    return bool(size < group["eps"])  # Above that, it divides by the size.
                if other is weight:
                    step = size * float(group.get("lr", 1.0))
                    return step < LIMITS.negligible_step * rms(floats_in([weight])[0])
        return size < _USUAL_EPS
