"""Find what parted from the fp32 run by more than rounding alone explains."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ampcourse.doctor.compare.distances import relative_error, share_of_movement, share_of_size
from ampcourse.doctor.compare.recording import Runs, Slot
from ampcourse.doctor.compare.thresholds import LIMITS

Result = Literal["outputs", "loss"]


class Parting(NamedTuple):
    what: Result | Literal["first loss", "movement", "size"]
    step: int
    last_step: int  # The two figures are from here.
    written: float  # A stored tensor's share, and otherwise a relative error
    control: float
    slot: Slot | None = None
    start: int = 0  # The step after which the last movement began


def errors_of(what: Result, runs: Runs, steps: int) -> list[list[float]]:
    """Return each step's error against fp32, for the run as written and for the control."""
    exact = runs.wide.steps[:steps]
    # A loss may come close to zero, where any difference would look large.
    sizes = [abs(step.loss) for step in exact if math.isfinite(step.loss)]
    size = float(np.mean(sizes)) if sizes else 0.0
    errors = [
        [
            relative_error(ours.outputs, theirs.outputs)
            if what == "outputs"
            else abs(ours.loss - theirs.loss) / max(abs(theirs.loss), size, 1e-30)
            for ours, theirs in zip(run.steps, exact, strict=False)
        ]
        for run in (runs.written, runs.control)
    ]
    return [[math.inf if math.isnan(error) else error for error in each] for each in errors]


def result_partings(what: Result, errors: list[float], of_control: list[float]) -> list[Parting]:
    beyond = []
    for done, error in enumerate(errors):
        usual = max(filter(math.isfinite, of_control[: done + 1 + LIMITS.head_start]), default=0)
        beyond.append(error > max(LIMITS.output_error, LIMITS.output_margin * usual))
    # In a long run, chaos now and then makes an excursion that the control happens to miss.
    if not (found := _lasting(beyond, int(LIMITS.excursion * len(beyond)))):
        return []
    return [Parting(what, found[0] + 1, found[-1] + 1, errors[found[-1]], of_control[found[-1]])]


def first_loss_partings(errors: list[float], of_control: list[float]) -> list[Parting]:
    """Return a parting if the loss is far from fp32's from the very first step.

    Where rounding the products is itself the harm, the control has it too, and would hide it.
    """
    first = errors[: LIMITS.persistence]
    if len(first) < LIMITS.persistence or min(first) <= LIMITS.first_loss_error:
        return []
    return [Parting("first loss", 1, 1, errors[0], of_control[0])]


def stored_partings(runs: Runs, steps: int) -> tuple[list[Parting], bool]:
    """Return the stored tensors' partings, and whether any weight was followed for long enough."""
    ends = [step for step in range(1, steps + 1) if runs.wide.stored_after(step)]
    # Movement is taken over the latter half of the steps so far, so late harm is not diluted.
    starts = {end: max(step for step in (0, *ends) if step <= end // 2) for end in ends}
    partings, has_judged = [], False
    for slot in runs.wide.stored_after(ends[-1]) if ends else ():
        movements = {e: s for e in ends if (s := share_of_movement(runs, slot, starts[e], e))}
        sizes = {e: s for e in ends if (s := share_of_size(runs, slot, e))}
        has_judged |= len(movements) >= LIMITS.persistence and not slot.state
        # Whatever moves wrongly ends up with a wrong size too, which is then no news.
        for shares in (movements, sizes):
            if found := _lasting([share.has_parted for share in shares.values()]):
                first, last = list(shares)[found[0]], list(shares)[found[-1]]
                what: Literal["movement", "size"] = "size" if shares is sizes else "movement"
                written, control, _ = shares[last]
                partings.append(Parting(what, first, last, written, control, slot, starts[last]))
                break
    # Among those of one step, a weight says more to the reader than its optimizer's state.
    partings.sort(key=lambda each: (bool(each.slot and each.slot.state), -abs(each.written - 1)))
    return partings, has_judged


def _lasting(beyond: Sequence[bool], length: int = 0) -> range:
    """The first stretch that persists, and has this length or reaches the end. It may be empty."""
    for first in range(len(beyond) - LIMITS.persistence + 1):
        if all(beyond[first : first + max(LIMITS.persistence, length)]):
            return range(first, [*beyond, False].index(False, first))
    return range(0)
