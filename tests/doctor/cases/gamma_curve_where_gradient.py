"""An image model has a finite first loss in bfloat16 and NaN weights afterwards."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "gamma",
    "cause": "not_precision",
    "fix": (
        "Clamp before the power, because the unselected branch of where still yields NaN gradients."
    ),
}


class Gamma(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        x = x.float()
        base = x.clamp(min=0.0031) if self.fixed else x
        return torch.where(x > 0.0031, 1.055 * base ** (1 / 2.4) - 0.055, 12.92 * x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("colour", nn.Linear(8, 3))
    model.add_module("gamma", Gamma(fixed))
    x, y = torch.randn(16, 8), torch.rand(16, 3)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.mse_loss(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
