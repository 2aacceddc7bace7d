"""On most steps most bfloat16 weights do not change, because the updates are below their
spacing. Float32 master weights collect them all, so training must not be flagged."""

import torch
from torch import nn

EXPECT = {
    "phase": "none",
    "module": "",
    "cause": "healthy",
    "fix": "Nothing to fix, because the master weights keep every update.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 4)).to(torch.float32 if fixed else torch.bfloat16)
    masters = [p.detach().float().clone().requires_grad_() for p in model.parameters()]
    optimizer = torch.optim.Adam(masters, lr=1e-4)
    x = (8 * torch.randn(16, 64)).to(model[0].weight.dtype)
    target = torch.randn(16, 4)

    def step():
        model.zero_grad()
        loss = nn.functional.mse_loss(model(x).float(), target)
        loss.backward()
        for p, master in zip(model.parameters(), masters, strict=True):
            master.grad = p.grad.float()
        optimizer.step()
        with torch.no_grad():
            for p, master in zip(model.parameters(), masters, strict=True):
                p.copy_(master)
        return loss.detach()

    return model, optimizer, step


STEPS = 15


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    finite = all(torch.isfinite(t).all() for t in [*losses, *model.parameters()])
    return not (finite and bool(losses[-1] < 0.95 * losses[0]))
