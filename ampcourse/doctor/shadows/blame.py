"""The rules by which an operation with a finite but wrong result becomes a suspect.

The first of the `ACCUSATIONS` that applies names the suspect. The last of them is the broadest, and
does not apply if one of the `EXCUSES` does. tests/doctor/test_blame.py has a case for each rule.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from ampcourse.doctor.evidence import Evidence, Fact
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.shadows.result import Result
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import Damage, damage, rms
from ampcourse.tracing.operators import ACCUMULATING, NORMS, SUMS_OF_TWO
from ampcourse.tracing.tensors import is_narrow, widened


@dataclass(frozen=True)
class Case:
    """A result that is at least a tenth away from its shadow."""

    result: Result
    trace: Trace
    found: Damage

    @property
    def shadow(self) -> torch.Tensor:
        assert self.result.shadow is not None
        return self.result.shadow

    @property
    def input_errors(self) -> list[float]:
        return [source.error for _, source in self.result.sources]

    @property
    def has_leapt(self) -> bool:
        """Whether the error is gross, and far above any that the inputs brought."""
        worst = max(self.input_errors, default=0.0)
        return self.found.error >= max(LIMITS.gross, LIMITS.leap * worst)


def stalled_running_sum(case: Case) -> Evidence | None:
    """A long chain of 16-bit additions has rounded its small terms away, one at a time."""
    result, trace = case.result, case.trace
    # A deep model's residual stream is such a chain too, but there the terms bring the error.
    is_its_own_error = trace.share_from_adding > 0.5
    if trace.additions >= LIMITS.long_sum and is_its_own_error and is_narrow(result.real):
        return suspects.lost_additions(result.operation, result.real, case.shadow)
    return None


def underflow(case: Case) -> Evidence | None:
    """The right values are below the type's normal numbers, and this rounding loses them."""
    result = case.result
    if case.found.error < LIMITS.gross or not result.is_subnormal(case.found):
        return None
    local = result.local()
    # Where the right value is zero, the two runs in fp32 are only noise, and disagree.
    if local is None or damage(local, case.shadow).error >= LIMITS.only_noise:
        return None
    if damage(result.real, local).error <= LIMITS.noticeable:
        return None
    return suspects.underflow(result.operation, result.real, case.shadow, case.found.error)


def sum_inside_one_operation(case: Case) -> Evidence | None:
    """An operation such as index_add sums in 16 bits. In fp32, the same inputs come out right."""
    result = case.result
    if not (case.has_leapt and result.operation.name in ACCUMULATING and is_narrow(result.real)):
        return None
    local = result.local()
    if local is not None and damage(local, case.shadow).error < case.found.error / LIMITS.leap:
        return suspects.lost_additions(result.operation, result.real, case.shadow)
    return None


def magnified_rounding(case: Case) -> Evidence | None:
    """An ordinary rounding becomes a gross error here, as in a difference of close values."""
    if not case.has_leapt or any(excuse(case) for excuse in EXCUSES):
        return None
    result, error = case.result, case.found.error
    wording = "Then {op} magnifies that to an error of {error:.0%}."
    outcome = Fact(wording, op=result.operation.site.op, error=error)
    if not (suspect := result.earlier_rounding(case.trace, outcome, error / 2)):
        return None
    return replace(suspect, needs_many_looks=may_be_chance(case))


def may_be_chance(case: Case) -> bool:
    """Whether one odd batch could explain the error, since it is small or hits few values."""
    result = case.result
    is_small = result.real.numel() < LIMITS.few_values or result.operation.name in NORMS
    return is_small or case.found.error < LIMITS.gross_at_once


def is_a_gradient_or_an_update(case: Case) -> bool:
    """Gradients cancel all the time, as for a bias before a norm. Updates have their own check."""
    site = case.result.operation.site
    return site.phase == "backward" or bool(site.optimizer)


def is_a_further_output(case: Case) -> bool:
    """Excuse a statistic such as a norm's mean, whose effect shows in the first output."""
    return case.result.index > 0


def inputs_had_drifted(case: Case) -> bool:
    """Excuse an operation whose inputs were already off.

    After many roundings in a row, no single one is to blame. TF32 is too fine to drift.
    """
    return any(
        source.error > LIMITS.harmless and not (source.rounding and source.rounding.tf32)
        for _, source in case.result.sources
    )


def is_a_total_near_zero(case: Case) -> bool:
    """Any error is large against the mean of centred values, or a loss that passes through zero."""
    result, found = case.result, case.found
    is_a_mean = result.operation.name in ("sum", "mean") and found.error > 1
    return is_a_mean or (result.real.numel() < 4 and found.absolute <= LIMITS.noticeable)


def is_the_residual_of_a_good_fit(case: Case) -> bool:
    """A difference may simply be as small as rounding, while its operands are resolved well."""
    result = case.result
    if result.operation.name not in SUMS_OF_TWO:
        return False
    if ((widened(result.real) == 0) & (case.shadow != 0)).float().mean() >= LIMITS.became_equal:
        return False
    for tensor, source in result.sources:
        if source.rounding and (right := result.ledger.shadow(tensor)) is not None:
            levels = rms(right - right.mean()) / source.rounding.gap_at(rms(right))
            if levels < LIMITS.levels:
                return False
    return True


ACCUSATIONS: tuple[Callable[[Case], Evidence | None], ...] = (
    stalled_running_sum,
    underflow,
    sum_inside_one_operation,
    magnified_rounding,
)
EXCUSES: tuple[Callable[[Case], bool], ...] = (
    is_a_gradient_or_an_update,
    is_a_further_output,
    inputs_had_drifted,
    is_a_total_near_zero,
    is_the_residual_of_a_good_fit,
)


def blame(case: Case) -> Evidence | None:
    return next(filter(None, (accuse(case) for accuse in ACCUSATIONS)), None)
