"""Raising eps removed the NaN from a half-precision factor model, but RMSprop now takes steps
several times too large and its running square stays zero."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "factors.weight",
    "cause": "underflow",
    "fix": (
        "Keep the weights and optimizer state in float32, because the weighted squared "
        "gradients are zero in float16."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("factors", nn.Embedding(128, 16))
    nn.init.normal_(model.factors.weight, std=0.05)
    if not fixed:
        model.half()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-5)
    items, target = torch.arange(128), 0.2 * torch.randn(128, 16)
    model.start = model.factors.weight.detach().float().clone()  # read by sick() only

    def step():
        optimizer.zero_grad()
        loss = F.mse_loss(model(items).float(), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    moved = (model.factors.weight.detach().float() - model.start).abs().mean()
    return bool(moved > 0.025)
