"""A router under bfloat16 autocast counts the tokens each expert receives. After resuming a
long run the counts stop growing, although tokens keep arriving."""

import torch
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "router",
    "cause": "lost_update",
    "fix": (
        "Keep the counts in float32 or as integers, because adding a few tokens cannot change"
        " 8192 in bfloat16."
    ),
}


class Router(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.gate = nn.Linear(8, 4)
        dtype = torch.float32 if fixed else torch.bfloat16
        # the starting value stands in for a resumed run
        self.register_buffer("usage", torch.full((4,), 8192.0, dtype=dtype))

    def forward(self, x):
        gates = self.gate(x).softmax(-1)
        self.usage.add_(torch.bincount(gates.argmax(-1), minlength=4))
        return gates


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.router = Router(fixed)
        self.experts = nn.Linear(8, 4)

    def forward(self, x):
        return (self.router(x) * self.experts(x)).sum(-1)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.RAdam(model.parameters(), lr=5e-2)
    x, target = torch.randn(24, 8), torch.randn(24)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool((model.router.usage == 8192).all())
