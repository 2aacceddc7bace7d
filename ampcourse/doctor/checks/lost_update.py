"""What a step should have changed in a stored tensor did not arrive, or arrived wrong."""

from dataclasses import dataclass
from functools import partial

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.checks.changes import Changes, History, Write, placed_in
from ampcourse.doctor.checks.warm_up import WarmUps
from ampcourse.doctor.events import Scan
from ampcourse.doctor.evidence import (
    OUT_OF_RANGE,
    Cause,
    Evidence,
    Fact,
    Harm,
    Note,
    Recovery,
    Remedy,
    Severity,
)
from ampcourse.doctor.loop.listener import Update
from ampcourse.doctor.loop.stored import Slot
from ampcourse.doctor.run import Look, RunView
from ampcourse.doctor.shadows.ledger import LedgerView
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.precision.optimizer import wrapper_of
from ampcourse.precision.wide_updates import WideUpdates
from ampcourse.tracing.measures import gap, is_finite, norm, rms, share
from ampcourse.tracing.operations import Operation
from ampcourse.tracing.tensors import is_narrow, widened


@dataclass(eq=False)
class _Change:
    slot: Slot
    write: Write
    history: History
    meant: torch.Tensor
    made: torch.Tensor
    suspect: Evidence | None

    def note_in_history(self) -> bool:
        """Returns whether any change was meant."""
        if size := norm(self.meant):
            self.history.looks.append((size**2, _share_along(self.meant, self.made) * size**2))
            self.history.peak = max(self.history.peak, rms(self.meant))
        return size > 0

    def matters(self, usual_update: float) -> bool:
        meant, eps = rms(self.meant), torch.finfo(self.write.tensor.dtype).eps
        is_large = meant >= LIMITS.least_change * rms(self.write.before)
        if self.slot.kind == "parameter":
            fp32_gap = torch.finfo(torch.float32).eps * rms(self.write.before)
            return is_large or meant >= max(usual_update / 10, fp32_gap)
        # A tensor that is replaced rather than added to, as Kahan's remainder is, has lost nothing.
        if meant >= rms(self.write.before) / 2:
            return False
        # An average stops within half a gap, over its rate, of its goal. It may also have arrived.
        stops_near_its_goal = self.write.rate > eps / 2 / 0.1
        return is_large and not stops_near_its_goal and meant >= self.history.peak / 5

    def kept_if_larger(self, times: float) -> float:
        """Returns the share that would arrive of a change so many times as large."""
        before, meant = widened(self.write.before).reshape(self.meant.shape), times * self.meant
        return _share_along(meant, widened((before + meant).to(self.write.tensor.dtype)) - before)

    def is_kept_in(self, others: list[torch.Tensor], ledger: LedgerView) -> bool:
        """Whether another tensor took up what was rounded off, as in Kahan's summation."""
        dropped = self.meant - self.made
        for other in others:
            is_candidate = other is not self.write.tensor and other.shape == dropped.shape
            if is_candidate and (shadow := ledger.shadow(other)) is not None:
                taken = widened(other) - shadow
                if min(norm(dropped - taken), norm(dropped + taken)) < norm(dropped) / 2:
                    return True
        return False


