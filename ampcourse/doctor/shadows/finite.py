"""Results that are finite, but may be far from their shadows.

A result keeps the suspect of an input for as long as that suspect's error lasts. If its error is
new, the rules in `blame` say whether it is a suspect itself.
"""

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
        if source := self._most_suspected_input():
            # A wrong update is a small error in the weight. It is judged when the step ends.
            is_update = self.operation.site.phase == "optimizer" and self.operation.operator.writes
            strength = source.strength if is_update else self._strength_left(source, found)
            trace.has_swallowed_overflow = self._has_swallowed_an_overflow(source)
            if strength >= LIMITS.harmless or is_update or trace.has_swallowed_overflow:
                trace.suspect, trace.strength = source.suspect, strength
        is_unexplained = trace.strength < LIMITS.gross and found.error >= LIMITS.spreading
        if is_unexplained and (suspect := blame(Case(self, trace, found))):
            trace.suspect, trace.strength = suspect, found.error
        return trace

    def _most_suspected_input(self) -> Trace | None:
        suspected = [t for _, t in self.sources if t.suspect and not t.fails_in_fp32]
        if self.operation.name in EXACT:  # It has left the inf out, as ReLU's gradient does.
            suspected = [source for source in suspected if not source.is_nonfinite]
        return max(suspected, key=lambda t: (t.strength, t.has_swallowed_overflow), default=None)

    def _has_swallowed_an_overflow(self, source: Trace) -> bool:
        """Whether this finite result hides an overflow in its source.

        A norm turns one token's inf into a zero factor. The error shows only after its use.
        """
        assert source.suspect and self.shadow is not None
        if source.suspect.cause != Cause.OVERFLOW or source.is_mask:
            return False
        is_near = source.is_nonfinite or source.has_swallowed_overflow
        return is_near and bool(((widened(self.real) == 0) & (self.shadow != 0)).any())

    def _strength_left(self, source: Trace, found: Damage) -> float:
        """Returns how much of this result's error can be the doing of the input's suspect."""
        assert source.suspect and self.shadow is not None
        if source.suspect.cause == Cause.OVERFLOW and found.size:
            # An inf that vanishes, as in 1 / inf, may spoil a single row, which a mean would hide.
            worst = largest(widened(self.real) - self.shadow) / found.size
            limit = math.inf if source.has_swallowed_overflow else source.strength
            return min(limit, max(found.error, worst if worst > LIMITS.wrong_sample else 0))
        if source.suspect.cause == Cause.UNDERFLOW and self.is_subnormal(found):
            return found.error  # The values are still too small, and lose more with each operation.
        if self.operation.name in SUMS_OF_TWO and found.size:
            # The other term may be far larger, and have an error of its own.
            factor = max(1.0, abs(self.operation.arguments.get("alpha", 1)))
            return min(source.strength, found.error, factor * source.absolute / found.size)
        return min(source.strength, found.error)
