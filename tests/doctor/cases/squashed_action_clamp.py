"""Behaviour cloning with tanh-squashed actions has an infinite loss in bfloat16, in spite of the
clamp to 1 - 1e-4 before atanh."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "unsquash",
    "cause": "lost_resolution",
    "fix": "Clamp and invert in float32, because 1 - 1e-4 is exactly 1 in bfloat16.",
}


class Unsquash(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        actions = x.float() if self.fixed else x
        return actions.clamp(-1 + 1e-4, 1 - 1e-4).atanh()


class Policy(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.mean = nn.Linear(16, 2)
        self.unsquash = Unsquash(fixed)

    def forward(self, state, actions):
        return self.mean(state).float() - self.unsquash(actions).float()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Policy(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    state, actions = torch.randn(32, 16), torch.randn(32, 2).clamp(-1, 1).bfloat16()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(state, actions).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
