"""The loss scale grows quickly and steps are skipped in mid-run. The model keeps learning."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=65536.0, growth_interval=2000 if fixed else 2)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 15


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.98 * losses[0]))
