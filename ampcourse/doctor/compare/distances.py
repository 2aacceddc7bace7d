"""How far apart two samples are, and how a stored tensor's course compares with fp32's."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ampcourse.doctor.compare.recording import Recording, Runs, Slot, Values
from ampcourse.doctor.compare.thresholds import LIMITS
from ampcourse.numerics.formats import SIXTEEN_BITS


def relative_error(values: Values, reference: Values) -> float:
    """Return the relative error, or inf for another shape or where only the reference is finite."""
    if values.shape != reference.shape:
        return math.inf
    is_mask = (reference < LIMITS.mask_below) & (values < LIMITS.mask_below)
    kept = np.isfinite(reference) & ~is_mask
    exact = reference[kept].astype(np.float64)
    error = np.linalg.norm(values[kept] - exact) / max(float(np.linalg.norm(exact)), 1e-30)
    return math.inf if math.isnan(error) else float(error)


class Share(NamedTuple):
    """How much there is of something, where the fp32 run counts as 1."""

    written: float
    control: float
    tolerance: float

    @property
    def has_parted(self) -> bool:
        return abs(self.written - 1) > self.tolerance


def share_of_movement(runs: Runs, slot: Slot, start: int, end: int) -> Share | None:
    """Return how much of the fp32 run's movement between two steps this run has made.

    Return None if there is nothing to go by.
    """
    written, wide, control = (movement(run, slot, start, end) for run in runs)
    if not _are_comparable(written, wide, control):
        return None
    if not slot.state:
        written = _with_what_is_kept(runs.written, slot, start, end, wide)
    # Stochastic rounding may by chance leave a small tensor where it was, with no scatter to see.
    variances = np.abs(wide) * gaps(runs.written, slot, end)
    return _share(written, wide, control, LIMITS.movement_error, variances)


def share_of_size(runs: Runs, slot: Slot, step: int) -> Share | None:
    """Return how a 16-bit tensor's size compares with the fp32 run's.

    A decay that 16 bits lose is a small part of each movement, but adds up in the size.
    """
    samples = [stored for run in runs if (stored := run.stored_after(step).get(slot))]
    if len(samples) < len(runs) or samples[0].dtype not in SIXTEEN_BITS:
        return None
    written, wide, control = (stored.values for stored in samples)
    if not _are_comparable(written, wide, control):
        return None
    return _share(written, wide, control, LIMITS.size_error, np.zeros_like(wide))


def _are_comparable(written: Values, wide: Values, control: Values) -> bool:
    if not (written.size == wide.size and wide.any() and np.isfinite(written + wide).all()):
        return False
    return relative_error(control, wide) <= LIMITS.chaos


def _share(written: Values, wide: Values, control: Values, floor: float, least: Values) -> Share:
    """Return how far each run has gone in the fp32 run's direction.

    Unbiased rounding can make a vector far longer, but adds nothing in that direction.

    `least` is the least variance to assume for each element.
    """
    direction = wide / np.square(wide, dtype=np.float64).sum()
    along, along_control = float(written @ direction), float(control @ direction)
    variances = np.maximum(np.square(written - along * wide, dtype=np.float64), least)
    deviation = math.sqrt(variances @ np.square(direction))
    # A vector that chaos turns aside loses about the square of its error in the old direction.
    of_control = max(abs(along_control - 1), relative_error(control, wide) ** 2)
    allowed = LIMITS.share_margin * of_control + LIMITS.deviations * deviation
    return Share(along, along_control, floor + allowed)


def _with_what_is_kept(run: Recording, slot: Slot, start: int, end: int, exact: Values) -> Values:
    """Return a weight's movement, with what its optimizer keeps for later.

    An optimizer's state may hold what has not arrived yet: a compensation or a master weight.
    """
    moved = movement(run, slot, start, end)
    sums = []
    for other in run.stored_after(end):
        if other.name == slot.name and other.state:
            kept = movement(run, other, start, end)
            sums += [moved + kept, moved - kept, kept] if kept.size == moved.size else []
    # To be merely closer proves nothing: zero is closer than stochastic rounding's leaps are.
    limit = min(LIMITS.chaos, relative_error(moved, exact) / 2)
    return next((each for each in sums if relative_error(each, exact) < limit), moved)


def movement(run: Recording, slot: Slot, start: int, end: int) -> Values:
    """Return a tensor's change between two steps.

    It is empty for a tensor that is gone or has changed its shape.
    """
    before, after = run.stored_after(start).get(slot), run.stored_after(end).get(slot)
    if after is None or (before and before.values.shape != after.values.shape):
        return np.empty(0, np.float32)
    return after.values - before.values if before else after.values


def gaps(run: Recording, slot: Slot, step: int) -> Values:
    """Return the distance from each stored value to the next of its type, or up to twice that."""
    stored = run.stored_after(step)[slot]
    return np.abs(stored.values) * np.float32(torch.finfo(stored.dtype).eps)
