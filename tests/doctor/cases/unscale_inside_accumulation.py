"""Since the gradient norm of the first micro-batch is logged on every fourth step, the float16
loss jumps after those steps. All values are finite and no step is skipped."""

import itertools

import torch
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": "Call unscale_ only after the last micro-batch, or later gradients stay scaled.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    x, labels = torch.randn(2, 16, 16), torch.randint(4, (2, 16))
    counter = itertools.count(1)
    model.norms = []

    def step():
        optimizer.zero_grad()
        logging, total = next(counter) % 4 == 0, 0.0
        for micro in range(2):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.cross_entropy(model(x[micro]), labels[micro]) / 2
            scaler.scale(loss).backward()
            total = total + loss.detach()
            if logging and micro == (1 if fixed else 0):
                scaler.unscale_(optimizer)
                model.norms.append(model[0].weight.grad.norm().item())
        scaler.step(optimizer)
        scaler.update()
        return total

    return model, optimizer, step


STEPS = 7


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(max(losses) > 2 * losses[0])
