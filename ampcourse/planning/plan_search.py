"""Find the layers that a format cannot serve: first for its range, and then for its digits."""

import math
from dataclasses import dataclass

import torch

from ampcourse.guard.search import PromotionSearch
from ampcourse.planning import fp8
from ampcourse.planning.surveys import OutOfRange, RangeCheck
from ampcourse.planning.trials import Outcome, Trials

# Wide for gradients, since a tiny rounding can flip a ReLU. docs/planning.md has examples.
MOST_OUTPUT_ERROR, MOST_GRADIENT_ERROR = 0.05, 0.3
# Near ties always change some answers, and among few rows that can be a large share by chance.
MOST_CHANGED_ANSWERS, _FEW_ANSWERS = 0.1, 8
# A plan aims lower, or it would end just under the limits, and miss them on the next batch.
_AIM = 0.8
# Where all layers add a little error, the search would try nearly each of them.
_MOST_ACCURACY_TRIALS = 32


@dataclass
class PlanSearch:
    """Each `mend` leaves its plan on the model, and returns why there is none, or else ""."""

    trials: Trials
    reference: Outcome
    format: str
    margin: float

    def mend_range(self) -> str:
        is_fine, origin = self._trace()
        if is_fine:
            return ""
        search = PromotionSearch(self.trials.model, lambda: self._trace()[0], self._trace)
        search.apply([""])
        is_fine, remaining = self._trace()
        if not is_fine:
            search.apply([])
            place = "the model's own forward" if remaining == "" else remaining or "loss_of"
            return f"Values in {place} are out of its range even with the whole model in float32."
        search.apply(search.find(origin))
        return ""

    def mend_accuracy(self) -> str:
        trials_left = _MOST_ACCURACY_TRIALS

        def is_cured() -> bool:
            nonlocal trials_left
            trials_left -= 1
            if trials_left < 0 or self.excess(self.trials.run(self.format)) > _AIM:
                return False
            return self._trace()[0]

        dtype = torch.bfloat16 if self.format in fp8.TYPES else torch.float32
        search = PromotionSearch(self.trials.model, is_cured, lambda: (True, None), dtype)
        search.apply([""])
        if not is_cured():
            search.apply([])
            return "The error is too large even when no layer of the model uses it."
        search.apply(search.find(None))
        return ""

    def excess(self, outcome: Outcome) -> float:
        """Above 1, an error is over its limit."""
        output = outcome.output_error(self.reference) / MOST_OUTPUT_ERROR
        gradient = (outcome.gradient_error(self.reference) or 0) / MOST_GRADIENT_ERROR
        changed = outcome.changed_answers(self.reference)
        answers = (
            changed.part / max(_FEW_ANSWERS, MOST_CHANGED_ANSWERS * changed.whole) if changed else 0
        )
        return max(output, gradient, answers)

    def _trace(self) -> tuple[bool, str | None]:
        """Whether all values are in range, and if not, the module with the first that is not."""
        if self.format != "fp16":  # The others compute in bf16, which has the range of fp32.
            return True, None
        check = RangeCheck(self.trials.model, self.margin)
        try:
            outcome = self.trials.run(self.format, backward=False, observer=lambda: check)
        except OutOfRange as excess:
            return False, excess.module
        return math.isfinite(outcome.output_error(self.reference)), None
