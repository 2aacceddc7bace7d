"""A sensor model fed currents in amperes learns in float32. Under float16 autocast it stays at
chance with a finite loss."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "stem",
    "cause": "underflow",
    "fix": "Rescale the inputs to order one, because autocast casts nanoamperes to zero.",
}


class Standardise(nn.Module):
    def forward(self, x):
        return F.normalize(x.float(), dim=-1) * 4


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Linear(16, 16, bias=False))
    model.add_module("norm", Standardise())
    model.add_module("head", nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.head.parameters(), lr=3e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    model.stem.requires_grad_(False)  # a fixed random projection
    x, labels = 2e-9 * torch.randn(32, 16), torch.arange(32) % 4
    if fixed:
        x = x * 1e9

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 1.3)
