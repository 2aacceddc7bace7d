"""A metric-learning run under float16 autocast has a finite loss, but every step is skipped and
the loss scale keeps falling. Float32 gets NaN gradients too."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "distances",
    "cause": "not_precision",
    "fix": (
        "Clamp the squared distances before the root, because its slope is infinite on the "
        "zero diagonal."
    ),
}


class Distances(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, codes):
        codes = codes.float()
        squared = (codes[:, None] - codes[None]).square().sum(-1)
        return (squared.clamp(min=1e-6) if self.fixed else squared).sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        encoder=nn.Linear(10, 6, bias=False),
        distances=Distances(fixed),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, people = torch.randn(12, 10), torch.arange(12) % 4
    same = people[:, None] == people[None]

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            distances = model(x)
            loss = torch.where(same, distances, (2 - distances).relu()).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not torch.isfinite(model.encoder.weight.grad).all()
