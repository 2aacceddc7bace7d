"""The metrics of one pass over a loader."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ampcourse._containers import map_tensors
from ampcourse.precision.gradients import widened
from ampcourse.training import ranks
from ampcourse.training.handlers import Outcome

_MOST_UNREAD = 1000


class Tally:
    """Adds up on the host, since not every device has float64, and seldom, since that waits.

    `own` has the user's metrics: functions of (output, target), or objects like torchmetrics'.
    """

    def __init__(self, own: Mapping[str, Any], criterion: Any, device: torch.device) -> None:
        self._criterion = criterion
        self._objects = {name: each for name, each in own.items() if hasattr(each, "compute")}
        self._functions = {name: each for name, each in own.items() if name not in self._objects}
        self._unread: list[tuple[str, Any, int, Any]] = []
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # Over, and under
        for metric in self._objects.values():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(device)

    @torch.no_grad()
    def add(self, outcome: Outcome, target: Any, examples: int) -> None:
        values = {"loss": outcome.loss, **outcome.metrics}
        if self._functions or self._objects:
            output = map_tensors(lambda tensor: widened(tensor.detach()), outcome.output)
            values |= {name: metric(output, target) for name, metric in self._functions.items()}
            for metric in self._objects.values():
                metric.update(output, target)
        self._unread += [(name, _number(name, v), examples, examples) for name, v in values.items()]
        is_taken = "accuracy" in values or "accuracy" in self._objects
        if not is_taken and (counts := self._count_right(outcome.output, target)):
            self._unread.append(("accuracy", counts[0], 1, counts[1]))
        if len(self._unread) > _MOST_UNREAD:
            self._read()

    def loss_so_far(self) -> float:
        over, under = self._read()["loss"]
        return over / under if under else float("nan")

    def over_all_ranks(self) -> dict[str, float]:
        """Return each metric's mean over all ranks. There are none if there was no batch."""
        shares = ranks.gathered(dict(self._read()))
        means = {}
        for name in dict.fromkeys(name for share in shares for name in share):
            over, under = map(sum, zip(*(s[name] for s in shares if name in s), strict=True))
            if under:
                means[name] = over / under
        objects = self._objects.items() if means else ()
        return means | {name: float(_number(name, metric.compute())) for name, metric in objects}

    def _read(self) -> dict[str, list[float]]:
        for name, value, factor, weight in self._unread:
            self._sums[name][0] += float(value) * factor
            self._sums[name][1] += float(weight)
        self._unread = []
        return self._sums

    def _count_right(self, output: Any, target: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
        """The right predictions and all predictions, if the model is a classifier."""
        if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
            return None
        if output.dim() == target.dim() + 1 and not target.is_floating_point():
            if output.dim() < 2 or output.shape[1] < 2 or target.shape != output[:, 0].shape:
                return None
            judged = target != getattr(self._criterion, "ignore_index", -100)
            right = (output.argmax(dim=1) == target) & judged
        elif isinstance(self._criterion, nn.BCEWithLogitsLoss):
            right = (output > 0) == (target > 0.5)
            judged = torch.ones_like(right)
        else:
            return None
        return right.sum(), judged.sum()


def _number(name: str, value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach()
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f'The metric "{name}" must be one number, but is {value!r}.') from None
