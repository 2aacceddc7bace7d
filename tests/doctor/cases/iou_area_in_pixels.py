"""A box regressor has a NaN IoU loss under float16 autocast once the objects are a few hundred
pixels wide."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "overflow",
    "fix": "Convert the boxes to float32 before multiplying widths by heights.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, sizes = torch.randn(16, 16), 280 + 200 * torch.rand(16, 2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            raw = model(x)
            pred = 800 * (raw.float() if fixed else raw).sigmoid()
            true = sizes.to(pred.dtype)
            overlap = torch.minimum(pred, true)
            shared = overlap[:, 0] * overlap[:, 1]
            union = pred[:, 0] * pred[:, 1] + true[:, 0] * true[:, 1] - shared
            loss = (1 - shared / union).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
