"""The log-probability of a squashed policy is infinite for strong actions in bfloat16."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "squash",
    "cause": "lost_resolution",
    "fix": "Apply tanh and its correction in float32, because tanh(4) rounds to 1 in bfloat16.",
}


class Squash(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        action = (x.float() if self.fixed else x).tanh()
        return action, (1 - action * action).log()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("actor", nn.Linear(8, 2))
    model.add_module("squash", Squash(fixed))
    nn.init.constant_(model.actor.bias, 3.5)  # a policy near its action limit
    x = torch.randn(16, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            action, correction = model(x)
            loss = (action.float() - 0.5).square().mean() - 0.2 * correction.float().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
