"""A bfloat16 diffusion model gives the same output for several consecutive late timesteps."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "time",
    "cause": "lost_resolution",
    "fix": "Build the timestep embedding in float32 and cast only the result.",
}


class TimeEmbedding(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.proj = nn.Linear(16, 16)

    def forward(self, x):
        dtype = torch.float32 if self.fixed else self.proj.weight.dtype
        rates = torch.logspace(0, -3, 8).to(dtype)
        angles = x.to(dtype)[:, None] * rates
        return self.proj(torch.cat([angles.sin(), angles.cos()], -1).to(self.proj.weight.dtype))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("time", TimeEmbedding(fixed))
    model.add_module("act", nn.SiLU())
    model.add_module("out", nn.Linear(16, 8))
    model.bfloat16().eval()
    timesteps = torch.arange(960, 1000)

    def step():
        with torch.no_grad():
            return model(timesteps).float().square().mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad():
        return len(model(torch.arange(960, 1000)).float().unique(dim=0)) < 40
