"""After model.half() a loop with hand-written gradient clipping stops learning. The loss and
every gradient are finite, and the weights never move."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "overflow",
    "fix": (
        "Compute the gradient norm in float32, because the squares overflow and the clipping "
        "factor becomes zero."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Linear(8, 2, bias=False).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    x = (30 * torch.randn(32, 8)).half()
    target = x.float() @ torch.randn(8, 2)

    def step():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x).float(), target)
        loss.backward()
        grads = [p.grad for p in model.parameters()]
        norm = sum((g.float() if fixed else g).square().sum() for g in grads).sqrt()
        for grad in grads:
            grad.mul_((1 / (norm + 1e-3)).clamp(max=1.0))
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
