"""A float16 policy outputs -inf for illegal moves at every step. The mask is deliberate and
training is sound."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though a finite mask value keeps the logs quiet.",
}


class LegalMoves(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("illegal", torch.arange(8) >= 4)

    def forward(self, x):
        return x.masked_fill(self.illegal, -1e4 if self.fixed else float("-inf"))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("body", nn.Linear(16, 32))
    model.add_module("act", nn.Tanh())
    model.add_module("head", nn.Linear(32, 8))
    model.add_module("mask", LegalMoves(fixed))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
