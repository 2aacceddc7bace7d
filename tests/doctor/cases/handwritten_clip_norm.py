"""With hand-written clipping, a float16 regression never moves. The gradients are finite."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "overflow",
    "fix": (
        "Square the gradients in float32, because an infinite norm makes the clip factor zero."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Linear(8, 1, bias=False).half()
    x = (30 * torch.randn(32, 8)).half()
    y = x.float().sum(1, keepdim=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        optimizer.zero_grad()
        loss = F.mse_loss(model(x).float(), y)
        loss.backward()
        grad = model.weight.grad
        norm = (grad.float() if fixed else grad).square().sum().sqrt()
        grad.mul_((1 / norm).clamp(max=1))
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 0.98 * losses[0])
