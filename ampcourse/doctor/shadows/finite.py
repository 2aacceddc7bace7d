"""Results that are finite, but may be far from their shadows."""

import math

from ampcourse.doctor.evidence import Cause
from ampcourse.doctor.shadows.blame import Case, blame
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.shadows.result import Result
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import Damage, largest
from ampcourse.tracing.operators import EXACT, SUMS_OF_TWO
from ampcourse.tracing.tensors import widened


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
        if found.error >= LIMITS.spreading and (suspect := blame(Case(self, trace, found))):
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
        if source.suspect.cause == Cause.UNDERFLOW and self.is_subnormal(found):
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
