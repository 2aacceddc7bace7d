"""Tell how much larger a weight's learning rate will be when its warm-up has ended."""

import torch
from torch.optim import Optimizer

from ampcourse.doctor.loop.stored import weights_of


class WarmUps:
    """Tells which learning rates are still warming up.

    A rate warms up while it rises, below the peak that a scheduler has noted in its group.
    """

    def __init__(self) -> None:
        self._rates: dict[tuple[Optimizer, int], tuple[int, float, float]] = {}
        self._growths: dict[torch.Tensor, float] = {}

    def note_update(self, optimizer: Optimizer, step: int) -> None:
        weights = iter(weights_of(optimizer))
        for number, group in enumerate(optimizer.param_groups):
            rate = float(group.get("lr") or 0)
            peak = float(group.get("max_lr") or group.get("initial_lr") or 0)
            seen_in, latest, earlier = self._rates.get((optimizer, number), (0, 0.0, 0.0))
            earlier = earlier if seen_in == step else latest  # A wrapper may step in several parts.
            self._rates[optimizer, number] = step, rate, earlier
            growth = peak / rate if earlier < rate < peak else 1.0
            self._growths |= {
                weight: growth for _, weight in zip(group["params"], weights, strict=False)
            }

    def growths(self, names: dict[torch.Tensor, str]) -> dict[str, float]:
        """Returns the factor for each named weight whose rate is still warming up."""
        return {
            names[w]: growth for w, growth in self._growths.items() if growth > 1 and w in names
        }
