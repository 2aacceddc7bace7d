"""Under bfloat16 autocast the neighbour search of a point-cloud model often fails to find that a
point is nearest to itself."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "knn",
    "cause": "lost_resolution",
    "fix": (
        "Compute the distances in float32 with autocast off, because the products of nearby "
        "points round to the same number."
    ),
}


class Nearest(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        if self.fixed:
            with torch.autocast("cpu", enabled=False):
                products = x @ x.T
        else:
            products = x @ x.T
        squares = x.square().sum(-1)
        return (squares[:, None] + squares - 2 * products).argmin(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("knn", Nearest(fixed))
    points = 20 + torch.randn(48, 3)

    def step():
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            return (model(points) != torch.arange(48)).float().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.3)
