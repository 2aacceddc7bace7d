"""Compare one result with its shadow, and decide whose fault the difference is.

Three runs of the operation tell the causes apart:

- `real`, as the program ran it;
- `local`, in fp32 from the real inputs. If that is right, this operation's rounding is at fault;
- `shadow`, in fp32 from the inputs' shadows. If only that is right, an earlier rounding is at
  fault. If that fails as well, precision is not the cause.
"""

from dataclasses import dataclass

import torch

from ampcourse.doctor.evidence import Evidence, Fact
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.ledger import Flush, Ledger, Rounding, Trace
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import Damage, count_nonzero, damage, rms
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import (
    ADDITIONS,
    CASTS,
    EXACT,
    PLACING,
    PRODUCTS,
    SATURATING,
    SUMS_OF_TWO,
)
from ampcourse.tracing.tensors import is_narrow, widened


@dataclass
class Result:
    """One output of an operation, with its shadow.

    `sources` are the inputs that have a trace, and `index` says which output this is about.
    """

    operation: Operation
    index: int
    real: torch.Tensor
    shadow: torch.Tensor | None
    sources: list[tuple[torch.Tensor, Trace]]
    ledger: Ledger

    def measure(self) -> tuple[Trace, Damage | None]:
        """Return the result's trace and its damage.

        The damage is None if the result has no shadow, or cannot have any new error.
        """
        is_suspected = any(trace.suspect for _, trace in self.sources)
        if self.shadow is None or (self._only_moves_values() and not is_suspected):
            return self._passed_on(), None
        found = damage(self.real, self.shadow)
        trace = Trace(found.error, found.absolute, self._rounding(found), self._flushes())
        trace.has_finite_shadow = found.is_whole
        trace.additions, trace.merged_at = self._additions(), self._merged_at()
        trace.share_from_adding = self._share_from_adding(found) if trace.additions else 0.0
        return trace, found

    def _only_moves_values(self) -> bool:
        is_widening = self.operation.name == "_to_copy" and not is_narrow(self.real)
        return self.operation.name in EXACT or is_widening

    def _passed_on(self) -> Trace:
        """Return the trace that an unmeasured result inherits from its worst source."""
        if not self.sources:
            return Trace()
        worst = max((trace for _, trace in self.sources), key=lambda t: (t.strength, t.absolute))
        trace = Trace(worst.error, worst.absolute, worst.rounding, worst.flushes)
        trace.merged_at = worst.merged_at
        if self.operation.name in CASTS:
            trace.additions, trace.share_from_adding = worst.additions, worst.share_from_adding
        if not worst.is_nonfinite:
            trace.suspect, trace.strength = worst.suspect, worst.strength
        return trace

    def _rounding(self, found: Damage) -> Rounding | None:
        """Returns an input's rounding if its error explains ours, and else this operation's."""
        if self.operation.tf32:
            size = max(map(rms, self.operation.reads()))
            return Rounding(self.operation.site, self.real.dtype, size, self.operation.tf32)
        own = Rounding(self.operation.site, self.real.dtype, found.size)
        rounded = [trace for _, trace in self.sources if trace.rounding and trace.error]
        if not is_narrow(self.real) and not rounded:
            return None
        starts_afresh = self.operation.name in PRODUCTS or self.operation.name in SATURATING
        if not rounded or (starts_afresh and is_narrow(self.real)):
            return own
        if self.operation.name in ADDITIONS | PLACING:
            worst = max(rounded, key=lambda trace: trace.absolute)
            is_explained = found.absolute < 2 * worst.absolute
        else:
            worst = max(rounded, key=lambda trace: trace.error)
            is_explained = worst.error > torch.finfo(self.real.dtype).eps / 16
            is_explained &= found.error > worst.error / 2
        return worst.rounding if is_explained or not is_narrow(self.real) else own

    def _flushes(self) -> tuple[Flush, ...]:
        assert self.shadow is not None
        inherited = tuple(flush for _, trace in self.sources for flush in trace.flushes)
        can_flush = is_narrow(self.real) and self.real.dtype != torch.bfloat16
        if not (inherited or can_flush):
            return ()
        left = count_nonzero(self.real)
        if left == self.real.numel() or left >= (due := count_nonzero(self.shadow)):
            return ()
        own = suspects.flushes_in(self.operation, self.real, self.shadow, due) if can_flush else ()
        if inherited:  # Zeros that came in stay zeros, and are no new underflow.
            own = tuple(flush for flush in own if flush.is_constant)
        return (*inherited[:2], *own)

    def _additions(self) -> int:
        earlier = max((trace.additions for _, trace in self.sources), default=0)
        name = self.operation.name
        if name in CASTS:  # Each addition may be made in fp32, and its result be rounded after it.
            makers = [trace.written_at.op for _, trace in self.sources if trace.written_at]
            return earlier + (is_narrow(self.real) and any(op in ADDITIONS for op in makers))
        if name in ADDITIONS:
            return earlier + is_narrow(self.real)
        return earlier if name == "mul" else 0

    def _share_from_adding(self, found: Damage) -> float:
        traces = [trace for _, trace in self.sources]
        brought = sum(trace.absolute for trace in traces)
        earlier = sum(trace.share_from_adding * trace.absolute for trace in traces)
        own = 0.0 if self.operation.name == "mul" else max(0.0, found.absolute - brought)
        return (earlier + own) / (brought + own) if brought + own else 0.0

    def _merged_at(self) -> Rounding | None:
        """Return the rounding that made different points equal, if there was one.

        Points that are equal when they enter a layer stay equal, through whatever follows.
        """
        if earlier := [source.merged_at for _, source in self.sources if source.merged_at]:
            return earlier[0]
        arguments = self.operation.arguments
        points = arguments.get("mat1", arguments.get("input", arguments.get("self")))
        if not (self.operation.name in PRODUCTS and isinstance(points, torch.Tensor)):
            return None
        # With many coordinates, two points are hardly ever equal in all of them.
        if points.dim() < 2 or points.shape[-1] > 16 or points.numel() > 2**14:
            return None
        trace, shadow = self.ledger.get(points), self.ledger.shadow(points)
        if trace is None or shadow is None:
            return None
        weights = torch.linspace(1, 2, points.shape[-1], dtype=torch.float64).exp()
        real, right = (len((t.cpu().double() @ weights).unique()) for t in (points, shadow))
        return trace.rounding if real < LIMITS.merged_points * right else None

    def local(self) -> torch.Tensor | None:
        if not any(trace.shadow is not None for _, trace in self.sources):
            return self.shadow
        outputs = self.operation.in_fp32()
        return outputs[self.index] if outputs else None

    def earlier_rounding(self, trace: Trace, outcome: Fact, bearable: float) -> Evidence | None:
        """Return the earlier rounding that explains this result's error, if there is one.

        If putting back the values that became zero is the cure, then that was the cause.
        """
        assert self.shadow is not None
        flushed = [(tensor, source) for tensor, source in self.sources if source.flushes]
        for tensor, source in reversed(flushed):  # A divisor comes last.
            shadow, real = self.ledger.shadow(tensor), widened(self.operation.earlier(tensor))
            if shadow is None:
                continue
            if self._is_cured_by(tensor, real.where(real != 0, shadow), bearable):
                return suspects.flushed_to_zero(self.operation, source.flushes, outcome)
        strong = [source.suspect for _, source in self.sources if source.strength >= LIMITS.gross]
        # A mask's -inf is in the shadow too, so it explains no difference from that.
        if strong := [suspect for suspect in strong if suspect and not suspect.is_intended]:
            return strong[-1]
        if trace.merged_at and self.has_collapsed():
            return suspects.lost_resolution(trace.merged_at, outcome)
        rounded = [source for _, source in self.sources if source.rounding and source.error]
        if len(rounded) > 1 and self.operation.name not in ADDITIONS:
            rounded = [
                source
                for tensor, source in self.sources
                if self._is_cured_by(tensor, self.ledger.shadow(tensor), bearable)
            ]
        worst = max(rounded, key=lambda source: source.absolute, default=trace)
        rounding = worst.rounding or trace.rounding
        return rounding and suspects.lost_resolution(rounding, outcome)

    def is_subnormal(self, found: Damage) -> bool:
        return is_narrow(self.real) and found.size < torch.finfo(self.real.dtype).smallest_normal

    def has_collapsed(self) -> bool:
        """Whether this is a difference of values that should differ, and nearly all are equal."""
        assert self.shadow is not None
        if self.operation.name not in SUMS_OF_TWO:
            return False
        return bool(
            ((widened(self.real) == 0) & (self.shadow != 0)).float().mean() > LIMITS.collapsed
        )

    def _is_cured_by(self, tensor: torch.Tensor, values: torch.Tensor | None, error: float) -> bool:
        assert self.shadow is not None
        trial = self.operation.in_fp32(lambda argument: values if argument is tensor else None)
        if trial is None:
            return False
        should_be_finite = ~widened(self.real).isfinite() & self.shadow.isfinite()
        if should_be_finite.any():
            return bool(trial[self.index][should_be_finite].isfinite().float().mean() > 0.5)
        return damage(trial[self.index], self.shadow).error < error
