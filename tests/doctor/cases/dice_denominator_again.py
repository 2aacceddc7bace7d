"""On large images the Dice loss stays at exactly 1.0."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "overflow",
    "fix": "Sum the probabilities in float32, because the pixel total passes 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
    x = torch.randn(400, 400, 2)
    y = (x[..., :1] > 1).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            p = model(x).float() if fixed else model(x)
            loss = 1 - 2 * (p * y).sum() / (p.sum() + y.sum() + 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return all(loss == 1 for loss in losses)
