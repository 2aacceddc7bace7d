"""A streaming anomaly detector in bfloat16 never adapts its baseline after the signal shifts, so
its score stays high."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "baseline",
    "cause": "lost_update",
    "fix": (
        "Keep the running mean in float32, because each correction is below half its bfloat16 "
        "spacing."
    ),
}


class Baseline(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((8,), 10.0))

    def forward(self, x):
        self.mean.add_(x.mean(0) - self.mean, alpha=0.01)
        return (x - self.mean).to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("baseline", Baseline())
    model.add_module("score", nn.Linear(8, 1))
    model.bfloat16().eval()
    if fixed:
        model.baseline.float()
    x = (12 + torch.randn(64, 8)).bfloat16()

    def step():
        with torch.no_grad():
            return model(x).float().square().mean()

    return model, None, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.baseline.mean == 10).all())
