"""Stored tensors that hold inf or NaN, and so carry the harm into later steps."""

from dataclasses import replace

import torch

from ampcourse.doctor.casebook import Casebook, Harm
from ampcourse.doctor.measures import is_finite, largest, share
from ampcourse.doctor.operations import is_narrow, widened
from ampcourse.doctor.shadows import Ledger, Suspect
from ampcourse.doctor.sites import Site
from ampcourse.doctor.stored import Slot, StoredTensors


class Poison:
    def __init__(self, stored: StoredTensors, ledger: Ledger, casebook: Casebook) -> None:
        self._stored, self._ledger, self._casebook = stored, ledger, casebook
        self._known: set[str] = set()

    def take_stock(self, site: Site) -> None:
        """For what happened before the first step, or in steps that were not watched."""
        for slot in self._stored.slots():
            if not is_finite(slot.tensor) and str(slot) not in self._known:
                self._known.add(str(slot))
                # A buffer may hold infinities on purpose, as a mask or a minimum so far does.
                if slot.kind == "state" or "running_" in slot.name or slot.tensor.isnan().any():
                    self._casebook.add(_broken_already(site, slot), Harm.POISONED, "", site.step)

    def broken_already(self, site: Site, tensor: torch.Tensor) -> Suspect | None:
        storage = tensor.untyped_storage()
        found = (s for s in self._stored.slots() if s.tensor.untyped_storage() is storage)
        slot = next((slot for slot in found if not is_finite(slot.tensor)), None)
        return slot and _broken_already(site, slot)

    def judge(self, slots: list[Slot], site: Site, spoiled_loss: Suspect | None) -> bool:
        """Call it when a step ends. Returns whether the step has ruined the weights."""
        bad = {str(slot): slot for slot in slots if not is_finite(slot.tensor)}
        for name in self._known - bad.keys():
            self._casebook.note_mended(name)
        newly_bad = [slot for name, slot in bad.items() if name not in self._known]
        self._known = set(bad)
        ruined = [slot for slot in newly_bad if slot.kind == "parameter"]
        for slot in ruined:
            suspect = spoiled_loss or self._ledger.suspect_in(slot.tensor)
            suspect = self._stored.named(suspect or _unseen_write(site, slot), slot, slots)
            text = f"{len(ruined)} of the parameters hold inf or NaN afterwards."
            self._casebook.add(suspect, Harm.NONFINITE, text, site.step)
        for slot in [] if ruined else newly_bad:
            trace = self._ledger.get(slot.tensor)
            origin, written_at = (trace.suspect, trace.written_at) if trace else (None, None)
            if not (origin and origin.is_intended):
                poisoned = _poisoned(slot, origin, written_at or site)
                self._casebook.add(
                    poisoned, Harm.POISONED, "", site.step, stored=str(slot), origin=origin
                )
        return bool(ruined)


def _poisoned(slot: Slot, origin: Suspect | None, site: Site) -> Suspect:
    text = f"{slot} keeps {share(~widened(slot.tensor).isfinite())} inf or NaN after the step."
    if origin:
        place = f" in {origin.site.module}" if origin.site.module else ""
        text += f" It began{place}: {origin.evidence}"
    if origin and origin.cause == "overflow" and origin.site is site and is_narrow(slot.tensor):
        fix = f"Keep {slot} in float32, and go back to a checkpoint or reset it."
        if slot.kind == "state":
            fix = "Give the optimizer float32 weights, by autocast or ampcourse.MasterWeights."
        elif "running_" in slot.name:
            fix = "Keep the norms in float32, as ampcourse.half_with_float_norms does."
    elif slot.kind == "state":
        fix = "Skip a step whose gradients are not finite or are huge, and reset this state."
    else:
        fix = (
            "A GradScaler protects only the weights. Restore the buffers after a step whose loss "
            "is not finite, as ampcourse.Guard does, and reset those that are spoiled."
        )
    site = site if site.module and slot.kind == "buffer" else site._replace(module=slot.name)
    return Suspect("poisoned_state", site, text, slot.tensor.dtype, fix=fix)


def _broken_already(site: Site, slot: Slot) -> Suspect:
    values = widened(slot.tensor)
    text = f"{slot} holds {share(~values.isfinite())} inf or NaN when the step begins."
    fix = "Go back to a checkpoint, and watch the steps that follow it."
    suspect = Suspect("poisoned_state", site._replace(module=slot.owner), text, fix=fix)
    if (
        slot.tensor.dtype == torch.float16
        and slot.kind != "state"
        and not values.isnan().any()
        and "running_" not in slot.name
    ):
        fix = f"If a cast to float16 did this, keep {slot} in float32 or use bfloat16."
        text += f" Its largest finite value is {largest(values):.3g}."
        return replace(suspect, cause="overflow", evidence=text, fix=fix, dtype=torch.float16)
    return suspect


def _unseen_write(site: Site, slot: Slot) -> Suspect:
    text = f"the float32 update of {slot} is inf or NaN, although its gradient was finite."
    site = site._replace(phase="optimizer", module=slot.name, op="step")
    return Suspect("not_precision", site, text, is_unsure=True)
