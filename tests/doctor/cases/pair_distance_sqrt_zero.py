"""A metric-learning model under bfloat16 autocast has a finite first loss and NaN weights after
it. Float32 does the same."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "distance",
    "cause": "not_precision",
    "fix": (
        "Clamp the squared distance before the root, whose derivative at the zero diagonal is "
        "infinite."
    ),
}


class PairDistance(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        points = x.float()
        squared = (points[:, None] - points).square().sum(-1)
        return (squared.clamp(min=1e-6) if self.fixed else squared).sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Linear(16, 8))
    model.add_module("distance", PairDistance(fixed))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    same = labels[:, None] == labels

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            distance = model(x)
            loss = torch.where(same, distance, (2 - distance).relu()).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
