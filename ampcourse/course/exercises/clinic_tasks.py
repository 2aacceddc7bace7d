"""What the patients of lesson 12 have to learn: their data, and how a result is scored.

The lesson and its checks share these. All data is drawn from torch's generator for the CPU.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from ampcourse import data

Examples = tuple[torch.Tensor, torch.Tensor]

_BATCH_SIZE = 64
_TEST_SIZE = 500


@dataclass(frozen=True)
class Task:
    """A patient's data, and how it is scored.

    A score is the share of the test examples that `is_right`. A cure has to reach `goal`.
    """

    draw: Callable[[int, bool], Examples]
    is_right: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    steps: int
    goal: float

    def batches(self, device: torch.device | str = "cpu") -> list[Examples]:
        """The (inputs, targets) of each training step."""
        inputs, targets = self.draw(self.steps * _BATCH_SIZE, True)
        pieces = (tensor.to(device).split(_BATCH_SIZE) for tensor in (inputs, targets))
        return list(zip(*pieces, strict=True))

    def test(self, device: torch.device | str = "cpu") -> Examples:
        inputs, targets = self.draw(_TEST_SIZE, False)
        return inputs.to(device), targets.to(device)

    def score(self, predictions: torch.Tensor, targets: torch.Tensor) -> float:
        finite = predictions.isfinite().all(dim=1)
        return (finite & self.is_right(predictions.float(), targets)).float().mean().item()


def _houses(count: int, for_training: bool) -> Examples:
    features = 2 * torch.rand(count, 8) - 1
    return features, 150_000 * (features @ torch.linspace(-0.2, 0.4, 8)[:, None]).exp()


@cache
def _small_digits(for_training: bool) -> Examples:
    images, labels = data.mnist()[0 if for_training else 1].tensors
    return torch.nn.functional.avg_pool2d(images, 2), labels


def _digits(count: int, for_training: bool) -> Examples:
    images, labels = _small_digits(for_training)
    # No digit comes twice before all have come once, so a test digit is never its own neighbour.
    rounds = [torch.randperm(len(labels)) for _ in range(math.ceil(count / len(labels)))]
    chosen = torch.cat(rounds)[:count]
    return images[chosen], labels[chosen]


def _recordings(count: int, for_training: bool) -> Examples:
    notes = torch.randint(8, (count,))
    cycles = 16 * notes[:, None] + 6 + 4 * torch.rand(count, 1)
    waves = torch.sin(2 * math.pi * (cycles * torch.arange(256) / 256 + torch.rand(count, 1)))
    loudness = 10 ** (-1 - 4 * torch.rand(count, 1))
    return loudness * (waves + 0.3 * torch.randn(count, 256)), notes


def _inked_digits(count: int, for_training: bool) -> Examples:
    images, labels = _digits(count, for_training)
    inks = torch.randint(3, (count,))
    return images * torch.eye(3)[inks, :, None, None], torch.stack([labels, inks], dim=1)


def _scans(count: int, for_training: bool) -> Examples:
    images, labels = _digits(count, for_training)
    images = images * (0.2 + 0.8 * torch.rand(count, 1, 1, 1))
    if for_training:
        images[torch.randint(count // 2, 3 * count // 4, ())] = 0
    return images, labels


def _demand(count: int, for_training: bool) -> Examples:
    hours = torch.randint(365 * 24, (count, 1)).float()
    day, week = 2 * math.pi * hours / 24, 2 * math.pi * hours / 168
    return hours, 1 - 0.35 * day.cos() - 0.15 * (2 * day).sin() + 0.15 * week.sin()


def _within(share: float, predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return ((predictions / targets - 1).abs() < share).flatten()


def _right_class(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits.argmax(dim=1) == labels


def _both_right(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return _right_class(logits[:, :10], labels[:, 0]) & _right_class(logits[:, 10:], labels[:, 1])


def _right_neighbour(points: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    distances = torch.cdist(points, points).fill_diagonal_(math.inf)
    return labels[distances.argmin(dim=1)] == labels


TASKS = {
    "zero": Task(_digits, _right_class, steps=60, goal=0.7),
    "A": Task(_houses, partial(_within, 0.2), steps=80, goal=0.8),
    "B": Task(_digits, _right_neighbour, steps=60, goal=0.7),
    "C": Task(_recordings, _right_class, steps=30, goal=0.9),
    "D": Task(_inked_digits, _both_right, steps=60, goal=0.6),
    "E": Task(_scans, _right_class, steps=50, goal=0.75),
    "F": Task(_demand, partial(_within, 0.1), steps=60, goal=0.8),
}
