"""After adding code to log true gradient sizes, the loss stops falling."""

import torch
import torch.nn.functional as F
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
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    x, y = torch.randn(16, 8), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    scaler = torch.amp.GradScaler("cpu")

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        if fixed:
            scaler.unscale_(optimizer)
        else:
            for p in model.parameters():
                p.grad.div_(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return not bool(losses[-1] < 0.98 * losses[0])
