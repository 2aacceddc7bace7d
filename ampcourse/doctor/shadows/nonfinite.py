"""Results that hold inf or NaN: did it come in, was it meant, or whose rounding made it?"""

import math
from dataclasses import replace

import torch

from ampcourse.doctor.evidence import Evidence, Fact
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Trace
from ampcourse.doctor.shadows.result import Result
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import has_only_minus_inf, is_finite, rms
from ampcourse.tracing.operators import ATTENTION, PRODUCTS, SOFTMAXES
from ampcourse.tracing.tensors import widened

_UNMASK_ONE = Fact("Every entry of a row is masked. Leave one entry unmasked, or zero such rows.")


class NonFiniteResult(Result):
    def trace(self) -> Trace:
        trace, _ = self.measure()
        tainted = [source for _, source in self.sources if source.is_nonfinite and source.suspect]
        trace.is_nonfinite, trace.strength = True, math.inf
        trace.fails_in_fp32 = self.shadow is None or not is_finite(self.shadow)
        suspect = trace.suspect = self._origin(trace, tainted)
        inherited = [source for source in tainted if source.suspect is suspect]
        if suspect.is_intended:
            trace.is_mask = not widened(self.real).isnan().any()
        elif all(source.is_mask for source in inherited):
            could_be_mask = bool(inherited) or self.operation.name not in PRODUCTS
            trace.is_mask = could_be_mask and has_only_minus_inf(self.real)
        return trace

    def _origin(self, trace: Trace, tainted: list[Trace]) -> Evidence:
        operation, real, shadow = self.operation, widened(self.real), self.shadow
        if faulty := [t.suspect for t in tainted if t.suspect and not t.is_mask]:
            broke_here = trace.fails_in_fp32 and all(map(_is_finite_in_fp32, tainted))
            broke_here &= not operation.has_infinite_constant()
            if shadow is not None and broke_here and not has_only_minus_inf(shadow):
                return suspects.fails_in_fp32(operation, shadow)
            return min(faulty, key=lambda suspect: suspect.order)

        masks = sorted((t.suspect for t in tainted if t.suspect), key=lambda s: s.is_intended)
        bad = ~real.isfinite()
        if shadow is not None and (bad & shadow.isfinite()).any():
            local = self.local()
            is_own = local is None or bool((bad & local.isfinite()).any())
            if is_own and not self._input_was_already_wrong(bad):
                return suspects.overflow(operation, self.real, shadow if local is None else local)
            if masks and not masks[0].is_intended:
                return masks[0]
            outcome = suspects.outcome_nonfinite(operation, real)
            return self.earlier_rounding(trace, outcome, math.inf) or suspects.fails_in_fp32(
                operation, real
            )

        has_nan = bool(real.isnan().any())
        if masks:
            empties_a_row = operation.name in SOFTMAXES | ATTENTION
            if not has_nan or not (masks[0].is_intended or empties_a_row):
                return masks[0]
            suspect = suspects.fails_in_fp32(operation, real)
            return replace(suspect, remedy=_UNMASK_ONE) if empties_a_row else suspect
        if operation.has_infinite_constant() and not has_nan:
            return suspects.infinite_constant(operation)
        if shadow is None and self.real.dtype == torch.float16:
            return suspects.overflow(operation, self.real, None)
        return suspects.fails_in_fp32(operation, real)

    def _input_was_already_wrong(self, bad: torch.Tensor) -> bool:
        """Whether the result is too large only through a wrong input, such as a tiny divisor."""
        assert self.shadow is not None
        is_damaged = any(LIMITS.gross <= source.strength < math.inf for _, source in self.sources)
        return is_damaged and rms(self.shadow[bad]) < torch.finfo(self.real.dtype).max / 2


def _is_finite_in_fp32(trace: Trace) -> bool:
    """Whether a trace's value is known to be finite in fp32.

    Without a shadow, as after a sum over ranks, the next one is made from the inf itself.
    """
    return trace.shadow is not None and not trace.fails_in_fp32
