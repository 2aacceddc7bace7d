"""A tabular model that works in float32 has a NaN loss under float16 autocast. All its data are
finite, and one column holds house prices."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "stem",
    "cause": "overflow",
    "fix": "Standardise the columns, because autocast casts prices above 65504 to infinity.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Linear(16, 16))
    model.add_module("norm", nn.LayerNorm(16))
    model.add_module("head", nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    x[:, 5] = 4e4 + 2e5 * torch.rand(32)
    if fixed:
        x = (x - x.mean(0)) / x.std(0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
