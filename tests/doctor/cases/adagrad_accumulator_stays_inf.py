"""A float16 regression with Adagrad meets one outlier batch. The loss is finite before and
after it, but from then on the weights never move."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "regressor.weight",
    "cause": "poisoned_state",
    "fix": (
        "Keep float32 weights and optimizer state, because one squared gradient leaves the "
        "float16 accumulator infinite for good."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        regressor=nn.Linear(6, 1, bias=False),
    )
    model = nn.Sequential(layers)
    if not fixed:
        model.half()
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, eps=1e-4)
    x = (1 + torch.rand(16, 6)).to(model.regressor.weight.dtype)
    clean = x.float().sum(-1, keepdim=True)
    targets = iter([clean, clean + 150])
    model.accumulator = optimizer.state[model.regressor.weight]["sum"]  # read by sick() only

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = nn.functional.mse_loss(model(x).float(), next(targets, clean))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(torch.isfinite(losses[-1]) and not torch.isfinite(model.accumulator).all())
