"""Notice an update that no optimizer makes, as in `weight.data -= rate * weight.grad`."""

from collections.abc import Iterable

import torch

from ampcourse.tracing.tensors import is_plain
from ampcourse.tracing.tracer import untraced


class HandUpdates:
    """Notices updates that are written by hand, by watching the values of one small weight."""

    def __init__(self) -> None:
        self._witness: tuple[torch.Tensor, torch.Tensor] | None = None

    def expect_one(self, weights: Iterable[torch.Tensor]) -> None:
        with untraced():
            trained = [weight for weight in weights if weight.grad is not None and is_plain(weight)]
            if trained:
                weight = min(trained, key=torch.Tensor.numel)
                self._witness = weight, weight.detach().clone()

    def has_one_happened(self) -> bool:
        witness, self._witness = self._witness, None
        if witness is None:
            return False
        with untraced():
            weight, before = witness
            return is_plain(weight) and not torch.equal(weight, before.to(weight.device))
