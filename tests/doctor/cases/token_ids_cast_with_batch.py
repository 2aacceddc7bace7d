"""After the whole batch is cast to float16, odd item ids above 2048 are never trained."""

import torch
import torch.nn.functional as F
from torch import nn

EXPECT = {
    "phase": "forward",
    "module": "",
    "cause": "lost_resolution",
    "fix": "Cast only floating-point inputs, so that ids stay integers.",
}


def build(fixed: bool = False):
    """Return (model, optimizer, step); step() runs one training step and returns the loss."""
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("embed", nn.Embedding(2100, 8))
    model.add_module("head", nn.Linear(8, 4))
    ids, y = torch.arange(2060, 2076), torch.randint(4, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)

    def step():
        optimizer.zero_grad()
        x = ids if fixed else ids.half().long()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = F.cross_entropy(model(x).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return model, optimizer, step


STEPS = 4


def sick(model, losses) -> bool:
    """True when the symptom is present."""
    return int(model.embed.weight.grad.any(1).sum()) < 16
