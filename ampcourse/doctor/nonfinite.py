"""Results that hold inf or NaN: did it come in, was it meant, or whose rounding made it?"""

import math
from dataclasses import replace

import torch

from ampcourse.doctor import evidence
from ampcourse.doctor.inquiry import GROSS, Inquiry
from ampcourse.doctor.measures import has_only_minus_inf, is_finite, rms
from ampcourse.doctor.operations import widened
from ampcourse.doctor.shadows import Suspect, Trace


class NonFiniteInquiry(Inquiry):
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
            could_be_mask = bool(inherited) or not self.call.operation.is_product
            trace.is_mask = could_be_mask and has_only_minus_inf(self.real)
        return trace

    def _origin(self, trace: Trace, tainted: list[Trace]) -> Suspect:
        call, real, shadow = self.call, widened(self.real), self.shadow
        if faulty := [t.suspect for t in tainted if t.suspect and not t.is_mask]:
            broke_here = trace.fails_in_fp32 and not any(t.fails_in_fp32 for t in tainted)
            broke_here &= not call.has_infinite_constant()
            if shadow is not None and broke_here and not has_only_minus_inf(shadow):
                return evidence.mathematics(call, shadow)
            return min(faulty, key=lambda suspect: suspect.order)

        masks = sorted((t.suspect for t in tainted if t.suspect), key=lambda s: s.is_intended)
        bad = ~real.isfinite()
        if shadow is not None and (bad & shadow.isfinite()).any():
            local = self._local()
            is_own = local is None or bool((bad & local.isfinite()).any())
            if is_own and not self._input_was_already_wrong(bad):
                return evidence.overflow(call, self.real, shadow if local is None else local)
            if masks and not masks[0].is_intended:
                return masks[0]
            outcome = evidence.outcome_nonfinite(call, real)
            return self._earlier_rounding(trace, outcome, math.inf) or evidence.mathematics(
                call, real
            )

        has_nan = bool(real.isnan().any())
        if masks:
            empties_a_row = "softmax" in call.operation.name or "attention" in call.operation.name
            if not has_nan or not (masks[0].is_intended or empties_a_row):
                return masks[0]
            fix = "Every entry of a row is masked. Leave one entry unmasked, or zero such rows."
            return replace(evidence.mathematics(call, real), fix=fix if empties_a_row else "")
        if call.has_infinite_constant() and not has_nan:
            text = f"{call.site.op} writes an infinite constant, which is not masked out later."
            return Suspect("not_precision", call.site, text, is_intended=True)
        if shadow is None and self.real.dtype == torch.float16:
            return evidence.overflow(call, self.real, None)
        return evidence.mathematics(call, real)

    def _input_was_already_wrong(self, bad: torch.Tensor) -> bool:
        """Then the result is too large only because of that, as after dividing by too little."""
        assert self.shadow is not None
        is_damaged = any(GROSS <= source.strength < math.inf for _, source in self.sources)
        return is_damaged and rms(self.shadow[bad]) < torch.finfo(self.real.dtype).max / 2
