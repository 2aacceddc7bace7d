"""Results that are finite, but may be far from their shadows."""

import math
from dataclasses import replace

import torch

from ampcourse.doctor.evidence import Cause, Evidence, Fact
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.shadows.result import Result
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import Damage, damage, gap, largest, rms
from ampcourse.tracing.operators import ACCUMULATING, EXACT, NORMS, SUMS_OF_TWO
from ampcourse.tracing.tensors import is_narrow, widened


class FiniteResult(Result):
    def trace(self) -> Trace:
        trace, found = self.measure()
        if found is None:
            return trace
        suspected = [t for _, t in self.sources if t.suspect and not t.fails_in_fp32]
        if self.operation.name in EXACT:  # It has left the inf out, as ReLU's gradient does.
            suspected = [source for source in suspected if not source.is_nonfinite]
        if suspected:
            source = max(suspected, key=lambda t: (t.strength, t.has_swallowed_overflow))
            strength = self._strength(source, found)
            trace.has_swallowed_overflow = self._hides_an_overflow(source)
            if strength >= LIMITS.harmless or self._is_update() or trace.has_swallowed_overflow:
                trace.suspect, trace.strength = source.suspect, strength
            if strength >= LIMITS.gross:
                return trace
        if found.error >= LIMITS.gross / 2 and (suspect := self._new_suspect(trace, found)):
            trace.suspect, trace.strength = suspect, found.error
        return trace

    def _hides_an_overflow(self, source: Trace) -> bool:
        assert source.suspect and self.shadow is not None
        if source.suspect.cause != Cause.OVERFLOW or source.is_mask:
            return False
        is_near = source.is_nonfinite or source.has_swallowed_overflow
        return is_near and bool(((widened(self.real) == 0) & (self.shadow != 0)).any())

    def _is_update(self) -> bool:
        """A wrong update is a small error in the weight. It is judged when the step ends."""
        return self.operation.site.phase == "optimizer" and bool(self.operation.operator.writes)

    def _strength(self, source: Trace, found: Damage) -> float:
        assert source.suspect and self.shadow is not None
        if self._is_update() or self._may_hold_a_mask(found):
            return source.strength
        if source.suspect.cause == Cause.OVERFLOW and found.size:
            # An overflow that is swallowed may spoil a single row, which a mean would hide.
            worst = largest(widened(self.real) - self.shadow) / found.size
            limit = math.inf if source.has_swallowed_overflow else source.strength
            return min(limit, max(found.error, worst if worst > 0.5 else 0))
        if source.suspect.cause == Cause.UNDERFLOW and self._is_subnormal(found):
            return found.error
        if self.operation.name in SUMS_OF_TWO and found.size:
            # The other term may be far larger, and have an error of its own.
            factor = max(1.0, abs(self.operation.arguments.get("alpha", 1)))
            return min(source.strength, found.error, factor * source.absolute / found.size)
        return min(source.strength, found.error)

    def _may_hold_a_mask(self, found: Damage) -> bool:
        """A mask's -10000 dwarfs all errors, until the softmax takes it away."""
        return found.size > LIMITS.mask_size and self.operation.name in (
            "add",
            "masked_fill",
            "where",
        )

    def _is_subnormal(self, found: Damage) -> bool:
        return is_narrow(self.real) and found.size < torch.finfo(self.real.dtype).smallest_normal

    def _new_suspect(self, trace: Trace, found: Damage) -> Evidence | None:
        assert self.shadow is not None
        operation, errors = self.operation, [source.error for _, source in self.sources]
        is_a_long_sum = trace.additions >= LIMITS.long_sum and is_narrow(self.real)
        if is_a_long_sum and (len(errors) < 2 or min(errors) < found.error / 4):
            return suspects.lost_additions(operation, self.real, self.shadow)
        if found.error < LIMITS.gross:
            return None
        if self._is_subnormal(found):
            local = self._local()
            # Where the right value is zero, the fp32 runs are only noise, and disagree.
            if (
                local is not None
                and damage(local, self.shadow).error < 0.7
                and damage(self.real, local).error > LIMITS.gross / 4
            ):
                return suspects.underflow(operation, self.real, self.shadow, found.error)
        if found.error < LIMITS.leap * max(errors, default=0.0) or self._is_only_noise(found):
            return None
        if operation.name in ACCUMULATING and is_narrow(self.real):
            local = self._local()
            if local is not None and damage(local, self.shadow).error < found.error / LIMITS.leap:
                return suspects.lost_additions(operation, self.real, self.shadow)
        # Gradients cancel all the time, as for a bias before a norm, and updates are judged later.
        if operation.site.phase == "backward" or operation.site.optimizer:
            return None
        # Further outputs are statistics, such as a mean near zero. The first shows their effect.
        if self.index or max(errors, default=0.0) > LIMITS.harmless:
            return None
        # So is the mean of values that were centred. Any error is large against nearly zero.
        if operation.name in ("sum", "mean") and found.error > 1:
            return None
        if operation.name in SUMS_OF_TWO and not self._subtracts_coarse_values():
            return None
        outcome = Fact(
            "Then {op} magnifies that to an error of {error:.0%}.",
            op=operation.site.op,
            error=found.error,
        )
        suspect = self._earlier_rounding(trace, outcome, found.error / 2)
        if suspect:
            is_all_shadowed = len(self.sources) == len(operation.reads()) > 1
            is_harm_itself = is_all_shadowed and self.real.numel() >= 8 and self.has_collapsed()
            # A norm over few values now and then meets some that are nearly equal.
            may_be_chance = self.real.numel() < LIMITS.few_values or operation.name in NORMS
            may_be_chance |= found.error < LIMITS.gross_at_once
            suspect = replace(
                suspect,
                is_harm_itself=is_harm_itself,
                needs_many_looks=may_be_chance or is_harm_itself,
            )
        # A loss that is a difference passes through zero, where any error is large against it.
        return suspect if self.real.numel() >= 4 or found.absolute > 0.05 else None

    def _subtracts_coarse_values(self) -> bool:
        """If not, the difference is merely as small as ordinary rounding, like a good fit's."""
        assert self.shadow is not None
        if ((widened(self.real) == 0) & (self.shadow != 0)).float().mean() >= 0.1:
            return True
        for tensor, source in self.sources:
            shadow = self.ledger.shadow(tensor)
            if source.rounding and shadow is not None:
                spread = rms(shadow - shadow.mean())
                if gap(rms(shadow), source.rounding.dtype) > spread / 25:
                    return True
        return False

    def _is_only_noise(self, found: Damage) -> bool:
        """As for the mean of what a norm has centred, where fp32 has no right digits either."""
        sizes = [trace.absolute / trace.error for _, trace in self.sources if trace.error]
        return found.error > 30 and found.size < 1e-5 * max(sizes, default=0.0)
