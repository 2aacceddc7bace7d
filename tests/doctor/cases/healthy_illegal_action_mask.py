"""A float16 policy returns -inf logits on every step, and many probabilities are exactly zero.
They belong to illegal actions, and training must not be flagged."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though a finite mask value avoids the infinities.",
}


class ActionMask(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fill = -1e4 if fixed else float("-inf")

    def forward(self, logits, legal):
        return logits.masked_fill(~legal, self.fill)


class Net(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.policy = nn.Linear(16, 12)
        self.mask = ActionMask(fixed)

    def forward(self, x, legal):
        return self.mask(self.policy(x), legal)


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = Net(fixed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, actions = torch.randn(32, 16), torch.randint(12, (32,))
    legal = torch.rand(32, 12) < 0.3
    legal[torch.arange(32), actions] = True

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x, legal), actions)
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
