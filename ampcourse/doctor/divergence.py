"""Tell a run that is blown apart by its own updates from one that only lacks range."""

import math
from collections import deque
from collections.abc import Iterable
from itertools import pairwise

import torch

from ampcourse.doctor.casebook import Casebook, Entry, Harm
from ampcourse.doctor.measures import norm
from ampcourse.doctor.shadows import Suspect
from ampcourse.doctor.sites import Site


class Divergence:
    """An overflow is only the last stage when the loss, as fp32 gives it, had exploded before."""

    def __init__(self) -> None:
        self._first_loss: float | None = None
        self._losses: deque[float] = deque(maxlen=4)
        self._norms: dict[torch.Tensor, float] = {}  # Shortly before the loss rose
        self._next_weighing = 0
        self._onset: Site | None = None
        self._growth, self._peak = 1.0, 0.0
        self._updates_seen = -1
        self.last_update: Site | None = None
        self.updates, self.learning_rate = 0, math.nan

    def note_loss(self, loss: float, weights: Iterable[torch.Tensor], site: Site) -> None:
        """Only the first loss after each update counts, since a step may have several."""
        if self._updates_seen == self.updates:
            return
        if math.isfinite(loss) and (self._first_loss is None or self._rise(loss) < 3):
            self._first_loss = loss if self._first_loss is None else self._first_loss
            self._onset, self._peak = None, 0.0
            if self.updates >= self._next_weighing:
                self._norms = {weight: norm(weight) for weight in weights if weight.dim() > 1}
                self._next_weighing = self.updates + 8
        else:
            growth = max((norm(w) / old for w, old in self._norms.items() if old), default=1.0)
            if not math.isfinite(loss):  # It tells of the updates only if they were huge.
                if not 3 < growth < math.inf:
                    return
                loss = math.inf
            self._onset = self._onset or self.last_update or site
            self._growth, self._peak = growth, max(self._peak, loss)
        self._updates_seen = self.updates
        self._losses.append(loss)

    def _rise(self, loss: float) -> float:
        assert self._first_loss is not None
        return (loss - self._first_loss) / max(abs(self._first_loss), 1e-3)

    def _is_lasting(self) -> bool:
        """One odd batch can have a large loss too."""
        losses = list(self._losses)
        keeps_rising = len(losses) == 4 and all(a < b for a, b in pairwise(losses))
        was_high_before = len(losses) > 1 and self._rise(losses[-2]) > 3
        return self._growth > 3 or (was_high_before and (keeps_rising or self._growth > 1.5))

    def verdict(self, casebook: Casebook, *, has_failed: bool) -> Entry | None:
        if casebook.divergence_suspect and self._losses and self._rise(self._losses[-1]) > 0.5:
            suspect, how = casebook.divergence_suspect
            then = f"The loss grows from {self._first_loss:.3g} to {self._losses[-1]:.3g}."
            step = suspect.site.step
            return Entry(suspect, Harm.DIVERGENCE, step, step, 1, [*filter(None, [how]), then])
        limit = 10 if has_failed else 30  # Many runs get over a spike in their first steps.
        if self._onset is None or self._rise(self._losses[-1]) < limit or not self._is_lasting():
            return None
        text = f"the loss grows from {self._first_loss:.3g} to {self._peak:.3g}"
        if self._growth > 1.05:
            text += f", and a weight to {self._growth:.3g} times its norm"
        step = self._onset.step
        rate = f" from {self.learning_rate:g}" if math.isfinite(self.learning_rate) else ""
        suspect = Suspect(
            "not_precision",
            self._onset._replace(phase="optimizer", module=""),
            f"{text}. The updates do this, and no rounding is to blame for them.",
            fix=f"Lower the learning rate{rate}, warm it up or clip the gradients. "
            "More precision would only put off the inf.",
        )
        return Entry(suspect, Harm.DIVERGENCE, step, step)
