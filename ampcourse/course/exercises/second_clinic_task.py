"""The task of lesson 23's patients, and the one run that both the reader and the checks use."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional as F

from ampcourse import data
from ampcourse.course import checking
from ampcourse.course.exercises.project_task import forecasts

STEPS, BATCH_SIZE = 30, 4


@dataclass(frozen=True, repr=False)
class Chart:
    """A patient after its training, with the loss of each step and its loss on unseen text."""

    patient: Any
    losses: list[float]
    test_loss: float

    def __repr__(self) -> str:
        return (
            f"The training loss went from {self.losses[0]:.3g} to {self.losses[-1]:.3g}. "
            f"On unseen forecasts the loss is {self.test_loss:.3g}."
        )


def training_batches(device: torch.device, seed: int = 0) -> list[tuple[torch.Tensor, ...]]:
    """The (tokens, targets) of each step."""
    train_set, _ = data.text_windows(forecasts())
    return list(data.batches(train_set, BATCH_SIZE, STEPS, seed=seed, device=device))


def admit(kind: Callable[[torch.device], Any], device: torch.device, seed: int = 0) -> Chart:
    """Make a patient of this class, let it `fit` and `finish`, and test what it predicts."""
    tokens, targets = (part.to(device) for part in data.text_windows(forecasts())[1][:16])
    with _outside_any_autocast_block():
        checking.seed(seed)
        patient = kind(device)
        losses = [float(loss) for loss in patient.fit(training_batches(device, seed))]
        patient.finish()
        logits = patient.predict(tokens).float()
    return Chart(patient, losses, F.cross_entropy(logits.flatten(0, 1), targets.flatten()).item())


@contextmanager
def _outside_any_autocast_block() -> Iterator[None]:
    """Leave the check's autocast block, so that a patient has the cache as in a notebook."""
    depth = torch.autocast_increment_nesting()
    had_a_cache = torch.is_autocast_cache_enabled()
    for _ in range(depth):
        torch.autocast_decrement_nesting()
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(had_a_cache)
        for _ in range(depth - 1):
            torch.autocast_increment_nesting()
