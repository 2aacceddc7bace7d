"""The style loss is infinite under float16 autocast while the feature maps are modest."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "gram",
    "cause": "overflow",
    "fix": "Compute the Gram matrix in float32.",
}


class Gram(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        f = x.flatten(2).float()
        with torch.autocast("cpu", enabled=not self.fixed, dtype=torch.float16):
            return f @ f.mT / f[0].numel()


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv2d(3, 4, 1))
    model.add_module("act", nn.ReLU())
    model.add_module("gram", Gram(fixed))
    x, y = 40 * torch.rand(1, 3, 48, 48), torch.eye(4)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.l1_loss(model(x).float()[0], y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
