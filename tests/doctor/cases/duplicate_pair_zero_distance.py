"""A float16 metric learner has a finite loss but NaN gradients on some batches, and its loss
scale keeps falling. Those batches pair a sample with its own duplicate."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "distance",
    "cause": "not_precision",
    "fix": "Add an eps under the root, because its slope at zero is infinite in float32 too.",
}


class Distance(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.eps = 1e-6 if fixed else 0.0

    def forward(self, a, b):
        return ((a.float() - b.float()).square().sum(-1) + self.eps).sqrt()


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.encoder = nn.Linear(16, 8, bias=False)
        self.distance = Distance(fixed)

    def forward(self, a, b):
        return self.distance(self.encoder(a), self.encoder(b))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    anchors, others = torch.randn(2, 32, 16)
    target = 3 * torch.rand(32)
    target[4] = 0
    twins = others.clone()
    twins[4] = anchors[4]
    batches = itertools.cycle([others, others, twins])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(anchors, next(batches)), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not torch.isfinite(model.encoder.weight.grad).all()
