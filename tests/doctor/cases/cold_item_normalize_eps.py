"""A two-tower recommender under float16 autocast has a NaN loss whenever a batch holds a new
item without features. The data is finite and float32 is fine."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "item.unit",
    "cause": "underflow",
    "fix": "Normalise in float32, because the eps of 1e-12 is zero in float16.",
}


class Unit(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, x):
        return nn.functional.normalize(x.float() if self.fixed else x, dim=-1)


class Tower(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.proj = nn.Linear(16, 8, bias=False)
        self.unit = Unit(fixed)

    def forward(self, x):
        return self.unit(self.proj(x))


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.user = nn.Linear(16, 8)
        self.item = Tower(fixed).requires_grad_(False)  # pretrained

    def forward(self, users, items):
        return self.user(users) @ self.item(items).T


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.user.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    users, items = torch.randn(16, 16), torch.randn(16, 16)
    cold = items.clone()
    cold[5] = 0
    batches = itertools.cycle([items, items, cold])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(users, next(batches)), torch.arange(16))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
