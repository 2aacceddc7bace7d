"""A float16 depth network has a finite loss that never moves. Every step is skipped, and
halving the loss scale again and again does not help."""

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "to_depth",
    "cause": "overflow",
    "fix": "Take the reciprocal in float32, because its derivative squares depths above 255.",
}


class ToDepth(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, disparity):
        return (disparity.float() if self.fixed else disparity).reciprocal()


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.decoder = nn.Linear(16, 1)
        self.to_depth = ToDepth(fixed)
        nn.init.constant_(self.decoder.bias, -5.5)  # a distant scene

    def forward(self, x):
        return self.to_depth(self.decoder(x).sigmoid())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    x, target = torch.randn(32, 16), 200 + 100 * torch.rand(32, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x).float().log(), target.log())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.98 * losses[0])
