"""A float16 loop learns until adaptive clipping is switched on after a warm-up. Then the loss
goes flat, although the logged gradients look normal and no step is skipped."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Use scaler.unscale_, because scaler.step divides hand-unscaled gradients again.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    scaler = torch.amp.GradScaler("cpu")
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    counter = itertools.count()

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(x), labels)
        scaler.scale(loss).backward()
        if next(counter) >= 4:
            if fixed:
                scaler.unscale_(optimizer)
            else:
                for p in model.parameters():
                    p.grad.div_(scaler.get_scale())
            for p in model.parameters():
                nn.utils.clip_grad_norm_(p, p.detach().norm().item())
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 11


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[4])
