"""Training in pure bfloat16 lowers the loss, but every weight of the normalisation layer is
still exactly 1.0 afterwards."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "norm.weight",
    "cause": "lost_update",
    "fix": (
        "Keep float32 weights and use bfloat16 autocast, because a step of 1e-3 cannot move a "
        "bfloat16 value of 1.0."
    ),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(64, 64)
        self.norm = nn.LayerNorm(64)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.norm(self.stem(x)))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net() if fixed else Net().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    x, labels = torch.randn(32, 64).to(model.stem.weight.dtype), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=fixed):
            loss = nn.functional.cross_entropy(model(x).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.norm.weight == 1).all())
