"""Give each operation's results their shadows and suspects."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ampcourse._containers import tensors_in
from ampcourse.doctor.evidence import Cause
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.run import Run
from ampcourse.doctor.shadows import suspects
from ampcourse.doctor.shadows.finite import FiniteResult
from ampcourse.doctor.shadows.ledger import Sources, Trace
from ampcourse.doctor.shadows.nonfinite import NonFiniteResult
from ampcourse.doctor.shadows.placing import Placing
from ampcourse.tracing.measures import has_only_minus_inf, is_finite, largest
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import CASTS, COLLECTIVES, EXACT
from ampcourse.tracing.tensors import float_values, floats_in, is_narrow, is_plain, storages_of


class Follower:
    def __init__(self, run: Run) -> None:
        self._run, self._ledger = run, run.ledger
        self.placing = Placing(run.ledger)
        self.largest_overflow = 0.0  # Among the fp16 gradients of the latest backward pass
        self._written: weakref.WeakSet[Any] = weakref.WeakSet()

    def prepare(self, operation: Operation) -> list[Operation]:
        """Keep what an operation is about to overwrite. Returns what will be examined."""
        parts = []
        for part in operation.parts():
            # An inf among the elements that are left out would be lost.
            if self._run.samples.can_sample(part) and not self._reads_nonfinite(part):
                for tensor in floats_in(part.written()):
                    self._ledger.note_unseen_write(tensor)
                part = self._run.samples.before(part)
            elif part.operator.writes:
                part = replace(part, before={})
                for tensor in floats_in(part.written()):
                    self._run.samples.forget(tensor)
            written = floats_in(part.written())
            self._note_activations_of_earlier_steps(written)
            is_followed = part.operator.is_between_ranks or any(map(is_narrow, written))
            if written and (is_followed or self._touches_shadows(part)):
                part.before = {id(tensor): tensor.clone() for tensor in written}
            parts.append(part)
        return parts

    def _note_activations_of_earlier_steps(self, written: list[torch.Tensor]) -> None:
        """Count what a model made in an earlier step as this step's own result.

        What a model has returned is no stored tensor, even if it is written a step later.
        """
        for tensor in written:
            site = trace.written_at if (trace := self._ledger.get(tensor)) else None
            if site and site.module is not None and site.step < self._run.step:
                self._run.made.add(tensor.untyped_storage())

    def complete(self, prepared: list[Operation], operation: Operation) -> list[Operation]:
        """Give the prepared parts their results, once the operation has run."""
        operation.wait()
        for part, real in zip(prepared, operation.parts(), strict=False):
            if _has_same_tensors(part, real):
                part.result = real.result
            else:
                self._run.samples.after(part, real)
        return prepared

    def follow(self, operation: Operation) -> None:
        # BatchNorm both writes its statistics and makes a new result.
        self._run.made.update(storages_of(operation.values()) - storages_of(operation.written()))
        self.placing.note_operation(operation)
        self._run.casts.note_operation(operation)
        if operation.operator.is_between_ranks:
            self._follow_between_ranks(operation)
        elif self._needs_examining(operation):
            self._examine(operation)
        else:
            for tensor in filter(is_plain, operation.written()):
                self._ledger.note_unseen_write(tensor)
        if isinstance(verdict := operation.arguments.get("found_inf"), torch.Tensor):
            self._ledger.forget(verdict)

    def end_step(self, slots: Iterable[Slot]) -> None:
        """Drop the stored tensors' shadows, so that the next step starts from the real values."""
        self._ledger.forget_finite([*(s.tensor.untyped_storage() for s in slots), *self._written])
        self._written.clear()
        self._run.samples.clear()

    def _reads_nonfinite(self, operation: Operation) -> bool:
        return any(t and t.is_nonfinite for t in map(self._ledger.get, operation.reads()))

    def _touches_shadows(self, operation: Operation) -> bool:
        reads = operation.reads()
        return any(map(is_narrow, reads)) or bool(self._ledger and self._sources(operation, reads))

    def _needs_examining(self, operation: Operation) -> bool:
        values = operation.values()
        if operation.tf32 or any(map(is_narrow, values)) or self._touches_shadows(operation):
            return True
        return not all(map(is_finite, values))

    def _sources(self, operation: Operation, reads: list[torch.Tensor]) -> Sources:
        sources = []
        for tensor in reads:
            trace = self._ledger.get(tensor)
            # Gradients have been judged by now. An update is judged by the gradients that it got.
            if trace and trace.is_gradient and operation.site.phase == "optimizer":
                self._ledger.forget(tensor)
            elif trace:
                sources.append((tensor, trace))
        return sources

    def _examine(self, operation: Operation) -> None:
        reads, padded = operation.reads(), operation.operator.padded_output
        results = {
            index: (output, values, is_finite(values))
            for index, output in enumerate(operation.outputs())
            if index != padded and (values := float_values(output)) is not None
        }
        if not all(finite for _, _, finite in results.values()):
            self._adopt_nonfinite_inputs(operation, reads)
        sources = self._tainting(operation, self._sources(operation, reads))
        self.placing.move_suspects(sources, operation.site)

        shadows = self._shadows(operation, reads, sources) if results else None
        found = []
        for index, (output, values, finite) in results.items():
            is_comparable = index not in operation.operator.arbitrary_outputs
            shadow = shadows[index] if shadows and is_comparable else None
            if values is not output or (shadow is not None and shadow.shape != output.shape):
                shadow = None
            result = FiniteResult if finite else NonFiniteResult
            trace = result(operation, index, values, shadow, sources, self._ledger).trace()
            found.append((values, trace, shadow))
        for values, trace, shadow in found:
            self._record(operation, values, trace, shadow)

    def _tainting(self, operation: Operation, sources: Sources) -> Sources:
        """Return the sources, without the finite parts of a storage that has an inf elsewhere."""

        def is_a_clean_part(tensor: torch.Tensor) -> bool:
            earlier = operation.earlier(tensor)
            is_lost = earlier is tensor and any(tensor is t for t in operation.written())
            return not is_lost and is_finite(earlier)

        return [
            (t, trace) for t, trace in sources if not (trace.is_nonfinite and is_a_clean_part(t))
        ]

    def _shadows(
        self, operation: Operation, reads: list[torch.Tensor], sources: Sources
    ) -> list[torch.Tensor] | None:
        rounds = operation.name not in EXACT and any(map(is_narrow, (*reads, *operation.values())))
        if not (rounds or operation.tf32 or any(trace.shadow is not None for _, trace in sources)):
            return None  # From exact inputs and without rounding, it is its own shadow.
        shadows = operation.in_fp32(self._ledger.shadow)
        # Without inputs, as for random numbers, no rounding is missed.
        if shadows is None and reads and operation.name not in EXACT:
            self._run.tally.could_not_repeat(operation.site.op)
        return shadows

    def _record(self, operation: Operation, real: torch.Tensor, trace: Trace, shadow: Any) -> None:
        site = trace.written_at = operation.site
        if shadow is not None and not trace.is_nonfinite and not trace.has_finite_shadow:
            shadow = shadow if is_finite(shadow) else None
        if operation.name in CASTS and is_narrow(real):
            wider = [tensor for tensor in operation.reads() if not is_narrow(tensor)]
            trace.copied_from = wider and weakref.ref(wider[0].untyped_storage())
        self._ledger.put(real, trace, shadow)
        if operation.operator.writes and real.untyped_storage() not in self._run.made:
            self._written.add(real.untyped_storage())
        suspect, is_partly_seen = trace.suspect, self._run.has_lost_its_record
        if is_partly_seen and suspect and suspect.site is site:
            trace.suspect = replace(suspect, is_unsure=suspect.cause == Cause.NOT_PRECISION)
        is_fp16_gradient = site.phase == "backward" and real.dtype == torch.float16
        if trace.is_nonfinite and is_fp16_gradient and shadow is not None:
            self.largest_overflow = max(self.largest_overflow, largest(shadow))

    def _adopt_nonfinite_inputs(self, operation: Operation, reads: list[torch.Tensor]) -> None:
        """Give an origin to each inf or NaN that no operation of this step made."""
        unknown = [t for t in operation.written() if id(t) not in operation.before]
        for tensor in reads:
            known, earlier = self._ledger.get(tensor), operation.earlier(tensor)
            if (known and known.is_nonfinite) or any(tensor is t for t in unknown):
                continue
            if not is_finite(earlier):
                suspect = suspects.nonfinite_from_outside(
                    self._run, operation.site, tensor, earlier
                )
                trace = Trace(suspect=suspect, is_nonfinite=True, fails_in_fp32=True)
                trace.is_mask = has_only_minus_inf(earlier)
                self._ledger.put(tensor, trace)

    def _follow_between_ranks(self, operation: Operation) -> None:
        """Follow an inf or a NaN through a collective. The other ranks' shadows are not here."""
        reads = operation.reads()
        tainted = [trace for _, trace in self._sources(operation, reads) if trace.is_nonfinite]
        for result in operation.values():
            self._ledger.forget(result)
            is_ready = operation.name in COLLECTIVES  # The others' results come with wait_tensor.
            if tainted and not (is_ready and is_finite(result)):
                self._ledger.put(result, replace(tainted[0], shadow=None))
            elif is_ready and not is_finite(result):
                suspect = suspects.between_ranks(operation, result)
                self._ledger.put(result, Trace(suspect=suspect, is_nonfinite=True))


def _has_same_tensors(ours: Operation, real: Operation) -> bool:
    if ours.arguments is real.arguments:
        return True
    pairs = zip(tensors_in(ours.arguments), tensors_in(real.arguments), strict=True)
    return all(first is second for first, second in pairs)
