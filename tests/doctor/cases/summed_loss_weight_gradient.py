"""A half-precision forecaster with a summed loss has a finite first loss, and its weights are
infinite after one update."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "head",
    "cause": "overflow",
    "fix": "Average the loss, because the weight gradient summed over all rows exceeds 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("head", nn.Linear(4, 1))
    x, target = 20 + torch.randn(2048, 4), 30 + torch.randn(2048, 1)
    if not fixed:
        model, x = model.half(), x.half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4 if fixed else 1e-4 / 2048)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = F.mse_loss(model(x).float(), target, reduction="mean" if fixed else "sum")
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
