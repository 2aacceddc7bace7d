"""A float16 model with float32 master weights stops learning once a hand-written gradient clip
is added. The loss and every gradient are finite."""

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "overflow",
    "fix": "Square the scaled gradients in float32, or their norm is inf and the clip zeroes them.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).half()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.3)
    x, labels = torch.randn(32, 16).half(), torch.randint(4, (32,))
    scale = 4096.0

    def step():
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x).float(), labels)
        (loss * scale).backward()
        grads = [p.grad.float() if fixed else p.grad for p in model.parameters()]
        norm = sum(g.square().sum() for g in grads).float().sqrt() / scale
        factor = (1 / (norm + 1e-6)).clamp(max=1.0)
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad.float() * factor / scale
        optimizer.step()
        with torch.no_grad():
            for p, master in zip(model.parameters(), masters, strict=True):
                p.copy_(master)
        return loss.detach()

    return model, optimizer, step


STEPS = 6


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.98 * losses[0])
