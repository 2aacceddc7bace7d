"""A float16 retrieval model gives NaN when a sample has all-zero image features."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "unit",
    "cause": "underflow",
    "fix": "Use an eps that float16 can hold, because the default of 1e-12 rounds to zero.",
}


class Unit(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        return F.normalize(x, dim=-1, eps=1e-4 if self.fixed else 1e-12)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("unit", Unit(fixed))
    model.add_module("head", nn.Linear(8, 4))
    model.half()
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    x = x.half()
    x[2] = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
