"""The run is blown apart by its own updates. An overflow is then only the last stage."""

import math
from collections import deque
from itertools import pairwise, zip_longest

import torch
from typing_extensions import override

from ampcourse.doctor.checks.base import Check, Outcomes
from ampcourse.doctor.events import Backward
from ampcourse.doctor.evidence import Cause, Evidence, Fact, Harm, RisingLoss, Severity
from ampcourse.doctor.loop.listener import Update
from ampcourse.doctor.loop.loss_scale import weights_in
from ampcourse.doctor.run import RunView
from ampcourse.doctor.thresholds import LIMITS
from ampcourse.tracing.measures import norm
from ampcourse.tracing.sites import Site
from ampcourse.tracing.tensors import floats_in

_UPDATES_BETWEEN_WEIGHINGS = 8


class Divergence(Check):
    hears_light_looks = True

    def __init__(self, run: RunView) -> None:
        super().__init__(run)
        self._first_loss: float | None = None
        self._losses: deque[float] = deque(maxlen=4)
        self._factors: list[float] = []  # The largest that each weight in the loss has been
        self._norms: dict[str, torch.Tensor] = {}  # Shortly before the loss rose
        self._next_weighing, self._updates_seen = 0, -1
        self._onset: Site | None = None
        self._last_update: Site | None = None
        self._growth, self._peak, self._rate = 1.0, 0.0, math.nan
        self._has_moved = self._has_met_an_inf = False

    @override
    def on_update(self, update: Update) -> Outcomes:
        self._last_update = self.run.here("step")
        rates = [group.get("lr", 0) for group in update.optimizer.param_groups]
        self._rate = max(
            (rate for rate in rates if isinstance(rate, int | float)), default=math.nan
        )
        return ()

    @override
    def on_backward_start(self, backward: Backward) -> Outcomes:
        """Note the loss. A step may have several, so only the first after an update counts."""
        self._has_met_an_inf |= not backward.is_finite
        if backward.loss is None or self._updates_seen == self.run.updates:
            return ()
        origins = map(self.run.ledger.suspect_in, floats_in([backward.loss]))
        if any(origin and origin.cause == Cause.BAD_INPUT for origin in origins):
            return ()
        loss = backward.value
        if math.isfinite(loss) and (
            self._has_new_weights(backward.loss) or self._first_loss is None
        ):
            # The largest, since an actor's loss may start near zero beside its critic's.
            self._first_loss = loss if self._first_loss is None else max(loss, self._first_loss)
        if math.isfinite(loss) and self._rise(loss) < LIMITS.high_loss:
            self._onset, self._peak = None, 0.0
            self._weigh()
        else:
            growths = self._growths()
            growth = max(growths, default=1.0)
            if not math.isfinite(loss):  # It tells of the updates only if they were huge.
                if not LIMITS.exploded_weights < growth < math.inf:
                    return ()
                loss = math.inf
            self._onset = self._onset or self._last_update or self.run.here("backward")
            self._growth, self._peak = growth, max(self._peak, loss)
            self._has_moved = any(abs(each - 1) > LIMITS.negligible_step for each in growths)
        self._updates_seen = self.run.updates
        self._losses.append(loss)
        return ()

    @override
    def on_backward_end(self, backward: Backward) -> Outcomes:
        # An overflow before the loss has risen is only the scaler's search for its scale.
        self._has_met_an_inf |= bool(backward.spoiler and self._onset)
        return ()

    def _has_new_weights(self, loss: torch.Tensor) -> bool:
        """Whether a term of the loss has a larger weight than ever before.

        A term whose weight warms up makes the loss rise, and makes it another loss.
        """
        pairs = list(zip_longest(weights_in(loss), self._factors, fillvalue=0.0))
        self._factors = [max(pair) for pair in pairs]
        return any(now > before for now, before in pairs)

    def _matrices(self) -> dict[str, torch.Tensor]:
        slots = self.run.stored.model_slots()
        return {s.name: s.tensor for s in slots if s.kind == "parameter" and s.tensor.dim() > 1}

    def _weigh(self) -> None:
        """Measure the weights' norms now and then. They stay on the device until needed."""
        if self.run.updates >= self._next_weighing:
            self._next_weighing = self.run.updates + _UPDATES_BETWEEN_WEIGHINGS
            matrices = self._matrices().items()
            self._norms = {name: torch.linalg.vector_norm(w.float()) for name, w in matrices}

    def _growths(self) -> list[float]:
        old = {name: size.item() for name, size in self._norms.items()}
        return [norm(w) / old[name] for name, w in self._matrices().items() if old.get(name)]

    def _rise(self, loss: float) -> float:
        assert self._first_loss is not None
        return (loss - self._first_loss) / max(abs(self._first_loss), 1e-3)

    def _is_lasting(self) -> bool:
        """Whether the high loss is a trend.

        One odd batch can have a large loss too, and so can a run that learns nothing.
        """
        losses = list(self._losses)
        keeps_rising = len(losses) == 4 and all(a < b for a, b in pairwise(losses))
        was_high = self._has_moved and len(losses) > 1 and self._rise(losses[-2]) > LIMITS.high_loss
        has_exploded = self._growth > LIMITS.exploded_weights
        return has_exploded or (was_high and (keeps_rising or self._growth > 1.5))

    @override
    def verdicts(self) -> Outcomes:
        if not self._losses:
            return
        rise, first = self._rise(self._losses[-1]), self._first_loss
        if rise > LIMITS.rising_loss:
            wording = "The loss grows from {first:.3g} to {last:.3g}."
            yield RisingLoss(Fact(wording, first=first, last=self._losses[-1]))
        limit = LIMITS.exploded_loss_before_inf if self._has_met_an_inf else LIMITS.exploded_loss
        if self._onset is None or rise < limit or not self._is_lasting():
            return
        wording = "the loss grows from {first:.3g} to {peak:.3g}"
        wording += ", and a weight to {growth:.3g} times its norm" if self._growth > 1.05 else ""
        wording += ". The updates do this, and no rounding is to blame for them."
        fact = Fact(wording, first=first, peak=self._peak, growth=self._growth)
        remedy = Fact(
            "Lower the learning rate{rate}, warm it up or clip the gradients. More precision would "
            "only put off the inf.",
            rate=Fact(" from {rate:g}", rate=self._rate) if math.isfinite(self._rate) else "",
        )
        site = self._onset._replace(phase="optimizer", module="")
        evidence = Evidence(Cause.NOT_PRECISION, site, fact, remedy=remedy)
        yield Harm(evidence, Severity.DIVERGENCE, step=site.step)
