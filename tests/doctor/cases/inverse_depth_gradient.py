"""A depth network has a finite loss under float16 autocast, but its gradients are never finite
and every step is skipped whatever the loss scale."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "to_depth",
    "cause": "overflow",
    "fix": (
        "Invert the disparity in float32, because the derivative of 1/x overflows float16 for "
        "small x."
    ),
}


class ToDepth(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        if self.fixed:
            x = x.float()
        return x.sigmoid().reciprocal()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("disparity", nn.Linear(16, 1))
    model.add_module("to_depth", ToDepth(fixed))
    nn.init.constant_(model.disparity.bias, -6.5)  # a distant scene
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    x, depth = 0.5 * torch.randn(32, 16), 300 + 100 * torch.rand(32, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.l1_loss(model(x).float(), depth)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
