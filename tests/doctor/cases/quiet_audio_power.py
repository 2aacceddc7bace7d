"""A half-precision keyword spotter gives identical scores to all quiet recordings. Nothing is
NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "log_power",
    "cause": "underflow",
    "fix": (
        "Compute the power in float32, because the squares of quiet samples are zero in float16."
    ),
}


class LogPower(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        h = x.float() if self.fixed else x
        power = (h * h).unflatten(-1, (8, -1)).mean(-1)
        return (power * 1e4).mul(1e4).log1p().to(x.dtype)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("log_power", LogPower(fixed))
    model.add_module("head", nn.Linear(8, 3))
    model.half().eval()
    audio = (1.6e-4 * torch.rand(6, 256) * (2 * torch.randint(2, (6, 256)) - 1)).half()

    def step():
        with torch.no_grad():
            return (model(audio).float() - model(audio[:1]).float()).abs().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] == 0)
