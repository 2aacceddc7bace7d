"""A float16 segmentation run learns from its small crops, but every full-size scan has a Dice
loss of exactly 1. No loss is NaN and no step is skipped."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "overflow",
    "fix": "Sum the probabilities in float32, because a full scan adds up to more than 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scaler = torch.amp.GradScaler("cpu")
    crop, scan = torch.randn(4096, 2), torch.randn(200_000, 2)
    batches = itertools.cycle([crop, crop, crop, scan])

    def step():
        pixels = next(batches)
        mask = (pixels[:, :1] > 0).float()
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            probs = model(pixels).float() if fixed else model(pixels)
            loss = 1 - 2 * (probs * mask).sum() / (probs.sum() + mask.sum())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return any(bool(loss == 1) for loss in losses)
