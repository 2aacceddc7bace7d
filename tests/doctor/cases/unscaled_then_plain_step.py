"""The weights are NaN after the first step, which the GradScaler should have skipped."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Call scaler.step(optimizer), because optimizer.step applies non-finite gradients.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    x, y = torch.randn(4, 8), torch.full((4, 1), 3.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x).float(), y)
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
    return not all(torch.isfinite(loss) for loss in losses)
