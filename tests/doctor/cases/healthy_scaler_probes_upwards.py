"""In the middle of a float16 value-function fit the gradients turn infinite and a step is
skipped, as the GradScaler tries a larger scale. Training goes on and must not be flagged."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, though a longer growth_interval skips fewer steps.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.RMSprop(model.parameters(), lr=2e-3)
    scaler = torch.amp.GradScaler("cpu", init_scale=16384.0, growth_interval=2000 if fixed else 3)
    states, returns = torch.randn(16, 6), 4 + torch.rand(16, 1)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.huber_loss(model(states).float(), returns)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 12


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
