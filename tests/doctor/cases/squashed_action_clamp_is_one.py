"""Cloning a tanh-squashed policy under bfloat16 autocast gives an infinite loss on saturated
actions, although they are clamped to 0.999 first."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "unsquash",
    "cause": "lost_resolution",
    "fix": (
        "Clamp and invert the actions in float32, because 0.999 and 1 are the same bfloat16 number."
    ),
}


class Unsquash(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, actions):
        actions = actions.float() if self.fixed else actions
        return actions.clamp(-0.999, 0.999).atanh()


class Policy(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.mean = nn.Linear(10, 3)
        self.log_std = nn.Parameter(torch.zeros(3))
        self.unsquash = Unsquash(fixed)

    def forward(self, states, actions):
        error = (self.unsquash(actions) - self.mean(states)) / self.log_std.exp()
        return -0.5 * error.square() - self.log_std


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Policy(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    states = torch.randn(32, 10)
    actions = (torch.randint(-4, 5, (32, 3)) / 4).bfloat16()  # exact, and some at the limits

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = -model(states, actions).mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
