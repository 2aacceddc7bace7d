"""Two ways to train 16-bit weights without master weights: Kahan's, and stochastic rounding.

Each wraps any torch optimizer and takes its place. With a `loss_scale`, which fp16 needs, call
`optimizer.backward(loss)` in place of `loss.backward()`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from typing_extensions import override

from ampcourse._torch_internals import count_writes, local_shard
from ampcourse.precision.pieces import Piece, Wide
from ampcourse.precision.rounded_updates import RoundedUpdates
from ampcourse.precision.stochastic_rounding import Dice


class KahanUpdates(RoundedUpdates):
    """Carries each rounding error over to the next update, in 2 bytes a weight.

    Args:
        optimizer: The optimizer of the 16-bit weights. Go on with this wrapper in its place.
        loss_scale: "dynamic" or a number. bf16 needs none.
        state_dtype: torch.bfloat16 halves the optimizer's state, and rounds it stochastically.
        in_pieces: Whether to step a few tensors at a time, which is what saves the memory. By
            default only torch's own optimizers do. Pass True for another that updates each
            tensor on its own and counts its steps for each tensor.

    Example:
        >>> optimizer = ampcourse.KahanUpdates(torch.optim.AdamW(model.bfloat16().parameters()))
        >>> model(images.bfloat16()).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        loss_scale: float | str | None = None,
        *,
        state_dtype: torch.dtype | str | None = None,
        in_pieces: bool | None = None,
    ) -> None:
        self._errors: dict[torch.Tensor, torch.Tensor] = {}
        self._writes: dict[torch.Tensor, int] = {}  # Each weight's count after our last update
        super().__init__(optimizer, loss_scale, 0, state_dtype, in_pieces)

    @override
    @contextmanager
    def _widened(self, piece: Piece, values: Wide, spare: Wide, dice: Dice) -> Iterator[None]:
        weights, errors = piece.weights, piece.of(self._errors)
        # 1. The exact value is the weight plus what its last rounding dropped.
        values.load(weights).add_(spare.load(errors))
        # 2. The optimizer updates the exact value.
        yield
        # 3. The weight gets the nearest value that it can hold.
        values.store(weights)
        # 4. What that rounding drops is kept for the next step. A weight of NaN drops nothing.
        values.sub_(spare.load(weights))
        values.flat.nan_to_num_(0, 0, 0)
        values.store(errors)

    @override
    def _adopt(self, weight: torch.Tensor) -> None:
        # bf16 even for fp16 weights, whose rounding errors are often below fp16's range.
        self._errors[weight] = torch.zeros_like(weight, dtype=torch.bfloat16)

    @override
    def _disown(self, weight: torch.Tensor) -> None:
        del self._errors[weight]

    @override
    def _update_weights(self) -> None:
        for weight, error in self._errors.items():
            # Trainer and Accelerate move the model to its device after the optimizer is made.
            if error.device != weight.device:
                self._errors[weight] = error.to(weight.device)
            if count_writes(weight) != self._writes.get(weight):
                _drop_foreign_errors(local_shard(weight), local_shard(self._errors[weight]))
        super()._update_weights()
        self._writes = {weight: count_writes(weight) for weight in self._errors}

    @override
    def state_dict(self) -> dict[str, Any]:
        self._follow_the_groups()
        errors = [self._errors[weight] for weight in self.model_weights()]
        return super().state_dict() | {"kahan_compensation": errors}

    @override
    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        saved = state_dict.get("kahan_compensation", [])
        for weight, error in zip(self.model_weights(), saved, strict=False):
            self._errors[weight].copy_(error)
        self._writes = {}


def _drop_foreign_errors(weight: torch.Tensor, error: torch.Tensor) -> None:
    """Clear the rounding errors that belong to a weight's old values, after a write to it.

    Those are the errors that are larger than the weight's gap.
    """
    limits = torch.finfo(weight.dtype)
    rows = max(1, 2**20 * len(weight) // max(weight.numel(), 1)) if weight.dim() else 0
    parts = zip(weight.split(rows), error.split(rows), strict=True) if rows else [(weight, error)]
    for values, errors in parts:  # A little at a time, so that this takes no memory to speak of.
        gaps = values.abs().clamp_(min=limits.smallest_normal).to(errors.dtype).mul_(limits.eps)
        errors.copy_(torch.where(errors.abs() <= gaps, errors, 0))


class StochasticUpdates(RoundedUpdates):
    """Rounds each new weight up or down at random, so that small updates arrive on average.

    Args:
        optimizer: The optimizer of the 16-bit weights. Go on with this wrapper in its place.
        loss_scale: "dynamic" or a number. bf16 needs none.
        seed: The seed of its own random numbers. Give all ranks the same, or they drift apart.
        state_dtype: As in `KahanUpdates`.
        in_pieces: As in `KahanUpdates`.

    Example:
        >>> weights = model.bfloat16().parameters()
        >>> optimizer = ampcourse.StochasticUpdates(torch.optim.AdamW(weights))
        >>> model(images.bfloat16()).sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        optimizer: Optimizer,
        loss_scale: float | str | None = None,
        seed: int = 0,
        *,
        state_dtype: torch.dtype | str | None = None,
        in_pieces: bool | None = None,
    ) -> None:
        super().__init__(optimizer, loss_scale, seed, state_dtype, in_pieces)

    @override
    @contextmanager
    def _widened(self, piece: Piece, values: Wide, spare: Wide, dice: Dice) -> Iterator[None]:
        weights = piece.weights
        values.load(weights)
        yield
        values.flat.nan_to_num_(math.nan, math.inf, -math.inf)  # A NaN that survives the rounding
        dice.round_(values.flat, weights[0].dtype, piece.start)
        values.store(weights)
