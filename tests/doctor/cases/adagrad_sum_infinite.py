"""After one batch with huge targets a half-precision click model never learns again. Its loss,
weights and gradients stay finite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "head.weight",
    "cause": "poisoned_state",
    "fix": (
        "Keep the weights and Adagrad state in float32, because an infinite sum of squares "
        "makes every later step zero."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("head", nn.Linear(8, 1, bias=False))
    x = 1 + torch.rand(32, 8)
    target = x.sum(1, keepdim=True)
    if not fixed:
        model, x = model.half(), x.half()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)
    targets = iter([target, 30 * target])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = F.mse_loss(model(x).float(), next(targets, target))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and losses[-1] == losses[-2])
