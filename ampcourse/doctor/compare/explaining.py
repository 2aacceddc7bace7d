"""Put into words what parted, why if the recordings show it, and what to do about it."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ampcourse.doctor.compare.distances import gaps, movement, relative_error
from ampcourse.doctor.compare.partings import Parting
from ampcourse.doctor.compare.recording import Runs, Slot
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.doctor.evidence import AUTOCAST, Cause
from ampcourse.doctor.report import Finding
from ampcourse.doctor.shadows.suspects import TURN_OFF_TF32
from ampcourse.numerics.formats import SIXTEEN_BITS

_SCALE = "Add a GradScaler or raise its scale, or use bfloat16."
_STORE = (
    f"Store it in float32. In place of 16-bit weights, use {AUTOCAST}. Or wrap the optimizer in "
    "ampcourse.MasterWeights or ampcourse.KahanUpdates, which also keep its state in float32."
)
_NARROW_AUTOCAST = "Put only the forward pass and the loss under autocast."
_LOOK_CLOSELY = "Let the doctor look at every step, to find the line where the inf or NaN begins."
_SEARCH = (
    "Compute the loss, and then one part of the model after another, in float32 with "
    "ampcourse.set_precision, until the runs agree."
)


class Explanation(NamedTuple):
    cause: Cause
    phase: str
    reason: str
    fix: str


def finding_for(partings: list[Parting], runs: Runs) -> Finding:
    """Make a finding of the first parting. The first of each other kind is a consequence."""
    first = partings[0]
    kinds: dict[str, list[Parting]] = {}
    for parting in partings:
        kinds.setdefault(_kind(parting), []).append(parting)
    evidence, *consequences = map(_described, kinds.values())
    cause, phase, reason, fix = _explained(partings, runs)
    return Finding(
        cause=cause.value,
        phase=phase,
        module=first.slot.name if first.slot else "",
        op="",
        step=first.step,
        location="",
        evidence=f"{evidence} {reason}".strip(),
        fix=fix,
        consequences=tuple(consequences),
    )


def _kind(parting: Parting) -> str:
    if not parting.slot:
        return parting.what
    return "optimizer states" if parting.slot.state else "weights and buffers"


def _subject(slot: Slot) -> str:
    return f"The optimizer state {slot.state} of {slot.name}" if slot.state else slot.name


def _described(partings: list[Parting]) -> str:
    first = partings[0]
    parted = f"parted from the float32 run in step {first.step}"
    if not first.slot:
        gap = f"{first.written:.1%} off" if math.isfinite(first.written) else "not finite"
        return (
            f"The {first.what} {parted}: {gap} in step {first.last_step}, where rounding alone "
            f"gives {first.control:.1%}."
        )
    share = (
        f"in steps {first.start + 1} to {first.last_step} it made {first.written:z.0%}"
        if first.what == "movement"
        else f"after step {first.last_step} it had {first.written:z.0%}"
    )
    count = f" Of the {_kind(first)}, {len(partings)} parted." if len(partings) > 1 else ""
    return (
        f"{_subject(first.slot)} {parted}: {share} of that run's {first.what}, where "
        f"rounding alone gives {first.control:z.0%}.{count}"
    )


def _explained(partings: list[Parting], runs: Runs) -> Explanation:
    first = partings[0]
    if not math.isfinite(first.written):
        return Explanation(Cause.DRIFT, "forward", "", _LOOK_CLOSELY)
    if first.what == "first loss" and first.control > LIMITS.first_loss_error:
        reason = "The weights are still equal there, so rounding the products' operands does this."
        lines = "\n    ".join(sorted(switch.value for switch in runs.written.tf32))
        fix = _SEARCH if runs.wide.types or not lines else TURN_OFF_TF32.format(line=lines)
        return Explanation(Cause.LOST_RESOLUTION, "forward", reason, fix)
    slot = first.slot
    if slot and (found := _lost_gradient(first, slot, runs) or _stored_coarsely(first, slot, runs)):
        return found
    if runs.written.updates_under_autocast:
        reason = "The optimizer steps inside an autocast block, whose cache may keep old weights."
        return Explanation(Cause.DRIFT, "forward", reason, _NARROW_AUTOCAST)
    phase = "backward" if slot else "forward"
    # Outputs feel the errors of all layers together, so they may part before any one weight does.
    for later in partings[1:]:
        if later.slot and (found := _stored_coarsely(later, later.slot, runs)):
            reason = f"{_subject(later.slot)} parts too, and may be the source. {found.reason}"
            return Explanation(Cause.DRIFT, phase, reason, found.fix)
    if furthest := _furthest_in_16_bits(runs, first.step):
        reason = f"{_subject(furthest)} changes, is stored in 16 bits, and may be the source."
        return Explanation(Cause.DRIFT, phase, reason, _STORE)
    return Explanation(Cause.DRIFT, phase, "", _SEARCH)


def _furthest_in_16_bits(runs: Runs, since: int) -> Slot | None:
    """Return the changing 16-bit tensor that has ended furthest from the fp32 run's."""
    ends = [step for step in range(since, len(runs.wide.steps) + 1) if runs.wide.stored_after(step)]
    ours, exact = (run.stored_after(max(ends, default=0)) for run in runs[:2])
    errors = {
        slot: relative_error(stored.values, exact[slot].values)
        for slot, stored in ours.items()
        if slot in exact and stored.dtype in SIXTEEN_BITS
        if movement(runs.wide, slot, 0, max(ends, default=0)).any()
    }
    return max(errors, key=errors.__getitem__, default=None)


def _lost_gradient(first: Parting, slot: Slot, runs: Runs) -> Explanation | None:
    ours, exact = (run.stored_after(first.step)[slot].gradient for run in runs[:2])
    if not (ours and exact and ours.zeros > exact.zeros + LIMITS.lost_gradients):
        return None
    reason = f"Of its gradient, {ours.zeros:.0%} is zero, against {exact.zeros:.0%} in float32"
    # A saturated activation also gives zeros, whatever the gradient's size, and no scale helps.
    if torch.float16 in runs.wide.types and exact.median < torch.finfo(torch.float16).tiny:
        reason += f", where its median is {exact.median:.1e}, below float16's normal numbers."
        return Explanation(Cause.UNDERFLOW, "backward", reason, _SCALE)
    return Explanation(Cause.DRIFT, "backward", f"{reason}.", _SEARCH)


def _stored_coarsely(first: Parting, slot: Slot, runs: Runs) -> Explanation | None:
    dtype = runs.written.stored_after(first.step)[slot].dtype
    if dtype not in SIXTEEN_BITS:
        return None
    reason = f"It is stored in {str(dtype).removeprefix('torch.')}"
    ours, exact = (movement(run, slot, first.start, first.last_step) for run in runs[:2])
    if ours.size == exact.size and exact.any():
        each_step = np.abs(exact) / (first.last_step - first.start)
        is_lost = (ours == 0) & (each_step < gaps(runs.written, slot, first.last_step) / 2)
        if (lost := is_lost[exact != 0].mean()) > LIMITS.lost_updates:
            reason += f", and {lost:.0%} of its values stood still, since their updates round away."
            return Explanation(Cause.LOST_UPDATE, "optimizer", reason, _STORE)
    if first.what == "size" and first.written > 1:
        reason += ", where a slow decay may round away"
    return Explanation(Cause.DRIFT, "optimizer", f"{reason}.", _STORE)
