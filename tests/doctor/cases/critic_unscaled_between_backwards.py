"""A GAN critic under float16 autocast runs one backward pass for real images and one for fakes.
Its loss leaps after the first update and it calls everything fake."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Call scaler.unscale_() after the last backward pass, or the later gradients are "
        "applied still scaled."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(1, 4, 3),
        act=nn.Tanh(),
        flat=nn.Flatten(),
        score=nn.Linear(64, 1),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=512.0)
    real, fake = 0.6 + 0.3 * torch.randn(8, 1, 6, 6), 0.3 + 0.3 * torch.randn(8, 1, 6, 6)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            real_loss = (1 - model(real).float()).relu().mean()
        scaler.scale(real_loss).backward()
        if not fixed:
            scaler.unscale_(optimizer)
        with torch.autocast("cpu", dtype=torch.float16):
            fake_loss = (1 + model(fake).float()).relu().mean()
        scaler.scale(fake_loss).backward()
        if fixed:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        loss = real_loss + fake_loss
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(max(losses) > 10 * losses[0])
