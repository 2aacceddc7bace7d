"""Activations pass 65504 and the loss is in the billions, but bfloat16 holds them and the loss
falls."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Linear(8, 1, bias=False)
    x = 1e5 * torch.randn(32, 8)
    y = x[:, :1].clone()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.mse_loss(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.98 * losses[0]))
