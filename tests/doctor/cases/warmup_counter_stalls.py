"""A ramp driven by a step buffer stops rising at step 256 in a bfloat16 model."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "ramp",
    "cause": "lost_update",
    "fix": "Keep the counter as an integer, because 256 + 1 is 256 in bfloat16.",
}


class Ramp(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        start = 254 if fixed else 254.0  # resumed from a checkpoint
        self.register_buffer("count", torch.tensor(start))

    def forward(self, x):
        if self.training:
            self.count.add_(1)
        return x * (self.count / 500).clamp(max=1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("ramp", Ramp(fixed))
    model.add_module("head", nn.Linear(8, 4))
    model.ramp.bfloat16()
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return model.ramp.count.item() < 254 + len(losses)
