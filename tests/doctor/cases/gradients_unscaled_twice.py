"""After gradient logging was added to a float16 loop the logged norms look right, but the loss
no longer falls."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "optimizer",
    "module": "",
    "cause": "scaler_misuse",
    "fix": (
        "Use scaler.unscale_, because scaler.step divides hand-unscaled gradients a second time."
    ),
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
    scaler = torch.amp.GradScaler("cpu", init_scale=4096.0)
    x, labels = torch.randn(32, 16), torch.randint(4, (32,))
    model.norms = []

    def step():
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), labels)
        scaler.scale(loss).backward()
        if fixed:
            scaler.unscale_(optimizer)
        else:
            for p in model.parameters():
                p.grad.div_(scaler.get_scale())
        model.norms.append(model[0].weight.grad.norm().item())
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 5


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return bool(losses[-1] > 0.99 * losses[0])
