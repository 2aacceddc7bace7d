"""Under bfloat16 autocast a physics-informed net sees a slope of exactly zero at nearly every
point, so its residual does not fall. Nothing is NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "lift",
    "cause": "lost_resolution",
    "fix": "Evaluate the stencil in float32, because x - h and x + h are one bfloat16 number.",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift = nn.Linear(1, 16)
        self.head = nn.Linear(16, 1, bias=False)

    def forward(self, x):
        return self.head(self.lift(x).tanh())


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    h = 5e-4
    x = torch.linspace(1.0, 1.96875, 32).unsqueeze(1)
    stencil = torch.stack([x - h, x + h])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=not fixed):
            left, right = model(stencil).float()
            loss = ((right - left) / (2 * h) - 1).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.98 * losses[0])
