"""On the first step one matrix of an adapter on a frozen bfloat16 layer has an all-zero
gradient. Its partner starts at zero by design."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix.",
}


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 4).bfloat16().requires_grad_(False)
        self.down, self.up = nn.Linear(8, 2, bias=False), nn.Linear(2, 4, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Adapter()
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x).float(), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.98 * losses[0]))
