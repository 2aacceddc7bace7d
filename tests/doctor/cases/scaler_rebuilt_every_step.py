"""A float16 value network has a finite loss that never changes. The gradients overflow on every
step, and the logged loss scale never gets below 32768."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Create the GradScaler once, so that it remembers the lower scale after a skip.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu")
    x, target = torch.randn(32, 16), 1.5 + 0.1 * torch.randn(32, 1)

    def step():
        nonlocal scaler
        if not fixed:
            scaler = torch.amp.GradScaler("cpu")
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 12


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.98 * losses[0])
