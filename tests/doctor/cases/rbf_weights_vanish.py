"""A normalised radial basis layer returns NaN in float16 for samples far from every centre."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "rbf",
    "cause": "underflow",
    "fix": (
        "Normalise with softmax, because every kernel value of a distant sample rounds to zero."
    ),
}


class Rbf(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.centres = nn.Parameter(0.3 * torch.randn(8, 8))

    def forward(self, x):
        energy = -0.6 * (x[:, None] - self.centres).square().sum(-1)
        if self.fixed:
            return energy.softmax(-1)
        kernel = energy.exp()
        return kernel / kernel.sum(-1, keepdim=True)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("rbf", Rbf(fixed))
    model.add_module("head", nn.Linear(8, 4))
    model.half()
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    x = x.half()
    x[0] = 2.5
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not all(torch.isfinite(loss) for loss in losses)
