"""The calls around the scaler are wrong. It follows the loss scale from the loss to the update."""

import math
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward, Crash, Scan, is_for_the_scaler
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, Severity
from ampcourse.doctor.loop.listener import ScalerCall, Update
from ampcourse.doctor.loop.loss_scale import scales_in
from ampcourse.doctor.loop.stored import weights_of
from ampcourse.doctor.loop.variables import variable_holding
from ampcourse.doctor.run import Look, RunView
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.precision.optimizer import wrapper_of
from ampcourse.precision.scaler import LossScaler
from ampcourse.tracing.measures import total_norm
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.operators import ADDITIONS, CLAMPS
from ampcourse.tracing.sites import Position, Site, frames_of, users_line
from ampcourse.tracing.tensors import floats_in, is_narrow, storages_of

_THROUGH_THE_SCALER = "Call scaler.step(optimizer), not optimizer.step()."


@dataclass
class _Gradient:
    """A parameter's gradient, as the backward passes have left it."""

    scales: dict[float, Site]  # With the backward call that brought each
    norm: float
    unscaled_for: Any = None  # The optimizer in whose name the scaler has divided it
    was_added_to_unscaled: bool = False

    @property
    def is_unscaled(self) -> bool:
        return self.unscaled_for is not None


class ScalerMisuse(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._gradients: dict[torch.Tensor, _Gradient] = {}
        self._storages: WeakSet[Any] = WeakSet()
        self._measures: WeakSet[Any] = WeakSet()  # What was computed from them, such as a norm
        self._last_write: Operation | None = None
        self._was_clipped = self._was_divided_by_the_scale = False
        self._penalty: tuple[float, Site] | None = None
        self._stepped: set[torch.optim.Optimizer] = set()  # By the scaler, on these gradients

    @override
    def on_step_start(self) -> Outcomes:
        self._stepped.clear()
        return ()

    @override
    def on_scan(self, scan: Scan) -> Outcomes:
        self._gradients.clear()
        return ()

    @override
    def on_penalty_gradients(self, losses: list[torch.Tensor]) -> Outcomes:
        if self.run.look > Look.LIGHT:
            scale = max((scale for loss in losses for scale in scales_in(loss)), default=1.0)
            self._penalty = (scale, self.run.here("grad")) if scale > 2 else None
        return ()

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        site = operation.site
        if self._penalty:
            powers = _factors_as_powers(operation, self._penalty[0])
            if any(0.75 < power < 1.25 or 1.75 < power < 2.25 for power in powers):
                self._penalty = None  # It has been divided by the scale, or by its square.
        if site.phase != "optimizer" or site.optimizer or "found_inf" in operation.arguments:
            return
        read = storages_of(operation.reads())
        is_measured = any(storage in self._measures for storage in read)
        if any(storage in self._storages for storage in storages_of(operation.written())):
            if not self._was_divided_by_the_scale:  # That would be the fault, whatever follows.
                self._last_write = Operation(operation.operator, {}, site)
                powers = _factors_as_powers(operation, self.run.loss_scale.value)
                self._was_divided_by_the_scale = any(abs(power - 1) < 1e-6 for power in powers)
            self._was_clipped |= is_measured or operation.name in CLAMPS
        elif is_measured or any(storage in self._storages for storage in read):
            self._measures.update(storages_of(operation.values()))
        if is_measured or any(storage in self._storages for storage in read):
            yield from self._update_while_scaled(operation)
        yield from self._overflow_in_a_weight(operation)

    def _update_while_scaled(self, operation: Operation) -> Outcomes:
        """Suspect a hand-written update from a gradient that is still scaled.

        Its rate may have the division by the scale in it, so only a rising loss proves this.
        """
        scale, written = self.run.loss_scale.value, storages_of(operation.written())
        if not (written and self.run.loss_scale.scaler and scale > 2):
            return
        scaled = [weight for weight, known in self._gradients.items() if not known.is_unscaled]
        if written & storages_of(scaled) and not self._was_divided_by_the_scale:
            wording = "{op} updates a weight from a gradient that is still scaled by {scale:g}."
            remedy = "Step an optimizer with scaler.step(optimizer), and then call scaler.update()."
            fact = Fact(wording, op=operation.site.op, scale=scale)
            yield self._misuse(operation.site, fact, remedy)._replace(severity=Severity.POSSIBLE)

    def _overflow_in_a_weight(self, operation: Operation) -> Outcomes:
        """Report an overflowed gradient that the program itself writes into a weight.

        The scaler can skip only the optimizer's step, and not the program's own writes.
        """
        for tensor in floats_in(operation.written()) if self.run.loss_scale.scaler else ():
            trace = self.run.ledger.get(tensor)
            if trace and trace.is_nonfinite and trace.suspect and is_for_the_scaler(trace.suspect):
                slot = self.run.stored.slot_of(tensor)
                if slot and slot.kind == "parameter":
                    fact = Fact(
                        "gradients overflowed at a scale of {scale:g}, which is normal. But {op} "
                        "writes them into {name} before the scaler can skip the step.",
                        scale=self.run.loss_scale.value,
                        op=operation.site.op,
                        name=slot.name,
                    )
                    remedy = "Leave this out in a step whose gradients are not finite."
                    yield self._misuse(operation.site, fact, remedy)

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        self._stepped.clear()
        for weight in list(self._gradients):
            if self.run.look == Look.LIGHT or not total_norm(floats_in([weight.grad])):
                del self._gradients[weight]
        return ()

    @override
    def on_backward_end(self, backward: Backward) -> Outcomes:
        self._storages = WeakSet(storages_of([weight.grad for weight in backward.norms]))
        self._last_write, self._was_clipped, self._was_divided_by_the_scale = None, False, False
        has_scales = backward.norms and backward.loss is not None
        scales, site = self.run.loss_scale.of_terms if has_scales else (), self.run.here("backward")
        for weight, size in backward.norms.items():
            known = self._gradients.setdefault(weight, _Gradient({}, size))
            known.scales |= dict.fromkeys(scales, site)
            known.norm, known.was_added_to_unscaled = size, known.is_unscaled
        return ()

    @override
    def on_scaler_call(self, call: ScalerCall) -> Outcomes:
        if call.name == "scale" and self._penalty:
            (scale, site), self._penalty = self._penalty, None
            wording = (
                "autograd.grad gives gradients scaled by {scale:g}, and nothing unscales them."
            )
            remedy = "Divide them by scaler.get_scale() before the penalty."
            yield self._misuse(site, Fact(wording, scale=scale), remedy)
        if call.optimizer is not None:
            yield from self._before_unscaling(call)
        if call.name == "step" and call.optimizer is not None:
            self._stepped.add(call.optimizer)
            self._take(call.optimizer)

    def _before_unscaling(self, call: ScalerCall) -> Outcomes:
        weights = call.weights_with_gradients()
        known = {weight: self._gradients[weight] for weight in weights if weight in self._gradients}
        # Ours rescales earlier gradients when it needs to, and refuses an unscaled loss itself.
        is_torchs = not isinstance(call.scaler, LossScaler)
        if is_torchs and any(gradient.was_added_to_unscaled for gradient in known.values()):
            fact = Fact(
                "a backward pass adds gradients scaled by {scale:g} to gradients that were "
                "unscaled already, and the sum is not unscaled again.",
                scale=call.scaler.get_scale(),
            )
            remedy = "Call scaler.unscale_ once, after the last backward pass of the step."
            yield self._misuse(self.run.here(call.name), fact, remedy)
        if is_torchs and {g.unscaled_for for g in known.values()} - {None, call.optimizer}:
            fact = Fact(
                "these gradients were unscaled already, for another optimizer or for a wrapper of "
                "this one. The scaler now divides them by {scale:g} a second time.",
                scale=call.scaler.get_scale(),
            )
            remedy = "Give scaler.unscale_ and scaler.step the very same optimizer."
            yield self._misuse(self.run.here(call.name), fact, remedy)
        if not known or any(gradient.is_unscaled for gradient in known.values()):
            return
        scale = call.scaler.get_scale()
        for gradient in known.values():
            gradient.unscaled_for = call.optimizer
        yield from self._changes_while_scaled(known, scale, call.name)
        given = {s: site for gradient in known.values() for s, site in gradient.scales.items()}
        if is_torchs and (wrong := [s for s in given if not math.isclose(s, scale)]):
            yield self._wrong_scale(min(wrong), scale, given[min(wrong)])

    def _changes_while_scaled(self, known: dict[Any, _Gradient], scale: float, op: str) -> Outcomes:
        (left, now), write = _norms(known), self._last_write
        site = write.site if write else self.run.here(op)
        numbers = {"left": left, "now": now, "scale": scale}
        is_a_tiny_change = scale >= LIMITS.high_scale and abs(now - left) < 16 * left / scale
        if _was_shrunk_while_scaled(left, now, scale, was_clipped=self._was_clipped):
            fact = Fact(
                "the backward pass leaves gradients of norm {left:.3g}, scaled by {scale:g}. They "
                "are shrunk to {now:.3g} before they are unscaled, so the optimizer gets "
                "{given:.2g} in place of {true:.3g}.",
                given=now / scale,
                true=left / scale,
                **numbers,
            )
            remedy = "Call scaler.unscale_(optimizer) before clipping, and do not divide by the "
            yield self._misuse(site, fact, remedy + "scale yourself.")
        elif write and write.name in ADDITIONS and is_a_tiny_change:
            fact = Fact(
                "{op} adds to gradients that are still scaled by {scale:g}. It changes their "
                "norm of {left:.3g} by only {change:.2g}.",
                op=site.op,
                change=abs(now - left),
                **numbers,
            )
            remedy = "Call scaler.unscale_(optimizer) before changing the gradients."
            yield self._misuse(site, fact, remedy)

    def _wrong_scale(self, given: float, scale: float, site: Site) -> Harm:
        how = "was scaled by {given:g}"
        remedy = "Call scaler.update only after the step, and clear the gradients before the next."
        if given == 1:
            how, remedy = (
                "is not scaled",
                "Pass the whole loss, and every loss, through scaler.scale.",
            )
        elif math.isclose(given, scale**2):
            how, remedy = "is scaled twice", "Call scaler.scale only once on each loss."
        wording = "a loss or a term of it " + how + ", but its gradients are divided by {scale:g}."
        return self._misuse(site, Fact(wording, given=given, scale=scale), remedy)

    @override
    def on_update(self, update: Update) -> Outcomes:
        known, loss_scale = self._take(update.optimizer), self.run.loss_scale
        if update.is_through_scaler or wrapper_of(update.optimizer):
            return
        site = self.run.here("step")
        if update.optimizer in self._stepped:
            if any(weight.grad is not None for weight in weights_of(update.optimizer)):
                fact = Fact(
                    "scaler.step has dealt with these gradients already. This makes each update 2 "
                    "times, and also those that the scaler skips for an inf."
                )
                yield self._misuse(site, fact, "Delete this call. scaler.step makes the update.")
            return
        scale = max((s for g in known.values() for s in g.scales), default=1.0) * loss_scale.by_hand
        if not known or scale == 1:
            return
        left, now = _norms(known)
        numbers, is_by_hand = (
            {"scale": scale, "now": now, "true": left / scale},
            loss_scale.by_hand > 1,
        )
        if not math.isfinite(now):
            if not is_by_hand:
                wording = (
                    "optimizer.step gets gradients that are inf or NaN at a scale of {scale:g}. "
                )
                fact = Fact(wording + "The scaler would have skipped it.", **numbers)
                yield self._misuse(site, fact, _THROUGH_THE_SCALER)
        elif all(gradient.is_unscaled for gradient in known.values()):
            return
        elif now > 2 * left / scale and scale > 2:
            fact = Fact(
                "optimizer.step gets gradients of norm {now:.3g} that were scaled by {scale:g} and "
                "never unscaled. The true norm is {true:.3g}.",
                **numbers,
            )
            if is_by_hand:  # The factor may as well be a weight of the loss.
                harm = self._misuse(site, fact, "Divide the gradients by the scale first.")
                yield harm._replace(severity=Severity.POSSIBLE)
            else:
                yield self._misuse(site, fact, _THROUGH_THE_SCALER)
        # After unscaling by hand, hard but proper clipping shrinks them as much.
        elif _was_shrunk_while_scaled(left, now * scale, scale, was_clipped=False):
            fact = Fact(
                "the true gradients have norm {true:.3g}, but the optimizer gets {now:.2g}: they "
                "were shrunk while they were still scaled by {scale:g}.",
                **numbers,
            )
            remedy = "Divide the gradients by the scale exactly once, and clip them after that."
            yield self._misuse(site, fact, remedy)

    @override
    def on_crash(self, crash: Crash) -> Outcomes:
        call = crash.during
        if not isinstance(call, ScalerCall) or any(map(is_narrow, call.weights_with_gradients())):
            return
        frames = frames_of(crash.error)
        fact = Fact("the scaler refuses {op}: {error}", op=call.name, error=str(crash.error))
        remedy = (
            "In each step call scaler.scale(loss).backward(), at most one "
            "scaler.unscale_(optimizer), scaler.step(optimizer) and scaler.update()."
        )
        if isinstance(call.optimizer, torch.optim.Optimizer) and not call.weights_with_gradients():
            fact = Fact(
                "{refusal} No weight of {optimizer} has a gradient: {names:some}.",
                refusal=fact,
                optimizer=_title_of(call.optimizer, frames),
                names=[
                    self.run.stored.name_of(w) or "an unused tensor"
                    for w in weights_of(call.optimizer)
                ],
            )
            remedy = (
                "Step this optimizer only when the loss depends on its weights. If it should, look "
                "for a detach, a no_grad, an early zero_grad, or a model that was copied after the "
                "optimizer was made."
            )
        yield self._misuse(self.run.here(call.name)._replace(line=users_line(frames)), fact, remedy)

    def _take(self, optimizer: Any) -> dict[torch.Tensor, _Gradient]:
        """Remove and return the records of the gradients that this optimizer's step uses up."""
        taken = {w: self._gradients.pop(w) for w in weights_of(optimizer) if w in self._gradients}
        return {weight: gradient for weight, gradient in taken.items() if weight.grad is not None}

    def _misuse(self, site: Site, fact: Fact, remedy: str) -> Harm:
        site = site._replace(phase="optimizer", module="")
        evidence = Evidence(Cause.SCALER_MISUSE, site, fact, remedy=Fact(remedy))
        return Harm(evidence, Severity.MISUSE, step=site.step)


def _title_of(optimizer: torch.optim.Optimizer, frames: list[Position]) -> str:
    variable, kind = variable_holding(optimizer, frames), type(optimizer).__name__
    return f"`{variable}` ({kind})" if variable else f"this {kind}"


def _factors_as_powers(operation: Operation, scale: float) -> list[float]:
    """Return the operation's factors as powers of the loss scale.

    A product with the scale, or a division by it, gives 1. Its square gives 2.
    """
    if operation.name not in ("mul", "div", "reciprocal") or scale <= 1:
        return []
    factors = [value for value in operation.arguments.values() if isinstance(value, int | float)]
    factors += [t.item() for t in operation.reads() if t.numel() == 1 and not t.requires_grad]
    return [abs(math.log(factor, scale)) for factor in factors if 0 < factor < math.inf]


def _was_shrunk_while_scaled(left: float, now: float, scale: float, *, was_clipped: bool) -> bool:
    """Whether a gradient was wrongly made smaller while it was still scaled.

    Dividing by a count of batches or tokens is right at any scale, and so is a scaled limit.
    """
    if not 0 < now < left / max(8, math.sqrt(scale)) or left == math.inf:
        return False
    is_divided_by_the_scale = math.isclose(now * scale, left, rel_tol=1e-3)
    return was_clipped or is_divided_by_the_scale or now <= LIMITS.largest_clipping_norm


def _norms(known: dict[Any, _Gradient]) -> tuple[float, float]:
    """The norm that the backward pass left, and the present one."""
    left = math.hypot(*(gradient.norm for gradient in known.values()))
    return left, total_norm(floats_in([weight.grad for weight in known]))
