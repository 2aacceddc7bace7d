"""A recommender with a bfloat16 embedding table learns well until the learning rate is lowered.
From then on the table is frozen, which passes for convergence."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "table.weight",
    "cause": "lost_update",
    "fix": "Keep the table in float32, because the later steps are below its bfloat16 spacing.",
}


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.table = nn.Embedding(32, 8, dtype=torch.float32 if fixed else torch.bfloat16)
        self.head = nn.Linear(8, 1)

    def forward(self, ids):
        return self.head(self.table(ids))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    groups = [{"params": model.table.parameters(), "lr": 10.0}, {"params": model.head.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.05)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4], gamma=0.002)
    x, target = torch.arange(32), torch.randn(32, 1)

    def step():
        model.before = model.table.weight.detach().clone()  # read by sick() only
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 12


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.table.weight == model.before).float().mean() > 0.8)
