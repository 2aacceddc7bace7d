"""A style loss under float16 autocast is infinite on 64 by 64 images, although the feature maps
stay below a hundred. Smaller images train well."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "gram",
    "cause": "overflow",
    "fix": (
        "Compute the Gram matrix in float32, because its sum over pixels exceeds 65504 before"
        " the division."
    ),
}


class Gram(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, maps):
        flat = maps.flatten(2)
        if self.fixed:
            with torch.autocast("cpu", enabled=False):
                return flat.float() @ flat.float().mT / flat[0].numel()
        return flat @ flat.mT / flat[0].numel()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(3, 4, 3, padding=1),
        act=nn.ReLU(),
        gram=Gram(fixed),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    images, style = 30 * torch.rand(2, 3, 64, 64), torch.eye(4).expand(2, 4, 4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(images), style)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
