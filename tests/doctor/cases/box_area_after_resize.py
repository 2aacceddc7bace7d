"""When multi-scale training moves to larger images, the IoU loss of a float16 detector jumps to
exactly 1 and stays there, as if the boxes no longer touched. It is never NaN."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "iou",
    "cause": "overflow",
    "fix": "Compute box areas in float32, because 256 by 256 pixels is too much for float16.",
}


class CentredIoU(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, sizes, truth):
        sizes = sizes.float() if self.fixed else sizes
        area = sizes[:, 0] * sizes[:, 1]
        overlap = torch.minimum(sizes, truth).prod(1)
        return overlap / (area + truth.prod(1) - overlap)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.head = nn.Linear(16, 2)
        self.iou = CentredIoU(fixed)

    def forward(self, x, truth, side):
        return self.iou(side * (0.5 + 0.5 * self.head(x).sigmoid()), side * truth)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0)
    x, truth = torch.randn(16, 16), 0.55 + 0.4 * torch.rand(16, 2)
    sides = iter([128] * 5)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = 1 - model(x, truth, next(sides, 640)).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] == 1)
