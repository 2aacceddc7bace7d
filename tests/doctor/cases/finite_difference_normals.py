"""The surface normals of a half-precision distance field, taken by central differences, are all
exactly zero."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "stencil",
    "cause": "lost_resolution",
    "fix": (
        "Evaluate the field and its stencil in float32, because x + h and x - h are the same "
        "float16 number."
    ),
}


class Stencil(nn.Module):
    def forward(self, x):
        offsets = 2e-4 * torch.eye(3, dtype=x.dtype)
        return torch.stack([x[:, None] + offsets, x[:, None] - offsets])


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one inference step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stencil", Stencil())
    model.add_module("hidden", nn.Linear(3, 16))
    model.add_module("act", nn.Softplus())
    model.add_module("distance", nn.Linear(16, 1))
    points = 1.1 + torch.rand(16, 3)
    if not fixed:
        model, points = model.half(), points.half()

    def step():
        with torch.no_grad():
            ahead, behind = model(points).float()
        return ((ahead - behind) / 4e-4).norm(dim=1).mean()

    return model, None, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] == 0)
