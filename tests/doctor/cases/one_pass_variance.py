"""Instance normalisation of pressure readings gives NaN in bfloat16."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "norm",
    "cause": "lost_resolution",
    "fix": (
        "Compute the moments in float32, because the two terms of the variance round together."
    ),
}


class Standardise(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        x = x if self.fixed else x.bfloat16()
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) / variance.sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("norm", Standardise(fixed))
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    x = 100 + 2 * x
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
