"""A keyword spotter under bfloat16 autocast trains for two steps and then has a NaN loss for
good. The third batch has a silent frame."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": (
        "Floor the power before the logarithm in the data pipeline, because silence gives "
        "-inf in any type."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv1d(6, 8, 3),
        norm=nn.GroupNorm(2, 8),
        act=nn.GELU(),
        flat=nn.Flatten(),
        head=nn.Linear(64, 3),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3)
    power, labels = 0.1 + torch.rand(8, 6, 10), torch.randint(3, (8,))
    silent = power.clone()
    silent[2, :, 4] = 0
    if fixed:
        silent = silent.clamp(min=1e-3)
    clean = power.log()
    batches = iter([clean, clean, silent.log()])

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(next(batches, clean)), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
