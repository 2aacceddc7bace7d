"""A metric-learning loss is finite, but its gradients are NaN at every loss scale."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "distance",
    "cause": "not_precision",
    "fix": "Add an eps under the square root, whose slope at zero is infinite in float32 too.",
}


class Distance(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        squared = (x[:, None] - x).float().square().sum(-1)
        return (squared + 1e-4 if self.fixed else squared).sqrt()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Linear(8, 8))
    model.add_module("distance", Distance(fixed))
    x, y = torch.randn(16, 8), 1 - torch.eye(16)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 0.98 * losses[0])
