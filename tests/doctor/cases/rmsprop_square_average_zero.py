"""With float16 weights and eps raised to 1e-6, RMSprop takes steps many times larger than in
float32 and the loss jumps. Nothing is NaN."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "filter.weight",
    "cause": "underflow",
    "fix": (
        "Keep float32 weights and optimizer state, because the squared gradients are zero in "
        "float16 and only eps is left to divide by."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        filter=nn.Conv1d(2, 2, 3, bias=False),
    )
    model = nn.Sequential(layers)
    if not fixed:
        model.half()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3, eps=1e-6)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)
    audio = 0.05 * torch.randn(2, 2, 34)
    target = 0.1 * audio[..., 1:-1]
    audio = audio.to(model.filter.weight.dtype)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = nn.functional.mse_loss(model(audio).float(), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 2


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[1] > 2 * losses[0])
