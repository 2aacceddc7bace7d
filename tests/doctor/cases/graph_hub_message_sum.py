"""A graph network under float16 autocast has a NaN loss on one sampled subgraph in four. Its
features are as small as those of the others, and the NaN is first seen in the norm."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "conv.gather",
    "cause": "overflow",
    "fix": "Sum the messages in float32 before dividing by the degree of the node.",
}


class MeanGather(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, messages, adjacency):
        with torch.autocast("cpu", enabled=not self.fixed, dtype=torch.float16):
            total = adjacency @ (messages.float() if self.fixed else messages)
        return total / adjacency.sum(1, keepdim=True)


class Conv(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.message = nn.Linear(8, 8)
        self.gather = MeanGather(fixed)
        self.norm = nn.LayerNorm(8)

    def forward(self, x, adjacency):
        return self.norm(self.gather(self.message(x), adjacency))


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.conv = Conv(fixed)
        self.head = nn.Linear(8, 3)

    def forward(self, x, adjacency):
        return self.head(self.conv(x, adjacency))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = 50 * torch.rand(6000, 8), torch.randint(3, (8,))
    sparse = (torch.rand(8, 6000) < 0.003).float()
    hub = sparse.clone()
    hub[0] = 1
    batches = itertools.cycle([sparse, sparse, sparse, hub])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x, next(batches)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
