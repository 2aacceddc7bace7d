"""A float16 click model fits its old items, but once newer items with higher numbers arrive it
cannot fit them. It looks like a cold-start problem, and all values are finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "pack",
    "cause": "lost_resolution",
    "fix": "Do not carry item numbers in float16, which holds every integer only up to 2048.",
}


class Pack(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, ids, dense):
        dtype = torch.float32 if self.fixed else dense.dtype
        return torch.cat([ids.unsqueeze(1).to(dtype), dense.to(dtype)], 1)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.context = nn.Linear(4, 1)
        self.pack = Pack(fixed)
        self.items = nn.Embedding(8400, 1)
        nn.init.zeros_(self.items.weight)

    def forward(self, ids, x):
        rows = self.pack(ids, self.context(x))
        return self.items(rows[:, 0].long()) + rows[:, 1:]


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, clicks = torch.ones(64, 4), (torch.arange(64) % 2).float().unsqueeze(1)
    old, new = torch.arange(64), torch.arange(8200, 8264)
    batches = iter([old] * 4)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(next(batches, new), x)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 12


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.55)