class LostUpdate(Check):
    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._changes, self._warm_ups = Changes(run), WarmUps()
        self._losing: dict[str, Evidence] = {}  # By the name of a tensor that has lost updates
        # Such as a bias before a norm, whose true gradient is zero.
        self._with_noise_for_a_gradient: set[str] = set()
        # The weights of MasterWeights, KahanUpdates and StochasticUpdates, which lose no update.
        self._protected: set[str] = set()

    @override
    def on_step_start(self) -> Outcomes:
        self._changes.begin()
        return ()

    @override
    def on_operation(self, operation: Operation) -> Outcomes:
        if self.run.look == Look.CLOSE and operation.site.phase != "backward":
            self._changes.note(operation)
        return ()

    @override
    def on_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> Outcomes:
        if (trace := self.run.ledger.get(gradient)) and not trace.suspect and trace.error > 1:
            self._with_noise_for_a_gradient.add(self.run.stored.name_of(weight))
        return ()

    @override
    def on_update(self, update: Update) -> Outcomes:
        self._warm_ups.note_update(update.optimizer, self.run.step)
        if isinstance(wrapper := wrapper_of(update.optimizer), WideUpdates):
            self._protected.update(map(self.run.stored.name_of, wrapper.model_weights()))
        return ()

    @override
    def on_step_end(self, end: Scan) -> Outcomes:
        changes, ledger = [], self.run.ledger
        is_judged = self.run.look == Look.CLOSE and not end.ruined
        for slot, write, history in self._changes.of_the_step(end.slots) if is_judged else ():
            trace, shadow = ledger.get(write.tensor), ledger.shadow(write.tensor)
            # A rounded copy of an fp32 master has lost nothing.
            if not trace or shadow is None or (trace.copied_from and trace.copied_from()):
                continue
            before = widened(write.before).reshape(shadow.shape)
            meant, made = shadow - before, widened(write.tensor) - before
            if is_finite(meant) and is_finite(made):
                changes.append(_Change(slot, write, history, meant, made, trace.suspect))
            elif trace.suspect and slot.kind == "other" and trace.suspect.site is write.site:
                yield Harm(trace.suspect, Severity.NONFINITE, Fact("It stays so."))
        yield from self._judge(changes, end.slots)
        self._changes.clear()
        self._with_noise_for_a_gradient.clear()

    def _judge(self, changes: list[_Change], slots: list[Slot]) -> Outcomes:
        usual = max((rms(c.meant) for c in changes if c.slot.kind == "parameter"), default=0.0)
        # An optimizer makes its state in its first step, so there is no change of that yet.
        states = [self.run.samples.of(slot.tensor) for slot in slots if slot.kind == "state"]
        keepers = [change.write.tensor for change in changes if change.slot.kind != "state"]
        is_kept = partial(_Change.is_kept_in, others=states + keepers, ledger=self.run.ledger)
        lost, rest = [], []
        for change in changes:
            if change.slot.name in self._with_noise_for_a_gradient or not change.note_in_history():
                continue
            suspect, is_weight = change.suspect, change.slot.kind == "parameter"
            if suspect and suspect.cause in OUT_OF_RANGE:  # Then no rounding is to blame.
                if is_weight:
                    yield from _wrong_update(
                        change, placed_in(self.run, suspect, change.slot, slots)
                    )
            elif is_narrow(change.write.tensor) and change.slot.name not in self._protected:
                is_short = change.history.kept() < LIMITS.partly_lost and change.matters(usual)
                if is_short and not is_kept(change):
                    lost.append(change)
                elif is_weight and change.write.lost_decay and not is_short:
                    rest.append(change)
        # Among those that lost about as much, the first parameter leads.
        lost.sort(key=lambda c: (c.slot.kind != "parameter", max(0.1, round(c.history.kept(), 1))))
        growths = self._warm_ups.growths(self.run.stored.parameters)
        for change in lost:
            yield from self._judge_short_change(change, growths.get(change.slot.name, 1.0))
        for change in rest:
            if change.slot.name not in growths and not is_kept(change):
                yield from _lost_decay(change)
        for change in changes:
            evidence = self._losing.get(str(change.slot))
            if evidence and change.history.looks and change.history.kept() >= LIMITS.lost:
                yield Recovery(evidence)

    def _judge_short_change(self, change: _Change, growth: float) -> Outcomes:
        """Judges a change that arrives only in part. The rate will yet rise by `growth` times."""
        name, kept = str(change.slot), change.history.kept()
        if change.slot.kind == "parameter" and growth > 1:
            later = change.kept_if_larger(growth)
            if kept < LIMITS.lost <= later:
                wording = (
                    "While the learning rate warms up, {name} keeps only {kept:.0%} of its update. "
                    "At the full rate it would keep {later:.0%}."
                )
                yield Note(Fact(wording, name=name, kept=max(0, kept), later=later))
                return
        if kept < LIMITS.lost:
            self._losing[name] = _lost(change)
            yield Harm(self._losing[name], Severity.LOST_UPDATES)
        elif change.slot.kind == "parameter":
            wording = (
                "Rounding takes a part of the updates, first of {name}, which keeps {kept:.0%}."
            )
            yield Note(Fact(wording, name=name, kept=kept))


def _share_along(meant: torch.Tensor, made: torch.Tensor) -> float:
    size = norm(meant)
    return torch.dot((meant / size).flatten(), (made / size).flatten()).item()


def _wrong_update(change: _Change, suspect: Evidence) -> Outcomes:
    times = norm(change.made) / norm(change.meant)
    wording = "The update of {name} is {times:.2g} times what float32 gives."
    fact = Fact(wording, name=str(change.slot), times=times)
    if not LIMITS.lost < times < LIMITS.wild_step:
        yield Harm(suspect, Severity.WRONG_VALUES, fact)
    elif times > 1 / LIMITS.lost:  # Many runs survive steps that are too long.
        yield Note(Fact("{fact} The reason: {reason}", fact=fact, reason=suspect.fact))
    if times > LIMITS.long_step:
        yield Harm(suspect, Severity.POSSIBLE, fact)


def _lost(change: _Change) -> Evidence:
    slot, site, dtype = change.slot, change.write.site, change.write.tensor.dtype
    size = widened(change.write.before).abs().median().item()
    fact = Fact(
        "{name} should change by about {meant:.2g}, but its values are about {size:.3g}, where "
        "{dtype} numbers are {gap:.2g} apart. {still}{of} do not move, and {kept:.0%} of the "
        "change arrives.",
        name=str(slot),
        meant=rms(change.meant),
        size=size,
        dtype=dtype,
        gap=gap(size, dtype),
        still=share((change.made == 0) & (change.meant != 0)),
        of=" sampled values" if change.made.numel() < slot.tensor.numel() else "",
        kept=max(0, change.history.kept()),
    )
    if slot.kind == "parameter" or not site.module:
        site = site._replace(module=slot.name)
    remedy: Fact | Remedy = Remedy.MORE_PRECISION
    if slot.kind in ("buffer", "other"):
        wording = "Keep {name} in float32, and cast a copy where {dtype} is needed."
        remedy = Fact(wording, name=str(slot), dtype=dtype)
    return Evidence(Cause.LOST_UPDATE, site, fact, dtype, remedy=remedy)


def _lost_decay(change: _Change) -> Outcomes:
    """Judges a weight decay that is lost in every step, while the rest of the update arrives."""
    decay, dtype = change.write.lost_decay, change.write.tensor.dtype
    assert decay
    part = decay.size / rms(change.meant)
    fact = Fact(
        "{name} is multiplied by 1 - {rate:.2g}, as for weight decay. In {dtype} that changes no "
        "value, so this part of the update, {part:.2%} of it, never arrives.",
        name=str(change.slot),
        rate=1 - decay.factor,
        dtype=dtype,
        part=part,
    )
    if part >= LIMITS.lost_part:
        site = change.write.site._replace(module=change.slot.name, op="mul_")
        evidence = Evidence(Cause.LOST_UPDATE, site, fact, dtype, needs_many_looks=True)
        yield Harm(evidence, Severity.LOST_UPDATES)
    elif part >= LIMITS.notable_part:
        yield Note(fact)
