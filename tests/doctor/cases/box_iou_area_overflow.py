"""A box regressor under float16 autocast has a NaN IoU loss as soon as the objects are a few
hundred pixels wide. All coordinates are finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "iou",
    "cause": "overflow",
    "fix": "Compute box areas in float32, because 300 by 300 pixels does not fit float16.",
}


class CentredIoU(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, sizes, truth):
        if self.fixed:
            sizes = sizes.float()
        truth = truth.to(sizes.dtype)
        common = torch.minimum(sizes, truth)
        overlap = common[:, 0] * common[:, 1]
        return overlap / (sizes[:, 0] * sizes[:, 1] + truth[:, 0] * truth[:, 1] - overlap)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.regressor = nn.Linear(12, 2)
        self.iou = CentredIoU(fixed)

    def forward(self, regions, truth):
        return self.iou(640 * self.regressor(regions).sigmoid(), truth)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    regions, truth = torch.randn(16, 12), 280 + 200 * torch.rand(16, 2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = 1 - model(regions, truth).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
