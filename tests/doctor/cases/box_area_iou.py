"""The IoU loss of a detector becomes NaN on large objects."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "iou",
    "cause": "overflow",
    "fix": "Compute box areas in float32, because 300 by 300 pixels does not fit float16.",
}


class IoU(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, a, b):
        if self.fixed:
            a, b = a.float(), b.float()
        both = torch.minimum(a, b)
        inter = both[:, 0] * both[:, 1]
        return inter / (a[:, 0] * a[:, 1] + b[:, 0] * b[:, 1] - inter)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.size = nn.Linear(8, 2)

    def forward(self, x, boxes):
        return self.iou(640 * self.size(x).sigmoid(), boxes)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Detector()
    model.iou = IoU(fixed)
    x, y = torch.randn(16, 8), (350 + 100 * torch.rand(16, 2)).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = 1 - model(x, y).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
