"""A radial basis layer under float16 autocast returns NaN for samples far from every centre.
The distances are all small, finite numbers."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "basis",
    "cause": "underflow",
    "fix": (
        "Normalise with a float32 softmax, because every exp(-distance) of a far sample is "
        "zero in float16."
    ),
}


class RadialBasis(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.centres = nn.Parameter(torch.randn(6, 8))

    def forward(self, x):
        distance = (x[:, None] - self.centres.to(x.dtype)).square().sum(-1)
        if self.fixed:
            return (-distance.float()).softmax(-1)
        weights = (-distance).exp()
        return weights / weights.sum(-1, keepdim=True)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        encoder=nn.Linear(10, 8),
        basis=RadialBasis(fixed),
        head=nn.Linear(6, 1),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, target = 2.5 * torch.randn(32, 10), torch.randn(32, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.smooth_l1_loss(model(x), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
