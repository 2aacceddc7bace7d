"""The scaler skips its first steps as usual. The gradient average kept in the optimizer for
pruning is non-finite for the rest of the run."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "2.weight",
    "cause": "poisoned_state",
    "fix": "Update the pruning scores only from finite gradients.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    model[0].requires_grad_(False)
    model[2].bias.requires_grad_(False)
    x, y = torch.randn(4, 8), torch.full((4, 1), 3.0)
    weight = model[2].weight
    model.scores = torch.zeros_like(weight)  # also read by sick()
    optimizer = torch.optim.SGD([weight], lr=0.05)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.mse_loss(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scores = optimizer.state[weight].setdefault("importance", model.scores)
        if not fixed or weight.grad.isfinite().all():
            scores.mul_(0.9).add_(weight.grad.square(), alpha=0.1)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 10


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1].isfinite() and not model.scores.isfinite().all())
