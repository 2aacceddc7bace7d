"""Under float16 autocast most weights of a sharp memory lookup are exactly zero, where float32
has tiny positive numbers. They carry no weight and the run must not be flagged."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, because the weights that round to zero do not affect the result.",
}


class Memory(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("keys", torch.randn(32, 8))
        self.values = nn.Parameter(0.1 * torch.randn(32, 4))

    def forward(self, queries):
        scores = 5 * queries @ self.keys.T
        return (scores.float() if self.fixed else scores).softmax(-1) @ self.values


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        memory=Memory(fixed),
        head=nn.Linear(4, 2),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    queries, target = torch.randn(64, 8), 1 + 0.3 * torch.randn(64, 2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(queries), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
