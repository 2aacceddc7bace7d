"""A recommender under float16 autocast cannot fit items with large ids. Its first layer casts
the whole feature row, id included, to the compute type."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "features",
    "cause": "lost_resolution",
    "fix": (
        "Take the id out before the cast, because float16 cannot hold every integer above 2048."
    ),
}


class Features(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.item = nn.Embedding(5100, 4)
        self.dense = nn.Linear(2, 4)

    def forward(self, x):
        row = x.half()
        ids = (x if self.fixed else row)[:, 0].long()
        return self.item(ids) + self.dense(row[:, 1:])


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("features", Features(fixed))
    optimizer = torch.optim.SGD(model.features.item.parameters(), lr=8.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    model.features.dense.requires_grad_(False)
    x = torch.cat([torch.arange(5000.0, 5032.0)[:, None], torch.rand(32, 2)], 1)
    labels = torch.arange(32) % 4

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return int(model.features.item.weight.grad.any(-1).sum()) < 32
