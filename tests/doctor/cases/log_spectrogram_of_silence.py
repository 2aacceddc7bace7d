"""A bfloat16 speech model turns NaN at the third batch, which holds a clip with digital
silence."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "bad_input",
    "fix": (
        "Floor the power before the logarithm in the data pipeline, because the batch holds -inf."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("conv", nn.Conv1d(8, 8, 3))
    model.add_module("act", nn.GELU())
    model.add_module("pool", nn.AdaptiveAvgPool1d(1))
    model.add_module("flat", nn.Flatten())
    model.add_module("head", nn.Linear(8, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    power, labels = 0.1 + torch.rand(3, 6, 8, 12), torch.randint(4, (6,))
    power[2, 1, :, 9:] = 0
    features = (power.clamp(min=1e-4) if fixed else power).log()
    batches = iter(features)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(next(batches, features[0])).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss).all() for loss in losses)
