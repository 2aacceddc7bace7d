"""A style loss is infinite under float16 autocast although every feature map is of moderate
size."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "gram",
    "cause": "overflow",
    "fix": "Normalise the features before the Gram product instead of dividing afterwards.",
}


class Gram(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        flat = x.flatten(2)
        if self.fixed:
            flat = flat / flat.shape[-1] ** 0.5
            return flat @ flat.mT
        return flat @ flat.mT / flat.shape[-1]


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv2d(3, 4, 3, padding=1))
    model.add_module("act", nn.ReLU())
    model.add_module("gram", Gram(fixed))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    image, style = 40 * torch.rand(1, 3, 48, 48), 10 * torch.eye(4)[None]

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.l1_loss(model(image).float(), style)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
