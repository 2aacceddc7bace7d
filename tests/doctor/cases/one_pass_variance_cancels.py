"""A forecaster that standardises each bfloat16 window returns NaN on series with a high level.
Every window varies, and the same data trains in float32."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "standardise",
    "cause": "lost_resolution",
    "fix": (
        "Compute the moments in float32, because the mean square and the squared mean round "
        "to the same bfloat16 number."
    ),
}


class Standardise(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, windows):
        x = windows.float() if self.fixed else windows
        mean = x.mean(-1, keepdim=True)
        variance = x.square().mean(-1, keepdim=True) - mean.square()
        return (x - mean) / variance.sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        standardise=Standardise(fixed),
        conv=nn.Conv1d(1, 4, 3),
        flat=nn.Flatten(),
        head=nn.Linear(56, 1),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adadelta(model.parameters(), lr=0.5)
    windows = (100 + torch.randint(-3, 4, (16, 1, 16))).bfloat16()  # exact in bfloat16
    target = torch.randn(16, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.huber_loss(model(windows).float(), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
