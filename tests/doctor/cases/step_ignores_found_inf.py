"""A float16 loop that unscales its gradients has NaN weights after its first step, where the
stock loop only skips a few steps."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Call scaler.step instead of optimizer.step, so that steps with infinite gradients "
        "are skipped."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv1d(2, 4, 3))
    model.add_module("act", nn.SiLU())
    model.add_module("flat", nn.Flatten())
    model.add_module("head", nn.Linear(24, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
    x, target = torch.randn(4, 2, 8), 3 + torch.randn(4, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        if fixed:
            scaler.step(optimizer)
        else:
            optimizer.step()
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
