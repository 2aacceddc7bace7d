"""Swapping ReLU for SiLU makes the float16 loss of an image retrieval model NaN. Switching
autocast off does not help."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pool",
    "cause": "not_precision",
    "fix": "Clamp the activations above zero before raising them to a fractional power.",
}


class GeM(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        h = x.float().clamp(min=1e-3) if self.fixed else x.float()
        return h.pow(2.5).mean((2, 3)).pow(1 / 2.5)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv2d(3, 8, 3))
    model.add_module("act", nn.SiLU())
    model.add_module("pool", GeM(fixed))
    model.add_module("head", nn.Linear(8, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(8, 3, 8, 8), torch.randint(4, (8,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
