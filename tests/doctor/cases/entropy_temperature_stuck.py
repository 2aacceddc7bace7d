"""A soft actor-critic policy improves under bfloat16, but its automatically tuned temperature
keeps its first value although it has a gradient and an optimizer of its own."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "log_alpha",
    "cause": "lost_update",
    "fix": "Keep log_alpha in float32, because a step of 3e-4 cannot move a bfloat16 -2.",
}


class Agent(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.policy = nn.Linear(16, 4)
        dtype = torch.float32 if fixed else torch.bfloat16
        self.log_alpha = nn.Parameter(torch.tensor([-2.0], dtype=dtype))

    def forward(self, x):
        return self.policy(x).float().log_softmax(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Agent(fixed)
    optimizer = torch.optim.Adam(model.policy.parameters(), lr=0.01)
    tuner = torch.optim.Adam([model.log_alpha], lr=3e-4)
    x, values = torch.randn(32, 16), torch.randn(32, 4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            log_probs = model(x)
            alpha = model.log_alpha.detach().float().exp()
            loss = (log_probs.exp() * (alpha * log_probs - values)).sum(-1).mean()
        loss.backward()
        optimizer.step()
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean().detach()
        tuner.zero_grad()
        (model.log_alpha.float() * (entropy - 0.5)).sum().backward()
        tuner.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(model.log_alpha == -2)
