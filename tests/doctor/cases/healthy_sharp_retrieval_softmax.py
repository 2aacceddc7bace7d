"""Most attention weights of a float16 memory lookup round to zero. Together they carry less
than a millionth of the mass, so training must not be flagged."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, because the weights that round to zero do not matter.",
}


class Memory(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("keys", nn.functional.normalize(torch.randn(32, 16), dim=-1))
        self.values = nn.Parameter(torch.randn(32, 8))

    def forward(self, queries):
        scores = 40 * queries @ self.keys.T
        return (scores.float() if self.fixed else scores).softmax(-1) @ self.values


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.memory = Memory(fixed)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.memory(x))


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = model.memory.keys + 0.05 * torch.randn(32, 16), torch.randint(4, (32,))

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 8


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
