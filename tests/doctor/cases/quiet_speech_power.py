"""A float16 keyword spotter learns loud recordings, but gives one and the same answer for all
recordings from a quiet microphone. Every value is finite."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "frontend.power",
    "cause": "underflow",
    "fix": "Square the filter outputs in float32, because quiet ones square to zero in float16.",
}


class Power(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed

    def forward(self, bands):
        return (bands.float() if self.fixed else bands).square()


class Frontend(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.filters = nn.Linear(32, 16, bias=False).requires_grad_(False)
        self.power = Power(fixed)

    def forward(self, frames):
        energy = self.power(self.filters(frames)).float().mean(1)
        level = (energy + 1e-14).log()
        return level - level.mean(-1, keepdim=True)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.frontend = Frontend(fixed)
        self.head = nn.Linear(16, 4)

    def forward(self, frames):
        return self.head(self.frontend(frames))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.head.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    loud, labels = 2 * torch.rand(16, 4, 32) - 1, torch.randint(4, (16,))
    quiet = 1.2e-4 * loud
    batches = itertools.cycle([loud, loud, quiet])
    model.probe = quiet  # read by sick() only

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(next(batches)), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 9


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    with torch.no_grad(), torch.autocast("cpu", dtype=torch.float16):
        out = model(model.probe)
    return bool((out == out[0]).all())
