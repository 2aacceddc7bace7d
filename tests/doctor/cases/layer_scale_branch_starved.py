"""With LayerScale and float16 autocast, the residual branch gets no gradient at all."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "backward",
    "module": "block.branch",
    "cause": "underflow",
    "fix": "Enable the GradScaler, because gamma times the gradient is zero in float16.",
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(8, 8)
        self.register_buffer("gamma", torch.full((8,), 1e-6))

    def forward(self, x):
        return x + self.gamma * self.branch(x)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("block", Block())
    model.add_module("head", nn.Linear(8, 4))
    x, y = torch.randn(256, 8), torch.randint(4, (256,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", enabled=fixed)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 3


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not model.block.branch.weight.grad.any()
