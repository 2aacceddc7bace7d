"""A bfloat16 denoiser gives identical outputs for neighbouring late timesteps."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "time",
    "cause": "lost_resolution",
    "fix": "Build the sinusoids from float32 timesteps and cast the result.",
}


class TimeCode(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, t):
        t = t.float() if self.fixed else t.bfloat16()
        angles = t[:, None].float() * torch.logspace(0, -2, 4)
        return torch.cat([angles.sin(), angles.cos()], -1).bfloat16()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("time", TimeCode(fixed))
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.arange(900, 932), torch.randn(32, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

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
    return len(model.time(torch.arange(900, 932)).float().unique(dim=0)) < 32
