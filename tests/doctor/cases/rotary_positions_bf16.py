"""Under bfloat16 autocast the model cannot tell neighbouring tokens apart beyond position 256.
Nothing is NaN or infinite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "rotary",
    "cause": "lost_resolution",
    "fix": "Compute the position angles in float32 with autocast switched off.",
}


class Rotary(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("rates", torch.logspace(0, -3, 4).unsqueeze(0))

    def forward(self, x):
        positions = torch.arange(x.shape[-2], dtype=torch.float32).unsqueeze(1)
        if self.fixed:
            with torch.autocast("cpu", enabled=False):
                angles = positions @ self.rates
        else:
            angles = positions @ self.rates
        a, b = x.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.proj = nn.Linear(8, 8)
        self.rotary = Rotary(fixed)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.rotary(self.proj(x)))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    x, labels = torch.randn(1024, 8), torch.randint(4, (1024,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
        codes = model.rotary(torch.ones(1024, 8))
    return len(codes.float().unique(dim=0)) < 1024
