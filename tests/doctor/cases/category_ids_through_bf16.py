"""A tabular model casts each row to bfloat16 and then reads a category id from its first
column. Different shops get the same embedding and most rows of the table never train."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "features",
    "cause": "lost_resolution",
    "fix": (
        "Take the ids out before the cast, because bfloat16 cannot hold every integer above 256."
    ),
}


class Features(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.table = nn.Parameter(torch.randn(1024, 4))

    def forward(self, rows):
        low = rows.bfloat16()
        ids = (rows if self.fixed else low)[:, 0].long()
        return torch.cat([self.table[ids].bfloat16(), low[:, 1:]], -1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        features=Features(fixed),
        head=nn.Linear(7, 1),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    rows = torch.cat([torch.arange(600.0, 664.0)[:, None], torch.randn(64, 3)], -1)
    sales = torch.randint(5, (64, 1)).float()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.poisson_nll_loss(model(rows), sales)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return int(model.features.table.grad.any(-1).sum()) < 64
