"""The bfloat16 weights of a base layer never change, and one adapter matrix has a gradient of
exactly zero at first. Both are by design and must not be flagged."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, because the base is frozen and the adapter starts from zero.",
}


class Adapted(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.base = nn.Linear(16, 4).bfloat16().requires_grad_(False)
        self.down = nn.Linear(16, 2, bias=False)
        self.up = nn.Linear(2, 4, bias=False)
        nn.init.normal_(self.up.weight, std=0.02 if fixed else 0.0)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Adapted(fixed)
    optimizer = torch.optim.AdamW([model.down.weight, model.up.weight], lr=3e-2)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
