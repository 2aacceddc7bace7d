"""A float16 depth model has a finite first loss and NaN weights one step later."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "invert",
    "cause": "overflow",
    "fix": "Take the reciprocal in float32, because its derivative squares the depth.",
}


class Invert(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        return (x.float() if self.fixed else x).reciprocal()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("disparity", nn.Linear(8, 1))
    model.add_module("positive", nn.Sigmoid())
    model.add_module("invert", Invert(fixed))
    nn.init.constant_(model.disparity.bias, -6.0)  # a distant scene
    model.half()
    x, y = torch.randn(16, 8).half(), torch.full((16, 1), 100.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = F.l1_loss(model(x).float().log(), y.log())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
