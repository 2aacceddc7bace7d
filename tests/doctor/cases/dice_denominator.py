"""The Dice loss of a float16 segmentation model is exactly 1.0 at every step on large volumes,
and nothing is learned."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "overflow",
    "fix": "Sum over the voxels in float32, because the denominator exceeds 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Sigmoid())
    nn.init.constant_(model[0].bias, 1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=32768.0)
    voxels = torch.randn(1, 1, 48**3)
    mask = voxels > 1

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            probs = model(voxels)
            probs = probs.float() if fixed else probs
            truth = mask.to(probs.dtype)
            loss = 1 - 2 * (probs * truth).sum() / (probs.sum() + truth.sum() + 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return all(bool(loss == 1) for loss in losses)
