"""Under bfloat16 autocast a convolution on raw counts gives activations in the millions, far
past the float16 limit. They are normalised at once and the run must not be flagged."""

from collections import OrderedDict

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though rescaling the inputs would allow float16 too.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    layers = OrderedDict(
        conv=nn.Conv2d(2, 4, 3, bias=False),
        norm=nn.GroupNorm(2, 4),
        act=nn.ReLU(),
        flat=nn.Flatten(),
        head=nn.Linear(64, 3),
    )
    model = nn.Sequential(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    images = torch.randn(12, 2, 6, 6) * (1.0 if fixed else 1e6)
    labels = torch.randint(3, (12,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
