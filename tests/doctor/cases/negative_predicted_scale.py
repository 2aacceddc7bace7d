"""A probabilistic forecaster has a NaN loss from its first float16 step."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "spread",
    "cause": "not_precision",
    "fix": "Make the variance positive with softplus before taking its root.",
}


class Spread(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        mean, variance = x.float().chunk(2, -1)
        return mean, (F.softplus(variance) if self.fixed else variance).sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("net", nn.Linear(8, 2))
    model.add_module("spread", Spread(fixed))
    x, y = torch.randn(16, 8), torch.randn(16, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            mean, std = model(x)
            loss = (std.log() + 0.5 * ((y - mean) / std).square()).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
