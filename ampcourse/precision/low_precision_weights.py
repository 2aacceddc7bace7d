"""Optimizers for a model whose weights are 16-bit.

Each wraps any torch optimizer and takes its place. With a `loss_scale`, which fp16 needs, call
`optimizer.backward(loss)` in place of `loss.backward()`.
"""

from torch.optim import Optimizer

from ampcourse.precision.optimizer import MixedOptimizer, scaler_for
from ampcourse.precision.policy import parse_loss_scale
from ampcourse.precision.updates import Kahan, Masters, Stochastic


class MasterWeights(MixedOptimizer):
    """Updates an fp32 copy of each weight. Made before model.half(), it keeps all digits."""

    def __init__(self, optimizer: Optimizer, loss_scale: float | str | None = None) -> None:
        super().__init__(optimizer, scaler_for(optimizer, parse_loss_scale(loss_scale)), Masters())


class KahanUpdates(MixedOptimizer):
    """Carries each rounding error over to the next update, in 2 bytes a weight."""

    def __init__(self, optimizer: Optimizer, loss_scale: float | str | None = None) -> None:
        super().__init__(optimizer, scaler_for(optimizer, parse_loss_scale(loss_scale)), Kahan())


class StochasticUpdates(MixedOptimizer):
    """Rounds each new weight up or down at random, so that small updates arrive on average."""

    def __init__(
        self, optimizer: Optimizer, loss_scale: float | str | None = None, seed: int = 0
    ) -> None:
        scaler = scaler_for(optimizer, parse_loss_scale(loss_scale))
        super().__init__(optimizer, scaler, Stochastic(seed))
