"""A segmentation network under float16 autocast has a Dice loss of exactly 1 on large images
and never learns. No step is skipped."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "overflow",
    "fix": "Sum the probabilities in float32, because the total over all pixels exceeds 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Conv2d(1, 1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)
    images = torch.randn(2, 1, 256, 256)
    masks = (images > 0.7).half()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(images)
            probs = (logits.float() if fixed else logits).sigmoid()
            loss = 1 - 2 * (probs * masks).sum() / (probs.sum() + masks.sum() + 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
