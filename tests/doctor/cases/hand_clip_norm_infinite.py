"""With hand-written gradient clipping a half-precision model never moves. Gradients and losses
are finite, but the logged norm is inf."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "overflow",
    "fix": "Compute the gradient norm in float32, because the sum of squares exceeds 65504.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Linear(16, 4)
    x = 20 * torch.randn(32, 16)
    target = x @ torch.randn(16, 4)
    if not fixed:
        model, x = model.half(), x.half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16, enabled=fixed):
            loss = F.mse_loss(model(x).float(), target)
        loss.backward()
        grads = [p.grad for p in model.parameters()]
        norm = sum((grad * grad).sum() for grad in grads).sqrt()
        for grad in grads:
            grad.mul_((1 / norm).clamp(max=1))
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
